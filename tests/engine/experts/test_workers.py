"""Real kt-experts processes. The test is their engine."""

import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import cpp_ext
from engine.backends.interface import Chunk
from engine.experts import daemon, handshake
from engine.experts.client import ExpertWorkers
from engine.model import open_model
from engine.placement.capacity import Capacity
from engine.placement.devices import CPU
from engine.placement.plan import Machine, make_plan
from engine.placement.preflight import resolve_settings
from engine.startup.backend import load_backend
from ktcore import hardware
from ktcore.errors import UserError
from ktcore.files.locate import locate_model
from ktcore.settings import Settings
from tests.engine.rig import FLOAT16_CACHE_ERROR, assert_close
from tests.ktcore.machines import ONE_SOCKET, XEON, install
from tests.tiny_models import save_tiny_model

CAPACITY = Capacity(1, 16, 16)
PROMPT = list(range(40, 52))
SHAPE = {"num_local_experts": 2, "num_experts_per_tok": 1, "intermediate_size": 64}  # two blocks and two experts


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_tiny_model("mixtral", folder, **SHAPE)
    return folder


@contextmanager
def running_workers(folder, count):
    with ExitStack() as stack:
        runtime_dir = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # short enough for sockets
        settings = Settings(
            model=str(folder), backend="cpu", expert_workers=count, cpu_infer=1, runtime_dir=runtime_dir
        )
        flags = ["--backend=cpu", f"--expert-workers={count}", "--cpu-infer=1", f"--runtime-dir={runtime_dir}"]
        processes = []
        for index in range(count):
            command = [sys.executable, "-m", "engine.experts.daemon", folder, *flags, f"--worker-index={index}"]
            processes.append(stack.enter_context(subprocess.Popen(command)))
            stack.callback(processes[-1].kill)
        yield settings, processes


@pytest.fixture(scope="module")
def pair(folder):
    with running_workers(folder, 2) as (settings, _):
        yield settings


@contextmanager
def engine(settings, capacity=CAPACITY):
    """Yields a function that computes the prompt's logits."""
    model = open_model(settings, locate_model(settings))
    with ExitStack() as stack:
        workers = None
        if settings.expert_workers:
            workers = stack.enter_context(closing(ExpertWorkers(settings, model, capacity.tokens)))
            workers.connect()
        backend = load_backend(settings, model, capacity, workers)
        yield lambda: np.array(
            [
                row.copy()
                for row in backend.run([Chunk(PROMPT, 0, [[0]] * len(backend.pools))], list(range(len(PROMPT))))
            ]
        )


def logits(settings, capacity=CAPACITY):
    with engine(settings, capacity) as compute:
        return compute()


@pytest.fixture(scope="module")
def expected(folder):
    return logits(Settings(model=str(folder), expert_workers=0, cpu_infer=1))


def test_workers_agree_with_one_process_and_serve_one_engine_after_another(pair, expected):
    first = logits(pair)
    np.testing.assert_allclose(first, expected, atol=1e-2)
    assert np.array_equal(logits(pair, Capacity(1, 64, 16)), first)


@pytest.mark.parametrize(
    ("family", "overrides"),
    [("gpt_oss", {"intermediate_size": 96}), ("gemma4_text", {}), ("deepseek_v4", {})],
    ids=["biases and a clamp", "GELU", "hash routing and a clamp with no offset"],
)
def test_workers_compute_each_kind_of_expert_as_one_process_does(tmp_path, family, overrides):
    save_tiny_model(family, tmp_path, **overrides)
    expected = logits(Settings(model=str(tmp_path), expert_workers=0, cpu_infer=1))
    with running_workers(tmp_path, 2) as (settings, _):
        assert_close(logits(settings), expected, FLOAT16_CACHE_ERROR)


