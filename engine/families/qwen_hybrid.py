"""Qwen3-Next and Qwen3.5/3.6: gated delta net layers, with gated attention in every few."""

from dataclasses import replace

import numpy as np

from engine.families import mtp
from engine.families.parts import (
    Family,
    LayerSource,
    ModuleNames,
    dense_or_experts,
    grouped_query_attention,
    head_size,
)
from engine.families.rope import MROPE_GGUF_KEYS, with_mrope
from engine.weights.tensor import concatenate
from ktcore.description import GatedDeltaNet, GroupedQueryAttention, Layer, RoutingRule

MROPE_SECTION = [11, 11, 10]


def describe_layer(layer: LayerSource) -> Layer:
    mixer = _delta_net(layer) if "ssm_out" in layer else _gated_attention(layer)
    return Layer(mixer, dense_or_experts(layer, _routing))


def _routing(layer: LayerSource) -> RoutingRule:
    return RoutingRule(layer.config.count("num_experts_per_tok"), normalise=layer.config.flag("norm_topk_prob", True))


def _gated_attention(layer: LayerSource) -> GroupedQueryAttention:
    config, size = layer.config, head_size(layer.config)
    heads = config.count("num_attention_heads")
    if "attn_qkv" in layer:
        keys = config.count("num_key_value_heads") * size
        layer.unfuse("attn_qkv", {"attn_q": 2 * heads * size, "attn_k": keys, "attn_v": keys})
    layer.unfuse("attn_q", {"attn_q": size, "attn_gate": size}, repeats=heads)
    attention = grouped_query_attention(layer)
    return replace(attention, rope=with_mrope(attention.rope, config), is_gated=True)


def _delta_net(layer: LayerSource) -> GatedDeltaNet:
    config = layer.config
    net = GatedDeltaNet(
        key_heads=config.count("linear_num_key_heads"),
        value_heads=config.count("linear_num_value_heads"),
        key_size=config.count("linear_key_head_dim"),
        value_size=layer["ssm_norm"].columns,
        taps=config.count("linear_conv_kernel_dim"),
        heads_are_tiled=config.architecture in ("qwen35", "qwen35moe", "qwen4exp"),  # their converter reorders them
    )
    if net.value_heads % net.key_heads:
        raise config.complaint(f"{net.value_heads} value heads cannot share {net.key_heads} key heads")
    _unfuse_projections(layer, net)
    if not config.is_gguf:
        layer["ssm_a"] = layer["ssm_a"].map_floats(lambda logarithms: -np.exp(logarithms))
    return net


def _unfuse_projections(layer: LayerSource, net: GatedDeltaNet) -> None:
    sharers = net.value_heads // net.key_heads
    # Qwen3-Next's go key head by key head.
    if "ssm_in" in layer:
        values = sharers * net.value_size
        parts = {"queries": net.key_size, "keys": net.key_size, "values": values, "attn_gate": values}
        layer.unfuse("ssm_in", parts, repeats=net.key_heads)
        layer["attn_qkv"] = concatenate([layer.pop(part) for part in ("queries", "keys", "values")])
    if "ssm_ba" in layer:
        layer.unfuse("ssm_ba", {"ssm_beta": sharers, "ssm_alpha": sharers}, repeats=net.key_heads)
    # A GGUF of the dense Qwen3.5 may have these end to end.
    if "attn_qkv_gate" in layer:
        layer.unfuse("attn_qkv_gate", {"attn_qkv": net.channels, "attn_gate": net.value_heads * net.value_size})
    if "ssm_beta_alpha" in layer:
        layer.unfuse("ssm_beta_alpha", {"ssm_beta": net.value_heads, "ssm_alpha": net.value_heads})


_TENSOR_NAMES = {
    "linear_attn.in_proj_qkvz": "ssm_in",
    "linear_attn.in_proj_ba": "ssm_ba",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
}


def _family(gguf_architecture: str, model_types: tuple[str, ...], prefix: str, **fused: str) -> Family:
    return Family(
        gguf_architecture,
        model_types,
        ModuleNames(
            prefix,
            f"{prefix}SparseMoeBlock",
            f"{prefix}TopKRouter",
            shared_expert="shared_expert",
            fused_projections=fused,
        ),
        describe_layer,
        _TENSOR_NAMES,
        defaults={"partial_rotary_factor": 0.25, "mrope_section": MROPE_SECTION},
        zero_centred_norms=("attn_norm", "attn_q_norm", "attn_k_norm", "ffn_norm", "output_norm", *mtp.NORMS),
        gguf_keys=MROPE_GGUF_KEYS,
    )


QWEN3_NEXT = _family(
    "qwen3next",
    ("qwen3_next",),
    "Qwen3Next",
    attn_qkv="in_proj_qkvz",
    attn_gate="in_proj_qkvz",
    ssm_alpha="in_proj_ba",
    ssm_beta="in_proj_ba",
)
QWEN35 = _family("qwen35", ("qwen3_5", "qwen3_5_text"), "Qwen3_5")
QWEN35_MOE = _family("qwen35moe", ("qwen3_5_moe", "qwen3_5_moe_text"), "Qwen3_5Moe")
