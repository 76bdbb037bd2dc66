"""Writes a Hugging Face folder as GGUF, with the names, metadata and row order that published files have."""

import json
import re
from dataclasses import dataclass, replace

import gguf
import numpy as np
from safetensors.numpy import load_file

from tests.engine.gguf_layouts import arrange_gpt_oss, arrange_hybrid
from tests.engine.gguf_recent_layouts import LAYOUTS

_ARCHITECTURES = {
    "mixtral": "llama",
    "deepseek_v2": "deepseek2",
    "deepseek_v3": "deepseek2",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "gpt_oss": "gpt-oss",
    "minimax_m2": "minimax-m2",
    "glm4_moe_lite": "deepseek2",
    "qwen4_exp_text": "qwen4exp",
    "deepseek_v4": "deepseek4",
    "deepseek_v32": "deepseek32",
    "glm_moe_dsa": "glm-dsa",
    "glm5_next_text": "glm5-next",
    "gemma4_text": "gemma4",
    "qwen3_vl_text": "qwen3vl",
    "qwen3_vl_moe_text": "qwen3vlmoe",
    "minimax_m3_vl_text": "minimax-m3",
}
# The gguf package does not know these architectures, but most of their tensors are named as in a relative.
_NAMED_LIKE = {
    "qwen4exp": "qwen35moe",
    **dict.fromkeys(("deepseek32", "deepseek4", "glm5-next", "minimax-m3"), "glm-dsa"),
}
_BY_LAYER = ("swiglu_clamp_exp", "swiglu_clamp_shexp", "attention.compress_ratios")
_HYBRIDS = ("qwen3next", "qwen35", "qwen35moe")
_PREDICTION_NAMES = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GLM4_MOE, 8)
_KEYS = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "kv_lora_rank": "attention.kv_lora_rank",
    "qk_rope_head_dim": "rope.dimension_count",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "num_experts": "expert_count",
    "num_local_experts": "expert_count",
    "n_routed_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
    "routed_scaling_factor": "expert_weights_scale",
    "rope_theta": "rope.freq_base",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
}
_YARN_KEYS = {
    "rope_type": "rope.scaling.type",
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
}


