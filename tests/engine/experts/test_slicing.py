import ctypes
import socket
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cpp_ext
from engine.experts.filling import load_slice
from engine.experts.slicing import slice_experts
from engine.weights.formats import row_bytes
from engine.weights.gated import GatedBiases, GatedWeights
from engine.weights.native import NativeWeights
from engine.weights.tensor import Tensor, from_array
from ktcore.description import Clamp, RoutingRule
from tests.cpp_ext.harness import Reference, normal

HIDDEN = 256


def random_bytes(format, count, rows, columns, seed):
    content = np.random.default_rng(seed).integers(0, 256, (count, rows, row_bytes(format, columns)), np.uint8)
    return Tensor(format, count, rows, columns, content.__getitem__)


def experts(format, count, inner):
    shapes = [(inner, HIDDEN), (inner, HIDDEN), (HIDDEN, inner)]
    return GatedWeights(*(random_bytes(format, count, *shape, seed) for seed, shape in enumerate(shapes)))


def widths_by_expert(weights, workers):
    """As [worker, expert]. It checks that each expert's slices join up to it, with nothing held twice."""
    widths, pieces = np.zeros((workers, weights.down.count), int), defaultdict(list)
    for worker in range(workers):
        for part in slice_experts(weights, worker, workers):
            widths[worker, part.experts] += part.weights.down.columns
            for index, expert in enumerate(part.experts):
                pieces[expert].append((part.first_inner, [tensor.read(index) for tensor in part.weights]))
    for expert in range(weights.down.count):
        in_order = zip(*(matrices for _, matrices in sorted(pieces[expert])), strict=True)
        for whole, parts, axis in zip(weights, in_order, (0, 0, 1), strict=True):
            assert np.array_equal(np.concatenate(parts, axis), whole.read(expert))
    return widths


@pytest.mark.parametrize(
    ("format", "inner", "widths"),
    [
        ("Q4_K", 512, [512]),
        ("Q4_K", 1024, [512, 512]),
        ("Q4_K", 768, [256, 512]),
        ("Q4_K", 1280, [256, 512, 512]),
        ("Q4_K", 512, [0, 256, 256]),
        ("Q4_K", 512, [0, 256, 0, 256]),
        ("Q4_K", 256, [0, 0, 0, 256]),
        ("Q8_0", 96, [32, 32, 32]),
        ("F16", 160, [64, 96]),
        ("F32", 72, [32, 32, 8]),
    ],
)
def test_slices_are_whole_blocks_and_every_worker_has_the_same_load(format, inner, widths):
    held = widths_by_expert(experts(format, 12, inner), len(widths))
    assert held[:, 0].tolist() == widths
    assert held.sum(1).tolist() == [12 * inner // len(widths)] * len(widths)


def test_even_slices_are_one_stack():
    (part,) = slice_experts(experts("Q4_K", 5, 1024), 1, 2)
    assert (part.experts, part.first_inner) == (range(5), 512)


def test_with_fewer_blocks_in_a_layer_than_workers_some_hold_nothing():
    assert widths_by_expert(experts("Q4_K", 2, 256), 4).sum(1).tolist() == [0, 0, 256, 256]


def compute_in_workers(weights, workers, x, chosen, shares, isa):
    """Each worker's sums for one job."""
    shape = cpp_ext.ChannelShape(*x.shape, chosen.shape[1], workers)
    ours, theirs = socket.socketpair()
    with tempfile.TemporaryFile() as memory, ours, theirs, ThreadPoolExecutor(workers) as threads:
        memory.truncate(shape.size_in_bytes)
        channel = cpp_ext.Channel(memory.fileno(), shape, [ours.fileno()])
        channel.inputs[:, : x.shape[1]], channel.experts[:], channel.weights[:] = x, chosen, shares
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(cpp_ext.SUBMIT_FUNCTION)(channel.call(0, len(x)))

        def serve(worker):
            device, parts = cpp_ext.Device(2, isa), slice_experts(weights, worker, workers)
            stacks = [load_slice(NativeWeights(device), part, from_file=False).layer for part in parts]
            while not channel.flags()[3][worker, 0]:
                channel.serve(device, worker, {0: stacks})

        list(threads.map(serve, range(workers)))
        return channel.sums[..., : x.shape[1]].copy()


@pytest.mark.parametrize("workers", [2, 3, 4])
def test_biased_and_clamped_slices_add_up_to_the_layer_whatever_the_batch(workers):
    """The inner dimension is two blocks and a quarter, so the slices are never even."""
    shapes = [(72, 40), (72, 40), (40, 72)]
    matrices = (from_array(normal(5, *shape, seed=seed) / 6) for seed, shape in enumerate(shapes))
    biases = GatedBiases(*(from_array(normal(5, rows, seed=3 + seed)) for seed, (rows, _) in enumerate(shapes)))
    weights = GatedWeights(*matrices, biases, Clamp(1.0, 1.702))
    x, isa = normal(90, 40), cpp_ext.instruction_sets()[0]
    logits, rule = normal(90, 5), RoutingRule(active=3, normalise=True)
    expected = Reference(lambda ops, x, logits: ops.feed_forward(x, weights, ops.route(logits, rule, None)))(x, logits)

    chosen = np.argsort(-logits)[:, :3]
    shares = np.exp(np.take_along_axis(logits, chosen, 1))
    shares /= shares.sum(1, keepdims=True)
    sums = compute_in_workers(weights, workers, x, chosen, shares, isa)
    np.testing.assert_allclose(sums.sum(0), expected, rtol=0, atol=1e-5)
    alone = compute_in_workers(weights, workers, x[:1], chosen[:1], shares[:1], isa)
    assert np.array_equal(alone, sums[:, :1])