def test_an_engine_that_leaves_before_its_terms_does_no_harm(pair):
    before = logits(pair)
    with handshake.open_socket() as peer:
        peer.connect(str(pair.worker_socket(0)))
    assert np.array_equal(logits(pair), before)


@pytest.mark.parametrize("changed", ["gate.weight", "experts"])
def test_a_model_that_differs_only_in_its_weights_is_refused(pair, tmp_path, changed):
    before = logits(pair)
    save_tiny_model("mixtral", tmp_path, **SHAPE)
    tensors = load_file(tmp_path / "model.safetensors")
    save_file({name: t * 2 if changed in name else t for name, t in tensors.items()}, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match="has another release, model"):
        logits(pair.model_copy(update={"model": str(tmp_path)}))
    assert np.array_equal(logits(pair), before)


def test_another_number_of_workers_is_refused(pair):
    with pytest.raises(UserError, match="--expert-workers"):
        logits(pair.model_copy(update={"expert_workers": 1}))


def test_more_workers_than_blocks_and_then_a_death(tmp_path):
    save_tiny_model("mixtral", tmp_path, **SHAPE | {"intermediate_size": 32})
    expected = logits(Settings(model=str(tmp_path), expert_workers=0, cpu_infer=1))
    with running_workers(tmp_path, 3) as (settings, processes), engine(settings) as compute:
        assert np.array_equal(compute(), expected), "each token's one expert is whole in one worker"
        processes[1].send_signal(signal.SIGTERM)
        assert processes[1].wait() == 0 and not settings.worker_socket(1).exists()
        with pytest.raises(cpp_ext.WorkerLost, match="worker 1 has died"):
            compute()


def test_an_index_beyond_the_workers_names_both_flags(folder):
    with pytest.raises(UserError, match="--worker-index 2 must be below --expert-workers, which is 2"):
        daemon.serve(Settings(model=str(folder), expert_workers=2, worker_index=2))


@pytest.mark.parametrize(
    ("machine", "threads", "expected"),
    [
        (XEON, 5, [("threads", 2), ("pin", [8, 9])]),
        (ONE_SOCKET, 5, [("threads", 2)]),
        (ONE_SOCKET, 8, [("threads", 4), ("pin", [4, 5, 6, 7])]),
        (ONE_SOCKET, 16, [("threads", 8), ("pin", [4, 5, 6, 7, 12, 13, 14, 15])]),
    ],
)
def test_a_worker_pins_before_it_loads_on_several_nodes_or_a_full_machine(
    folder, tmp_path, monkeypatch, machine, threads, expected
):
    events = []

    class Device(cpp_ext.Device):
        def __init__(self, threads, instruction_set):
            super().__init__(threads, instruction_set)
            events.append(("threads", threads))

        def pin(self, cpus):
            events.append(("pin", cpus))

    install(machine, tmp_path, monkeypatch)
    monkeypatch.setattr(cpp_ext, "Device", Device)
    monkeypatch.setattr(daemon.NativeWeights, "expert_layer", lambda *_, **__: events.append("load"))
    settings = Settings(model=str(folder), expert_workers=2, worker_index=1, cpu_infer=threads)
    daemon.Worker(settings, open_model(settings, locate_model(settings)))
    assert events == [*expected, "load", "load"]


def test_a_restarted_engine_does_not_plan_for_what_live_workers_hold(folder, monkeypatch):
    with running_workers(folder, 1) as (settings, (worker,)):
        logits(settings)
        model = open_model(settings, locate_model(settings))
        settings = settings.model_copy(update={"cache_lens": 16, "mmap": "none"})
        ram = make_plan(model, settings, Machine(2**40)).devices[CPU]
        monkeypatch.setattr(hardware, "available_memory", lambda: ram.needed(16) - ram.weights["routed experts"])
        assert resolve_settings(settings, model).cache_lens == 16
        worker.kill()
        worker.wait()
        with pytest.raises(UserError, match="RAM is too small"):
            resolve_settings(settings, model)
