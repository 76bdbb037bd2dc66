"""--expand-mla, against the reference backend's absorbed form."""

import numpy as np
import pytest

from engine.model.operations import LatentWeights
from engine.weights.expansion import longest_absorbed_chunk
from engine.weights.tensor import from_array, stack
from ktcore.description import KvSpec
from tests.cpp_ext.harness import Native, Reference, every_instruction_set, normal, with_caches
from tests.cpp_ext.test_attention import (
    assert_no_larger,
    chunk_over,
    float16_error,
    scattered_pages,
    with_round_peaks,
)

HEADS, LATENT, ROPE, CONTENT, VALUE = 3, 64, 8, 32, 40
SPEC = KvSpec(1, LATENT + ROPE, LATENT, latent=True)
SHORT, LONG = 20, 500


def mla(format):
    shapes = (LATENT, CONTENT), (VALUE, LATENT)
    weights = LatentWeights(
        *(stack([from_array(normal(*shape, seed=head) / 8, format) for head in range(HEADS)]) for shape in shapes)
    )
    assert SHORT < longest_absorbed_chunk(*weights) < LONG - 300

    def operation(ops, queries, keys):
        ops.write_cache(0, SPEC, keys, keys)
        return ops.attend_latent(0, SPEC, queries, 0.2, weights)

    return with_caches([SPEC], operation)


def two_steps(run, queries, keys):
    """A long chunk, and then a short one of another request before the rest of the first."""
    ours, theirs = scattered_pages()
    first = run(queries[:300], keys[:300], chunks=[chunk_over(SPEC, 0, 300, ours)])
    chunks = [chunk_over(SPEC, 0, SHORT, theirs), chunk_over(SPEC, 300, LONG, ours)]
    return np.concatenate([first, run(queries[300:], keys[300:], chunks=chunks)])


def inputs():
    keys = with_round_peaks(normal(SHORT + LONG, LATENT + ROPE, seed=9), 1)
    return [normal(SHORT + LONG, HEADS * (CONTENT + ROPE), seed=8), keys]


@pytest.mark.parametrize("kv_dtype", ["f16", "int16", "int8"])
def test_only_long_chunks_are_expanded_and_as_exactly_as_float16(kv_dtype):
    """It rounds twice: the latents in the cache, and then the keys and values that they expand to."""
    operation, (queries, keys) = mla("F32"), inputs()
    got, absorbed = (
        two_steps(Native("portable", operation, kv_dtype=kv_dtype, expands_mla=expands), queries, keys)
        for expands in (True, False)
    )
    assert np.flatnonzero((got == absorbed).all(axis=1)).tolist() == list(range(300, 300 + SHORT))
    expected = two_steps(Reference(operation, kv_dtype), queries, keys)
    assert_no_larger(got - expected, 2 * float16_error(operation, inputs()))


@every_instruction_set
def test_quantised_weights_cost_it_little_more_than_they_cost_the_absorbed_form(isa):
    """That form rounds two inputs to int8. This one rounds the keys' weights, and one input that it reads twice."""
    operation = mla("Q8_0")
    expected = two_steps(Reference(operation), *inputs())
    expanded, absorbed = (
        np.linalg.norm(
            two_steps(Native(isa, operation, 3, kv_dtype="int16", expands_mla=expands), *inputs()) - expected
        )
        for expands in (True, False)
    )
    assert expanded < 1.5 * absorbed
