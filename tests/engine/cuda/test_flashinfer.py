"""Our calls go through the installed FlashInfer's own Python, so a misspelt or deprecated argument fails here.

Without a card only its compiled modules are replaced, by attention as its documents define it, computed from whatever
tables and tensors reach them.
"""

import contextlib
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from engine.backends.cuda.attention import AttentionMetadata, Heads
from engine.backends.cuda.self_check.attention_check import AttentionTrial, check_attention
from engine.backends.cuda.self_check.comparison import compare
from engine.backends.interface import Chunk
from engine.placement.capacity import PAGE_SIZE
from ktcore.description import KvSpec

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:.*(MLA|Batch).*:DeprecationWarning")]

CPU = torch.device("cpu")
GQA = Heads(KvSpec(2, 64, 64), 6, 0.2)
MLA = Heads(KvSpec(1, 576, 512, latent=True), 16, 0.135)
RTX_4090 = SimpleNamespace(
    major=8,
    minor=9,
    multi_processor_count=128,
    shared_memory_per_multiprocessor=100 << 10,
    shared_memory_per_block_optin=99 << 10,
)

both_kinds = pytest.mark.parametrize("heads", [GQA, MLA], ids=["grouped", "latent"])


def documented_attention(out, queries, keys, values, row_starts, page_starts, pages, lengths, is_causal, scale):
    """Caches are [page, slot, head, value]. The causal mask is aligned with the end of the context."""
    assert {queries.dtype, keys.dtype, values.dtype, out.dtype} == {torch.float16}
    assert {table.dtype for table in (row_starts, page_starts, pages)} == {torch.int32}
    assert (row_starts[0], row_starts[-1]) == (0, len(queries))
    for chunk, length in enumerate(lengths.tolist()):
        rows, own = slice(*row_starts[chunk : chunk + 2]), pages[page_starts[chunk] : page_starts[chunk + 1]]
        assert len(own) == -(-length // PAGE_SIZE)
        query, key, value = queries[rows], *(cache[own].flatten(0, 1)[:length] for cache in (keys, values))
        is_seen = torch.ones(len(query), length, dtype=torch.bool).tril(length - len(query) if is_causal else length)
        by_head = (tensor.float().transpose(0, 1) for tensor in (query, key, value))
        result = torch.nn.functional.scaled_dot_product_attention(*by_head, is_seen, scale=scale, enable_gqa=True)
        out[rows] = result.transpose(0, 1)


class CompiledModules:
    """Like the real ones, a plan lives in the integer workspace. `replay` repeats a launch, as a graph does."""

    def __init__(self):
        self._plans, self.launches = {}, []

    def plan(self, floats, integers, pinned, row_starts, page_starts, lengths, *sizes):
        self._plans[integers.data_ptr()] = row_starts.clone(), page_starts.clone(), lengths.clone()
        return []

    def paged_run(
        self, floats, integers, plan, queries, keys, values, row_starts, page_starts, pages, last, out, *rest
    ):
        _, mask_mode, layout, *_, scale = rest[:13]
        assert layout == 0  # NHD

        def launch():
            lengths = (page_starts.diff() - 1) * PAGE_SIZE + last
            assert torch.equal(lengths, self._plans[integers.data_ptr()][2])
            tables = row_starts, page_starts, pages, lengths
            documented_attention(out, queries, keys, values, *tables, mask_mode == 1, scale)

        self._launch(launch, out)

    def run(self, floats, integers, plan, content, rotated, latents, rotated_keys, pages, out, _, mask_mode, *rest):
        assert rest[:2] == (content.shape[1], PAGE_SIZE)

        def launch():
            row_starts, page_starts, lengths = self._plans[integers.data_ptr()]
            queries, keys = torch.cat([content, rotated], -1), torch.cat([latents, rotated_keys], -1)
            tables = row_starts, page_starts, pages, lengths
            documented_attention(out, queries, keys[:, :, None], latents[:, :, None], *tables, mask_mode == 1, rest[2])

        self._launch(launch, out)

    def _launch(self, launch, out):
        self.launches.append((launch, out))
        launch()

    def replay(self, index):
        launch, out = self.launches[index]
        launch()
        return out.flatten(1).clone()


@pytest.fixture
def modules(monkeypatch):
    from flashinfer import decode, prefill
    from flashinfer.mla._batch_mla._backends import _fa_common, fa2_backend

    modules, empty = CompiledModules(), torch.empty
    for owner in (decode, prefill):
        monkeypatch.setattr(owner, "get_batch_prefill_module", lambda *_, **__: modules)
    monkeypatch.setattr(fa2_backend, "get_batch_mla_module", lambda *_: modules)
    for owner in (decode, prefill, _fa_common):
        monkeypatch.setattr(owner, "get_compute_capability", lambda _: (RTX_4090.major, RTX_4090.minor))
    monkeypatch.setattr(torch, "empty", lambda *size, pin_memory=False, **options: empty(*size, **options))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: RTX_4090)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "Event", mock.Mock())
    monkeypatch.setattr(torch.cuda, "current_stream", mock.Mock())
    return modules


