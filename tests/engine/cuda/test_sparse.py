"""Sparse attention, indexers and compressors, in torch and Triton, against the reference."""

from dataclasses import replace

import pytest
import torch

from engine.backends.cuda.attention import LayerCache
from engine.backends.cuda.self_check import sparse_check
from engine.backends.cuda.self_check.comparison import random_rows
from engine.backends.cuda.self_check.shapes import Compression, Selection, SparseAttention
from engine.backends.cuda.sparse import CacheView, SparseGroup, SparseMetadata, TorchSparse, indexer_kernels
from engine.backends.cuda.sparse.triton_sparse import TritonSparse
from engine.backends.interface import Chunk
from ktcore.description import Compressor, Indexer, KvSpec
from tests.engine.cuda.test_attention import ERRORS, Operators

TOKENS = Indexer(3, 12, 9, 1e-6)
INDEXERS = {
    "tokens": TOKENS,
    "compressed entries": replace(TOKENS, compressor=Compressor(4, 12, overlaps=True)),
    "pooled spans and a tail": replace(
        TOKENS, compressor=Compressor(3, 12), span=3, selects_tail=True, weighs_heads=False
    ),
    "blocks for each head": replace(TOKENS, heads=2, top_k=4, span=5, local_blocks=2, weighs_heads=False),
}
COMPRESSORS = {
    "gated": Compressor(6, 20),
    "overlapping": Compressor(4, 20, overlaps=True),
    "mean": Compressor(4, 20, is_gated=False),
}
WINDOW = KvSpec(1, 24, 24, latent=True, window=21, is_sparse=True)
# The sources, the query heads, and whether there are sinks.
ATTENTIONS = {
    "mla": ([(KvSpec(1, 40, 32, latent=True, is_sparse=True), replace(TOKENS, top_k=70))], 3, False),
    "gqa with a list for each head": (
        [(KvSpec(2, 24, 24, is_sparse=True), INDEXERS["blocks for each head"])],
        6,
        False,
    ),
    "gqa with one list": ([(KvSpec(2, 24, 24, is_sparse=True), TOKENS)], 2, False),
    "a window alone": ([(WINDOW, None)], 20, True),
    "a window and picks": ([(WINDOW, None), (replace(WINDOW, window=None, tokens_per_entry=4), TOKENS)], 3, True),
    "a window and all entries": ([(WINDOW, None), (replace(WINDOW, window=None, tokens_per_entry=32), None)], 3, True),
}

# Their scratch is so small that rows and keys both take several blocks.
both_libraries = pytest.mark.parametrize(
    "kernel", [TorchSparse(1 << 11), TritonSparse(64 << 10, 4, 1 << 9)], ids=["torch", "triton"]
)


@both_libraries
@pytest.mark.parametrize("indexer", INDEXERS.values(), ids=INDEXERS)
def test_an_indexer_picks_the_same_entries_despite_ties_and_stale_nan(device, kernel, indexer):
    for actual, expected in sparse_check.selection_results(kernel, Selection(indexer.caches, indexer), device):
        assert actual.dtype == torch.int32 and actual.tolist() == expected.tolist()


@both_libraries
@pytest.mark.parametrize("compressor", COMPRESSORS.values(), ids=COMPRESSORS)
def test_a_compressor_pools_each_group_at_its_last_token(device, kernel, compressor):
    spec, pooled = compressor.open_groups("attn"), []
    groups = replace(WINDOW, window=None, tokens_per_entry=compressor.ratio), spec
    for actual, expected in sparse_check.compression_results(kernel, Compression(groups, spec, compressor), device):
        torch.testing.assert_close(actual.cpu(), expected)
        pooled.append(int(expected.any(1).sum()))
    assert pooled == [1, 1, 0]


@both_libraries
@pytest.mark.parametrize(("sources", "heads", "has_sinks"), ATTENTIONS.values(), ids=ATTENTIONS)
def test_attention_has_one_softmax_over_its_sources(device, kernel, sources, heads, has_sinks, kv_dtype="f16"):
    shape = SparseAttention(tuple(spec for spec, _ in sources), tuple(sources), heads, 0.2, has_sinks)
    for actual, expected in sparse_check.attention_results(kernel, shape, device, kv_dtype):
        error = ERRORS[torch.float32 if isinstance(kernel, TorchSparse) else torch.float16]
        torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=error * float(expected.abs().max()))


