"""Norms, rotations, routing and sums, against the reference backend."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from engine.backends.cuda.rowwise.torch_rowwise import TorchRowwise
from engine.backends.cuda.rowwise.triton_rowwise import TritonRowwise
from engine.backends.interface import Chunk
from engine.backends.reference.operations import ReferenceOperations
from engine.weights.tensor import from_array
from ktcore.description import HyperConnections, Rope, RoutingRule
from tests.engine.cuda.matmul.oracle import normal

pytestmark = pytest.mark.parametrize("rowwise", [TorchRowwise(), TritonRowwise()], ids=["torch", "triton"])
every_type = pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)

RULES = {
    "softmax": (24, RoutingRule(4)),
    "normalised": (24, RoutingRule(3, normalise=True, scale=2.5)),
    "best of group": (24, RoutingRule(4, groups=4, active_groups=2)),
    "biased groups": (30, RoutingRule(5, "sigmoid", True, 2.5, True, groups=6, active_groups=3, group_voters=2)),
    "roots of softplus": (24, RoutingRule(6, "sqrt_softplus", True, 1.5, True)),
    "gate of a shared expert": (1, RoutingRule(1, "sigmoid")),
}
every_rule = pytest.mark.parametrize(("experts", "rule"), RULES.values(), ids=RULES)


def bias_for(rule, experts, device):
    return (normal(experts, seed=2) / 4 - 1).to(device) if rule.has_bias else None


@every_type
@pytest.mark.parametrize(("size", "head_size"), [(150, None), (100, None), (50, 50), (37, 75)])
def test_rms_norm(device, rowwise, dtype, size, head_size):
    weight, x = normal(size), (300 * normal(13, 150, seed=1)).to(dtype)  # whose squares overflow float16
    expected = ReferenceOperations().rms_norm(x.float(), from_array(weight.numpy()), 900.0, head_size)
    assert_close(rowwise.rms_norm(x.to(device), weight.to(device), 900.0, head_size).cpu(), expected)


def test_rms_norm_with_a_weight_for_each_head(device, rowwise):
    weight, x = normal(3, 50), normal(13, 150, seed=1)
    expected = ReferenceOperations().rms_norm(x, from_array(weight.numpy()), 1e-6, 50)
    assert_close(rowwise.rms_norm(x.to(device), weight.to(device), 1e-6, 50).cpu(), expected)


@every_type
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("head_size", "offset"), [(12, 0), (24, 0), (600, 581)])
def test_rope(device, rowwise, dtype, interleaved, head_size, offset):
    rope = Rope(tuple(np.geomspace(1, 1e-4, 6, dtype=np.float32).tolist()), 1.2, interleaved, lag=offset % 4)
    x, reference = normal(3, 3 * head_size).to(dtype), ReferenceOperations()
    reference.begin_step([Chunk([0], 3, []), Chunk([0, 0], 160_000, [])], [])
    positions = torch.tensor([3, 160_000, 160_001], dtype=torch.int32, device=device)
    frequencies = torch.tensor(rope.frequencies, device=device)
    actual = rowwise.rope(x.to(device), positions, frequencies, rope, head_size, offset)
    assert_close(actual.cpu(), reference.rope(x.float(), rope, head_size, offset))


@every_type
@every_rule
def test_routing(device, rowwise, dtype, experts, rule):
    logits = (normal(11, experts).argsort() / 8 - 1).to(dtype)  # no two are equal, even in float16
    bias = bias_for(rule, experts, device)
    expected = ReferenceOperations().route(
        logits.float(), rule, bias if bias is None else from_array(bias.cpu().numpy())
    )
    ids, shares = rowwise.route(logits.to(device), rule, bias)
    assert_close((ids.cpu(), shares.cpu()), (expected[0].int(), expected[1]))


@every_rule
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_routing_names_distinct_real_experts_whatever_the_logits(device, rowwise, experts, rule):
    logits = torch.tensor([[value] * experts for value in (0, np.nan, np.inf, -np.inf)], device=device)
    for ids in rowwise.route(logits, rule, bias_for(rule, experts, device))[0].tolist():
        assert len(set(ids) & set(range(experts))) == rule.active


@every_type
@pytest.mark.parametrize("function", ["sigmoid", "silu"])
@pytest.mark.filterwarnings("ignore:overflow encountered in exp")
def test_gate(device, rowwise, dtype, function):
    x, gates = normal(7, 301), (40 * normal(7, 301, seed=1)).to(dtype)
    expected = ReferenceOperations().gate(x, gates.float(), function)
    assert_close(rowwise.gate(x.to(device), gates.to(device), function).cpu(), expected)


@every_type
def test_add(device, rowwise, dtype):
    x, y = 1e6 * normal(7, 301), (1e4 * normal(7, 301, seed=1)).to(dtype)
    assert_close(rowwise.add(x.to(device), y.to(device), 0.5).cpu(), x + 0.5 * y.float())


@pytest.mark.parametrize("offset", [0, -20], ids=["usual logits", "very low logits"])
def test_hashed_experts_are_weighed_by_their_scores_and_scales(device, rowwise, offset):
    rule = RoutingRule(3, "sqrt_softplus", True, 1.5, is_hashed=True, has_expert_scales=True)
    logits, scales = 3 * normal(11, 24) + offset, normal(24, seed=1).exp()
    hashed = normal(11, 24, seed=2).topk(3).indices.float()
    expected = ReferenceOperations().route(logits, rule, None, from_array(scales.numpy()), hashed)
    ids, shares = rowwise.route(logits.to(device), rule, None, scales.to(device), hashed.to(device))
    assert_close((ids.cpu(), shares.cpu()), (hashed.int(), expected[1]))


@pytest.mark.parametrize("given", range(4), ids=["x", "weights", "streams", "mixing"])
def test_streams_are_spread_and_merged(device, rowwise, given):
    x, reference = normal(2, 600), ReferenceOperations()
    others = [normal(2, width, seed=width) if at < given else None for at, width in enumerate((3, 1800, 9))]
    moved = [rows if rows is None else rows.to(device) for rows in others]
    streams, expected = rowwise.spread(x.to(device), 3, *moved), reference.spread(x, 3, *others)
    assert_close(streams.cpu(), expected)
    assert_close(rowwise.merge_streams(streams, 3, moved[0]).cpu(), reference.merge_streams(expected, 3, others[0]))


@pytest.mark.parametrize(("streams", "iterations", "width"), [(4, 20, 24), (3, 2, 15), (3, 2, 3)])
def test_stream_weights(device, rowwise, streams, iterations, width):
    rule, logits = HyperConnections(streams, iterations, 1e-3, True), 3 * normal(3, width)
    vectors = normal(1 if width == streams else 3, seed=1), normal(width, seed=2)
    expected = ReferenceOperations().stream_weights(logits, rule, *(from_array(each.numpy()) for each in vectors))
    actual = rowwise.stream_weights(logits.to(device), rule, *(each.to(device) for each in vectors))
    assert_close([each.cpu() for each in actual], expected)


def test_a_step_may_want_no_rows(device, rowwise):
    x = torch.empty(0, 24, device=device)
    assert rowwise.rms_norm(x, torch.ones(24, device=device), 1e-6).shape == rowwise.add(x, x, 1.0).shape == x.shape
    assert rowwise.route(x, RULES["best of group"][1], None)[0].shape == (0, 4)
