"""Our calls go through the installed FlashInfer's own Python, so a misspelt or deprecated argument fails here.

Without a card only its compiled modules are replaced, by attention as its documents define it, computed from whatever
tables and tensors reach them.
"""

import contextlib
import math
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from engine.backends.cuda.attention import AttentionMetadata, Heads
from engine.backends.cuda.attention.flashinfer_jit import prepare_jit
from engine.backends.cuda.attention.mla import ExpandedMla, MlaShape
from engine.backends.cuda.self_check.attention_check import AttentionTrial, check_attention
from engine.backends.cuda.self_check.comparison import compare
from engine.backends.cuda.self_check.mla_check import MlaTrial, check_expanded_mla
from engine.backends.interface import Chunk
from engine.placement.capacity import PAGE_SIZE
from ktcore.description import KvSpec
from tests.engine.cuda.test_attention import Operators

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:.*(MLA|Batch).*:DeprecationWarning")]

CPU = torch.device("cpu")
GQA = Heads(KvSpec(2, 64, 64), 6, 0.2)
MLA = Heads(KvSpec(1, 576, 512, latent=True), 16, 0.135)
HEADS = {
    "gqa": GQA,
    "mla": MLA,
    "window": Heads(KvSpec(2, 64, 64, window=21), 6, 0.2),
    "window and sinks": Heads(KvSpec(2, 64, 64, window=21), 6, 0.2, has_sinks=True),
}
H100 = SimpleNamespace(
    major=9,
    minor=0,
    multi_processor_count=132,
    shared_memory_per_multiprocessor=228 << 10,
    shared_memory_per_block_optin=227 << 10,
)

every_kind = pytest.mark.parametrize("heads", HEADS.values(), ids=HEADS)
both_backends = pytest.mark.parametrize("backend", ["fa2", "fa3"])


