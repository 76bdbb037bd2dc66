"""Indexers, compressors and attention over a list of entries, against the reference backend."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

import cpp_ext
from engine.backends.interface import Chunk
from engine.model.operations import Source
from engine.weights.tensor import from_array
from ktcore.description import Compressor, Indexer, KvSpec
from tests.cpp_ext.harness import PAGES, Native, Reference, every_instruction_set, normal, with_caches
from tests.cpp_ext.test_attention import assert_no_larger, float16_error, scattered_pages, with_round_peaks

LENGTH = 590
INDEXERS = {
    "tokens": Indexer(7, 20, 300, 1e-6),
    "groups and a tail": Indexer(
        2, 8, 70, 1e-6, None, 0, Compressor(4, 8), weighs_heads=False, span=4, selects_tail=True
    ),
    "compressed entries": Indexer(3, 24, 9, 1e-6, compressor=Compressor(2, 24)),
    "blocks": Indexer(2, 16, 5, 1e-6, weighs_heads=False, span=24, local_blocks=2),
}
_LATENT = KvSpec(1, 64, 64, latent=True, is_sparse=True)
# The indexer, the caches of which it picks from the last, and the query heads.
ATTENTIONS = {
    "mla": ("tokens", [KvSpec(1, 72, 40, latent=True, is_sparse=True)], 14),
    "gqa": ("groups and a tail", [KvSpec(2, 22, 22, is_sparse=True)], 6),
    "a list for each head": ("blocks", [KvSpec(2, 32, 32, is_sparse=True)], 4),
    "window and picks": ("compressed entries", [replace(_LATENT, window=9), replace(_LATENT, tokens_per_entry=2)], 3),
    "window and all": (None, [replace(_LATENT, window=250), replace(_LATENT, tokens_per_entry=32)], 130),
}
every_attention = pytest.mark.parametrize("name", ATTENTIONS)


def chunk_over(operation, start, stop, pages=None):
    return Chunk([0] * (stop - start), start, [pages or list(range(PAGES))] * len(operation.specs))


def small_integers(width, seed):
    """Their scores are exact in any order of summing, and often tie."""
    return np.random.default_rng(seed).integers(-2, 3, (LENGTH, width)).astype(np.float32)


def indexer_inputs(indexer, seed=0):
    widths = indexer.heads * indexer.head_size, indexer.head_size, indexer.heads
    return [small_integers(width, seed + index) for index, width in enumerate(widths)]


def select(indexer, ops, queries, keys, head_weights):
    ops.write_cache(0, indexer.cache, keys, keys)
    return ops.select(0, indexer, queries, head_weights if indexer.weighs_heads else None)


def attention_and_inputs(name, seed=0):
    picker, specs, heads = ATTENTIONS[name]
    indexer, shape, sinks = INDEXERS.get(picker), specs[0], from_array(2 + normal(heads))

    def operation(ops, queries, keys, values, *for_indexer):
        for spec in specs:
            ops.write_cache(0, spec, keys, values)
        sources = [*map(Source, specs[:-1]), Source(specs[-1], select(indexer, ops, *for_indexer) if indexer else None)]
        return ops.attend_sparse(0, sources, queries, shape.key_size**-0.5, sinks if len(specs) > 1 else None)

    widths = heads * shape.key_size, shape.heads * shape.key_size, shape.heads * shape.value_size
    queries, *stored = (normal(LENGTH, width, seed=seed + index) for index, width in enumerate(widths))
    stored = [with_round_peaks(part, shape.heads).astype(np.float16).astype(np.float32) for part in stored]
    inputs = [queries, *stored, *(indexer_inputs(indexer, seed) if indexer else ())]
    return with_caches([*specs, *([indexer.cache] if indexer else ())], operation), inputs


@pytest.mark.parametrize("indexer", INDEXERS.values(), ids=INDEXERS)
def test_an_indexer_picks_what_the_reference_does_ties_included(indexer):
    operation = with_caches([indexer.cache], lambda *arguments: select(indexer, *arguments))
    expected = Reference(operation)(*indexer_inputs(indexer)).reshape(LENGTH, -1)
    for isa in cpp_ext.instruction_sets():
        assert np.array_equal(Native(isa, operation)(*indexer_inputs(indexer)).view(np.int32), expected), isa


def test_an_indexer_names_distinct_visible_entries_whatever_the_scores():
    indexer = INDEXERS["tokens"]
    operation = with_caches([indexer.cache], lambda *arguments: select(indexer, *arguments))
    queries, keys, weights = indexer_inputs(indexer)
    keys[::3], weights[::2], weights[1::4] = np.nan, np.inf, -np.nan
    for position, picks in enumerate(Native("portable", operation)(queries, keys, weights).view(np.int32)):
        assert len(set(picks) & set(range(position + 1))) == min(position + 1, indexer.top_k)


@pytest.mark.parametrize("spoiled", [0, 2], ids=["queries", "weights"])
def test_an_indexer_reports_the_chunk_that_brings_a_nan(spoiled):
    indexer = INDEXERS["tokens"]
    operation = with_caches([indexer.cache], lambda *arguments: select(indexer, *arguments))
    inputs = [part[:4] for part in indexer_inputs(indexer)]
    inputs[spoiled][3, 1] = np.nan
    chunks = [chunk_over(operation, 0, 2, pages) for pages in scattered_pages()]
    native, reference = Native("portable", operation), Reference(operation)
    native(*inputs, chunks=chunks), reference(*inputs, chunks=chunks)
    assert native.recorder.program.finite_chunks() == reference.operations.finite_chunks == [True, False]


def test_scores_that_overflow_one_wave_s_scratch_give_the_same_picks():
    """The pages repeat, to save filling them."""
    indexer = Indexer(2, 8, 40, 1e-6)
    operation = with_caches([indexer.cache], lambda *arguments: select(indexer, *arguments))
    inputs, native = indexer_inputs(indexer), Native("portable", operation)
    native(*inputs)
    start, pages = 32_000, [*range(36)] * 55 + [*range(36, 16, -1)] + [*range(40, 80)]
    whole = native(*inputs, chunks=[chunk_over(operation, start, start + LENGTH, pages)])
    for row in (0, 300, LENGTH - 1):
        chunks = [chunk_over(operation, start + row, start + row + 1, pages)]
        alone = native(*(part[row : row + 1] for part in inputs), chunks=chunks)
        assert np.array_equal(alone[0].view(np.int32), whole[row].view(np.int32))


@every_attention
def test_attention_matches_the_reference(name):
    operation, inputs = attention_and_inputs(name)
    chunks = [chunk_over(operation, 0, LENGTH, scattered_pages()[0])]
    expected = Reference(operation)(*inputs, chunks=chunks)
    for isa in cpp_ext.instruction_sets():
        got = Native(isa, operation)(*inputs, chunks=chunks)
        np.testing.assert_allclose(got, expected, rtol=0, atol=5e-5, err_msg=isa)


@every_attention
@pytest.mark.parametrize("kv_dtype", ["int16", "int8"])
def test_integer_arithmetic_is_as_exact_as_float16(name, kv_dtype):
    operation, inputs = attention_and_inputs(name)
    inputs[1:3] = [with_round_peaks(1.01 * part, operation.specs[0].heads) for part in inputs[1:3]]
    chunks = [chunk_over(operation, 0, LENGTH, scattered_pages()[0])]
    expected = Reference(operation, kv_dtype)(*inputs, chunks=chunks)
    yardstick = float16_error(operation, inputs, chunks)
    for isa in cpp_ext.instruction_sets():
        assert_no_larger(Native(isa, operation, kv_dtype=kv_dtype)(*inputs, chunks=chunks) - expected, yardstick)


@every_instruction_set
@every_attention
@pytest.mark.parametrize(("threads", "kv_dtype"), [(1, "f16"), (9, "int16"), (9, "int8")])
def test_chunks_neighbours_and_stale_pages_change_no_bit(isa, name, threads, kv_dtype):
    (operation, ours), (_, theirs) = attention_and_inputs(name), attention_and_inputs(name, seed=5)
    expected = Native(isa, operation, kv_dtype=kv_dtype)(*ours, chunks=[chunk_over(operation, 0, LENGTH)])

    attention, (our_pages, their_pages) = Native(isa, operation, threads, kv_dtype=kv_dtype), scattered_pages()
    attention(*(np.full_like(part, np.nan) for part in ours), chunks=[chunk_over(operation, 0, LENGTH, our_pages)])
    for step, (start, stop) in enumerate(pairwise([0, 1, 2, 17, 255, 256, 257, 310, 511, 514, 589, LENGTH])):
        inputs = [np.concatenate([b[step : step + 1], a[start:stop]]) for a, b in zip(ours, theirs, strict=True)]
        chunks = [chunk_over(operation, step, step + 1, their_pages), chunk_over(operation, start, stop, our_pages)]
        assert np.array_equal(attention(*inputs, chunks=chunks)[1:], expected[start:stop])


@every_instruction_set
def test_attention_reads_only_the_picked_entries(isa):
    """A mask over a dense pass would multiply the NaN by zero, and so spread it."""
    operation, (queries, keys, values, *for_indexer) = attention_and_inputs("mla")
    indexer, chunks = INDEXERS["tokens"], [chunk_over(operation, 0, LENGTH)]
    picks = Native(isa, with_caches([indexer.cache], lambda *arguments: select(indexer, *arguments)))(*for_indexer)
    keys[200] = np.nan
    attention = Native(isa, operation)
    is_spoiled = np.isnan(attention(queries, keys, values, *for_indexer, chunks=chunks)).any(axis=1)
    assert np.array_equal(is_spoiled, (picks.view(np.int32) == 200).any(axis=1)) and not is_spoiled[200:].all()
    assert attention.recorder.program.finite_chunks() == [False]


@every_instruction_set
@pytest.mark.parametrize(
    "compressor", [Compressor(4, 21, overlaps=True), Compressor(128, 32), Compressor(3, 5, is_gated=False)], ids=str
)
def test_a_compressor_matches_the_reference(isa, compressor):
    spec = compressor.open_groups("attn")
    bias = from_array(normal(compressor.ratio, compressor.width)) if compressor.is_gated else None

    def operation(ops, values, gates):
        ops.write_cache(0, spec, values, gates)
        return ops.compress(0, spec, compressor, bias)

    inputs = [(3 * normal(300, compressor.width, seed=seed)).astype(np.float16).astype(np.float32) for seed in (1, 2)]
    operation = with_caches([spec], operation)
    np.testing.assert_allclose(Native(isa, operation)(*inputs), Reference(operation)(*inputs), rtol=0, atol=1e-5)


@pytest.mark.parametrize("kv_dtype", ["f16", "int16", "int8"])
def test_a_page_has_the_size_that_the_plan_counts(kv_dtype):
    operation, inputs = attention_and_inputs("gqa")
    native = Native("portable", operation, kv_dtype=kv_dtype)
    native(*inputs, chunks=[chunk_over(operation, 0, LENGTH)])
    for spec, layers in native.recorder.caches.items():
        entries = cpp_ext.PAGE_SIZE // spec.tokens_per_entry
        assert cpp_ext.Pages([layers[0]]).nbytes == entries * spec.bytes_per_entry(kv_dtype)
