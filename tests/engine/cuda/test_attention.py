"""The torch and Triton kernels against the reference. `test_flashinfer.py` has FlashInfer's."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from engine.backends.cuda.attention import AttentionMetadata, Heads, LayerCache, TorchAttention
from engine.backends.cuda.attention.cache import page_width
from engine.backends.cuda.self_check.attention_check import AttentionTrial
from engine.backends.cuda.self_check.comparison import random_rows
from engine.backends.interface import Chunk
from engine.backends.reference.operations import round_to_int8
from engine.backends.tensor_pages import TensorPages
from engine.placement.capacity import PAGE_SIZE
from ktcore.description import KvSpec

CPU = torch.device("cpu")
GQA = Heads(KvSpec(2, 24, 24), 6, 0.2)  # neither the size nor the group is a power of two
MLA = Heads(KvSpec(1, 80, 64, latent=True), 4, 0.15)
SLIDING = Heads(KvSpec(1, 24, 24, window=21), 3, 0.2, has_sinks=True)
DEEPSEEK = Heads(KvSpec(1, 576, 512, latent=True), 128, 0.135)
GLM = Heads(KvSpec(8, 128, 128), 96, 128**-0.5)
QWEN = Heads(KvSpec(2, 256, 256), 16, 256**-0.5)
GEMMA = Heads(KvSpec(2, 512, 512), 16, 1.0)
GPT_OSS = Heads(KvSpec(8, 64, 64, window=128), 64, 64**-0.5, has_sinks=True)

# Of the largest result. Scores of up to about 8 become exponents, so a rounding error counts about 8 times.
ERRORS = {torch.float32: 64 * 2.0**-24, torch.float16: 8 * 2.0**-11}

both_kinds = pytest.mark.parametrize("heads", [GQA, MLA], ids=["gqa", "mla"])
both_libraries = pytest.mark.parametrize("library", ["torch", "triton"])


def build(library, heads, processors=4, shared_memory=64 << 10):
    if library == "torch":
        return TorchAttention(heads, scratch_values=1 << 13)  # so that rows and pages both take several blocks
    from engine.backends.cuda.attention.triton_attention import TritonAttention

    return TritonAttention(heads, shared_memory, processors)


def assert_step_agrees(trial, attention, counts, device, dtype=torch.float32, bucket=None):
    chunks = trial.advance(counts)
    if bucket:
        bucket.fill(chunks)
    actual, expected = trial.step(attention, chunks, bucket or trial.metadata(chunks), dtype)
    assert actual.dtype == dtype
    error = ERRORS[trial.cache.data.dtype] * float(expected.abs().max())
    torch.testing.assert_close(actual.cpu().float(), expected, rtol=0, atol=error)


@both_libraries
@both_kinds
@pytest.mark.parametrize("dtype", list(ERRORS), ids=str)
def test_prefill_mixed_and_decode_steps_agree_despite_stale_nan(device, library, heads, dtype):
    trial, attention = AttentionTrial(heads, device, (0, 15, 70), 96, dtype), build(library, heads)
    for counts in ((1, 0, 0), (19, 1, 4), (0, 1, 1)):
        assert_step_agrees(trial, attention, counts, device, dtype)


@both_libraries
def test_mla_with_no_rotated_part(device, library):
    heads = Heads(KvSpec(1, 64, 64, latent=True), 4, 0.15)
    assert_step_agrees(AttentionTrial(heads, device, (0, 70), 96), build(library, heads), (5, 1), device)


@both_libraries
@both_kinds
def test_a_bucket_serves_other_runs_drafts_and_padding_and_writes_only_their_slots(device, library, heads):
    trial, attention = AttentionTrial(heads, device, (5, 90), 96), build(library, heads)
    bucket = AttentionMetadata.for_bucket(3, 96, trial.pages, device)
    addresses = [table.data_ptr() for table in bucket.device]
    for counts in ((1, 0), (1, 2)):
        assert_step_agrees(trial, attention, counts, device, bucket=bucket)
    assert [table.data_ptr() for table in bucket.device] == addresses
    assert int(trial.cache.keys[: trial.pages, :, 0, 0].isfinite().sum()) == 5 + 90 + 4


def test_splits_that_are_empty_or_that_some_rows_cannot_see_add_nothing(device):
    trial, attention = AttentionTrial(MLA, device, (2, 125), 144), build("triton", MLA, processors=64)
    assert_step_agrees(trial, attention, (2, 6), device)
    assert_step_agrees(
        trial, attention, (1, 1), device, bucket=AttentionMetadata.for_bucket(2, 144, trial.pages, device)
    )


@both_libraries
@pytest.mark.parametrize("window", [1, 17, 21, 100, None])
def test_a_window_reads_nothing_behind_it_and_a_sink_counts_once_however_keys_are_split(device, library, window):
    heads = replace(SLIDING, cache=replace(SLIDING.cache, window=window))
    trial, attention = AttentionTrial(heads, device, (0, 125), 144, torch.float32), build(library, heads, 64)
    assert_step_agrees(trial, attention, (23, 2), device)
    assert_step_agrees(trial, attention, (0, 2), device, bucket=trial.bucket(3))


@both_libraries
def test_a_chunk_longer_than_its_window_is_split_where_its_last_rows_see_nothing(device, library):
    heads = Heads(KvSpec(1, 16, 16, window=60), 1, 0.2)
    trial = AttentionTrial(heads, device, (50,), 160)
    assert_step_agrees(trial, build(library, heads, 64, 99 << 10), (100,), device)


def test_a_windows_metadata_names_no_page_behind_it():
    chunk, bucket = Chunk([7, 8], 51, [[9, 9, 4, 2]]), AttentionMetadata.for_bucket(3, 1 << 20, 5, CPU, window=20)
    assert AttentionMetadata.for_step([chunk], CPU, window=20).host.pages.tolist() == [4, 2]
    bucket.fill([chunk])
    assert (bucket.width, bucket.host.pages[: bucket.host.page_starts[-1]].tolist()) == (3, [4, 2, 4, 2, 5])


@pytest.mark.slow
@both_libraries
@pytest.mark.parametrize(
    "heads", [DEEPSEEK, GLM, QWEN, GPT_OSS, GEMMA], ids=["deepseek", "glm", "qwen3.5", "gpt-oss", "gemma-4"]
)
def test_real_head_sizes(device, library, heads):
    shared_memory = 99 << 10 if device == CPU else torch.cuda.get_device_properties(0).shared_memory_per_block_optin
    trial, attention = AttentionTrial(heads, device, (0, 140), 160), build(library, heads, 8, shared_memory)
    assert_step_agrees(trial, attention, (6, 1), device)


@both_libraries
def test_a_key_beyond_float16_saturates_and_a_nan_is_kept(device, library):
    cache, attention = LayerCache(GQA.cache, 1, device), build(library, GQA)
    metadata = AttentionMetadata.for_step([Chunk([0], 0, [[0]])], device)
    keys = torch.tensor([[1e6, -1e6, torch.nan, 1.0] * 12], device=device)
    attention.store(metadata, cache, keys, keys)
    for stored in (cache.keys, cache.values):
        np.testing.assert_array_equal(stored[0, 0, 0, :4].cpu(), [65504, -65504, np.nan, 1])


@both_libraries
@pytest.mark.parametrize(
    "heads",
    [Heads(KvSpec(2, 72, 72), 4, 0.1), MLA, Heads(KvSpec(1, 56, 40, latent=True), 2, 0.15), SLIDING],
    ids=["gqa", "mla", "a group across mla's two parts", "window"],
)
def test_an_int8_cache_agrees_with_the_reference(device, library, heads):
    trial, attention = AttentionTrial(heads, device, (0, 70), 96, kv_dtype="int8"), build(library, heads)
    assert_step_agrees(trial, attention, (5, 1), device)


@both_libraries
def test_int8_stores_what_the_reference_does_in_the_bytes_that_a_plan_counts(device, library):
    heads = Heads(KvSpec(2, 80, 80), 2, 0.1)
    cache, rows = LayerCache(heads.cache, 1, device, kv_dtype="int8"), random_rows(3, 160)
    rows[0, :32], rows[1, 5], rows[1, 90], rows[2, 70] = 0, 1e9, -torch.inf, torch.nan
    metadata = AttentionMetadata.for_step([Chunk([0] * 3, 0, [[0]])], device)
    build(library, heads).store(metadata, cache, rows.to(device), -rows.to(device))
    keys, values = cache.read((metadata.device.row_pages, metadata.device.row_slots))
    for actual in (keys, -values):
        np.testing.assert_array_equal(actual.cpu(), round_to_int8(rows.view(3, 2, 80)))
    assert cache.data[0].nbytes == PAGE_SIZE * heads.cache.bytes_per_entry("int8")


@both_libraries
@pytest.mark.parametrize("kv_dtype", ["f16", "int8"])
def test_a_cache_may_have_its_pages_apart(device, library, kv_dtype):
    trial, width = AttentionTrial(GQA, device, (40,), 64, kv_dtype=kv_dtype), page_width(GQA.cache, kv_dtype=kv_dtype)
    arena = trial.cache.data.new_full((trial.pages + 1, 3, width), torch.nan)
    trial.cache = LayerCache(
        GQA.cache, trial.pages, device, kv_dtype=kv_dtype, data=arena[:, 1].copy_(trial.cache.data)
    )
    assert_step_agrees(trial, build(library, GQA), (2,), device)
    assert arena[:, ::2].isnan().all()


class Operators(TorchDispatchMode):
    """Notes each torch operator with its result's shape."""

    def __init__(self):
        super().__init__()
        self.calls, self.most_new_values = [], 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.calls.append((operator, getattr(result, "shape", None)))
        if torch.is_tensor(result) and not operator.is_view and result is not args[0]:
            self.most_new_values = max(self.most_new_values, result.numel())
        return result


