"""Judges the settings that a model's files state and its family never read, so that none is dropped in silence.

Such a setting is harmless, or is refused because it asks for other arithmetic than ours, or is named in a warning.
"""

import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

from engine.families.config import Config
from ktcore.description import ModelDescription

logger = logging.getLogger(__name__)

_MOST_NAMES = 20

# Here and below, a GGUF key lacks its architecture's prefix, and a name that ends in a dot stands for all under it.
_HARMLESS_GGUF = (
    # They describe the file, or are the gateway's to read.
    *("general.", "tokenizer.", "split.", "quantize.", "mradermacher.", "tensor_data_layout"),
    # The tensors' names and shapes say the same, and those are checked.
    *("vocab_size", "feed_forward_length", "leading_dense_block_count", "moe_every_n_layers"),
    *("expert_count", "expert_used_count", "expert_feed_forward_length"),
    *("expert_shared_count", "expert_shared_feed_forward_length", "interleave_moe_layer_step"),
    *("attention.head_count_kv", "attention.key_length", "attention.value_length", "attention.q_lora_rank"),
    *("attention.key_length_mla", "attention.value_length_mla", "attention.recurrent_layers"),
    *("full_attention_interval", "ssm.inner_size", "attention.value_length_swa", "attention.output_lora_rank"),
    # They act only on embeddings.
    *("pooling_type", "embedding_length_out"),
    # It is what n-grams see at an image's positions, and a prompt has that very placeholder there.
    "ple.image_token_id",
    # They act only together with a key that is read or judged.
    *("attention.temperature_length", "expert_group_used_count", "attention.layer_norm_epsilon"),
    *("rope.scaling.original_context_length", "rope.scaling.finetuned"),
    # A family that does not read this has its context cut to one window, in which all layers see everything.
    "attention.sliding_window_pattern",
)
_HARMLESS_ROPE = ("finetuned", "original_max_position_embeddings")
# These are harmless without a vision tower, since for text M-RoPE is plain RoPE. With one, a family must read them.
_FOR_IMAGES: Mapping[str, Sequence[Any]] = {
    **dict.fromkeys(("mrope_section", "mrope_interleaved", "rope.mrope_section", "rope.section_order"), ()),
    **dict.fromkeys(("rope.dimension_sections", "n_deepstack_layers"), (0,)),
    "rope.mrope_interleaved": (True,),
}
# Training tools leave these behind, turned off.
_HARMLESS_VALUES = (("rope_interleaved", False), ("rope_traditional", False), ("rotary_pct", 1))

# Arithmetic that no family of ours has, with the values that turn it off.
_UNSUPPORTED_GGUF: Mapping[str, Sequence[Any]] = {
    **dict.fromkeys(("prism.hadamard.", "xielu.", "attention.indexer.", "hyper_connection.", "ple.", "kda."), ()),
    **dict.fromkeys(("attention.compress_ratios", "hash_layer_count", "embedding_length_per_layer_input"), (0,)),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping", "router_logit_softcapping"), (0,)),
    **dict.fromkeys(("attention.clamp_kqv", "attention.qk_clip", "attention.max_alibi_bias"), (0,)),
    **dict.fromkeys(("attention.temperature_scale", "attention.log_scale_alpha", "attention.shared_kv_layers"), (0,)),
    **dict.fromkeys(("swiglu_clamp", "swiglu_clamp_exp", "swiglu_clamp_shexp", "final_logit_sigmoid_capping"), (0,)),
    **dict.fromkeys(("use_parallel_residual", "swin_norm", "rescale_every_n_layers", "ssm.dt_b_c_rms"), (0,)),
    **dict.fromkeys(("attention.output_scale", "attention.value_scale", "expert_group_scale"), (0, 1)),
    **dict.fromkeys(("embedding_scale", "residual_scale", "logit_scale", "rope.scaling.alpha"), (0, 1)),
    **dict.fromkeys(("num_loops", "loop.count"), (0, 1)),
    **dict.fromkeys(("attention.causal", "attention.rope_pattern"), (1,)),
    "hidden_activation": ("silu", "swish", "swiglu"),
}
_UNSUPPORTED_ROPE: Mapping[str, Sequence[Any]] = {
    **dict.fromkeys(("full_attention", "sliding_attention"), ()),  # RoPE that differs between kinds of layer
    **dict.fromkeys(("llama_4_scaling", "short_factor", "long_factor", "short_mscale", "long_mscale"), ()),
    **dict.fromkeys(("alpha", "partial_rotary_factor", "no_rope_layers", "apply_scale"), (1,)),
    "llama_4_scaling_beta": (0,),
}


