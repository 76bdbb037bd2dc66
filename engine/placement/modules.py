"""The model as Hugging Face's tree of modules, which is what rule files speak of."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from engine.families.parts import ModuleNames
from engine.model import Model
from engine.placement.rules import Module
from ktcore.description import CompressedAttention, Experts, GatedDeltaNet, GatedStreams, Layer

Role = Literal[
    "embedding",
    "attention",
    "indexers",
    "recurrent layers",
    "hyper-connections",
    "n-gram layers",
    "n-gram table",
    "dense layers",
    "routers",
    "shared experts",
    "routed experts",
    "prediction",
    "output",
]

_ATTENTION_MODULES = {
    "attn_q": "q_proj",
    "attn_k": "k_proj",
    "attn_v": "v_proj",
    "attn_output": "o_proj",
    "attn_q_a": "q_a_proj",
    "attn_q_b": "q_b_proj",
    "attn_kv_a_mqa": "kv_a_proj_with_mqa",
    "attn_k_b": "kv_b_proj",
    "attn_v_b": "kv_b_proj",
    "attn_q_norm": "q_norm",
    "attn_k_norm": "k_norm",
    "attn_q_a_norm": "q_a_layernorm",
    "attn_kv_a_norm": "kv_a_layernorm",
    "attn_gate": "q_proj",
}
_COMPRESSED_ATTENTION_MODULES = _ATTENTION_MODULES | {
    "attn_q_a_norm": "q_a_norm",
    "attn_kv": "kv_proj",
    "attn_kv_a_norm": "kv_norm",
    "attn_output_a": "o_a_proj",
    "attn_output": "o_b_proj",
}
_DELTA_NET = "linear_attn"
_DELTA_NET_MODULES = {
    "attn_qkv": "in_proj_qkv",
    "attn_gate": "in_proj_z",
    "ssm_alpha": "in_proj_a",
    "ssm_beta": "in_proj_b",
    "ssm_norm": "norm",
    "ssm_out": "out_proj",
}
_KDA_MODULES = _ATTENTION_MODULES | {
    "ssm_f_a": "forget_gate.f_a_proj",
    "ssm_f_b": "forget_gate.f_b_proj",
    "ssm_g_a": "g_a_proj",
    "ssm_g_b": "g_b_proj",
    "ssm_beta": "b_proj",
    "ssm_norm": "o_norm",
    "ssm_out": "o_proj",
}
# By the start of our tensors' names.
_MHC_MODULES = {"hc_attn": "attn_hc", "hc_ffn": "ffn_hc", "output_hc": "hc_head"}
_GATED_STREAMS_MODULES = {
    "hc_attn": "attn_hyper_connection",
    "hc_ffn": "mlp_hyper_connection",
    "output_hc": "hyper_connection_mixer",
}
# What Gemma-4 has around its feed-forward.
_POST_NORM_MODULES = {
    "ffn_norm": "pre_feedforward_layernorm",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm": "post_feedforward_layernorm",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "layer_output_scale": "layer_scalar",
}
_ROUTER_TENSORS = ("ffn_gate_inp", "ffn_gate_inp_norm", "ffn_gate_tid2eid", "exp_probs_b", "exp_scales")


@dataclass(frozen=True)
class Owner:
    """The module that holds a tensor."""

    path: str
    role: Role
    layer: int | None = None


def owner_of(model: Model, tensor: str) -> Owner:
    names = model.family.modules
    streams = _GATED_STREAMS_MODULES if isinstance(model.description.residual, GatedStreams) else _MHC_MODULES
    if not tensor.startswith("blk."):
        if tensor == "token_embd":
            return Owner(names.embedding, "embedding")
        if tensor.startswith("output_hc"):
            return Owner(f"model.{streams['output_hc']}", "hyper-connections")
        return Owner(names.head if tensor == "output" else "model.norm", "output")
    _, layer, name = tensor.removesuffix(".bias").split(".")
    if name.startswith("hc_"):
        module = streams["hc_attn" if name.startswith("hc_attn") else "hc_ffn"]
        return Owner(f"model.layers.{layer}.{module}", "hyper-connections", int(layer))
    path, role = _within_layer(names, name, model.description.all_layers[int(layer)])
    return Owner(f"model.layers.{layer}.{path}", role, int(layer))


def attention_path(model: Model, layer: int) -> str:
    mixer, _ = _mixer_modules(model.family.modules, model.description.all_layers[layer])
    return f"model.layers.{layer}.{mixer}"


def module_tree(model: Model) -> Module:
    children: defaultdict[str, set[str]] = defaultdict(set)
    for tensor in model.tensors:
        path = owner_of(model, tensor).path
        while path:
            parent = path.rpartition(".")[0]
            children[parent].add(path)
            path = parent

    def build(path: str) -> Module:
        classes = _classes(model.family.modules, path, children[path])
        return Module(path, frozenset(classes), tuple(build(child) for child in sorted(children[path])))

    return build("")


def _mixer_modules(names: ModuleNames, layer: Layer) -> tuple[str, Mapping[str, str]]:
    """The mixer's own name, and its children's by our tensors' names."""
    match layer.mixer:
        case GatedDeltaNet(kda_rank=None):
            return _DELTA_NET, {**_DELTA_NET_MODULES, **names.fused_projections}
        case GatedDeltaNet():
            return names.attention, _KDA_MODULES
        case CompressedAttention():
            return names.attention, _COMPRESSED_ATTENTION_MODULES
    return names.attention, _ATTENTION_MODULES


