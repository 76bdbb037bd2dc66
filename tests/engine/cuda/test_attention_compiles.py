"""Triton attention and the delta net compile for real cards, at real head sizes, within their shared memory."""

import pytest
import torch

from benchmarks.ahead_of_time import SHARED_BYTES, compile_launches
from engine.backends.cuda.attention import AttentionMetadata, Heads, LayerCache
from engine.backends.cuda.recurrence import DeltaVectors, StateMetadata, new_states
from engine.backends.interface import Chunk
from ktcore.description import GatedDeltaNet, KvSpec

HEADS = {
    "deepseek-v3": Heads(KvSpec(1, 576, 512, latent=True), 128, 0.135),
    "qwen3-235b": Heads(KvSpec(4, 128, 128), 64, 0.088),
    "gpt-oss": Heads(KvSpec(8, 64, 64, window=128), 64, 0.125, has_sinks=True),
    "qwen3.5": Heads(KvSpec(2, 256, 256), 16, 0.0625),
    "gemma-4": Heads(KvSpec(2, 512, 512), 16, 1.0),
    "gemma-4 images": Heads(KvSpec(8, 256, 256, window=1024), 16, 1.0, looks_ahead=True),
}
STEPS = (1,), (1, 1, 1), (1, 2), (16,), (1, 700)  # the tokens of each run


def attend(capability, names, kv_dtype="f16"):
    from engine.backends.cuda.attention.triton_attention import TritonAttention

    device, pages = torch.device("cpu"), list(range(64))
    for heads in map(HEADS.get, names):
        attention = TritonAttention(heads, SHARED_BYTES[capability], 80, is_int8=kv_dtype == "int8")
        cache = LayerCache(heads.cache, 64, device, kv_dtype=kv_dtype)
        for counts in STEPS:
            metadata = AttentionMetadata.for_step(
                [Chunk([0] * count, 300, [pages]) for count in counts], device, heads.cache.window
            )
            widths = heads.count, heads.cache.heads, heads.cache.heads
            attention.plan(metadata)
            queries, *stored = (torch.empty(metadata.rows, n * heads.cache.key_size) for n in widths)
            queries = queries.half() if heads.cache.latent else queries  # as `attn_k_b` writes them
            attention.store(metadata, cache, *stored)
            ahead = torch.empty(metadata.rows, dtype=torch.int32) if heads.looks_ahead else None
            attention.attend(metadata, cache, queries, torch.empty(heads.count) if heads.has_sinks else None, ahead)


def delta_rule():
    from engine.backends.cuda.recurrence.triton_recurrence import TritonRecurrence

    net, device = GatedDeltaNet(16, 32, 128, 128, taps=4), torch.device("cpu")  # Qwen3.5-35B's
    taps, vectors = torch.empty(net.channels * net.taps), DeltaVectors(*torch.empty(2, net.value_heads))
    for counts in STEPS:
        metadata = StateMetadata.for_step([Chunk([0] * count, 1, [[0]]) for count in counts], device)
        mixed, *gates = (
            torch.empty(metadata.rows, width) for width in (net.channels, net.value_heads, net.value_heads)
        )
        mixed = TritonRecurrence().convolve(metadata, new_states(net.convolution_state, 1, device), taps, mixed)
        TritonRecurrence().delta_rule(metadata, new_states(net.recurrent_state, 1, device), net, vectors, mixed, *gates)


def launch(capability, names):
    attend(capability, names)
    delta_rule()


@pytest.mark.slow
@pytest.mark.parametrize("capability", [61, 70, 75, 80, 86, 90, 120])
def test_attention_compiles(capability):
    # Heads of 128 have three tilings, and so do GQA heads of 512. So three cards cover each.
    cards = {"qwen3-235b": (61, 86, 90), "gemma-4": (61, 75, 86), "gemma-4 images": (61, 86)}
    names = [name for name in HEADS if capability in cards.get(name, [capability])]
    kernels = compile_launches(launch, capability, names)
    assert [(kernel.name, kernel.stack) for kernel in kernels[-2:]] == [("convolve", 0), ("delta_rule", 0)]
    attending = [kernel for kernel in kernels if kernel.name == "attend_tiles"]
    # One for decode and one for prefill at most: no step that a request brings has to wait for the compiler.
    assert len(names) <= len(attending) <= 2 * len(names)
    for kernel in attending:
        assert kernel.uses_tensor_cores == (capability >= 80)
        assert kernel.stack == 0, f"registers spill: {kernel}"


def prefill(capability, key_size, value_size):
    from engine.backends.cuda.attention.triton_prefill import TritonPrefill

    for tokens, heads, is_causal in ((171, 128, True), (4096, 1, False)):
        inputs = [torch.empty(tokens, heads, size, dtype=torch.float16) for size in (key_size, key_size, value_size)]
        TritonPrefill(SHARED_BYTES[capability])(*inputs, 0.1, is_causal)


def launch_long_and_int8(capability):
    prefill(capability, 192, 128)
    attend(capability, ["deepseek-v3"], "int8")


@pytest.mark.slow
def test_expanded_mla_and_an_int8_cache_compile():
    kernels = compile_launches(launch_long_and_int8, 86)
    assert [kernel.name for kernel in kernels] == ["prefill_tiles", "store_int8_rows", "attend_tiles", "merge_splits"]
    assert [kernel.stack for kernel in kernels] == [0] * 4 and kernels[0].uses_tensor_cores
