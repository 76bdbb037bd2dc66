"""What llama.cpp's converter does for the families with an indexer, and for Gemma-4, Qwen3-VL and Mistral 4.

Each layout takes the stored tensors and the config, and returns the tensors and the architecture's own keys.
"""

import re

import numpy as np

from tests.engine.gguf_layouts import arrange_hybrid


def _renamed(stored, *rules):
    """Each rule is a pattern and its replacement, and all of them act in turn."""
    for pattern, replacement in rules:
        stored = {re.sub(pattern, replacement, name): values for name, values in stored.items()}
    return stored


def _in_layer(pattern, replacement):
    """A rule that gives a layer's tensor its final name. The pattern's own groups count from two."""
    return rf"^model\.layers\.(\d+)\.{pattern}(?:\.weight)?$", rf"blk.\1.{replacement}"


def _indexer_keys(heads, size, top_k, **others):
    keys = {"head_count": heads, "key_length": size, "top_k": top_k, **others}
    return {f"attention.indexer.{key}": value for key, value in keys.items()}


def _dsa_keys(config, **others):
    if "indexer_types" in config:
        others["types"] = [kind == "full" for kind in config["indexer_types"]]
    return _indexer_keys(config["index_n_heads"], config["index_head_dim"], config["index_topk"], **others)


def _mhc_keys(config):
    limits = [config["swiglu_limit"]] * (config["num_hidden_layers"] + config.get("num_nextn_predict_layers", 0))
    return {
        "hyper_connection.count": config["hc_mult"],
        "hyper_connection.sinkhorn_iterations": config["hc_sinkhorn_iters"],
        "hyper_connection.epsilon": config["hc_eps"],
        "swiglu_clamp_exp": limits,
        "swiglu_clamp_shexp": limits,
    }


def _qwen4(stored, config):
    (layer,) = (number - 1 for number in config["ple_layer_ids"])
    prefix = f"model.layers.{layer}.ple.ple_embedding."
    shards = [stored.pop(f"{prefix}ngram_embedding.shard_{n}.weight") for n in range(config["split_ngram_parts"])]
    ratios = [config["indexer_compress_ratio"] * (kind != "linear_attention") for kind in config["layer_types"]]
    keys = {
        **_indexer_keys(config["indexer_n_heads"], config["indexer_head_dim"], config["indexer_budget"]),
        "attention.compress_ratios": ratios,
        "hyper_connection.count": config["hc_count"],
        "hyper_connection.low_rank": config["hc_lowrank"],
        "embedding_length_per_layer_input": shards[0].shape[1],
        "ple.layers": [layer],
        "ple.conv_kernel": config["ple_conv_kernel_size"],
        **{f"ple.{key}": config[key] for key in ("ngram_size", "heads_per_ngram", "eos_token_id")},
        "ple.layer_multipliers": stored.pop(f"{prefix}layer_multipliers").tolist(),
        "ple.head_offsets": stored.pop(f"{prefix}ngram_heads_offsets").tolist(),
        "ple.head_vocab_sizes": stored.pop(f"{prefix}ngram_heads_vocab_sizes").tolist(),
    }
    if "mtp.fc_hidden.weight" in stored:
        ratios.append(config["indexer_compress_ratio"])
        stored["mtp.fc.weight"] = np.hstack([stored.pop(f"mtp.fc_{part}.weight") for part in ("embedding", "hidden")])
    stored = {name: values + 1 if "ple.norm" in name else values for name, values in stored.items()}
    stored = _renamed(
        arrange_hybrid(stored, config, split_qkvz=True),
        (r"hc_norm|input_mix_weight_(down|up)|block_(inject)_weight", lambda match: match[1] or match[2] or "norm"),
        (r"model\.hyper_connection_mixer\.", "output_hc_"),
        (r"mtp\.hyper_connection_mixer\.", f"blk.{config['num_hidden_layers']}.nextn.hc_head_"),
        _in_layer(r"attn_hyper_connection\.(\w+)", r"hc_attn_\2.weight"),
        _in_layer(r"mlp_hyper_connection\.(\w+)", r"hc_ffn_\2.weight"),
        _in_layer(r"ple\.(\w+?)(?:_proj)?", r"ple_\2.weight"),
        _in_layer(r"self_attn\.indexer\.(\w+?)_(?:layer)?(norm|proj)", r"indexer.\2_\3.weight"),
    )
    for name in list(stored):
        if "index_qk" in name:
            halves = np.split(stored.pop(name), [-config["indexer_head_dim"]])
            stored |= {name.replace("index_qk", part): half for part, half in zip("qk", halves, strict=True)}
        elif "_inject" in name:
            parts = [stored.pop(name.replace("inject", "down")), stored.pop(name)]
            stored[name.replace("inject", "down_inject")] = np.concatenate(parts)
        elif "ple_conv1d" in name:
            stored[name] = stored[name].squeeze()
    return stored | {"per_layer_token_embd.weight": np.concatenate(shards)}, keys