def check_unread_settings(config: Config, description: ModelDescription) -> None:
    """Call it once the family has described the model, since reading a setting is what honours it."""
    harmless: Sequence[str] = _HARMLESS_GGUF if config.is_gguf else _HARMLESS_ROPE
    usable = {**_UNSUPPORTED_GGUF, **_as_computed(config, description)} if config.is_gguf else _UNSUPPORTED_ROPE
    if config.has_tower:
        usable = {**usable, **_FOR_IMAGES}
    else:
        harmless = (*harmless, *_FOR_IMAGES)
    unknown = []
    for name, value in config.unread().items():
        key = name.removeprefix(f"{config.architecture}.") if config.is_gguf else name.rpartition(".")[2]
        rule = next((rule for rule in usable if _covers(rule, key)), None)
        if rule is None and (key, value) not in _HARMLESS_VALUES and not any(_covers(rule, key) for rule in harmless):
            unknown.append(name)
        elif rule is not None and not _is_among(value, usable[rule]):
            raise config.complaint(
                f"{name!r:.100} is {value!r:.40}, which changes the model's arithmetic in a way that is not "
                f"supported for {config.architecture}"
            )
    if unknown:
        names = ", ".join(f"{name!r:.100}" for name in unknown[:_MOST_NAMES])
        more = f" and {len(unknown) - _MOST_NAMES} more" if unknown[_MOST_NAMES:] else ""
        logger.warning("ignoring the model's settings %s%s; if they matter, its answers will be wrong", names, more)


def _as_computed(config: Config, description: ModelDescription) -> dict[str, Sequence[Any]]:
    """Keys that are right when they state what the family does anyway. A zero often stands for no setting."""
    attention, experts = description.attention_layers.values(), description.expert_layers.values()
    usable: dict[str, Sequence[Any]] = {
        "attention.scale": (0, *(mixer.scale for mixer in attention)),
        "ssm.norm_epsilon": (description.norm_epsilon,),
    }
    if config.architecture == "gemma4":
        usable["hidden_activation"] = ("gelu", "gelu_pytorch_tanh")
    if config.architecture == "granitemoe":  # its converter's way to say whether the model has RoPE at all
        usable["rope.scaling.finetuned"] = (True,)
    if description.window or config.is_set("sliding_window"):
        usable["rope.freq_base_swa"] = (config.number("rope_theta", 10000.0),)
        usable["rope.dimension_count_swa"] = [mixer.rope.size for mixer in attention]
    if layer := next(iter(experts), None):
        routing = layer.routing
        # llama.cpp's third function, a softmax over the chosen experts, is a normalised softmax over all.
        scorings = {"softmax": (1, 3) if routing.normalise else (1,), "sigmoid": (2,), "sqrt_softplus": (4,)}
        usable["expert_gating_func"] = (0, *scorings[routing.scoring])
        usable["expert_weights_scale"] = (0, routing.scale)
        usable["expert_weights_norm"] = (routing.normalise,)
        usable["expert_group_count"] = (0, 1, config.values.get("topk_group"))  # with all groups used, there are none
        for key, network in (("swiglu_clamp_exp", layer), ("swiglu_clamp_shexp", layer.shared)):
            usable[key] = (0, network.clamp.limit) if network and network.clamp else (0,)
    return usable


def _covers(rule: str, key: str) -> bool:
    return key.startswith(rule) if rule.endswith(".") else key == rule


def _is_among(value: Any, usable: Sequence[Any]) -> bool:
    """A list has a value for each layer. A GGUF rounds its numbers to float32."""
    if isinstance(value, list):
        return bool(usable) and all(not isinstance(item, list) and _is_among(item, usable) for item in value)
    if isinstance(value, float):
        return any(isinstance(each, int | float) and math.isclose(value, each, rel_tol=1e-6) for each in usable)
    return value in usable
