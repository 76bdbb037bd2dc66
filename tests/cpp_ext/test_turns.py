"""An engine and its workers hand their CPUs to each other. The workers are threads here, with pools of their own."""

import socket
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pytest

import cpp_ext
from benchmarks.random_weights import random_tensor
from engine.weights.gated import GatedWeights
from engine.weights.native import NativeWeights
from tests.cpp_ext.harness import normal

HIDDEN, INNER, WORKER_THREADS = 128, 96, (2, 3)
WEIGHTS = GatedWeights(*(random_tensor("F32", 4, *shape) for shape in [(INNER, HIDDEN)] * 2 + [(HIDDEN, INNER)]))
SHAPE = cpp_ext.ChannelShape(1, HIDDEN, 2, len(WORKER_THREADS))
X, ROUTING = normal(1, HIDDEN), (np.array([[0, 3]], np.int32), normal(1, 2))


@pytest.fixture(scope="module")
def devices():
    """The workers' pools outlive each engine."""
    return [cpp_ext.Device(threads, "portable") for threads in WORKER_THREADS]


class Engine:
    def __init__(self, channel, threads, dying):
        self.channel, self.dying, self._device = channel, dying, cpp_ext.Device(threads, "portable")
        self._out = np.zeros_like(X)

    def run(self, *, submits=True, waits=True, jobs=1):
        program = cpp_ext.Program(self._device, 1, 1)
        for _ in range(jobs):
            if submits:
                program.submit(self.channel, 0, X, ROUTING)
            if waits:
                program.wait(self.channel, self._out)
        program.run(cpp_ext.Batch([([0], 0, [], [])]), [])
        return self._out.copy()

    def count_finished(self):
        submitted, _, _, finished = self.channel.flags()
        return np.count_nonzero(finished[:, 0] == submitted)


@contextmanager
def engine_with(devices, threads):
    def serve(index, end):
        channel = cpp_ext.Channel(memory.fileno(), SHAPE, [end.fileno()])
        layers = {0: [NativeWeights(devices[index]).expert_layer(WEIGHTS, from_file=False)]}
        with end:
            while channel.serve(devices[index], index, layers) and index not in dying:
                pass

    with ExitStack() as stack:
        memory, dying, peers = stack.enter_context(tempfile.TemporaryFile()), set(), []
        memory.truncate(SHAPE.size_in_bytes)
        for index in range(len(devices)):
            ours, theirs = socket.socketpair()
            (worker := threading.Thread(target=serve, args=(index, theirs))).start()
            stack.callback(worker.join)
            peers.append(stack.enter_context(ours).fileno())
        yield Engine(cpp_ext.Channel(memory.fileno(), SHAPE, peers), threads, dying)


def count_asleep_in_channels():
    """The threads that are blocked on a futex in a shared mapping."""
    maps = (line.split() for line in Path("/proc/self/maps").read_text().splitlines())
    shared = [range(*(int(edge, 16) for edge in span.split("-"))) for span, mode, *_ in maps if mode == "rw-s"]
    calls = (path.read_text().split() for path in Path("/proc/self/task").glob("*/syscall"))
    return sum(any(int(call[1], 16) in span for span in shared) for call in calls if len(call) > 3)


def wait_until(condition):
    for _ in range(10_000):
        if condition():
            return
        time.sleep(0.001)
    pytest.fail("it never happened")


def test_the_workers_sleep_until_the_engine_waits_and_are_free_once_it_has_gone(devices):
    for _ in range(2):
        with engine_with(devices, sum(WORKER_THREADS)) as engine:
            expected = engine.run()
            engine.channel.take_turns()
            assert np.array_equal(engine.run(jobs=200), expected)
            wait_until(lambda: count_asleep_in_channels() == sum(WORKER_THREADS))
            engine.run(waits=False)
            wait_until(lambda: count_asleep_in_channels() == sum(WORKER_THREADS))
            assert engine.count_finished() == 0
            assert np.array_equal(engine.run(submits=False), expected)
        assert count_asleep_in_channels() == 0


def test_pools_of_different_sizes_do_not_take_turns(devices):
    with engine_with(devices, 2) as engine:
        engine.channel.take_turns()
        engine.run(jobs=2)
        engine.run(waits=False)
        wait_until(lambda: engine.count_finished() == len(devices))


@pytest.mark.parametrize("worker", [0, 1])
def test_a_worker_that_dies_with_the_batons_hangs_nothing(worker):
    devices = [cpp_ext.Device(threads, "portable") for threads in WORKER_THREADS]
    with engine_with(devices, sum(WORKER_THREADS)) as engine:
        engine.channel.take_turns()
        engine.run(jobs=3)
        engine.dying.add(worker)
        with pytest.raises(cpp_ext.WorkerLost, match=f"worker {worker} has died"):
            engine.run(jobs=50_000)
    del engine, devices  # which joins their threads
