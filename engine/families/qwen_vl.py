"""Qwen3-VL, dense or with experts: Qwen3 with multimodal RoPE (M-RoPE) and deepstack."""

from dataclasses import replace

from engine.families.config import Config
from engine.families.parts import (
    Family,
    LayerSource,
    ModuleNames,
    dense_or_experts,
    grouped_query_attention,
    normalised_softmax,
)
from engine.families.rope import MROPE_GGUF_KEYS, with_mrope
from engine.weights.tensor import Tensor
from ktcore.description import Layer

_MROPE_SECTION = [24, 20, 20]
_DEEPSTACK_BLOCKS = [8, 16, 24]  # of the tower


def describe_layer(layer: LayerSource) -> Layer:
    attention = grouped_query_attention(layer)
    layer.config.choice("norm_topk_prob", True)
    attention = replace(attention, rope=with_mrope(attention.rope, layer.config))
    return Layer(attention, dense_or_experts(layer, normalised_softmax))


def _count_deepstack_layers(config: Config) -> int:
    if config.is_gguf:
        return config.count("n_deepstack_layers") if config.is_set("n_deepstack_layers") else 0
    return len(config.whole_numbers("deepstack_visual_indexes"))


def _turn_experts(tensors: dict[str, Tensor], config: Config) -> None:
    """Qwen's safetensors have each expert as [inputs, outputs]. Like transformers, we go by the shape."""
    for name, tensor in () if config.is_gguf else tensors.items():
        if name.endswith((".ffn_gate_up_exps", ".ffn_down_exps")):
            hidden_side = tensor.rows if name.endswith("down_exps") else tensor.columns
            tensors[name] = tensor if hidden_side == config.count("hidden_size") else tensor.transpose()


QWEN3_VL = Family(
    "qwen3vl",
    ("qwen3_vl", "qwen3_vl_text"),
    ModuleNames("Qwen3VLText"),
    describe_layer,
    defaults={"mrope_section": _MROPE_SECTION, "deepstack_visual_indexes": _DEEPSTACK_BLOCKS, "rope_theta": 500000.0},
    gguf_keys={**MROPE_GGUF_KEYS, "n_deepstack_layers": "n_deepstack_layers"},
    folder_keys={"vision_config.deepstack_visual_indexes": "deepstack_visual_indexes"},
    count_deepstack_layers=_count_deepstack_layers,
)
QWEN3_VL_MOE = replace(
    QWEN3_VL,
    gguf_architecture="qwen3vlmoe",
    model_types=("qwen3_vl_moe", "qwen3_vl_moe_text"),
    modules=ModuleNames("Qwen3VLMoeText", "Qwen3VLMoeTextSparseMoeBlock", "Qwen3VLMoeTextTopKRouter"),
    arrange=_turn_experts,
)