def documented_attention(out, queries, keys, values, is_causal, scale, window_left=-1, sinks=None):
    """For one sequence, as [token, head, value]. The mask is aligned with the last key. Returns the base-2 LSE."""
    assert {queries.dtype, keys.dtype, values.dtype, out.dtype} == {torch.float16}
    keys, values = (rows.float().repeat_interleave(queries.shape[1] // rows.shape[1], 1) for rows in (keys, values))
    ages = torch.arange(len(keys) - len(queries), len(keys))[:, None, None] - torch.arange(len(keys))
    is_hidden = ((ages < 0) & is_causal) | ((ages > window_left) & (window_left >= 0))
    scores = (torch.einsum("thd,shd->ths", queries.float(), keys) * scale).masked_fill(is_hidden, -torch.inf)
    lse = scores.logsumexp(2) if sinks is None else scores.logsumexp(2).logaddexp(sinks)
    out[:] = torch.einsum("ths,shd->thd", (scores - lse[..., None]).exp(), values)
    return lse / math.log(2)


def paged_attention(out, queries, keys, values, row_starts, page_starts, pages, lengths, *options):
    """Caches are [page, slot, head, value]."""
    assert {table.dtype for table in (row_starts, page_starts, pages)} == {torch.int32}
    assert (row_starts[0], row_starts[-1]) == (0, len(queries))
    for chunk, length in enumerate(lengths.tolist()):
        rows, own = slice(*row_starts[chunk : chunk + 2]), pages[page_starts[chunk] : page_starts[chunk + 1]]
        assert len(own) == -(-length // PAGE_SIZE)
        context = (cache[own].flatten(0, 1)[:length] for cache in (keys, values))
        documented_attention(out[rows], queries[rows], *context, *options)


class CompiledModules:
    """Like the real ones, a plan lives in the integer workspace. `replay` repeats a launch, as a graph does."""

    ragged_run = None

    def __init__(self):
        self._plans, self.launches, self.backends = {}, [], set()
        self.are_launches_run = True

    def load(self, backend, *_, **__):
        self.backends.add(backend)
        return self

    def build_and_load(self):
        return self

    def plan(self, floats, integers, pinned, row_starts, page_starts, lengths, *sizes):
        self._plans[integers.data_ptr()] = row_starts.clone(), page_starts.clone(), lengths.clone()
        return []

    def paged_run(
        self, floats, integers, plan, queries, keys, values, row_starts, page_starts, pages, last, out, *rest
    ):
        _, mask_mode, layout, window_left, _, *extras = rest
        sinks, scale = extras if len(extras) == 2 else (None, extras[7])
        assert layout == 0  # NHD

        def launch():
            lengths = (page_starts.diff() - 1) * PAGE_SIZE + last
            assert torch.equal(lengths, self._plans[integers.data_ptr()][2])
            tables = row_starts, page_starts, pages, lengths
            paged_attention(out, queries, keys, values, *tables, mask_mode == 1, scale, window_left, sinks)

        self._launch(launch, out)

    def run(self, floats, integers, plan, content, rotated, latents, rotated_keys, pages, out, _, mask_mode, *rest):
        assert rest[:2] == (content.shape[1], PAGE_SIZE)

        def launch():
            row_starts, page_starts, lengths = self._plans[integers.data_ptr()]
            queries, keys = torch.cat([content, rotated], -1), torch.cat([latents, rotated_keys], -1)
            tables = row_starts, page_starts, pages, lengths
            paged_attention(out, queries, keys[:, :, None], latents[:, :, None], *tables, mask_mode == 1, rest[2])

        self._launch(launch, out)

    def _launch(self, launch, out):
        self.launches.append((launch, out))
        if self.are_launches_run:
            launch()

    def single_run(self, queries, keys, values, scratch, out, lse, mask_mode, layout, window_left, *extras):
        assert layout == 0
        lse[:] = documented_attention(out, queries, keys, values, mask_mode == 1, extras[3], window_left)

    def replay(self, index):
        launch, out = self.launches[index]
        launch()
        return out.flatten(1).clone()


@pytest.fixture
def modules(monkeypatch):
    from flashinfer import decode, prefill
    from flashinfer.mla._batch_mla._backends import _fa_common, fa2_backend, fa3_backend

    modules, empty = CompiledModules(), torch.empty
    for owner in (decode, prefill):
        monkeypatch.setattr(owner, "get_batch_prefill_module", modules.load)
    monkeypatch.setattr(decode, "gen_customize_batch_prefill_module", modules.load)
    monkeypatch.setattr(prefill, "get_customize_batch_prefill_module", modules.load)
    monkeypatch.setattr(
        prefill, "get_single_prefill_module", lambda *options: SimpleNamespace(run=modules.load(*options).single_run)
    )
    for owner in (fa2_backend, fa3_backend):
        monkeypatch.setattr(owner, "get_batch_mla_module", modules.load)
    monkeypatch.setattr(_fa_common, "is_sm90a_supported", lambda _: True)
    for owner in (decode, prefill, _fa_common):
        monkeypatch.setattr(owner, "get_compute_capability", lambda _: (H100.major, H100.minor))
    monkeypatch.setattr(torch, "empty", lambda *size, pin_memory=False, **options: empty(*size, **options))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: H100)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "Event", mock.Mock())
    monkeypatch.setattr(torch.cuda, "current_stream", mock.Mock())
    return modules


@pytest.fixture
def modules_or_card(request, device, backend):
    if device == CPU:
        return request.getfixturevalue("modules")
    if backend == "fa3" and torch.cuda.get_device_capability(device) != (9, 0):
        pytest.skip("fa3 needs Hopper")
    return None


def build(heads, device, backend="fa2"):
    prepare_jit()
    from engine.backends.cuda.attention.flashinfer_attention import FlashInferAttention

    return FlashInferAttention(heads, device, backend=backend)


@every_kind
@both_backends
def test_every_kind_of_step_agrees_with_the_reference(modules_or_card, device, heads, backend):
    check_attention(build(heads, device, backend), heads, device)
    if modules_or_card:
        assert modules_or_card.backends == ({backend} if heads is MLA else {backend, "fa2"})


@both_backends
def test_expanded_mla_agrees_with_the_reference(modules_or_card, device, backend):
    prepare_jit()
    from engine.backends.cuda.attention.flashinfer_attention import FlashInferPrefill

    check_expanded_mla(FlashInferPrefill(backend), MlaShape(MLA, 128, 128), device)
    assert not modules_or_card or modules_or_card.backends == {backend}


@pytest.mark.parametrize("backend", ["fa2"])
def test_the_parts_of_a_step_keep_their_own_plans(modules_or_card, device, backend):
    shape = MlaShape(MLA, 16, 16)
    mla = ExpandedMla(shape, None, math.inf, most_queries=4 * MLA.count)
    compare(*MlaTrial(shape, device, (40, 3, 17), 64).step(mla, build(MLA, device), (3, 2, 4)))


@every_kind
def test_float16_queries_need_no_operator_but_the_kernel(modules, heads):
    trial, attention = AttentionTrial(heads, CPU, (0,), 16), build(heads, CPU)
    bucket, queries = trial.bucket(2), torch.zeros(2, heads.count * heads.cache.key_size, dtype=torch.float16)
    inputs, modules.are_launches_run = (
        (bucket, trial.cache, queries, torch.zeros(6) if heads.has_sinks else None),
        False,
    )
    attention.plan(bucket)
    attention.attend(*inputs)  # as the eager step before a capture does
    with Operators() as operators:
        assert attention.attend(*inputs).dtype == torch.float16
    assert [str(operator) for operator, _ in operators.calls if not operator.is_view] == ["aten.new_empty.default"]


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
    metadata = AttentionMetadata.for_step([Chunk([0] * 20, 58, [range(5)])], CPU)
    with pytest.raises(Exception, match="causal tile boundary"):
        build(Heads(MLA.cache, 20, MLA.scale), CPU).plan(metadata)


@pytest.mark.parametrize("heads", [GQA, MLA], ids=["gqa", "mla"])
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
    wrapper = build(GQA, CPU)._gqa_wrapper(AttentionMetadata.for_bucket(1, 16, 0, CPU))
    table = [torch.tensor(values, dtype=torch.int32) for values in ([0, 1], [0], [1])]
    with pytest.raises(TypeError, match="sm_scal"):
        wrapper.plan(*table, 6, 2, 64, PAGE_SIZE, sm_scal=0.2)


BUILDS_A_FILE = """
import torch
from unittest import mock
from engine.backends.cuda.attention.flashinfer_jit import prepare_jit

cards = [(6, 1), (8, 9), (9, 0)]
with mock.patch.multiple(torch.cuda, device_count=lambda: len(cards), get_device_capability=cards.__getitem__):
    prepare_jit()
from flashinfer.jit import cpp_ext, env

folder = env.FLASHINFER_JIT_DIR
folder.mkdir(parents=True, exist_ok=True)
(folder / "build.ninja").write_text("build nothing: phony\\n")
cpp_ext.run_ninja(folder, folder / "build.ninja", verbose=False)
print(folder, env.FLASHINFER_GEN_SRC_DIR)
"""


def test_its_compiler_runs_off_path_beside_an_old_card_and_writes_only_under_home(tmp_path):
    """HOME is the one folder that the systemd units can write to."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith("FLASHINFER_")}
    variables |= {"PATH": str(tmp_path), "HOME": str(tmp_path)}
    folders = subprocess.check_output([sys.executable, "-c", BUILDS_A_FILE], env=variables, text=True).split()
    assert [(Path(each).is_relative_to(tmp_path), Path(each).parent.name) for each in folders] == [(True, "89_90a")] * 2
