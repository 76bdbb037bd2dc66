"""Memory policies, read back from the kernel. The second node is simulated, so only node 0 can really be bound."""

import ctypes
import errno
import logging
import os
import platform
import re
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import cpp_ext
from engine.backends.interface import Chunk
from engine.experts.daemon import Worker
from engine.model import open_model
from engine.placement import numa
from engine.placement.capacity import Capacity
from engine.startup.backend import load_backend
from ktcore import topology
from ktcore.files.locate import locate_model
from ktcore.settings import Settings
from tests.ktcore.machines import XEON, install, node_meminfo
from tests.tiny_models import save_tiny_model

HUGE_PAGE = 2 << 20


@pytest.fixture(autouse=True, scope="module")
def memory_policies():
    if not Path("/proc/self/numa_maps").exists():
        pytest.skip("the kernel has no NUMA support")
    try:
        cpp_ext.Device(1, "portable").bind_weights([0])
    except RuntimeError as error:
        pytest.skip(str(error))


def mappings(policy):
    """The lines of numa_maps for this process's anonymous memory with this policy, as the calling thread sees them."""
    return re.findall(rf"^\w+ {policy} .*anon=.*", Path("/proc/thread-self/numa_maps").read_text(), re.MULTILINE)


def touched_bytes(policy):
    return sum(int(re.search(r"anon=(\d+)", line)[1]) for line in mappings(policy)) * os.sysconf("SC_PAGESIZE")


