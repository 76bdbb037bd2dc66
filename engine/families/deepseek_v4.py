"""DeepSeek-V4: a window beside compressed KV, an indexer, hyper-connections, and hash routing in the first layers."""

from dataclasses import replace

from engine.families.config import Config
from engine.families.parts import (
    Family,
    LayerSource,
    ModuleNames,
    head_size,
    hyper_connections,
    index_budget,
    require_indexer,
    rotated_size,
    routed_experts,
    with_swiglu_limit,
)
from engine.families.rope import build_rope
from ktcore.description import CompressedAttention, Compressor, Indexer, Layer, ModelDescription, Rope, RoutingRule
from ktcore.files.checkpoint import Checkpoint

# DeepSeek's own config gives each layer a ratio, and transformers' gives it a type.
_INDEXED = "compressed_sparse_attention"
_RATIOS = {"sliding_attention": 0, _INDEXED: 4, "heavily_compressed_attention": 128}


def describe_layer(layer: LayerSource) -> Layer:
    return Layer(_attention(layer), with_swiglu_limit(layer, routed_experts(layer, _routing(layer))))


def _attention(layer: LayerSource) -> CompressedAttention:
    config, (ratio, is_indexed) = layer.config, _compression(layer)
    heads, size, groups = config.count("num_attention_heads"), head_size(config), config.count("o_groups")
    if heads * size % groups or rotated_size(config) > size:
        raise config.complaint(f"{heads} heads of {size} values do not fit {groups} output groups and their RoPE")
    if layer["attn_output_a"].count == 1:
        layer["attn_output_a"] = layer.pop_split("attn_output_a", groups)
    rope = _rope(config, is_compressed=bool(ratio))
    return CompressedAttention(
        heads,
        size,
        query_rank=layer["attn_q_a"].rows,
        output_groups=groups,
        output_rank=layer["attn_output_a"].rows,
        window=config.count("sliding_window"),
        rope=rope,
        compressor=Compressor(ratio, size, overlaps=is_indexed) if ratio else None,
        indexer=_indexer(layer, ratio, rope) if is_indexed else None,
    )


def _compression(layer: LayerSource) -> tuple[int, bool]:
    """The layer's ratio, or zero, and whether it has an indexer."""
    if layer.is_mtp:  # it has only the window, and transformers' list of types leaves it out
        return 0, False
    config = layer.own("layer_types", "compress_ratios")
    if "layer_types" in config:
        kind = config.choice("layer_types", *_RATIOS)
        return config.count(kind, _RATIOS[kind]) if _RATIOS[kind] else 0, kind == _INDEXED
    ratio = 0 if config.get("compress_ratios") == 0 else config.count("compress_ratios")
    return ratio, ratio == _RATIOS[_INDEXED]


def _rope(config: Config, *, is_compressed: bool) -> Rope:
    """Only the layers with a compressor have YaRN, without its gain, and they have a base frequency of their own."""
    compressed = {"rope_theta": config.number("compress_rope_theta", 160000.0)}
    if (section := "compress" if is_compressed else "main") in config:
        config = config.with_section(section)
    elif is_compressed:
        config = config.with_values(compressed).with_defaults({"attention_factor": 1.0})
    else:
        config = config.with_values({"rope_type": "default"})
    return build_rope(config, rotated_size(config), interleaved=True)


def _indexer(layer: LayerSource, ratio: int, rope: Rope) -> Indexer:
    config, size = layer.config, layer.config.count("index_head_dim")
    require_indexer(layer)
    if rope.size > size:
        raise config.complaint(f"{rope.size} rotated values do not fit an indexer's head of {size}")
    return Indexer(
        config.count("index_n_heads"),
        size,
        index_budget(config),
        config.norm_epsilon(),
        rope,
        rope_offset=size - rope.size,
        compressor=Compressor(ratio, size, overlaps=True),
        key_norm="rms",
    )