@both_libraries
@pytest.mark.parametrize("name", ["gqa with one list", "a window and picks"])
def test_attention_reads_an_int8_cache(monkeypatch, device, kernel, name):
    monkeypatch.setattr(sparse_check, "_BEYOND_BUDGET", 8)  # the interpreter is slow to quantise a history
    test_attention_has_one_softmax_over_its_sources(device, kernel, *ATTENTIONS[name], "int8")


@pytest.mark.parametrize(
    "scores",
    [
        random_rows(1, 300)[0],
        -1 - torch.randint(40, (300,), generator=torch.Generator().manual_seed(0)) * 2.0**-23,
        torch.tensor([-0.0, 0.0, -torch.inf, 0.0, -1.0] * 58 + [torch.inf] * 10),
    ],
    ids=["any", "apart only in the last byte", "zeros and infinities"],
)
def test_the_top_k_kernel_agrees_with_a_stable_sort(device, scores):
    picks, last = torch.empty(70, dtype=torch.int32, device=device), torch.tensor([299], dtype=torch.int32)
    indexer_kernels.pick_best[1, 1](picks, scores.to(device), 300, 0, last.to(device), 1, 70, 1, 128)
    assert picks.tolist() == sorted(sorted(range(300), key=lambda at: -float(scores[at]))[:70])


def view_of(spec, chunk, device):
    pages = len(chunk.tables[0])
    group = SparseGroup.of(spec, [spec], pages)
    cache = LayerCache(spec, pages, device, entries=group.entries_per_page)
    return CacheView(SparseMetadata.for_step(group, [chunk], device), cache)


@both_libraries
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_scores_that_are_nan_still_pick_entries_that_exist(device, kernel):
    view = view_of(TOKENS.cache, Chunk([0, 0], 20, [[0, 1]]), device)
    queries, weights = (torch.full((2, width), torch.nan, device=device) for width in (36, 3))
    for position, (entries,) in enumerate(kernel.select(view, TOKENS, queries, weights).tolist(), 20):
        assert len(set(entries) & set(range(position + 1))) == TOKENS.top_k


def test_torch_scratch_is_bounded_on_a_long_context_and_attention_costs_no_more_there():
    meta, rows, indexer = torch.device("meta"), 32, Indexer(64, 128, 2048, 1e-6)
    spec, calls = KvSpec(1, 576, 512, latent=True, is_sparse=True), []
    for pages in (256, 8192):
        chunk = Chunk([0] * rows, 16 * pages - rows, [range(pages)])
        keys, entries = view_of(indexer.cache, chunk, meta), view_of(spec, chunk, meta)
        index_queries, weights, queries = (torch.empty(rows, width, device=meta) for width in (64 * 128, 64, 128 * 576))
        with Operators() as selecting:
            selection = TorchSparse().select(keys, indexer, index_queries, weights)
        with Operators() as attending:
            TorchSparse().attend_sparse([entries._replace(selection=selection)], queries, 0.1, None)
        assert max(selecting.most_new_values, attending.most_new_values) <= 1 << 23
        calls.append(attending.calls)
    assert calls[0] == calls[1]


@pytest.mark.parametrize(
    ("chunk", "message"),
    [
        (Chunk([1, 2, 3], 0, [[0]]), "does not fit"),
        (Chunk([1], 32, [[0, 1, 2]]), "does not fit"),
        (Chunk([1], 16, [[0]]), "too few pages"),
    ],
)
def test_a_bucket_refuses_a_step_that_it_cannot_hold(chunk, message):
    bucket = SparseMetadata.for_bucket(SparseGroup.of(WINDOW, [WINDOW], 4), 2, 32, torch.device("cpu"))
    with pytest.raises(ValueError, match=message):
        bucket.fill([chunk])
