"""DeepSeek-V3.2 and GLM-5 to 5.2: MLA over the tokens that an indexer picks, or DeepSeek sparse attention (DSA)."""

from dataclasses import replace

from engine.families.config import Config
from engine.families.deepseek import DEEPSEEK_V3, biased_routing, latent_attention
from engine.families.parts import Family, LayerSource, ModuleNames, dense_or_experts, index_budget, require_indexer
from ktcore.description import Indexer, LatentAttention, Layer
from ktcore.files.checkpoint import Checkpoint

_KEY_NORM_EPSILON = 1e-6
_INDEXER_TENSORS = ("q", "k", "k_norm", "k_norm.bias", "proj", "compressor_gate", "compressor_ape")
_GLM_5_2_CONTEXT = 2**20
# What a config, its pattern of letters and a GGUF say of a layer.
_OWN, _SHARED = ("full", "F", True), ("shared", "S", False)


def describe_layer(layer: LayerSource) -> Layer:
    config = layer.config
    layer.own("layer_types").choice("layer_types", "indexed_attention", "deepseek_sparse_attention", "full_attention")
    attention = latent_attention(layer)
    rope = replace(attention.rope, interleaved=config.flag("indexer_rope_interleave", False))
    indexer = replace(token_indexer(config), rope=rope)
    if rope.size > indexer.head_size:
        raise config.complaint(f"{rope.size} rotated values do not fit an indexer's head of {indexer.head_size}")
    return Layer(with_indexer(layer, attention, indexer), dense_or_experts(layer, biased_routing))


def token_indexer(config: Config) -> Indexer:
    heads, size = config.count("index_n_heads"), config.count("index_head_dim")
    return Indexer(heads, size, index_budget(config), _KEY_NORM_EPSILON)


def with_indexer(layer: LayerSource, attention: LatentAttention, indexer: Indexer) -> LatentAttention:
    """A layer runs an indexer of its own, or shares the selection of the last layer that did."""
    if attention.query_rank is None:
        raise layer.config.complaint(f"layer {layer.index} has no tensor for the compressed queries of its indexer")
    if _shares_selection(layer):
        layer.discard(*(f"indexer_{name}" for name in _INDEXER_TENSORS))  # some files repeat the indexer here
        return replace(attention, shares_selection=True)
    require_indexer(layer)
    return replace(attention, indexer=indexer)


def _shares_selection(layer: LayerSource) -> bool:
    if layer.is_mtp:  # it runs in a pass of its own
        return False
    config = layer.config
    if "indexer_types" not in config and (pattern := config.get("index_topk_pattern")) is not None:
        config = config.with_values({"indexer_types": list(pattern) if isinstance(pattern, str) else pattern})
    if "indexer_types" in config:
        kind = config.of_layer(layer.index, "indexer_types").choice("indexer_types", *_OWN, *_SHARED)
        return kind in _SHARED
    period = config.count("index_topk_freq") if config.is_set("index_topk_freq") else 1
    leading = config.count("index_skip_topk_offset", 2) if config.get("index_skip_topk_offset") != 0 else 0
    return max(layer.index + 1 - leading, 0) % period != 0


def _settle_glm(config: Config, checkpoint: Checkpoint) -> Config:
    """The first GGUFs of GLM-5.2 do not record which layers share. Its context length tells it from 5 and 5.1."""
    if config.is_gguf and config.count("max_position_embeddings") >= _GLM_5_2_CONTEXT:
        return config.with_values({"index_topk_freq": 4, "index_skip_topk_offset": 3})
    return config


DEEPSEEK_V32 = Family(
    "deepseek32",
    ("deepseek_v32",),
    ModuleNames("DeepseekV32", "DeepseekV32MoE", "DeepseekV32TopkRouter"),
    describe_layer,
    DEEPSEEK_V3.tensor_names,
)
GLM_MOE_DSA = Family(
    "glm-dsa",
    ("glm_moe_dsa",),
    ModuleNames("GlmMoeDsa", "GlmMoeDsaMoE", "GlmMoeDsaTopkRouter"),
    describe_layer,
    DEEPSEEK_V3.tensor_names,
    defaults={"indexer_rope_interleave": True},
    settle=_settle_glm,
)