def _deepseek4(stored, config):
    attention = {"wq_a": "q_a", "wq_b": "q_b", "q_norm": "q_a_norm", "wkv": "kv", "(?:kv_)?norm": "kv_a_norm"}
    attention |= {"wo_a": "output_a", "wo_b": "output_b", "attn_sink": "sinks"}
    index, has_mtp = config["num_hidden_layers"], "mtp.0.h_proj.weight" in stored
    if has_mtp:
        stored["mtp.0.eh_proj.weight"] = np.hstack([stored.pop(f"mtp.0.{part}_proj.weight") for part in "eh"])
    stored = _renamed(
        stored,
        (r"^mtp\.0\.norm", "mtp.0.shared_head.norm"),
        (r"^mtp\.0", f"layers.{index}"),
        (r"^(model\.)?", "model."),
        (r"model\.embed\.", "model.embed_tokens."),
        (r"model\.head\.", "lm_head."),
        _in_layer(r"(hc_head_\w+)", r"nextn.\2.weight"),
        (r"model\.hc_head(?:_|\.hc_)(\w+)", r"output_hc_\1.weight"),
        *(_in_layer(rf"attn\.{theirs}", f"attn_{ours}.weight") for theirs, ours in attention.items()),
        _in_layer(r"(?:attn\.)?(attn|indexer)\.compressor\.w?(\w+)", r"\2_compressor_\3.weight"),
        _in_layer(r"attn\.indexer\.wq_b", "indexer.attn_q_b.weight"),
        _in_layer(r"attn\.indexer\.weights_proj", "indexer.proj.weight"),
        _in_layer(r"(hc_\w+|attn_norm|ffn_norm)", r"\2.weight"),
        _in_layer(r"ffn\.gate", "ffn_gate_inp.weight"),
        _in_layer(r"ffn\.gate\.bias", "exp_probs_b.bias"),
        _in_layer(r"ffn\.gate\.tid2eid", "ffn_gate_tid2eid.weight"),
        *(
            _in_layer(rf"ffn\.shared_experts\.w{number}", f"ffn_{part}_shexp.weight")
            for number, part in enumerate(("gate", "down", "up"), 1)
        ),
    )
    ratios = [config["compress_rates"].get(kind, 0) for kind in config["layer_types"]]
    keys = {
        **_dsa_keys(config),
        **_mhc_keys(config),
        "attention.compress_ratios": ratios + [0] * has_mtp,
        "attention.compress_rope_freq_base": config["compress_rope_theta"],
        "rope.freq_base": config["rope_parameters"]["main"]["rope_theta"],
        "attention.sliding_window": config["sliding_window"],
        "attention.output_group_count": config["o_groups"],
        "attention.output_lora_rank": config["o_lora_rank"],
        "hash_layer_count": config["mlp_layer_types"].count("hash_moe"),
        "expert_gating_func": 4,
        "expert_weights_norm": True,
    }
    return {name: values.astype(np.int32) if "tid2eid" in name else values for name, values in stored.items()}, keys


def _glm5_next(stored, config):
    stored = _renamed(
        stored,
        _in_layer(r"(hc_\w+)", r"\2.weight"),
        _in_layer(r"self_attn\.([qkv])_conv1d", r"ssm_conv1d_\2.weight"),
        _in_layer(r"self_attn\.([fg]_[ab])_proj", r"ssm_\2.weight"),
        _in_layer(r"self_attn\.([qkv])_proj", r"attn_\2.weight"),
        _in_layer(r"self_attn\.b_proj", "ssm_beta.weight"),
        _in_layer(r"self_attn\.o_norm", "ssm_norm.weight"),
        _in_layer(r"self_attn\.A_log", "ssm_a"),
        _in_layer(r"self_attn\.dt_bias", "ssm_dt.bias"),
        _in_layer(r"self_attn\.indexer\.index_kpool_compress_(\w+)", r"indexer_compressor_\2.weight"),
    )
    stored |= {name: -np.exp(values) for name, values in stored.items() if name.endswith("ssm_a")}
    stored |= {name: values[None] for name, values in stored.items() if "conv1d" in name}
    keys = {
        **_dsa_keys(config, kpool=config["index_kpool"], kpool_select_tail=True),
        **_mhc_keys(config),
        "attention.head_count_kv": [int(kind != "linear_attention") for kind in config["layer_types"]],
        "kda.head_dim": config["linear_head_dim"],
    }
    floor = config["linear_lower_bound"]
    return stored, keys | ({"kda.gate_lower_bound": floor} if floor else {})