def _within_layer(names: ModuleNames, name: str, layer: Layer) -> tuple[str, Role]:
    mixer, children = _mixer_modules(names, layer)
    role: Role = "recurrent layers" if layer.is_recurrent else "attention"
    if name.startswith("nextn_output_hc"):
        return "hc_head", "prediction"
    if name.startswith("nextn_"):
        return "eh_proj" if name.endswith("_proj") else name.removeprefix("nextn_"), "prediction"
    if name in ("attn_norm", "post_attention_norm"):
        return "input_layernorm" if name == "attn_norm" else "post_attention_layernorm", role
    if name in children:
        return f"{mixer}.{children[name]}", role
    # The rest of these work on the layer's state or pages. They count as the mixer's own, so that no rule parts them.
    if name.startswith(("attn_", "ssm_")):
        return mixer, role
    if name.startswith("indexer_"):
        return mixer, "indexers"
    if name.startswith("ple_"):
        return mixer, "n-gram table" if name == "ple_table" else "n-gram layers"
    return _within_feed_forward(names, name, layer)


def _within_feed_forward(names: ModuleNames, name: str, layer: Layer) -> tuple[str, Role]:
    block = f"{names.expert_block}." if names.expert_block else ""
    if name in _POST_NORM_MODULES:
        module = _POST_NORM_MODULES[name] if layer.has_post_norms else "post_attention_layernorm"
        return module, "routers" if isinstance(layer.feed_forward, Experts) else "dense layers"
    if name in _ROUTER_TENSORS:
        return block + names.router, "routers"
    if name == "ffn_gate_inp_shexp":
        return f"{block}shared_expert_gate", "routers"
    if name.endswith("_exps"):
        return f"{block}experts", "routed experts"
    projection = f"{name.split('_')[1]}_proj"
    if name.endswith("_shexp"):
        return f"{block}{names.shared_expert}.{projection}", "shared experts"
    return f"{names.dense}.{projection}", "dense layers"


def _classes(names: ModuleNames, path: str, children: set[str]) -> list[str]:
    """DeepSeek's rule files name V2's and V3's classes separately, so the prefix matters."""
    prefix, name = names.class_prefix, path.rpartition(".")[2]
    if name.isdigit():
        return [f"{prefix}DecoderLayer"]
    if f"{path}.experts" in children:
        return [names.expert_block_class]
    if f"{path}.forget_gate" in children:
        return [f"{prefix}LinearAttention"]
    if "norm" in name:
        return [f"{prefix}RMSNorm"]
    by_name = {
        "": f"{prefix}ForCausalLM",
        "model": f"{prefix}Model",
        "layers": "ModuleList",
        "experts": "ModuleList",
        names.router: names.router_class,
        _DELTA_NET: f"{prefix}GatedDeltaNet",
        names.attention: f"{prefix}Attention",
        names.dense: f"{prefix}MLP",
        names.shared_expert: f"{prefix}MLP",
        names.embedding.rpartition(".")[2]: "Embedding",
        **dict.fromkeys(_GATED_STREAMS_MODULES.values(), f"{prefix}GatedResidual"),
        **dict.fromkeys(("attn_hc", "ffn_hc"), f"{prefix}HyperConnection"),
        "hc_head": f"{prefix}HyperHead",
        "forget_gate": f"{prefix}ForgetGate",
        "o_a_proj": f"{prefix}GroupedLinear",
    }
    return [by_name.get(name, "Linear")]