def store_and_attend(attention, metadata, cache, queries, keys, values):
    attention.store(metadata, cache, keys, values)
    attention.attend(metadata, cache, queries)


def empty_inputs(heads, rows, device):
    widths = heads.count * heads.cache.key_size, *(heads.cache.heads * heads.cache.key_size,) * 2
    return [torch.empty(rows, width, device=device) for width in widths]


def test_torch_scratch_is_bounded_on_a_long_context():
    meta, pages, rows = torch.device("meta"), 4096, 3
    cache = LayerCache(DEEPSEEK.cache, pages, meta)
    metadata = AttentionMetadata.for_step([Chunk([0] * rows, pages * PAGE_SIZE - rows, [range(pages)])], meta)
    inputs = empty_inputs(DEEPSEEK, rows, meta)
    with Operators() as operators:
        store_and_attend(TorchAttention(DEEPSEEK), metadata, cache, *inputs)
    assert operators.most_new_values <= 1 << 23 < pages * PAGE_SIZE * rows * DEEPSEEK.count


@both_kinds
def test_a_torch_bucket_does_the_same_whatever_its_runs_and_reads_nothing_back(heads):
    cache, bucket = LayerCache(heads.cache, 8, CPU), AttentionMetadata.for_bucket(2, 128, 8, CPU)
    inputs, traces = empty_inputs(heads, 2, CPU), []
    for chunks in ([], [Chunk([1, 2], 100, [range(8)])]):
        bucket.fill(chunks)
        with FakeTensorMode(allow_non_fake_inputs=True) as fake, Operators() as operators:
            store_and_attend(build("torch", heads), bucket, cache, *map(fake.from_tensor, inputs))
        traces.append(operators.calls)
    assert traces[0] == traces[1]
    assert not any("_local_scalar_dense" in str(operator) for operator, _ in traces[0])


