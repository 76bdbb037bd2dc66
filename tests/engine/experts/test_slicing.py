import numpy as np
import pytest

import cpp_ext
from engine.experts.slicing import slice_experts
from engine.weights.formats import row_bytes
from engine.weights.gated import GatedBiases, GatedWeights
from engine.weights.native import NativeWeights
from engine.weights.tensor import Tensor, from_array
from ktcore.description import Clamp, RoutingRule
from tests.cpp_ext.harness import Native, Reference, normal

HIDDEN = 256


def random_bytes(format, count, rows, columns, seed):
    content = np.random.default_rng(seed).integers(0, 256, (count, rows, row_bytes(format, columns)), np.uint8)
    return Tensor(format, count, rows, columns, content.__getitem__)


def experts(format, count, inner):
    shapes = [(inner, HIDDEN), (inner, HIDDEN), (HIDDEN, inner)]
    return GatedWeights(*(random_bytes(format, count, *shape, seed) for seed, shape in enumerate(shapes)))


def content(tensor):
    return np.stack([tensor.read(index) for index in range(tensor.count)])


def assert_joins_to(weights, slices, axes):
    for index, (whole, axis) in enumerate(zip(weights, axes, strict=True)):
        parts = [list(part.weights)[index] for part in slices]
        assert np.array_equal(np.concatenate([content(part) for part in parts], axis), content(whole))
        assert sum(part.nbytes for part in parts) == whole.nbytes


@pytest.mark.parametrize(
    ("format", "inner", "widths"),
    [
        ("Q4_K", 512, [512]),
        ("Q4_K", 1024, [512, 512]),
        ("Q4_K", 1280, [256, 512, 512]),
        ("Q8_0", 96, [32, 32, 32]),
        ("F16", 160, [64, 96]),
        ("F32", 72, [32, 32, 8]),
    ],
)
def test_every_worker_has_whole_blocks_of_every_expert(format, inner, widths):
    weights = experts(format, 3, inner)
    slices = [slice_experts(weights, worker, len(widths)) for worker in range(len(widths))]
    assert [(part.first_expert, part.weights.down.columns) for part in slices] == [(0, width) for width in widths]
    assert_joins_to(weights, slices, axes=(1, 1, 2))


@pytest.mark.parametrize(
    ("count", "first_experts"), [(8, [0, 2, 5]), (3, [0, 1, 2]), (2, [None, None, 0, None, 1]), (1, [None, None, 0])]
)
def test_with_fewer_blocks_than_workers_each_has_whole_experts_or_nothing(count, first_experts):
    weights = experts("Q4_K", count, 512)
    slices = [slice_experts(weights, worker, len(first_experts)) for worker in range(len(first_experts))]
    assert [part and part.first_expert for part in slices] == first_experts
    assert_joins_to(weights, [part for part in slices if part], axes=(0, 0, 0))


@pytest.mark.parametrize("workers", [2, 3, 4])
def test_biased_and_clamped_slices_add_up_to_the_layer(workers):
    """The inner dimension is three blocks, so four workers take whole experts."""
    shapes = [(72, 40), (72, 40), (40, 72)]
    matrices = (from_array(normal(5, *shape, seed=seed) / 6) for seed, shape in enumerate(shapes))
    biases = GatedBiases(*(from_array(normal(5, rows, seed=3 + seed)) for seed, (rows, _) in enumerate(shapes)))
    weights = GatedWeights(*matrices, biases, Clamp(1.0, 1.702))
    x, logits, rule = normal(9, 40), normal(9, 5), RoutingRule(active=3)

    def output_of(part):
        def operation(ops, x, logits):
            device = cpp_ext.Device(1, "portable")
            layer, out = NativeWeights(device).expert_layer(*part[:2], from_file=False), ops.new_buffer(x.width)
            experts, shares = ops.route(logits, rule, None)
            ops.program.experts(layer, x.array, (experts.array.view(np.int32), shares.array), out.array)
            return out

        return Native("portable", operation)(x, logits)

    expected = Reference(lambda ops, x, logits: ops.feed_forward(x, weights, ops.route(logits, rule, None)))(x, logits)
    total = sum(output_of(slice_experts(weights, worker, workers)) for worker in range(workers))
    np.testing.assert_allclose(total, expected, rtol=0, atol=1e-5)