def build(heads, device):
    from engine.backends.cuda.attention.flashinfer_attention import FlashInferAttention

    return FlashInferAttention(heads, device)


@both_kinds
def test_every_kind_of_step_agrees_with_the_reference(request, device, heads):
    if device == CPU:
        request.getfixturevalue("modules")
    check_attention(build(heads, device), heads, device)


def test_a_long_mla_step_is_cut_anywhere_and_still_agrees(request, monkeypatch, device):
    if device == CPU:
        request.getfixturevalue("modules")
    monkeypatch.setattr("engine.backends.cuda.attention.flashinfer_attention._MOST_MLA_HEADS", 8 * MLA.count)
    trial = AttentionTrial(MLA, device, (40, 3, 17, 0), 64)
    chunks = trial.advance((1, 21, 2, 9))
    compare(*trial.step(build(MLA, device), chunks, AttentionMetadata.for_step(chunks, device)))


def test_its_planner_accepts_a_chunk_beyond_its_own_limit(modules):
    tokens = 20_000  # with 128 heads each is a tile, and it has room for 16,384
    metadata = AttentionMetadata.for_step([Chunk([0] * tokens, 0, [range(tokens // PAGE_SIZE)])], CPU)
    build(Heads(MLA.cache, 128, MLA.scale), CPU).plan(metadata)
    assert sum(int(row_starts[-1]) for row_starts, *_ in modules._plans.values()) == tokens


def test_its_planner_does_refuse_the_head_counts_that_we_keep_from_it(modules):
    metadata = AttentionMetadata.for_step([Chunk([0] * 20, 10, [[0, 1]])], CPU)
    with pytest.raises(Exception, match="causal tile boundary"):
        build(Heads(MLA.cache, 20, MLA.scale), CPU).plan(metadata)


@both_kinds
def test_a_captured_launch_follows_later_plans_whatever_ran_between(modules, heads):
    trial, attention = AttentionTrial(heads, CPU, (5, 40), 64), build(heads, CPU)
    bucket, rows = (
        AttentionMetadata.for_bucket(2, 64, trial.pages, CPU),
        torch.ones(2, heads.cache.heads * heads.cache.key_size),
    )
    queries = torch.randn(2, heads.count * heads.cache.key_size, generator=torch.Generator().manual_seed(0))
    attention.plan(bucket)
    attention.store(bucket, trial.cache, rows, rows)
    attention.attend(bucket, trial.cache, queries)

    between = trial.advance((1, 1))
    trial.step(attention, between, AttentionMetadata.for_step(between, CPU))
    chunks = trial.advance((1, 1))
    eager = AttentionMetadata.for_step(chunks, CPU)
    attention.plan(eager)
    attention.store(eager, trial.cache, rows, rows)
    expected = attention.attend(eager, trial.cache, queries)
    bucket.fill(chunks)
    attention.plan(bucket)
    torch.testing.assert_close(modules.replay(0).float(), expected, rtol=0, atol=0)


def test_a_misspelt_option_would_not_be_hidden(modules):
    wrapper = build(GQA, CPU)._decode_wrapper()
    table = [torch.tensor(values, dtype=torch.int32) for values in ([0, 1], [0], [1])]
    with pytest.raises(TypeError, match="sm_scal"):
        wrapper.plan(*table, 6, 2, 64, PAGE_SIZE, sm_scal=0.2)
