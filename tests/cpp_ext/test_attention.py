"""Paged attention, against the reference backend."""

from itertools import pairwise

import numpy as np
import pytest
import torch

import cpp_ext
from engine.backends.interface import Chunk
from engine.backends.reference.operations import quantise_to_int8
from engine.placement.capacity import PAGE_SIZE
from engine.weights.tensor import from_array
from ktcore.description import KvSpec
from tests.cpp_ext.harness import PAGES, Native, Reference, attention_over, every_instruction_set, normal

LENGTH = 590  # more than two segments
SHAPES = {
    "grouped": (KvSpec(2, 64, 64), 6),
    "odd sizes": (KvSpec(3, 24, 24), 3),
    "mla": (KvSpec(1, 112, 80, latent=True), 50),
    "mla with a long rope part": (KvSpec(1, 40, 16, latent=True), 3),
    "odd key": (KvSpec(1, 21, 48), 9),
    "window": (KvSpec(1, 64, 64, window=128), 8),
    "window of one": (KvSpec(2, 24, 24, window=1), 2),
    "window within a tile of queries": (KvSpec(2, 24, 24, window=3), 2),
    "window over three segments": (KvSpec(1, 40, 24, window=301), 5),
}
every_shape = pytest.mark.parametrize(("shape", "heads"), SHAPES.values(), ids=SHAPES)
every_cache_type = pytest.mark.parametrize("kv_dtype", ["f16", "int16", "int8"])


def sinks_for(shape, heads):
    return from_array(4 + 3 * normal(heads)) if shape.window else None


def chunk_over(shape, start, stop, pages):
    """There is no number at all for the pages that are wholly behind the window."""
    dropped = max(start + 1 - (shape.window or stop), 0) // PAGE_SIZE
    return Chunk([0] * (stop - start), start, [[-(2**30)] * dropped + pages[dropped:]])


def inputs_for(shape, heads, seed=0):
    """Keys and values that float16 holds exactly, so that only float32 rounding is left."""
    widths = heads * shape.key_size, shape.heads * shape.key_size, shape.heads * shape.value_size
    return [
        2 * normal(LENGTH, width, seed=seed + i).astype(np.float16).astype(np.float32) for i, width in enumerate(widths)
    ]


def with_round_peaks(values, heads):
    """Each group's scale becomes a power of two that depends on its token, so dividing by it is exact."""
    values = values.clip(-3.9, 3.9).reshape(len(values), heads, -1)
    values[..., ::32] = 127 * 2.0 ** np.random.default_rng(0).integers(-5, -3, values[..., ::32].shape)
    return values.reshape(len(values), -1)


def scattered_pages():
    return np.random.default_rng(0).permutation(PAGES).reshape(2, -1).tolist()


def float16_error(operation, inputs, chunks=None):
    """What it costs the reference to have its queries, keys and values rounded to float16."""
    halves = [part.astype(np.float16).astype(np.float32) for part in inputs[:3]] + inputs[3:]
    return Reference(operation)(*halves, chunks=chunks) - Reference(operation)(*inputs, chunks=chunks)


def assert_no_larger(error, yardstick):
    assert np.abs(error).max() <= np.abs(yardstick).max() and np.linalg.norm(error) <= np.linalg.norm(yardstick)


@every_shape
def test_matches_the_reference(shape, heads):
    inputs, chunks = inputs_for(shape, heads), [chunk_over(shape, 0, LENGTH, scattered_pages()[0])]
    operation = attention_over(shape, sinks_for(shape, heads))
    expected = Reference(operation)(*inputs, chunks=chunks)
    for isa in cpp_ext.instruction_sets():
        got = Native(isa, operation)(*inputs, chunks=chunks)
        np.testing.assert_allclose(got, expected, rtol=0, atol=5e-5, err_msg=isa)


@every_shape
@pytest.mark.parametrize("kv_dtype", ["int16", "int8"])
def test_integer_arithmetic_is_as_exact_as_float16(shape, heads, kv_dtype):
    """The reference rounds an int8 cache too, so what is left there is the rounding of queries and weights."""
    inputs = [1.01 * part for part in inputs_for(shape, heads)]
    chunks = [chunk_over(shape, 0, LENGTH, scattered_pages()[0])]
    if kv_dtype == "int8":  # free of ties between two codes, which the portable kernels may break otherwise
        inputs[1:] = [with_round_peaks(part, shape.heads) for part in inputs[1:]]
    operation = attention_over(shape, sinks_for(shape, heads))
    expected = Reference(operation, kv_dtype)(*inputs, chunks=chunks)
    yardstick = float16_error(operation, inputs, chunks)
    for isa in cpp_ext.instruction_sets():
        assert_no_larger(Native(isa, operation, kv_dtype=kv_dtype)(*inputs, chunks=chunks) - expected, yardstick)


@every_instruction_set
def test_a_large_rope_part_costs_the_latent_no_precision(isa):
    queries, keys = normal(2, 300, 144)
    keys[:, 128:] *= 1000
    queries[:, 128:] /= 1000
    operation, inputs = attention_over(KvSpec(1, 144, 128, latent=True)), [queries, keys, keys]
    got = Native(isa, operation, kv_dtype="int16")(*inputs)
    assert_no_larger(got - Reference(operation)(*inputs), float16_error(operation, inputs))