@dataclass
class Gguf:
    architecture: str
    metadata: dict  # keys lack the architecture's prefix
    tensors: dict  # float32 arrays

    def write(self, path, type_of=lambda name: "F32"):
        writer = start_gguf(path, self.architecture, self.metadata)
        for name, (kind, encoded) in self._encode(type_of).items():
            writer.add_tensor(name, encoded, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path

    def without_mtp(self):
        """What llama.cpp's converter writes with --no-mtp."""
        layers = self.metadata["block_count"] - 1
        metadata = {key: value for key, value in self.metadata.items() if key != "nextn_predict_layers"}
        metadata |= {key: metadata[key][:layers] for key in _BY_LAYER if key in metadata}
        tensors = {name: values for name, values in self.tensors.items() if not name.startswith(f"blk.{layers}.")}
        return Gguf(self.architecture, metadata | {"block_count": layers}, tensors)

    def only_mtp(self):
        """What it writes with --mtp. That has copies of the embedding and output, and no n-gram table."""
        prefix = f"blk.{self.metadata['block_count'] - 1}."
        kept = (prefix, "token_embd.", "output.", "output_norm.")
        tensors = {name: values for name, values in self.tensors.items() if name.startswith(kept)}
        if self.architecture == "deepseek4":
            tensors = {name.replace(f"{prefix}nextn.hc_head", "output_hc"): values for name, values in tensors.items()}
        metadata = {key: value for key, value in self.metadata.items() if not key.startswith("ple.")}
        return Gguf(self.architecture, metadata, tensors)

    def rounded(self, type_of):
        """The weights that a file of these types stands for."""
        encoded = self._encode(type_of)
        return replace(self, tensors={name: gguf.dequantize(data, kind) for name, (kind, data) in encoded.items()})

    def _encode(self, type_of):
        encoded = {}
        for name, values in self.tensors.items():
            if values.dtype == np.int32:
                encoded[name] = gguf.GGMLQuantizationType.I32, values
                continue
            is_exact = values.ndim == 1 or re.search("gate_inp|conv1d|bias", name)
            kind = gguf.GGMLQuantizationType["F32" if is_exact else type_of(name)]
            encoded[name] = kind, gguf.quantize(np.ascontiguousarray(values), kind)
        return encoded


def start_gguf(path, architecture, metadata):
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in metadata.items():
        item_type = gguf.GGUFValueType.UINT64 if key == "ple.layer_multipliers" else None
        writer.add_key_value(f"{architecture}.{key}", value, gguf.GGUFValueType.get_type(value), item_type)
    return writer


def convert(folder, *, split_kv_b=True, stack_experts=True, split_qkvz=True):
    config = json.loads((folder / "config.json").read_text())
    config |= config.get("text_config", {})
    rope = config.get("rope_parameters", {})
    config |= {"rope_type": "default"} | rope.get("compress", rope)
    architecture = _ARCHITECTURES.get(config["model_type"], config["model_type"].replace("_", ""))
    stored = _text_part(load_file(folder / "model.safetensors"))
    if architecture in _HYBRIDS:
        stored = arrange_hybrid(stored, config, split_qkvz)
    if architecture == "gpt-oss":
        stored = arrange_gpt_oss(stored)
    stored, own_keys = LAYOUTS[architecture](stored, config) if architecture in LAYOUTS else (stored, {})
    tensors = _rename(stored, _NAMED_LIKE.get(architecture, architecture), stack_experts)
    if architecture in ("llama", "granitemoe"):
        _interleave_heads(tensors, config)
    if "kv_lora_rank" in config and split_kv_b:
        _split_kv_b(tensors, config)
    if config["rope_type"] == "llama3":
        tensors["rope_freqs.weight"] = _llama3_divisors(config)
    return Gguf(architecture, _metadata(config, tensors) | own_keys, tensors)


def _text_part(stored):
    """Without any vision tower, and with the names that the text model has by itself."""
    text = {name: values for name, values in stored.items() if not re.search("vision|visual|connector|mm_proj", name)}
    names = (re.sub(r"(language|text)_model\.", "", name).replace("model.blocks", "model.layers") for name in text)
    return dict(zip(names, text.values(), strict=True))


def _metadata(config, tensors):
    keys = _KEYS | (_YARN_KEYS if config["rope_type"] == "yarn" else {})
    metadata = {theirs: config[ours] for ours, theirs in keys.items() if config.get(ours) is not None}
    if any(".nextn." in name for name in tensors):
        metadata |= {"block_count": config["num_hidden_layers"] + 1, "nextn_predict_layers": 1}
    if config.get("mscale_all_dim"):
        metadata["rope.scaling.yarn_log_multiplier"] = 0.1 * config["mscale_all_dim"]
    if config["model_type"] in ("deepseek_v3", "deepseek_v32") or config["model_type"].startswith("glm"):
        metadata |= {"expert_gating_func": 2, "expert_weights_norm": config["norm_topk_prob"]}
    if "partial_rotary_factor" in config:
        metadata["rope.dimension_count"] = int(config["head_dim"] * config["partial_rotary_factor"])
    if "mrope_section" in config:
        metadata["rope.dimension_sections"] = [*config["mrope_section"], 0]
    if config["model_type"] == "gpt_oss":
        metadata["attention.sliding_window"] = config["sliding_window"]
    return metadata


def _rename(stored, architecture, stack_experts):
    kinds = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
    names, tensors, stacks = gguf.get_tensor_name_map(kinds[architecture], 8), {}, {}
    for name, values in stored.items():
        if name.startswith(("blk.", "output_hc", "per_layer_token_embd", "rope_freqs")):
            tensors[name] = values
        elif expert := re.fullmatch(r"model\.layers\.(\d+)\.\w+\.experts\.(\d+)\.(\w+?)(?:_proj)?\.weight", name):
            part = {"w1": "gate", "w3": "up", "w2": "down"}.get(expert[3], expert[3])
            stacks.setdefault(f"blk.{expert[1]}.ffn_{part}", {})[int(expert[2])] = values
        elif fused := re.fullmatch(r"model\.layers\.(\d+)\.block_sparse_moe\.input_linear\.weight", name):
            for part, half in zip(("gate", "up"), np.split(values, 2, axis=1), strict=True):
                tensors[f"blk.{fused[1]}.ffn_{part}_exps.weight"] = half
        elif re.search(r"layers\.\d+\.(eh_proj|[eh]norm|embed_tokens|shared_head)", name):  # the same in any family
            tensors[_PREDICTION_NAMES.get_name(name, try_suffixes=(".weight",))] = values
        else:
            name = name.replace("e_score_correction_bias", "e_score_correction.bias")
            tensors[names.get_name(name, try_suffixes=(".weight", ".bias"))] = values
    for name, experts in stacks.items():
        if stack_experts:
            tensors[f"{name}_exps.weight"] = np.stack([experts[number] for number in sorted(experts)])
        else:
            tensors |= {f"{name}.{number}.weight": values for number, values in experts.items()}
    if architecture in ("glm4moe", "gpt-oss", *_HYBRIDS):
        return {name.replace(".ffn_norm", ".post_attention_norm"): values for name, values in tensors.items()}
    return tensors


def _interleave_heads(tensors, config):
    size = config["hidden_size"] // config["num_attention_heads"]
    for name, values in tensors.items():
        if re.search(r"attn_[qk]\.", name):
            order = np.arange(len(values)).reshape(-1, 2, size // 2).transpose(0, 2, 1).ravel()
            tensors[name] = values[order]


def _split_kv_b(tensors, config):
    for name in [name for name in tensors if "attn_kv_b" in name]:
        heads = tensors.pop(name).reshape(config["num_attention_heads"], -1, config["kv_lora_rank"])
        keys, values = np.split(heads, [config["qk_nope_head_dim"]], axis=1)
        tensors[name.replace("kv_b", "k_b")] = keys.transpose(0, 2, 1)
        tensors[name.replace("kv_b", "v_b")] = values


def _llama3_divisors(config):
    pairs = config["head_dim"] // 2
    wavelengths = 2 * np.pi * config["rope_theta"] ** (np.arange(pairs) / pairs)
    turns = config["original_max_position_embeddings"] / wavelengths
    kept_speed = np.interp(turns, [config["low_freq_factor"], config["high_freq_factor"]], [1 / config["factor"], 1])
    return (1 / kept_speed).astype(np.float32)
