"""The model as Hugging Face's tree of modules, which is what rule files speak of."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

from engine.families.parts import ModuleNames
from engine.model import Model
from engine.placement.rules import Module
from ktcore.description import Experts, Layer

Role = Literal[
    "embedding",
    "attention",
    "recurrent layers",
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
_DELTA_NET = "linear_attn"
_DELTA_NET_MODULES = {
    "attn_qkv": "in_proj_qkv",
    "attn_gate": "in_proj_z",
    "ssm_alpha": "in_proj_a",
    "ssm_beta": "in_proj_b",
    "ssm_norm": "norm",
    "ssm_out": "out_proj",
}
# These meet a layer's state or pages in one operation, so no rule can part them.
_DELTA_NET_OWN, _ATTENTION_OWN = ("ssm_conv1d", "ssm_a", "ssm_dt"), ("attn_sinks",)


@dataclass(frozen=True)
class Owner:
    """The module that holds a tensor."""

    path: str
    role: Role
    layer: int | None = None


def owner_of(model: Model, tensor: str) -> Owner:
    names = model.family.modules
    if not tensor.startswith("blk."):
        if tensor == "token_embd":
            return Owner(names.embedding, "embedding")
        return Owner(names.head if tensor == "output" else "model.norm", "output")
    _, layer, name = tensor.removesuffix(".bias").split(".")
    path, role = _within_layer(names, name, model.description.all_layers[int(layer)])
    return Owner(f"model.layers.{layer}.{path}", role, int(layer))


def attention_path(model: Model, layer: int) -> str:
    is_recurrent = model.description.all_layers[layer].is_recurrent
    return f"model.layers.{layer}.{_DELTA_NET if is_recurrent else model.family.modules.attention}"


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


def _within_layer(names: ModuleNames, name: str, layer: Layer) -> tuple[str, Role]:
    if name.startswith("nextn_"):
        return "eh_proj" if name.endswith("_proj") else name.removeprefix("nextn_"), "prediction"
    if name in _DELTA_NET_OWN:
        return _DELTA_NET, "recurrent layers"
    if name in _ATTENTION_OWN:
        return names.attention, "attention"
    if layer.is_recurrent and name in _DELTA_NET_MODULES:
        return f"{_DELTA_NET}.{names.fused_projections.get(name, _DELTA_NET_MODULES[name])}", "recurrent layers"
    if name in _ATTENTION_MODULES:
        return f"{names.attention}.{_ATTENTION_MODULES[name]}", "attention"
    if name == "attn_norm":
        return "input_layernorm", "recurrent layers" if layer.is_recurrent else "attention"
    if name == "ffn_norm":
        return "post_attention_layernorm", "routers" if isinstance(layer.feed_forward, Experts) else "dense layers"
    if name in ("ffn_gate_inp", "exp_probs_b"):
        return f"{names.expert_block}.{names.router}", "routers"
    if name == "ffn_gate_inp_shexp":
        return f"{names.expert_block}.shared_expert_gate", "routers"
    if name.endswith("_exps"):
        return f"{names.expert_block}.experts", "routed experts"
    projection = f"{name.split('_')[1]}_proj"
    if name.endswith("_shexp"):
        return f"{names.expert_block}.{names.shared_expert}.{projection}", "shared experts"
    return f"{names.dense}.{projection}", "dense layers"


def _classes(names: ModuleNames, path: str, children: set[str]) -> list[str]:
    """DeepSeek's rule files name V2's and V3's classes separately, so the prefix matters."""
    prefix, name = names.class_prefix, path.rpartition(".")[2]
    if f"{path}.experts" in children:
        return [names.expert_block_class]
    if name.isdigit():
        return [f"{prefix}DecoderLayer"]
    if name.endswith("norm"):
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
    }
    return [by_name.get(name, "Linear")]
