"""GLM-4.5 and 4.6: GQA with half of each head rotated, and DeepSeek-V3's routing."""

from engine.families.deepseek import biased_routing
from engine.families.parts import Family, LayerSource, ModuleNames, dense_or_experts, grouped_query_attention
from ktcore.description import Layer


def describe_layer(layer: LayerSource) -> Layer:
    return Layer(grouped_query_attention(layer), dense_or_experts(layer, biased_routing))


GLM4_MOE = Family(
    "glm4moe",
    ("glm4_moe",),
    ModuleNames("Glm4Moe", "Glm4MoeMoE", "Glm4MoeTopkRouter"),
    describe_layer,
    defaults={"partial_rotary_factor": 0.5},
)
