"""Norms, rotations, gates and routing, against the reference backend."""

import numpy as np
import pytest

from engine.backends.interface import Chunk
from engine.weights.tensor import from_array
from ktcore.description import Rope, RoutingRule
from tests.cpp_ext.harness import Native, Reference, every_instruction_set, normal

RULES = {
    "softmax": RoutingRule(4),
    "normalised": RoutingRule(3, normalise=True, scale=2.5),
    "best of group": RoutingRule(4, groups=4, active_groups=2),
    "biased groups": RoutingRule(5, "sigmoid", True, 2.5, has_bias=True, groups=6, active_groups=3, group_voters=2),
}


@every_instruction_set
@pytest.mark.parametrize(("size", "head_size"), [(150, None), (50, 50), (37, 75)])
def test_rms_norm(isa, size, head_size):
    weight, x = from_array(normal(size)), normal(40, 150, seed=1)

    def operation(ops, x):
        return ops.rms_norm(x, weight, 0.01, head_size)

    np.testing.assert_allclose(Native(isa, operation)(x), Reference(operation)(x), rtol=1e-6)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("head_size", "offset"), [(12, 0), (24, 0), (20, 8)])
def test_rope(interleaved, head_size, offset):
    rope = Rope(tuple(np.geomspace(1, 1e-4, 6, dtype=np.float32).tolist()), 1.2, interleaved)
    x, chunks = normal(30, 3 * head_size), [Chunk([0] * 10, 0, []), Chunk([0] * 20, 160_000, [])]

    def operation(ops, x):
        return ops.rope(x, rope, head_size, offset)

    got, expected = Native("portable", operation)(x, chunks=chunks), Reference(operation)(x, chunks=chunks)
    np.testing.assert_allclose(got, expected, rtol=0, atol=1e-6)


@every_instruction_set
@pytest.mark.parametrize("function", ["sigmoid", "silu"])
@pytest.mark.parametrize("width", [3, 75])
def test_gate(isa, function, width):
    x, gates = normal(20, width), 5 * normal(20, width, seed=1)
    gates[0, :3] = -1e4, 1e4, np.nan

    def operation(ops, x, gates):
        return ops.gate(x, gates, function)

    np.testing.assert_allclose(Native(isa, operation)(x, gates), Reference(operation)(x, gates), rtol=1e-6, atol=1e-30)


def routed(rule, part):
    bias = from_array(normal(24, seed=2) / 4 - 1) if rule.has_bias else None
    return lambda ops, logits: ops.route(logits, rule, bias)[part]


@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
def test_routing(rule):
    logits = normal(200, 24)
    assert np.array_equal(
        Native("portable", routed(rule, 0))(logits).view(np.int32), Reference(routed(rule, 0))(logits)
    )
    np.testing.assert_allclose(
        Native("portable", routed(rule, 1))(logits), Reference(routed(rule, 1))(logits), rtol=1e-6
    )


@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
def test_routing_names_distinct_real_experts_whatever_the_logits(rule):
    logits = np.float32([[value] * 24 for value in (0, np.nan, np.inf, -np.inf)])
    for experts in Native("portable", routed(rule, 0))(logits).view(np.int32):
        assert len(set(experts) & set(range(24))) == rule.active
