"""The GGUF metadata and tensor shapes of large models, whole or cut down.

Keys and names are those that llama.cpp's converter writes and its `src/models/` reads. DeepSeek-V4-Flash and
GLM-5.3-Flash have the sizes of transformers' default configs. V4's compression ratios and YaRN, GLM's pools of 4
tokens, and all of Qwen3.8-Flash-Next differ from those defaults, and follow the publishers' `config.json` as other
engines' tests quote it.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate, count, islice
from typing import Any

import numpy as np

Shapes = dict[str, tuple[int, ...]]  # by name, without ".weight"; the last size is that of a row
_STREAMS = 4
_MHC = {
    **{"hyper_connection.count": _STREAMS, "hyper_connection.sinkhorn_iterations": 20},
    **{"hyper_connection.epsilon": 1e-6},
}


@dataclass(frozen=True)
class ModelShapes:
    architecture: str
    metadata: dict[str, Any]  # the keys lack the architecture's prefix
    tensors: Shapes


def deepseek2(
    layers: range = range(61),
    experts: int = 256,
    vocabulary: int = 129280,
    *,
    hidden: int = 7168,
    heads: int = 128,
    inner: int = 2048,
    context: int = 163840,
) -> ModelShapes:
    """DeepSeek-R1. The first three layers have no experts."""
    rank, latent, content, rotated = min(1536, hidden), 512, 128, 64
    dense = [index for index in layers if index < 3]
    metadata = {
        **_common(layers, vocabulary, hidden, context, experts, active=8, inner=inner),
        **{"expert_gating_func": 2, "expert_weights_scale": 2.5, "expert_weights_norm": True},
        **{"expert_group_count": 8, "expert_group_used_count": 4, "expert_shared_count": 1},
        **{"feed_forward_length": 9 * inner, "leading_dense_block_count": len(dense)},
        **{"attention.head_count": heads, "attention.head_count_kv": 1},
        **{"attention.q_lora_rank": rank, "attention.kv_lora_rank": latent},
        **{"attention.key_length": latent + rotated, "attention.value_length": latent},
        **{"attention.key_length_mla": content + rotated, "attention.value_length_mla": content},
        **{"rope.dimension_count": rotated, "rope.freq_base": 10000.0, "rope.scaling.type": "yarn"},
        **{"rope.scaling.factor": 40.0, "rope.scaling.original_context_length": context // 40},
        "rope.scaling.yarn_log_multiplier": 0.1,
    }
    every_layer: Shapes = {
        **{"attn_q_a": (rank, hidden), "attn_q_a_norm": (rank,), "attn_q_b": (heads * (content + rotated), rank)},
        **{"attn_kv_a_mqa": (latent + rotated, hidden), "attn_kv_a_norm": (latent,)},
        **{"attn_k_b": (heads, latent, content), "attn_v_b": (heads, content, latent)},
        **{"attn_output": (hidden, heads * content), "attn_norm": (hidden,), "ffn_norm": (hidden,)},
    }
    routed = _experts(experts, inner, hidden) | {"exp_probs_b.bias": (experts,)}
    tensors: Shapes = {
        **dict.fromkeys(("token_embd", "output"), (vocabulary, hidden)),
        **_blocks(every_layer | (_gated("", 9 * inner, hidden) if index in dense else routed) for index in layers),
        "output_norm": (hidden,),
    }
    return ModelShapes("deepseek2", metadata, tensors)


def qwen35moe(layers: range = range(40), experts: int = 256, vocabulary: int = 248320) -> ModelShapes:
    """Qwen3.5-35B-A3B. Every fourth layer has attention, and the others a delta net."""
    hidden, values, channels = 2048, 4096, 8192
    metadata = {
        **_common(layers, vocabulary, hidden, 262144, experts, active=8, inner=512),
        **{"expert_shared_feed_forward_length": 512, "full_attention_interval": 4},
        **{"attention.head_count": 16, "attention.head_count_kv": 2},
        **{"attention.key_length": 256, "attention.value_length": 256},
        **{"rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0], "rope.freq_base": 1e7},
        **{"ssm.conv_kernel": 4, "ssm.state_size": 128, "ssm.inner_size": values},
        **{"ssm.group_count": 16, "ssm.time_step_rank": 32},
    }
    delta_net: Shapes = {
        **{"attn_qkv": (channels, hidden), "attn_gate": (values, hidden), "ssm_conv1d": (channels, 4)},
        **{"ssm_alpha": (32, hidden), "ssm_beta": (32, hidden), "ssm_a": (32,), "ssm_dt.bias": (32,)},
        **{"ssm_norm": (128,), "ssm_out": (hidden, values)},
    }
    attention: Shapes = {
        **{"attn_q": (2 * 4096, hidden), "attn_k": (512, hidden), "attn_v": (512, hidden)},
        **{"attn_q_norm": (256,), "attn_k_norm": (256,), "attn_output": (hidden, 4096)},
    }
    every_layer: Shapes = {
        **dict.fromkeys(("attn_norm", "post_attention_norm", "ffn_gate_inp_shexp"), (hidden,)),
        **_experts(experts, 512, hidden),
    }
    tensors: Shapes = {
        **dict.fromkeys(("token_embd", "output"), (vocabulary, hidden)),
        **_blocks(every_layer | (attention if index % 4 == 3 else delta_net) for index in layers),
        "output_norm": (hidden,),
    }
    return ModelShapes("qwen35moe", metadata, tensors)


def with_mtp_layer(model: ModelShapes) -> ModelShapes:
    """Adds an MTP layer that is built like the last one, as those of DeepSeek-R1 and Qwen3.5 are."""
    layers, hidden = model.metadata["block_count"], model.metadata["embedding_length"]
    last = f"blk.{layers - 1}."
    layer = {name.removeprefix(last): shape for name, shape in model.tensors.items() if name.startswith(last)}
    layer |= _named("nextn.", dict.fromkeys(("enorm", "hnorm", "shared_head_norm"), (hidden,)))
    layer["nextn.eh_proj"] = (hidden, 2 * hidden)
    metadata = model.metadata | {"block_count": layers + 1, "nextn_predict_layers": 1}
    return ModelShapes(model.architecture, metadata, model.tensors | _named(f"blk.{layers}.", layer))


def qwen4exp(
    layers: range = range(48), experts: int = 512, vocabulary: int = 248320, ngram_rows: int = 20_000_000
) -> ModelShapes:
    """Qwen3.8-Flash-Next. Each head of the n-gram table has a prime number of rows, from `ngram_rows` up."""
    hidden, rank, row = 2560, 320, 160
    wide, head_sizes = _STREAMS * hidden, list(islice(_primes_from(ngram_rows), 16))
    is_attention = [index % 4 == 3 for index in layers]
    metadata = {
        **_common(layers, vocabulary, hidden, 262144, experts, active=10, inner=640),
        **{"expert_shared_feed_forward_length": 640, "full_attention_interval": 4},
        **{"attention.head_count": 24, "attention.head_count_kv": 2},
        **{"attention.key_length": 256, "attention.value_length": 256},
        **{"rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0], "rope.freq_base": 1e7},
        **{"ssm.conv_kernel": 4, "ssm.state_size": 128, "ssm.inner_size": 6144},
        **{"ssm.group_count": 16, "ssm.time_step_rank": 48},
        **{"hyper_connection.count": _STREAMS, "hyper_connection.low_rank": rank},
        **_indexer(heads=4, top_k=2048),
        "attention.recurrent_layers": [not each for each in is_attention],
        "attention.compress_ratios": [4 * each for each in is_attention],
        **{"ple.layers": [1], "ple.ngram_size": 3, "ple.heads_per_ngram": 8, "ple.conv_kernel": 4},
        **{"ple.eos_token_id": min(248044, vocabulary - 1), "embedding_length_per_layer_input": row},
        # Any large odd multipliers spread the n-grams as well as the published ones.
        "ple.layer_multipliers": np.array([23703573157769, 20109073645365, 8052911324071], np.uint64),
        "ple.head_offsets": np.array([0, *accumulate(head_sizes[:-1])], np.uint64),
        "ple.head_vocab_sizes": np.array(head_sizes, np.uint64),
    }
    gates: Shapes = {"norm": (wide,), "up": (wide, rank)}
    delta_net: Shapes = {
        **{"attn_qkv_gate": (10240 + 6144, hidden), "ssm_beta_alpha": (2 * 48, hidden), "ssm_conv1d": (10240, 4)},
        **{"ssm_a": (48,), "ssm_dt.bias": (48,), "ssm_norm": (128,), "ssm_out": (hidden, 6144)},
    }
    attention: Shapes = {
        **{"attn_q": (2 * 6144, hidden), "attn_k": (512, hidden), "attn_v": (512, hidden)},
        **{"attn_q_norm": (256,), "attn_k_norm": (256,), "attn_output": (hidden, 6144)},
        **_named("indexer.", {"q_proj": (4 * 128, hidden), "k_proj": (128, hidden)}),
        **_named("indexer.", {"q_norm": (128,), "k_norm": (128,)}),
    }
    every_layer: Shapes = {
        **_named("hc_attn_", gates | {"down_inject": (rank + _STREAMS, wide)}),
        **_named("hc_ffn_", gates | {"down_inject": (rank + _STREAMS, wide)}),
        **_experts(experts, 640, hidden),
        "ffn_gate_inp_shexp": (hidden,),
    }
    tensors: Shapes = {
        **dict.fromkeys(("token_embd", "output"), (vocabulary, hidden)),
        **_named("output_hc_", gates | {"down": (rank, wide)}),
        **_blocks(every_layer | (attention if each else delta_net) for each in is_attention),
        **_named("blk.1.ple_", {"key": (wide, hidden), "value": (hidden, hidden), "conv1d": (wide, 4)}),
        **_named("blk.1.ple_norm_", dict.fromkeys(("key", "query", "conv"), (wide,))),
        "per_layer_token_embd": (-(-sum(head_sizes) // 128) * 128, row),
    }
    return ModelShapes("qwen4exp", metadata, tensors)


def deepseek4(layers: range = range(43), experts: int = 256, vocabulary: int = 129280) -> ModelShapes:
    """DeepSeek-V4-Flash. Two layers have only a window, and then compression by 4 and by 128 take turns."""
    hidden, head, rank = 4096, 512, 1024
    ratios = {index: 0 if index < 2 else 128 if index % 2 else 4 for index in layers}
    hashed = [index for index in layers if index < 3]
    metadata = {
        **_common(layers, vocabulary, hidden, 1 << 20, experts, active=6, inner=2048),
        **_clamped_experts(layers, gating_function=4, scale=1.5),
        **{"attention.head_count": 64, "attention.head_count_kv": 1, "attention.q_lora_rank": rank},
        **{"attention.key_length": head, "attention.value_length": head, "attention.sliding_window": 128},
        **{"attention.output_group_count": 8, "attention.output_lora_rank": rank},
        **{"attention.compress_ratios": list(ratios.values()), "attention.compress_rope_freq_base": 160000.0},
        **{"rope.dimension_count": 64, "rope.freq_base": 10000.0, "rope.scaling.type": "yarn"},
        **{"rope.scaling.factor": 16.0, "rope.scaling.original_context_length": 65536},
        **{"rope.scaling.yarn_beta_fast": 32.0, "rope.scaling.yarn_beta_slow": 1.0},
        **{"hash_layer_count": len(hashed), "embedding_length_out": _STREAMS * hidden},
        **_indexer(heads=64, top_k=512),
        **_MHC,
    }
    every_layer: Shapes = {
        **{"attn_q_a": (rank, hidden), "attn_q_a_norm": (rank,), "attn_q_b": (64 * head, rank)},
        **{"attn_kv": (head, hidden), "attn_kv_a_norm": (head,), "attn_sinks": (64,)},
        **{"attn_output_a": (8 * rank, 64 * head // 8), "attn_output_b": (hidden, 8 * rank)},
        **_mhc_layer(hidden),
        **_experts(experts, 2048, hidden),
    }

    def compressor(prefix: str, ratio: int, size: int) -> Shapes:
        width = 2 * size if ratio == 4 else size
        shapes: Shapes = {"kv": (width, hidden), "gate": (width, hidden), "ape": (ratio, width), "norm": (size,)}
        return _named(f"{prefix}_compressor_", shapes)

    def layer(index: int, ratio: int) -> Shapes:
        router: Shapes = {"ffn_gate_tid2eid": (vocabulary, 6)} if index in hashed else {"exp_probs_b.bias": (experts,)}
        shapes = every_layer | router | (compressor("attn", ratio, head) if ratio else {})
        if ratio == 4:
            shapes |= {"indexer.proj": (64, hidden), "indexer.attn_q_b": (64 * 128, rank)}
            shapes |= compressor("indexer", ratio, 128)
        return shapes

    tensors: Shapes = {
        **dict.fromkeys(("token_embd", "output"), (vocabulary, hidden)),
        **_named("output_hc_", {"fn": (_STREAMS, _STREAMS * hidden), "base": (_STREAMS,), "scale": (1,)}),
        **_blocks(layer(index, ratio) for index, ratio in ratios.items()),
        "output_norm": (hidden,),
    }
    return ModelShapes("deepseek4", metadata, tensors)


def glm5next(layers: range = range(45), experts: int = 288, vocabulary: int = 154880) -> ModelShapes:
    """GLM-5.3-Flash. Every fourth layer has sparse MLA and the others KDA. The first three have no experts."""
    hidden, rank, latent, channels = 4096, 1536, 512, 64 * 128
    dense = [index for index in layers if index < 3]
    metadata = {
        **_common(layers, vocabulary, hidden, 1 << 20, experts, active=8, inner=2048),
        **_clamped_experts(layers, gating_function=2, scale=2.5),
        **{"feed_forward_length": 12288, "leading_dense_block_count": len(dense)},
        **{"expert_group_count": 1, "expert_group_used_count": 1, "attention.layer_norm_epsilon": 1e-6},
        **{"attention.head_count": 64, "attention.head_count_kv": [int(index % 4 == 3) for index in layers]},
        **{"attention.q_lora_rank": rank, "attention.kv_lora_rank": latent, "rope.dimension_count": 0},
        **{"attention.key_length": latent, "attention.value_length": latent},
        **{"attention.key_length_mla": 256, "attention.value_length_mla": 256},
        **{"ssm.conv_kernel": 4, "kda.head_dim": 128, "kda.gate_lower_bound": -5.0},
        **{"attention.indexer.kpool": 4, "attention.indexer.kpool_select_tail": True},
        "attention.indexer.types": [True] * len(layers),
        **_indexer(heads=32, top_k=2048),
        **_MHC,
    }
    kda: Shapes = {
        **_named("attn_", dict.fromkeys("qkv", (channels, hidden))),
        **_named("ssm_conv1d_", dict.fromkeys("qkv", (channels, 1, 4))),
        **_named("ssm_", {"f_a": (128, hidden), "f_b": (channels, 128), "g_a": (128, hidden), "g_b": (channels, 128)}),
        **_named("ssm_", {"beta": (64, hidden), "a": (64,), "dt.bias": (channels,), "norm": (128,)}),
        "attn_output": (hidden, channels),
    }
    mla: Shapes = {
        **{"attn_q_a": (rank, hidden), "attn_q_a_norm": (rank,), "attn_q_b": (64 * 256, rank)},
        **{"attn_kv_a_mqa": (latent, hidden), "attn_kv_a_norm": (latent,), "attn_output": (hidden, 64 * 256)},
        **{"attn_k_b": (64, latent, 256), "attn_v_b": (64, 256, latent)},
        **_named("indexer.", {"attn_q_b": (32 * 128, rank), "attn_k": (128, hidden), "proj": (32, hidden)}),
        **_named("indexer.", {"k_norm": (128,), "k_norm.bias": (128,)}),
        **_named("indexer_compressor_", {"gate": (128, hidden), "ape": (4, 128)}),
    }

    def layer(index: int) -> Shapes:
        routed = _experts(experts, 2048, hidden) | {"exp_probs_b.bias": (experts,)}
        feed_forward = _gated("", 12288, hidden) if index in dense else routed
        return _mhc_layer(hidden) | (mla if index % 4 == 3 else kda) | feed_forward

    tensors: Shapes = {
        **dict.fromkeys(("token_embd", "output"), (vocabulary, hidden)),
        **_blocks(map(layer, layers)),
        "output_norm": (hidden,),
    }
    return ModelShapes("glm5-next", metadata, tensors)


def _common(
    layers: range, vocabulary: int, hidden: int, context: int, experts: int, *, active: int, inner: int
) -> dict[str, Any]:
    return {
        **{"block_count": len(layers), "vocab_size": vocabulary, "embedding_length": hidden, "context_length": context},
        **{"expert_count": experts, "expert_used_count": active, "expert_feed_forward_length": inner},
        "attention.layer_norm_rms_epsilon": 1e-6,
    }


def _clamped_experts(layers: range, gating_function: int, scale: float) -> dict[str, Any]:
    return {
        **{"expert_gating_func": gating_function, "expert_weights_scale": scale, "expert_weights_norm": True},
        **dict.fromkeys(("swiglu_clamp_exp", "swiglu_clamp_shexp"), [10.0] * len(layers)),
        "expert_shared_count": 1,
    }


def _indexer(heads: int, top_k: int) -> dict[str, int]:
    return {
        "attention.indexer.head_count": heads,
        "attention.indexer.key_length": 128,
        "attention.indexer.top_k": top_k,
    }


def _mhc_layer(hidden: int) -> Shapes:
    logits = _STREAMS * (2 + _STREAMS)
    mixing: Shapes = {"fn": (logits, _STREAMS * hidden), "base": (logits,), "scale": (3,)}
    return _named("hc_attn_", mixing) | _named("hc_ffn_", mixing) | {"attn_norm": (hidden,), "ffn_norm": (hidden,)}


def _experts(experts: int, inner: int, hidden: int) -> Shapes:
    router: Shapes = {"ffn_gate_inp": (experts, hidden)}
    return router | _gated("_exps", inner, hidden, experts) | _gated("_shexp", inner, hidden)


def _gated(suffix: str, inner: int, hidden: int, *stack: int) -> Shapes:
    gate_up, down = (*stack, inner, hidden), (*stack, hidden, inner)
    return {f"ffn_gate{suffix}": gate_up, f"ffn_up{suffix}": gate_up, f"ffn_down{suffix}": down}


def _blocks(layers: Iterable[Shapes]) -> Shapes:
    return {f"blk.{index}.{name}": shape for index, layer in enumerate(layers) for name, shape in layer.items()}


def _named(prefix: str, shapes: Shapes) -> Shapes:
    return {prefix + name: shape for name, shape in shapes.items()}


def _primes_from(start: int) -> Iterator[int]:
    return (n for n in count(start) if all(n % divisor for divisor in range(2, math.isqrt(n) + 1)))