def _gemma4(stored, config):
    ((full,), rope) = config["per_layer_config"].values(), config["full_attention"]
    slides, size = [kind == "sliding_attention" for kind in config["layer_types"]], full["head_dim"]
    stored = _renamed(
        stored,
        _in_layer(r"router\.scale", "ffn_gate_inp.scale"),
        _in_layer(r"router\.per_expert_scale", "ffn_down_exps.scale"),
        _in_layer(r"experts\.(\w+)_proj", r"ffn_\2_exps.weight"),
        _in_layer("layer_scalar", "layer_output_scale.weight"),
    )
    is_turned = np.arange(size // 2) < size * rope["partial_rotary_factor"] / 2
    kv_heads = config["num_key_value_heads"]
    keys = {
        "attention.head_count_kv": [kv_heads if each else full.get("num_key_value_heads", kv_heads) for each in slides],
        "attention.sliding_window": config["sliding_window"],
        "attention.sliding_window_pattern": slides,
        "attention.shared_kv_layers": 0,
        "embedding_length_per_layer_input": 0,
        "final_logit_softcapping": config["final_logit_softcapping"],
        "rope.freq_base": rope["rope_theta"],
        "rope.freq_base_swa": config["sliding_attention"]["rope_theta"],
    }
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        keys |= {key: size, f"{key}_swa": config["head_dim"]}
    if config["enable_moe_block"]:
        keys["expert_used_count"] = config["top_k_experts"]
    return stored | {"rope_freqs.weight": np.where(is_turned, 1, 1e30).astype(np.float32)}, keys


def _qwen3_vl(stored, config):
    for name in [name for name in stored if "gate_up_proj" in name]:
        halves = zip(("gate", "up"), np.split(stored.pop(name), 2, axis=1), strict=True)
        stored |= {name.replace("gate_up", part): half for part, half in halves}
    stored = _renamed(stored, _in_layer(r"mlp\.experts\.(\w+)_proj", r"ffn_\2_exps.weight"))
    return stored, {"n_deepstack_layers": len(config["vision_config"]["deepstack_visual_indexes"])}


def _minimax_m3(stored, config):
    stored = {name: values + 1 if name.endswith("norm.weight") else values for name, values in stored.items()}
    for name in [name for name in stored if "gate_up_proj" in name or "experts.down_proj" in name]:
        values, parts = stored.pop(name), ("gate", "up") if "gate_up" in name else ("down",)
        halves = zip(parts, np.split(values, len(parts), axis=-2), strict=True)
        stored |= {re.sub("gate_up|down", part, name): half for part, half in halves}
    stored = _renamed(
        stored,
        _in_layer(r"mlp\.experts\.(\w+)_proj", r"ffn_\2_exps.weight"),
        _in_layer(r"self_attn\.indexer\.(\w+)", r"indexer.\2.weight"),
        _in_layer(r"self_attn\.([qk])_(norm)", r"attn_\2_\3.weight"),
        _in_layer(r"self_attn\.([qkv])_proj", r"attn_\2.weight"),
    )
    keys = _indexer_keys(
        *(config[f"index_{key}"] for key in ("n_heads", "head_dim", "topk_blocks")),
        block_size=config["index_block_size"],
        local_blocks=config["index_local_blocks"],
        types=[kind != "full_attention" for kind in config["layer_types"]],
    )
    return stored, keys | {"expert_gating_func": 2, "expert_weights_norm": True}


def _mistral4(stored, config):
    keys = {
        "attention.temperature_scale": config["llama_4_scaling_beta"],
        "attention.temperature_length": config["original_max_position_embeddings"],
        "expert_weights_norm": True,
    }
    return _renamed(stored, _in_layer(r"mlp\.experts\.([a-z_]+)_proj", r"ffn_\2_exps.weight")), keys


LAYOUTS = {
    "qwen4exp": _qwen4,
    "deepseek4": _deepseek4,
    "deepseek32": lambda stored, config: (stored, _dsa_keys(config)),
    "glm-dsa": lambda stored, config: (stored, _dsa_keys(config)),
    "glm5-next": _glm5_next,
    "gemma4": _gemma4,
    "qwen3vl": _qwen3_vl,
    "qwen3vlmoe": _qwen3_vl,
    "minimax-m3": _minimax_m3,
    "mistral4": _mistral4,
}
