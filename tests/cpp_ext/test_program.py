"""What native code must refuse, since it would otherwise read or write out of bounds; and how it is chosen."""

import socket
import subprocess
import sys
import tempfile
import threading

import numpy as np
import pytest

import cpp_ext
from benchmarks.random_weights import random_tensor
from engine.backends.interface import Chunk
from engine.model.operations import Projection
from engine.weights.native import NativeWeights, choose_instruction_set
from ktcore.description import KvSpec
from ktcore.errors import UserError
from ktcore.settings import Settings
from tests.cpp_ext.harness import PAGES, Native, attention_over, every_instruction_set, normal, with_caches

TABLE = random_tensor("F16", 1, 50, 32)


SPEC = KvSpec(1, 32, 32)


def embed_and_attend(ops):
    x = ops.embed(TABLE, 1.0)
    return attention_over(SPEC)(ops, x, x, x)


@pytest.mark.parametrize(
    ("chunk", "complaint"),
    [
        (Chunk([50], 0, [[0]]), "vocabulary"),
        (Chunk([-1], 0, [[0]]), "vocabulary"),
        (Chunk([0], 0, [[PAGES]]), "outside the cache"),
        (Chunk([0], 0, [[-1]]), "outside the cache"),
        (Chunk([0, 0], 15, [[0]]), "too few pages"),
        (Chunk([0], -1, [[0]]), "before position 0"),
        (Chunk([0], 0, []), "too few pages"),
        (Chunk([0] * 9, 0, [[0]]), "too many tokens"),
        (Chunk([], 0, [[0]]), "no tokens"),
    ],
)
def test_a_bad_batch_is_refused(chunk, complaint):
    with pytest.raises(ValueError, match=complaint):
        Native("portable", with_caches([SPEC], embed_and_attend), capacity=8)(chunks=[chunk])


@pytest.mark.parametrize(
    ("window_pages", "complaint"),
    [([0, 1], "too few pages"), ([0, -1, 2], "outside the cache"), ([0, 1, PAGES], "outside the cache")],
)
def test_a_bad_window_page_is_refused(window_pages, complaint):
    attention = Native("portable", attention_over(KvSpec(1, 32, 32, window=2)))
    with pytest.raises(ValueError, match=complaint):
        attention(*normal(3, 1, 32), chunks=[Chunk([0], 32, [window_pages])])


def test_weights_that_do_not_fit_the_input_are_refused():
    with pytest.raises(ValueError, match="do not fit"):
        Native("portable", lambda ops, x: ops.linear(x, Projection(TABLE)))(normal(1, 24))


def test_short_buffers_and_short_weights_are_refused():
    device = cpp_ext.Device(1, "portable")
    table = NativeWeights(device).matrices(TABLE, from_file=False)
    with pytest.raises(ValueError, match="too few rows"):
        cpp_ext.Program(device, 8, 1).embed(table, 1.0, np.zeros((7, 32), np.float32))
    with pytest.raises(ValueError, match="wrong length"):
        table.load(device, 0, np.zeros((50, 63), np.uint8))
    with pytest.raises(ValueError, match="whole blocks"):
        cpp_ext.Matrices(device, "Q4_K", 1, 8, 128, True)


def test_a_step_releases_the_gil():
    """The step waits for a worker that is a Python thread, which could never start if the GIL were held."""
    shape, (engine_end, worker_end) = cpp_ext.ChannelShape(1, 32, 1, 1), socket.socketpair()
    with tempfile.TemporaryFile() as memory, engine_end, worker_end:
        memory.truncate(shape.size_in_bytes)
        engine, worker = (cpp_ext.Channel(memory.fileno(), shape, [end.fileno()]) for end in (engine_end, worker_end))
        program, rows = cpp_ext.Program(cpp_ext.Device(1, "portable"), 1, 1), np.ones((1, 32), np.float32)
        routing = np.zeros((1, 1), np.int32), np.ones((1, 1), np.float32)
        program.submit(engine, 0, rows, routing)
        program.wait(engine, rows)

        def serve():
            while worker.serve(cpp_ext.Device(1, "portable"), 0, {}):  # each call waits only briefly for a job
                pass

        late_worker = threading.Timer(0.2, serve)
        late_worker.start()
        with engine_end:
            program.run(cpp_ext.Batch([Chunk([0], 0, [])]), [])
        late_worker.join()
    assert not rows.any()


@every_instruction_set
def test_each_instruction_set_passes_its_self_check_and_can_be_forced(isa, monkeypatch):
    monkeypatch.setenv("KT_CPU_ISA", isa)
    assert cpp_ext.find_disagreement(isa) is None
    assert choose_instruction_set(Settings()) == isa


def test_an_instruction_set_that_disagrees_is_passed_over(monkeypatch, caplog):
    monkeypatch.setattr(cpp_ext, "instruction_sets", lambda: ["amx", "avx512", "portable"])
    monkeypatch.setattr(cpp_ext, "find_disagreement", {"amx": "attention"}.get)
    assert choose_instruction_set(Settings()) == "avx512"
    assert "amx" in caplog.text and "attention" in caplog.text


def test_an_instruction_set_that_the_cpu_lacks_is_named():
    with pytest.raises(UserError, match=r"--cpu-isa sparc.*portable"):
        choose_instruction_set(Settings(cpu_isa="sparc"))


def test_threads_that_cannot_start_are_an_exception_and_not_an_abort():
    script = """
import resource, psutil, cpp_ext
limit = psutil.Process().memory_info().vms + (100 << 20)  # room for a few threads' stacks
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
try:
    cpp_ext.Device(1000, "portable")
except RuntimeError as error:
    print(error)
"""
    assert "starting 1000 threads" in subprocess.check_output([sys.executable, "-c", script], text=True)
