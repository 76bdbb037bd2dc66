"""The channel as a CUDA stream drives it: through its memory and two C functions. Workers are threads."""

import ctypes
import socket
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
import torch

import cpp_ext
from benchmarks.random_weights import random_tensor
from engine.backends.reference.operations import ReferenceOperations
from engine.weights.gated import GatedWeights
from engine.weights.native import NativeWeights
from tests.cpp_ext.harness import normal

CAPACITY, HIDDEN, INNER, ACTIVE, WORKERS, LAYER = 8, 64, 32, 2, 2, 5
WEIGHTS = GatedWeights(*(random_tensor("F32", 4, *shape) for shape in [(INNER, HIDDEN)] * 2 + [(HIDDEN, INNER)]))
SHAPE = cpp_ext.ChannelShape(CAPACITY, HIDDEN, ACTIVE, WORKERS)

host_function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
submit, wait = host_function(cpp_ext.SUBMIT_FUNCTION), host_function(cpp_ext.WAIT_FUNCTION)


def serve(memory, end, index):
    """Each worker holds two of the four experts."""
    device, channel = cpp_ext.Device(1, "portable"), cpp_ext.Channel(memory.fileno(), SHAPE, [end.fileno()])
    held = GatedWeights(*(tensor.take_matrices(2 * index, 2 * index + 2) for tensor in WEIGHTS))
    layers = {LAYER: [NativeWeights(device).expert_layer(held, 2 * index, from_file=False)]}
    while channel.serve(device, index, layers):
        pass


@contextmanager
def channel_with(living):
    with ExitStack() as stack:
        memory = stack.enter_context(tempfile.TemporaryFile())
        memory.truncate(SHAPE.size_in_bytes)
        pairs = [socket.socketpair() for _ in range(WORKERS)]
        for index, (ours, theirs) in enumerate(pairs):
            stack.enter_context(theirs)
            if index in living:
                worker = threading.Thread(target=serve, args=(memory, theirs, index))
                worker.start()
                stack.callback(worker.join)
            else:
                theirs.close()
            stack.enter_context(ours)
        yield cpp_ext.Channel(memory.fileno(), SHAPE, [ours.fileno() for ours, _ in pairs])


def test_the_c_functions_compute_the_experts_that_are_not_minus_one():
    x, shares, experts = normal(3, HIDDEN), normal(3, ACTIVE, seed=1), np.array([[0, 3], [-1, 3], [-1, -1]])
    with channel_with(living={0, 1}) as channel:
        channel.sums[:] = 7
        channel.inputs[:3, :HIDDEN], channel.experts[:3], channel.weights[:3] = x, experts, shares
        submit(channel.call(LAYER, 3))
        wait(channel.call(LAYER, 3))
    routing = torch.from_numpy(experts.clip(0)), torch.from_numpy(shares * (experts >= 0))
    expected = ReferenceOperations().feed_forward(torch.from_numpy(x), WEIGHTS, routing).numpy()
    np.testing.assert_allclose(channel.sums[:, :3, :HIDDEN].sum(0), expected, atol=1e-5 * np.abs(expected).max())
    assert not channel.sums[:, 2, :HIDDEN].any() and (channel.sums[:, 3:] == 7).all()
    assert channel.failure is None

    costs = channel.take_costs()
    assert costs.expert_bytes == 2 * 3 * INNER * HIDDEN * 4 and costs.expert_seconds > 0
    assert channel.take_costs().expert_bytes == 0


def test_a_lost_worker_fails_every_later_job_without_throwing():
    with channel_with(living={0}) as channel:
        for _ in range(3):
            submit(channel.call(LAYER, 1))
            wait(channel.call(LAYER, 1))
            assert channel.failure == "expert worker 1 has died"
        program = cpp_ext.Program(cpp_ext.Device(1, "portable"), 1, 1)
        rows, routing = normal(1, HIDDEN), (np.zeros((1, ACTIVE), np.int32), normal(1, ACTIVE))
        program.submit(channel, LAYER, rows, routing)
        with pytest.raises(cpp_ext.WorkerLost, match="worker 1 has died"):
            program.run(cpp_ext.Batch([([0], 0, [], [])]), [])


def wait_until(condition):
    while not condition():
        time.sleep(0.001)


def test_a_job_can_be_submitted_and_awaited_through_the_flags_alone():
    x, shares, experts = normal(2, HIDDEN), normal(2, ACTIVE, seed=1), np.array([[0, 3], [2, 3]])
    expected = ReferenceOperations().feed_forward(
        torch.from_numpy(x), WEIGHTS, map(torch.from_numpy, (experts, shares))
    )
    with channel_with(living={0, 1}) as channel:
        submitted, job, lost, finished = channel.flags()
        channel.inputs[:2, :HIDDEN], channel.experts[:2], channel.weights[:2] = x, experts, shares
        channel.expect_jobs()
        for _ in range(2):  # and the two ways can take turns
            channel.sums[:], job[:] = 7, (LAYER, 2)
            submitted[0] += 1
            wait_until(lambda: (finished[:, 0] == submitted).all())
            np.testing.assert_allclose(channel.sums[:, :2, :HIDDEN].sum(0), expected, atol=1e-5 * expected.abs().max())
            assert channel.take_costs().expert_bytes == 3 * 3 * INNER * HIDDEN * 4
            submit(channel.call(LAYER, 1))
            wait(channel.call(LAYER, 1))
            assert channel.take_costs().expert_bytes == 2 * 3 * INNER * HIDDEN * 4
        assert (submitted, lost) == (4, 0)


def test_a_lost_worker_raises_its_flag_although_nobody_is_waiting_on_the_host():
    with channel_with(living={0}) as channel:
        channel.expect_jobs()
        wait_until(channel.flags()[2].any)
        assert channel.failure == "expert worker 1 has died"


def test_the_arrays_are_separate_parts_of_the_mapping_and_keep_it_alive():
    with channel_with(living=set()) as channel:
        memory, parts = channel.memory, [channel.inputs, channel.experts, channel.weights, channel.sums]
        assert channel.call(LAYER, 2) == channel.call(LAYER, 2) != channel.call(LAYER, 3)
        with pytest.raises(ValueError, match="do not fit"):
            channel.call(LAYER, CAPACITY + 1)
    del channel
    assert memory.nbytes == SHAPE.size_in_bytes and memory.ctypes.data % 4096 == 0
    for part in parts:
        assert part.flags.c_contiguous
        part.view(np.uint8)[:] += 1
    assert memory.max() == 1 and memory.sum() == sum(part.nbytes for part in parts)