def on_a_thread(function):
    """A thread's affinity, memory policy and seccomp filter end with it."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


def forbid_memory_policies():
    """Has the calling thread's mbind and set_mempolicy fail, as a container's default seccomp profile does."""
    calls = {"x86_64": (237, 238), "aarch64": (235, 237)}[platform.machine()]
    load_number, allow, refuse = (0x20, 0, 0, 0), (0x06, 0, 0, 0x7FFF0000), (0x06, 0, 0, 0x50000 | errno.EPERM)
    steps = [load_number, (0x15, 2, 0, calls[0]), (0x15, 1, 0, calls[1]), allow, refuse]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    prctl, no_new_privileges, set_seccomp, zero = ctypes.CDLL(None).prctl, 38, 22, ctypes.c_ulong(0)
    assert prctl(no_new_privileges, ctypes.c_ulong(1), zero, zero, zero) == 0
    assert prctl(set_seccomp, ctypes.c_ulong(2), program, zero, zero) == 0


@pytest.fixture(scope="module")
def model_and_settings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_tiny_model("mixtral", folder)
    settings = Settings(model=str(folder), backend="cpu", expert_workers=0, cpu_infer=2, mmap="none")
    return open_model(settings, locate_model(settings)), settings


@pytest.fixture
def two_nodes(tmp_path, monkeypatch):
    """One core on each. Threads are not really pinned, since this machine may lack those CPUs."""

    class Device(cpp_ext.Device):
        def pin(self, cpus):
            pass

    install(XEON, tmp_path, monkeypatch, affinity=[0, 8])
    monkeypatch.setattr(cpp_ext, "Device", Device)
    monkeypatch.setattr(os, "sched_setaffinity", lambda *_: None)
    return tmp_path / "sys/devices/system/node/node0/meminfo"


def start_worker(model, settings):
    return Worker(settings.model_copy(update={"expert_workers": 2}), model)


def logits(model, settings):
    backend = load_backend(settings, model, Capacity(1, 16, 16), None)
    return next(backend.run([Chunk([40, 41], 0, [[0]])], [1])).copy(), backend


def fill(device, huge_pages):
    matrices = cpp_ext.Matrices(device, "F32", 1, huge_pages * 512, 1024, True)
    return matrices, lambda: matrices.load(device, 0, np.ones((huge_pages * 512, 4096), np.uint8))


def test_a_worker_binds_its_weights_even_if_the_page_cache_fills_the_node(model_and_settings, two_nodes, caplog):
    two_nodes.write_text(node_meminfo(0, free=0, cached=30 << 30))
    worker = start_worker(*model_and_settings)
    assert touched_bytes("bind:0") > 0 and "WARNING" not in caplog.text
    del worker


def test_a_worker_on_a_node_that_is_too_small_warns_once_and_may_spill(model_and_settings, two_nodes, caplog):
    two_nodes.write_text(node_meminfo(0, free=100 << 20, cached=0))
    worker = start_worker(*model_and_settings)
    assert touched_bytes("prefer:0") > 0 and not mappings("bind:0")
    assert caplog.text.count("NUMA node 0 has only 100.0 MB left") == 1
    del worker


def test_a_node_that_fills_while_loading_frees_the_pages_not_yet_touched(two_nodes):
    device = cpp_ext.Device(1, "portable")
    binding = numa.WeightBinding(device, [0])
    (_, load_first), (_, load_second) = fill(device, 2), fill(device, 3)
    load_first()
    binding.check_room()
    assert touched_bytes("bind:0") == 2 * HUGE_PAGE
    two_nodes.write_text(node_meminfo(0, free=100 << 20, cached=0))
    binding.check_room()
    load_second()
    assert (touched_bytes("bind:0"), touched_bytes("prefer:0")) == (0, 5 * HUGE_PAGE)


def test_a_caller_that_is_pinned_to_one_cpu_still_knows_the_others_nodes(tmp_path, monkeypatch):
    """A worker binds after it has pinned its threads, its own among them."""
    install(XEON, tmp_path, monkeypatch, affinity=[8])
    assert topology.nodes_of([8, 9, 10, 1]) == [1, 1, 1, 0]


def test_a_node_that_the_kernel_refuses_binds_nothing():
    device = cpp_ext.Device(2, "portable")
    with pytest.raises(RuntimeError, match="mbind to node 1000: Invalid argument"):
        device.bind_weights([0, 1000])
    _, load = fill(device, 2)
    load()
    assert not mappings("bind:0")


@pytest.mark.parametrize(
    ("nodes", "huge_pages", "expected"),
    [
        ([0, 0, 1, 1], 6, [0, 0, 0, 1, 1, 1]),
        ([0, 0, 0, 2], 4, [0, 0, 0, 2]),
        ([0, 1, 2, 3], 2, [1, 3]),
        ([0, 1], 4.25, [0, 0, 1, 1, 0]),
    ],
)
def test_a_huge_page_goes_to_the_node_of_the_thread_that_reads_its_middle(nodes, huge_pages, expected):
    assert cpp_ext.nodes_of_pages(nodes, int(huge_pages * HUGE_PAGE)) == expected


def test_the_engine_binds_its_weights_and_interleaves_the_rest(model_and_settings, two_nodes, monkeypatch):
    asked = []

    def bind_to_the_real_node(device, nodes, bind=cpp_ext.Device.bind_weights):
        asked.append(nodes)
        bind(device, [0] * len(nodes))

    def run():
        _, backend = logits(*model_and_settings)
        return touched_bytes("bind:0"), touched_bytes("interleave:[-0-9]+"), mappings("default"), backend

    monkeypatch.setattr(cpp_ext.Device, "bind_weights", bind_to_the_real_node)
    bound, interleaved, unplaced, _ = on_a_thread(run)
    assert asked == [[0, 1]] and bound and interleaved and not unplaced


def test_a_container_that_forbids_the_calls_gets_warnings_and_the_same_logits(model_and_settings, request, caplog):
    def run():
        forbid_memory_policies()
        start_worker(*model_and_settings)
        return logits(*model_and_settings)[0]

    expected = logits(*model_and_settings)[0]
    request.getfixturevalue("two_nodes")
    assert np.array_equal(on_a_thread(run), expected)
    warnings = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    assert len(warnings) == 3 and all("Operation not permitted" in text and "SYS_NICE" in text for text in warnings)


@pytest.mark.skipif(topology.has_several_nodes(), reason="this machine has several nodes")
def test_nothing_is_bound_on_one_node(model_and_settings):
    worker = on_a_thread(lambda: start_worker(*model_and_settings))
    assert not mappings("bind:0")
    del worker


def test_the_caller_is_pinned_only_for_a_while():
    allowed = os.sched_getaffinity(0)
    with numa.running_on([min(allowed)]):
        assert os.sched_getaffinity(0) == {min(allowed)}
    assert os.sched_getaffinity(0) == allowed
