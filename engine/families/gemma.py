"""Gemma-4: sliding and full attention with heads of two sizes, GELU, and in its MoE experts beside a dense network."""

from dataclasses import replace

import numpy as np

from engine.families.config import Config, count_layers
from engine.families.parts import (
    Family,
    LayerSource,
    ModuleNames,
    dense,
    grouped_query_attention,
    head_size,
    normalised_softmax,
    routed_experts,
)
from engine.families.rope import build_rope
from engine.weights.gated import GATED_PARTS
from ktcore.description import Experts, GroupedQueryAttention, Layer, ModelDescription, Rope

_PERIOD = 6  # of the layers, of which the last has full attention
_DEFAULT_ROPES: dict[str, dict[str, object]] = {
    "sliding_attention": {"rope_theta": 10000.0},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


def describe_layer(layer: LayerSource) -> Layer:
    config = layer.config
    # The small E2B and E4B have the first two.
    config.choice("hidden_size_per_layer_input", 0)
    config.choice("num_kv_shared_layers", 0)
    config.choice("use_bidirectional_attention", "vision", False)
    config.choice("hidden_activation", "gelu_pytorch_tanh")
    network = _experts(layer) if "ffn_gate_inp" in layer else replace(dense(layer), activation="gelu")
    return Layer(
        _attention(layer), network, has_post_norms=True, has_output_scale=layer.is_expected("layer_output_scale")
    )


def _attention(layer: LayerSource) -> GroupedQueryAttention:
    slides = _slides(layer)
    own = replace(layer, config=_gguf_settings(layer, slides) if layer.config.is_gguf else _settings(layer, slides))
    config = own.config
    return replace(
        grouped_query_attention(own, rope=_rope(own, slides)),
        scale=1.0,
        window=config.count("sliding_window") if slides else None,
        has_qk_norm=True,
        has_value_norm=True,
        keys_are_values=not slides and config.flag("attention_k_eq_v", "attn_v" not in layer),
        sees_whole_images=slides and _sees_whole_images(config),
    )


def _sees_whole_images(config: Config) -> bool:
    """A GGUF does not record the setting. Of the releases, only the small E2B and E4B lack it."""
    return config.has_tower and (config.is_gguf or config.get("use_bidirectional_attention") == "vision")


def _slides(layer: LayerSource) -> bool:
    config = layer.own("layer_types", "sliding_window_pattern")
    if config.is_gguf:
        return config.flag("sliding_window_pattern", (layer.index + 1) % _PERIOD != 0)
    if layer.index == count_layers(config) - 1:  # whatever the config says, as in transformers
        return False
    if "layer_types" in config:
        return bool(config.choice("layer_types", *_DEFAULT_ROPES) == "sliding_attention")
    return (layer.index + 1) % _PERIOD != 0


def _gguf_settings(layer: LayerSource, slides: bool) -> Config:
    config = layer.own("num_key_value_heads")
    sliding = {key: config.get(f"sliding_{key}") for key in ("head_dim", "rope_theta", "qk_rope_head_dim")}
    return config.with_values(sliding) if slides else config


def _settings(layer: LayerSource, slides: bool) -> Config:
    """Google's configs state the sizes of the full layers once, and transformers' state them layer by layer."""
    config, kind = layer.config, "sliding_attention" if slides else "full_attention"
    config = config.with_section(kind) if kind in config else config.with_defaults(_DEFAULT_ROPES[kind])
    if "per_layer_config" in config:
        numbers = config.section("per_layer_config")  # which may be padded with zeros
        own = next((each for key, each in numbers.items() if key.lstrip("0") == str(layer.index).lstrip("0")), None)
        return config.with_values({"per_layer_config": own}).with_section("per_layer_config")
    if slides:
        return config
    sizes = {"head_dim": config.count("global_head_dim", 512)}
    if config.flag("attention_k_eq_v", False) and "num_global_key_value_heads" in config:
        sizes["num_key_value_heads"] = config.count("num_global_key_value_heads")
    return config.with_values(sizes)


def _rope(layer: LayerSource, slides: bool) -> Rope:
    """Proportional RoPE pairs values across the whole head, and turns only the fastest pairs."""
    config, size = layer.config, head_size(layer.config)
    if layer["attn_q_norm"].columns != size:
        raise config.complaint(f"heads of {size} values do not fit the tensors of layer {layer.index}")
    config.choice("qk_rope_head_dim", size)
    divisors = None
    if config.is_gguf and not slides:
        if "rope_freqs" not in layer.tensors:
            raise config.complaint("the model has no tensor for rope_freqs")
        divisors = layer.tensors["rope_freqs"].vector()
    elif config.text("rope_type", "default") == "proportional":
        is_turned = np.arange(size // 2) < config.number("partial_rotary_factor", 1.0) * size // 2
        divisors = np.where(is_turned, config.number("factor", 1.0), np.inf).astype(np.float32)
        config = config.with_values({"rope_type": "default"})
    return build_rope(config, size, interleaved=False, divisors=divisors)


def _experts(layer: LayerSource) -> Experts:
    """The dense network is a shared expert."""
    network, root = replace(dense(layer), activation="gelu"), layer.config.count("hidden_size") ** -0.5
    for part in GATED_PARTS:
        layer[f"ffn_{part}_shexp"] = layer.pop(f"ffn_{part}")
    layer["ffn_gate_inp_norm"] = layer["ffn_gate_inp_norm"].map_floats(lambda weights: weights * root)
    # An NVFP4 GGUF has the experts' factors within their weights' own scales.
    routing = replace(normalised_softmax(layer), has_expert_scales="exp_scales" in layer or not layer.config.is_gguf)
    return replace(routed_experts(layer, routing), shared=network, activation="gelu", has_branch_norms=True)


def _finish(description: ModelDescription, config: Config) -> ModelDescription:
    cap = config.number("final_logit_softcapping") if config.is_set("final_logit_softcapping") else None
    return replace(description, embedding_scale=description.hidden_size**0.5, logit_cap=cap)


GEMMA4 = Family(
    "gemma4",
    ("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"),
    ModuleNames("Gemma4Text", router_class="Gemma4TextRouter", expert_block="", router="router", shared_expert="mlp"),
    describe_layer,
    {
        "post_attention_layernorm": "post_attention_norm",
        "post_attention_norm": "post_attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
        **{f"post_feedforward_layernorm{part}": f"post_ffw_norm{part}" for part in ("", "_1", "_2")},
        "layer_scalar": "layer_output_scale",
        "router.proj": "ffn_gate_inp",
        "router.scale": "ffn_gate_inp_norm",
        "ffn_gate_inp.scale": "ffn_gate_inp_norm",
        "router.per_expert_scale": "exp_scales",
        "ffn_down_exps.scale": "exp_scales",
        "experts.gate_up_proj": "ffn_gate_up_exps",
        "experts.down_proj": "ffn_down_exps",
        **{f"experts.#.{part}_proj": f"ffn_{part}.#" for part in GATED_PARTS},
    },
    _finish,
    gguf_keys={
        "embedding_length_per_layer_input": "hidden_size_per_layer_input",
        "attention.shared_kv_layers": "num_kv_shared_layers",
        "attention.key_length_swa": "sliding_head_dim",
        "rope.freq_base_swa": "sliding_rope_theta",
        "rope.dimension_count_swa": "sliding_qk_rope_head_dim",
        "final_logit_softcapping": "final_logit_softcapping",
    },
    folder_keys={"top_k_experts": "num_experts_per_tok"},
)