def _routing(layer: LayerSource) -> RoutingRule:
    config = layer.own("mlp_layer_types")
    config.choice("scoring_func", "sqrtsoftplus")
    config.choice("norm_topk_prob", True)
    if layer.is_mtp:
        is_hashed = False
    elif "mlp_layer_types" in config:
        is_hashed = config.choice("mlp_layer_types", "moe", "hash_moe") == "hash_moe"
    else:
        is_hashed = config.is_set("num_hash_layers") and layer.index < config.count("num_hash_layers")
    if "ffn_gate_inp.bias" in layer:  # DeepSeek's name for the bias of the choice, which is none of the logits
        layer["exp_probs_b.bias"] = layer.pop("ffn_gate_inp.bias")
    # A second bias, in the releases that see, acts only on an image's tokens.
    layer.discard("ffn.gate.bias_vl", "exp_probs_b_vl.bias", *["exp_probs_b.bias"] * is_hashed)
    return RoutingRule(
        config.count("num_experts_per_tok"),
        "sqrt_softplus",
        normalise=True,
        scale=config.number("routed_scaling_factor", 1.5),
        has_bias=not is_hashed,
        is_hashed=is_hashed,
    )


def _settle(config: Config, checkpoint: Checkpoint) -> Config:
    """Some GGUFs state an MTP layer that they neither hold nor count among their blocks."""
    if config.is_gguf and not any(".nextn." in name for name in checkpoint.tensors):
        return config.with_values({"prediction_layers_in_block_count": 0})
    return config


def _finish(description: ModelDescription, config: Config) -> ModelDescription:
    return replace(description, residual=hyper_connections(config, has_learned_head=True))


_PARTS = {"w1": "gate", "w3": "up", "w2": "down"}
_COMPRESSOR = {"wkv": "kv", "wgate": "gate", "ape": "ape", "norm": "norm"}
DEEPSEEK_V4 = Family(
    "deepseek4",
    ("deepseek_v4",),
    ModuleNames("DeepseekV4", "DeepseekV4SparseMoeBlock", "DeepseekV4TopKRouter"),
    describe_layer,
    {
        "attn.wq_a": "attn_q_a",
        "attn.q_norm": "attn_q_a_norm",
        "attn.wq_b": "attn_q_b",
        "attn.wkv": "attn_kv",
        "attn.kv_norm": "attn_kv_a_norm",
        "attn.norm": "attn_kv_a_norm",  # as transformers saves it
        "attn.attn_sink": "attn_sinks",
        "attn.wo_a": "attn_output_a",
        "attn.wo_b": "attn_output",
        "attn_output_b": "attn_output",
        **{f"attn.compressor.{theirs}": f"attn_compressor_{ours}" for theirs, ours in _COMPRESSOR.items()},
        "attn.indexer.wq_b": "indexer_q",
        "attn.indexer.weights_proj": "indexer_proj",
        "attn.indexer.compressor.wkv": "indexer_k",
        "attn.indexer.compressor.norm": "indexer_k_norm",
        "attn.indexer.compressor.wgate": "indexer_compressor_gate",
        "attn.indexer.compressor.ape": "indexer_compressor_ape",
        "indexer_compressor_kv": "indexer_k",
        "indexer_compressor_norm": "indexer_k_norm",
        "ffn.gate": "ffn_gate_inp",
        "ffn.gate.tid2eid": "ffn_gate_tid2eid",
        **{f"ffn.experts.#.{theirs}": f"ffn_{ours}.#" for theirs, ours in _PARTS.items()},
        **{f"ffn.shared_experts.{theirs}": f"ffn_{ours}_shexp" for theirs, ours in _PARTS.items()},
    },
    _finish,
    defaults={"partial_rotary_factor": 0.125, "num_hash_layers": 3, "swiglu_limit": 10.0},
    gguf_keys={
        "attention.output_group_count": "o_groups",
        "attention.compress_rope_freq_base": "compress_rope_theta",
        "hash_layer_count": "num_hash_layers",
    },
    folder_keys={f"compress_rates.{kind}": kind for kind in _RATIOS},
    settle=_settle,
)