def test_a_triton_bucket_launches_the_same_whatever_its_runs(monkeypatch):
    from engine.backends.cuda.attention import cache_kernels, triton_kernels

    launches = []

    def note(*arguments, grid, warmup, **constants):
        own = {table.data_ptr() for table in (*bucket.device, cache.data)}
        seen = [(a.shape, a.data_ptr() in own) if torch.is_tensor(a) else a for a in arguments]
        launches[-1].append((grid, seen, constants))

    for kernel in (cache_kernels.store_rows, triton_kernels.attend_tiles, triton_kernels.merge_splits):
        monkeypatch.setattr(kernel, "run", note)
    cache, bucket = LayerCache(MLA.cache, 64, CPU), AttentionMetadata.for_bucket(2, 1024, 64, CPU)
    attention = build("triton", MLA)
    for chunks in ([], [Chunk([1, 2], 1000, [range(64)])]):
        bucket.fill(chunks)
        attention.plan(bucket)
        launches.append([])
        store_and_attend(attention, bucket, cache, *empty_inputs(MLA, 2, CPU))
    assert launches[0] == launches[1]
    assert [grid for grid, *_ in launches[0]] == [(2,), (2, 1, 4), (2, 1, 2)]  # even an empty bucket is split


def test_metadata_says_where_each_token_is():
    metadata = AttentionMetadata.for_step([Chunk([7, 8, 9], 15, [[4, 2, 6]]), Chunk([5], 0, [[3]])], CPU)
    assert {name: table.tolist() for name, table in metadata.device._asdict().items()} == {
        "tokens": [7, 8, 9, 5],
        "positions": [15, 16, 17, 0],
        "row_pages": [4, 2, 2, 3],
        "row_slots": [15, 0, 1, 0],
        "row_starts": [0, 3, 4],
        "page_starts": [0, 2, 3],
        "lengths": [18, 1],
        "pages": [4, 2, 3],
    }


@pytest.mark.parametrize("chunk", [Chunk([1, 2, 3], 0, [[0]]), Chunk([1], 32, [[0, 1, 2]])], ids=["rows", "context"])
def test_a_bucket_refuses_a_step_that_is_too_large(chunk):
    with pytest.raises(ValueError, match="does not fit"):
        AttentionMetadata.for_bucket(2, 32, 4, CPU).fill([chunk])


def test_a_page_moves_as_bytes_over_all_layers(device):
    caches = [LayerCache(heads.cache, 3, device) for heads in (GQA, MLA)]
    before = [cache.data.normal_().clone() for cache in caches]
    pages = TensorPages([cache.data for cache in caches], 3, "")
    assert pages.nbytes == 2 * PAGE_SIZE * (2 * 48 + 80)
    page = np.empty(pages.nbytes, np.uint8)
    pages.read(2, page)
    pages.write(0, np.frombuffer(page.tobytes(), np.uint8))
    for cache, old in zip(caches, before, strict=True):
        assert torch.equal(cache.data, old[[2, 1, 2, 3]])
    for number in (-1, 3):
        with pytest.raises(ValueError, match="outside the cache"):
            pages.write(number, page)