@pytest.mark.parametrize("kv_dtype", ["int16", "int8"])
@pytest.mark.parametrize("size", [2, 128, 1024])
@every_instruction_set
def test_the_largest_integer_sums_do_not_overflow(isa, kv_dtype, size):
    """Every code is at its bound with one sign, and the weights are equal. An overflow would prefer the other keys."""
    queries, values = np.full((2, 512, size), 127 / 16, np.float32)
    keys = queries.copy()
    keys[256:] *= -1
    values[256:] = 0
    got = Native(isa, attention_over(KvSpec(1, size, size)), kv_dtype=kv_dtype)(queries, keys, values)
    np.testing.assert_allclose(got, 127 / 16, rtol=2**-10)


@every_shape
@pytest.mark.parametrize(("threads", "kv_dtype"), [(9, "f16"), (1, "int16"), (9, "int16"), (9, "int8")])
@every_instruction_set
def test_chunks_neighbours_and_stale_pages_change_no_bit(isa, shape, heads, threads, kv_dtype):
    """One thread attends by block, and nine by segment."""
    ours, theirs = inputs_for(shape, heads), inputs_for(shape, heads, seed=5)
    operation = attention_over(shape, sinks_for(shape, heads))
    expected = Native(isa, operation, kv_dtype=kv_dtype)(*ours)

    attention = Native(isa, operation, threads, kv_dtype=kv_dtype)
    our_pages, their_pages = scattered_pages()
    attention(*(np.full_like(part, np.nan) for part in ours), chunks=[chunk_over(shape, 0, LENGTH, our_pages)])
    edges = [0, 1, 2, 17, 250, 255, 256, 257, 262, 511, 514, 589, LENGTH]
    for step, (start, stop) in enumerate(pairwise(edges)):
        inputs = [
            np.concatenate([other[step : step + 1], own[start:stop]]) for own, other in zip(ours, theirs, strict=True)
        ]
        got = attention(
            *inputs, chunks=[chunk_over(shape, step, step + 1, their_pages), chunk_over(shape, start, stop, our_pages)]
        )
        assert np.array_equal(got[1:], expected[start:stop])


@every_instruction_set
def test_values_are_rounded_to_float16_and_saturate(isa):
    values = np.float32([[1e-7, 3e-5, 6.1e-5, 0.3, 1 + 2**-11, 1 + 3 * 2**-11, -1234.567, 65504, 1e9, -np.inf] * 2])
    zeros = np.zeros_like(values)
    got = Native(isa, attention_over(KvSpec(1, 20, 20)))(zeros, zeros, values)
    assert np.array_equal(got, values.clip(-65504, 65504).astype(np.float16))


@pytest.mark.parametrize("size", [1e-9, 1e-4, 1, 3e4, 1e9])
@every_instruction_set
def test_int8_values_are_within_half_a_step_and_saturate(isa, size):
    values = size * normal(1, 80)
    values[0, 32:64] = 0
    zeros, attention = np.zeros_like(values), attention_over(KvSpec(1, 80, 80))
    got = Native(isa, attention, kv_dtype="int8")(zeros, zeros, values)
    codes, scales = quantise_to_int8(torch.from_numpy(values))
    np.testing.assert_allclose(got, (codes * scales[..., None]).flatten(-2)[:, :80], rtol=2**-22)
    for group in (np.s_[0, :32], np.s_[0, 32:64], np.s_[0, 64:]):
        expected = values[group].clip(-65504, 65504)
        # Half a code, float16's rounding of the scale and the product, and its smallest step in a scale.
        limit = np.abs(expected).max() * (0.5 / 127 + 2 * 2.0**-11) + 127 * 2.0**-25
        assert np.abs(got[group] - expected).max() <= limit


@every_cache_type
@every_instruction_set
def test_a_nan_reaches_no_earlier_token(isa, kv_dtype):
    """Or a healthy page would be spoiled, and then shared through the prefix cache."""
    queries, keys, values = normal(3, 18, 32)
    keys[16] = values[16] = np.nan
    got = Native(isa, attention_over(KvSpec(1, 32, 32)), kv_dtype=kv_dtype)(queries, keys, values)
    assert np.isfinite(got[:16]).all() and np.isnan(got[16:]).all()


@every_cache_type
@pytest.mark.parametrize("window", [2, 21])
@every_instruction_set
def test_a_nan_reaches_no_token_whose_window_has_left_it(isa, kv_dtype, window):
    queries, keys, values = normal(3, 300, 32)
    keys[250] = values[250] = np.nan
    got = Native(isa, attention_over(KvSpec(1, 32, 32, window=window)), kv_dtype=kv_dtype)(queries, keys, values)
    assert np.flatnonzero(~np.isfinite(got).all(axis=1)).tolist() == list(range(250, 250 + window))


@every_instruction_set
def test_sinks_without_a_window_and_far_from_every_score(isa):
    shape = KvSpec(2, 24, 24)
    operation, inputs = attention_over(shape, from_array(np.float32([-np.inf, -200, 5, 200]))), inputs_for(shape, 4)
    np.testing.assert_allclose(
        Native(isa, operation)(*inputs), Reference(operation)(*inputs), rtol=0, atol=5e-5, equal_nan=False
    )


@every_instruction_set
def test_a_context_split_over_several_waves_gives_the_same_bits(isa):
    """48 wide queries over 200 segments overflow one wave's scratch. The pages repeat, to save filling them."""
    shape = KvSpec(1, 1024, 1024, latent=True)
    results = []
    for threads in (1, 3):
        attention = Native(isa, attention_over(shape), threads, capacity=112)
        keys, queries = normal(112, 1024), normal(112, 48 * 1024, seed=1)
        attention(queries, keys, keys)
        results.append(attention(queries[:1], keys[:1], keys[:1], chunks=[Chunk([0], 51_200, [[*range(7)] * 458])]))
    assert np.array_equal(*results)
