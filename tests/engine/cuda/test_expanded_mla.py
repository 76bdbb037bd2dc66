"""MLA's expanded form against the reference's absorbed one. `test_flashinfer.py` has FlashInfer's kernel."""

import math

import pytest
import torch

from engine.backends.cuda.attention import AttentionMetadata, Heads, LayerCache, TorchAttention
from engine.backends.cuda.attention.mla import ExpandedMla, MlaLayer, MlaShape
from engine.backends.cuda.attention.triton_prefill import TritonPrefill
from engine.backends.cuda.choice import KernelSelector
from engine.backends.cuda.self_check import Shapes, select_kernels
from engine.backends.cuda.self_check.comparison import Disagreement
from engine.backends.cuda.self_check.libraries import Libraries
from engine.backends.cuda.self_check.mla_check import MlaTrial, check_expanded_mla
from engine.backends.interface import Chunk
from engine.placement.capacity import PAGE_SIZE
from ktcore.description import KvSpec
from tests.engine.cuda.test_attention import DEEPSEEK, ERRORS, MLA, Operators
from tests.engine.cuda.test_choice import CARDS, EVERYTHING

META = torch.device("meta")
SMALL = MlaShape(MLA, 32, 24)
R1 = MlaShape(DEEPSEEK, 128, 128)
PREFILL = TritonPrefill(99 << 10)


@pytest.mark.parametrize(
    ("shape", "kv_dtype"),
    [(SMALL, "f16"), (SMALL, "int8"), (MlaShape(Heads(KvSpec(1, 64, 64, latent=True), 3, 0.15), 16, 16), "f16")],
    ids=["f16", "int8", "no rotated part"],
)
def test_a_mixed_step_agrees_whatever_its_pieces_and_groups(device, shape, kv_dtype):
    """The last chunk takes two groups of heads, and pieces that start inside a page. Short chunks take two batches."""
    mla = ExpandedMla(shape, PREFILL, 12, 37 * 2 * (shape.key_size + shape.value_size), 44)
    trial = MlaTrial(shape, device, (30, 0, 7, 5, 70), 96, kv_dtype)
    actual, expected = trial.step(mla, TorchAttention(shape.heads), (1, 12, 9, 8, 21))
    # Latents, weights, keys, values and queries are each rounded to float16.
    error = 2 * ERRORS[torch.float16] * float(expected.abs().max())
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=error)


@pytest.mark.parametrize(
    "fault",
    [
        lambda out, lse: (out, lse * math.log(2)),
        lambda out, lse: (torch.cat([out[:128], out[:128]])[: len(out)], lse),
    ],
    ids=["a natural logarithm", "only one tile of queries"],
)
def test_the_self_check_sees_a_faulty_kernel(fault):
    with pytest.raises(Disagreement):
        check_expanded_mla(lambda *inputs: fault(*PREFILL(*inputs)), SMALL, torch.device("cpu"))


def step_of(counts, context):
    chunks = [Chunk([0] * count, context - count, [range(context // PAGE_SIZE)]) for count in counts]
    return AttentionMetadata.for_step(chunks, META)


def test_a_chunk_is_expanded_from_the_length_at_which_that_is_less_arithmetic():
    def arithmetic(tokens):  # for one head and cached token, absorbed and expanded
        return tokens * (576 + 512), tokens * (192 + 128) + 512 * (128 + 128)

    absorbed = [count for count in (1, 170, 171, 4096) if min(arithmetic(count)) == arithmetic(count)[0]]
    (part,) = ExpandedMla(R1, PREFILL).split(step_of((1, 170, 171, 4096), 8192))
    assert (part.host.row_starts[1:] - part.host.row_starts[:-1]).tolist() == absorbed == [1, 170]
    bucket = AttentionMetadata.for_bucket(1024, 64, 0, META)
    assert ExpandedMla(R1, PREFILL).split(bucket) == [bucket]


class Unrun:
    """Gives results of the right shapes for DeepSeek-R1, in place of the matmul and attention kernels."""

    def dequantise(self, shape, dtype):
        return torch.empty(shape, dtype=dtype, device=META)

    def linear(self, x, shape, dtype=torch.float32):
        return x.new_empty(len(x), 128 * (576 if shape[1] == 512 else 128), dtype=dtype)

    def attend(self, metadata, cache, queries):
        return queries.new_empty(len(queries), 128 * 512)

    def __call__(self, queries, keys, values, scale, is_causal):
        return queries.new_empty(*queries.shape[:2], 128), queries.new_empty(queries.shape[:2], dtype=torch.float32)


def largest_temporary(counts, context):
    mla, metadata, kernels = ExpandedMla(R1, Unrun()), step_of(counts, context), Unrun()
    layer = MlaLayer(LayerCache(DEEPSEEK.cache, 1, META), (128, 512, 128), (128, 128, 512), kernels, kernels)
    queries = torch.empty(metadata.rows, 128 * 192, device=META)
    mla.split(metadata)
    with Operators() as operators:
        mla.attend(layer, metadata, queries)
    return operators.most_new_values


def test_no_context_and_no_mix_of_chunks_needs_a_larger_temporary_than_the_profile_run():
    profiled = largest_temporary([2048], 2048)
    assert profiled == largest_temporary([2048], 1 << 15) <= 64 << 20
    assert largest_temporary([128] * 16, 1 << 15) <= profiled < 2048 * 128 * 576


def test_each_failure_moves_one_step_down_and_the_last_is_the_absorbed_form(caplog):
    def broken(*_):
        raise RuntimeError("it does not compile")

    class Broken(Libraries):
        def prefill(self, library):
            return None if library == "absorbed" else broken

    cpu, selector = torch.device("cpu"), KernelSelector(CARDS["H100"], EVERYTHING)
    shapes = Shapes(expanded_mla=[MlaShape(Heads(KvSpec(1, 192, 128, latent=True), 2, 0.1), 64, 128)])
    kernels = select_kernels(shapes, cpu, selector, Broken(selector, cpu))
    assert (kernels.expanded_mla, kernels.reports[0].library) == ({}, "absorbed")
    failed = [message.split(" failed")[0].removeprefix("expanded_mla: ") for message in caplog.messages]
    assert failed == ["FlashInfer fa3", "FlashInfer", "Triton"]
