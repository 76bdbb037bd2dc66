"""Tiny random models of each family, saved as Hugging Face folders that ktserve can serve."""

import copy
import json
import tempfile
from functools import partial
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

BOS, EOS = 256, 257  # after the 256 bytes
VOCAB_SIZE = 258
ORIGINAL_CONTEXT = 32  # of the families whose RoPE is scaled, so that a short prompt goes beyond it
WINDOW = 21  # of the sliding layers: more than a page, and no multiple of one
INDEX_BUDGET = 24  # the tokens that an indexer picks
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def scaled_rope(kind, **settings):
    shared = {"rope_theta": 10000.0, "factor": 32.0, "original_max_position_embeddings": ORIGINAL_CONTEXT}
    return {"rope_type": kind, **shared, **settings}


_COMMON = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-6,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": None,
}
_QWEN_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_GROUPED_EXPERTS = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
    "n_shared_experts": 1,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
    "first_k_dense_replace": 1,
}
_DEEPSEEK = {
    **_GROUPED_EXPERTS,
    "num_key_value_heads": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 24,
    "rope_parameters": scaled_rope("yarn", beta_fast=32.0, beta_slow=1.0, mscale=0.707, mscale_all_dim=0.707),
}
_HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
}
_HYBRID_EXPERTS = {**_HYBRID, **_QWEN_EXPERTS, "shared_expert_intermediate_size": 96}
HYBRID_FAMILIES = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")
# With few heads, many keys would score zero in all of them, and transformers breaks such ties in no fixed way.
_INDEXER = {"index_n_heads": 16, "index_head_dim": 32, "index_topk": INDEX_BUDGET}
_UNGROUPED = {"n_group": 1, "topk_group": 1}
_GEMMA = {
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": WINDOW,
    "head_dim": 32,
    "global_head_dim": 64,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 4.0,
}
SPARSE_FAMILIES = {
    "qwen4_exp_text": {
        **_HYBRID_EXPERTS,
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]},
        "output_gate_type": "sigmoid",
        "hc_lowrank": 32,
        "ple_layer_ids": [1],
        "ple_embed_dim": 128,
        "heads_per_ngram": 2,
        "ngram_vocab_size_base": 100,
        "split_ngram_parts": 4,
        "indexer_n_heads": 16,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 32,
        "indexer_budget": INDEX_BUDGET,
        "indexer_compress_ratio": 4,
    },
    "deepseek_v4": {
        **_INDEXER,
        "index_topk": INDEX_BUDGET // 4,  # it counts compressed entries
        "num_hidden_layers": 3,
        "compress_ratios": [0, 4, 128],
        "compress_rate_hca": 16,  # in place of 128, so that a short prompt has several entries
        "num_hash_layers": 1,
        "sliding_window": WINDOW,
        "num_key_value_heads": 1,
        "head_dim": 64,
        "qk_rope_head_dim": 16,
        "q_lora_rank": 32,
        "o_groups": 2,
        "o_lora_rank": 32,
        "intermediate_size": 64,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "swiglu_limit": 1.5,
        "rope_parameters": scaled_rope("yarn", beta_fast=32.0, beta_slow=1.0),
    },
    "deepseek_v32": {**_DEEPSEEK, **_INDEXER},
    "glm_moe_dsa": {
        **_DEEPSEEK,
        **_INDEXER,
        **_UNGROUPED,
        "indexer_types": ["full", "shared"],
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4},
    },
    "glm5_next": {
        **{key: value for key, value in _DEEPSEEK.items() if key != "rope_parameters"},
        **_INDEXER,
        **_UNGROUPED,
        "layer_types": ["linear_attention", "full_attention"],
        "mlp_layer_types": ["dense", "sparse"],
        "qk_rope_head_dim": 0,
        "index_kpool": 4,
        "linear_num_heads": 4,
        "linear_head_dim": 32,
        "swiglu_limit": 1.5,
    },
    "minimax_m3_vl_text": {
        "layer_types": ["full_attention", "indexed_attention"],
        "mlp_layer_types": ["dense", "sparse"],
        "head_dim": 32,
        "rotary_dim": 16,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5},
        "dense_intermediate_size": 96,
        "shared_intermediate_size": 64,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "index_n_heads": 2,
        "index_head_dim": 32,
        "index_block_size": 8,
        "index_topk_blocks": INDEX_BUDGET // 8,
    },
}
# The MTP layers that keep the model's residual streams.
_LAYERS_WITH_STREAMS = {
    "deepseek_v4": {"compress_ratios": [0], "num_hash_layers": 0},
    "qwen4_exp_text": {"layer_types": ["full_attention"], "ple_layer_ids": []},
}
_ZERO_CENTRED_FAMILIES = (*HYBRID_FAMILIES, "qwen4_exp_text", "minimax_m3_vl_text")
# An indexer's choice is discrete, so rounding could tip a near tie. With these weights the tests' prompt meets none.
_SEEDS = {"qwen4_exp_text": 5, "deepseek_v32": 3, "glm5_next": 1, "minimax_m3_vl_text": 1}
FAMILIES = {
    "llama": {"rope_parameters": scaled_rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0)},
    "granitemoe": {
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "attention_multiplier": 0.2,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.6,
        "logits_scaling": 1.5,
    },
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "deepseek_v2": {**_DEEPSEEK, "topk_method": "group_limited_greedy", "n_shared_experts": 2},
    "deepseek_v3": {**_DEEPSEEK, "norm_topk_prob": True},
    "qwen2": {"rope_parameters": scaled_rope("yarn")},
    "qwen2_moe": {**_QWEN_EXPERTS, "shared_expert_intermediate_size": 96},
    "qwen3": {"head_dim": 32},
    "qwen3_moe": {**_QWEN_EXPERTS, "head_dim": 32, "norm_topk_prob": True},
    "glm4_moe": {**_GROUPED_EXPERTS, "head_dim": 32, "attention_bias": True, "use_qk_norm": True},
    "qwen3_next": _HYBRID_EXPERTS,
    "qwen3_5_text": _HYBRID,
    "qwen3_5_moe_text": _HYBRID_EXPERTS,
    "gpt_oss": {
        "num_hidden_layers": 3,
        "head_dim": 32,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "sliding_window": WINDOW,
        "rope_parameters": scaled_rope("yarn", beta_fast=32.0, beta_slow=1.0, truncate=False),
    },
    "minimax_m2": {"head_dim": 32, "rotary_dim": 16, "num_local_experts": 8, "num_experts_per_tok": 2},
    "gemma4_text": {
        **_GEMMA,
        "enable_moe_block": True,
        "num_experts": 8,
        "top_k_experts": 2,
        "moe_intermediate_size": 64,
    },
    "glm4_moe_lite": {**_DEEPSEEK, **_UNGROUPED, "rope_parameters": {"rope_type": "default", "rope_theta": 1e4}},
    "mistral4": {
        **_DEEPSEEK,
        **_UNGROUPED,
        "rope_parameters": scaled_rope("yarn", mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.3),
    },
    **SPARSE_FAMILIES,
}
_TINY_TOWER = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "projection_intermediate_size": 8}


def save_tiny_model(family: str, folder: Path, **config_overrides):
    """`family` is a transformers model type. Returns the float32 model that was saved."""
    model = tiny_model(family, **config_overrides)
    model.save_pretrained(folder)
    _save_tokenizer(folder)
    return model


def save_tiny_predicting_model(family: str, folder: Path, **config_overrides):
    """The same model with a multi-token-prediction (MTP) layer, stored as that family stores it.

    Returns the model, and a function from n + 1 tokens to that layer's logits for the token after each next one.
    Its second argument says how many of the last tokens are the layer's own drafts.
    """
    model = save_tiny_model(family, folder, **config_overrides)
    if family in _LAYERS_WITH_STREAMS:
        return model, _add_mtp_layer_with_streams(family, folder, model, config_overrides)
    text, trunk = model.config.get_text_config(), model.get_decoder()
    index, size = text.num_hidden_layers, text.hidden_size
    is_qwen = family in HYBRID_FAMILIES
    last = {"layer_types": "full_attention", "mlp_layer_types": "sparse", "indexer_types": "full"}
    kinds = {key: [*FAMILIES[family][key], kind] for key, kind in last.items() if key in FAMILIES[family]}
    deeper = tiny_model(family, **config_overrides | kinds | {"num_hidden_layers": index + 1})
    generator = torch.Generator().manual_seed(1)
    shapes = {"enorm": [size], "hnorm": [size], "eh_proj": [size, 2 * size], "shared_head.norm": [size]}
    own = {name: _random_weight(name, shape, generator) for name, shape in shapes.items()}
    copies = {"embed_tokens": trunk.embed_tokens.weight, "shared_head.head": model.lm_head.weight}

    prefix = f"model.{'language_model.' * (family == 'glm5_next')}layers.{index}."
    block = {name: weight for name, weight in _as_saved(deeper).items() if prefix in name and ".hc_" not in name}
    extras = {f"{prefix}{name}.weight": weight.clone() for name, weight in (own | copies).items()}
    _store_mtp_layer(folder, _as_qwen_stores_it(block, own, prefix) if is_qwen else block | extras)

    def norm(x, name):
        return torch.nn.functional.rms_norm(x, [size], own[name], text.rms_norm_eps)

    def run_layer(next_tokens, hidden):
        embedded, positions = trunk.embed_tokens(next_tokens), torch.arange(hidden.shape[1])[None]
        x = torch.cat([norm(embedded, "enorm"), norm(hidden, "hnorm")], -1) @ own["eh_proj"].T
        mask = torch.full((1, 1, x.shape[1], x.shape[1]), -torch.inf).triu(1)
        if family in SPARSE_FAMILIES:
            # Imported here, so that `make trial` can use this file with an older transformers.
            from transformers.masking_utils import create_compression_mask

            mask = create_compression_mask(config=text, inputs_embeds=x, attention_mask=None, cache=None)
        positions = positions.expand(3, 1, -1) if family.startswith("qwen3_5") else positions
        turns = trunk.rotary_emb(x, positions) if hasattr(trunk, "rotary_emb") else None
        layer = deeper.get_decoder().layers[index]
        x = x + layer.self_attn(layer.input_layernorm(x), attention_mask=mask, position_embeddings=turns)[0]
        x = x + layer.mlp(layer.post_attention_layernorm(x))
        x = norm(x, "shared_head.norm")
        return model.lm_head(x), x

    return model, partial(_draft_logits, lambda tokens: trunk(tokens).last_hidden_state, run_layer)


def _draft_logits(run_model, run_layer, tokens, num_drafts=0):
    """The model never sees a draft, so in its row the layer reads what it gave in the row before."""
    tokens = torch.tensor([tokens])
    hidden = run_model(tokens[:, : tokens.shape[1] - 1 - num_drafts])
    for _ in range(num_drafts + 1):
        logits, own = run_layer(tokens[:, 1 : 1 + hidden.shape[1]], hidden)
        hidden = torch.cat([hidden, own[:, -1:]], 1)
    return logits[0].numpy()


def _add_mtp_layer_with_streams(family, folder, model, config_overrides):
    """The layer, with its own merge of the streams, is a transformers model of one layer whose input we replace.

    That input is as in DeepSeek's inference code for V4, and as in vLLM and SGLang for Qwen3.8.
    """
    is_qwen, size, trunk = family == "qwen4_exp_text", model.config.hidden_size, model.get_decoder()
    single = tiny_model(family, **config_overrides | _LAYERS_WITH_STREAMS[family] | {"num_hidden_layers": 1})
    width = size * (model.config.hc_count if is_qwen else 1)
    generator = torch.Generator().manual_seed(2)
    shapes = {"enorm": [size], "hnorm": [width], "e_proj": [size, size], "h_proj": [size, size]}
    own = {name: _random_weight(name, shape, generator) for name, shape in shapes.items()}
    saved = {name.removeprefix("model."): weight for name, weight in _as_saved(single).items()}
    if is_qwen:
        stored = {name: weight for name, weight in saved.items() if name.startswith(("layers.", "hyper_"))}
        stored |= {"fc_embedding.weight": own["e_proj"], "pre_fc_norm_embedding.weight": own["enorm"] - 1}
        stored |= {"fc_hidden.weight": own["h_proj"], "pre_fc_norm_hidden.weight": own["hnorm"] - 1}
    else:
        kept = {name: weight for name, weight in saved.items() if name.startswith(("layers.", "hc_head", "norm"))}
        kept |= {f"{name}.weight": weight for name, weight in own.items()}
        stored = {f"0.{name.removeprefix('layers.0.').replace('head.hc_', 'head_')}": kept[name] for name in kept}
    _store_mtp_layer(folder, {f"mtp.{name}": weight for name, weight in stored.items()})

    def project(x, part):
        normed = torch.nn.functional.rms_norm(x, x.shape[-1:], own[f"{part}norm"], model.config.rms_norm_eps)
        return normed.reshape(1, x.shape[1], -1, size) @ own[f"{part}_proj"].T

    def run_with_streams(decoder, tokens):
        streams = []
        with decoder.layers[-1].register_forward_hook(lambda module, inputs, output: streams.append(output)):
            return decoder(tokens, use_cache=False).last_hidden_state, streams[0]

    def run_layer(next_tokens, hidden):
        x = (project(trunk.embed_tokens(next_tokens), "e") + project(hidden, "h")).reshape(hidden.shape)
        with single.model.layers[0].register_forward_pre_hook(lambda module, inputs: (x,)):
            merged, streams = run_with_streams(single.model, next_tokens)
        return model.lm_head(merged), streams

    return partial(_draft_logits, lambda tokens: run_with_streams(trunk, tokens)[1], run_layer)


def _as_saved(model):
    """Saving gives the tensors their published names, and each expert its own."""
    with tempfile.TemporaryDirectory() as scratch:
        model.save_pretrained(scratch)
        return load_file(f"{scratch}/model.safetensors")


def _store_mtp_layer(folder, tensors):
    file = folder / "model.safetensors"
    save_file(load_file(file) | tensors, folder / "joined", {"format": "pt"})
    (folder / "joined").replace(file)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 1}))


def _as_qwen_stores_it(block, own, prefix):
    norms = {"pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm", "norm": "shared_head.norm"}
    stored = {f"mtp.{theirs}.weight": own[ours] - 1 for theirs, ours in norms.items()}
    stored |= {name.replace(prefix, "mtp.layers.0."): weight for name, weight in block.items()}
    return stored | {"mtp.fc.weight": own["eh_proj"]}


def tiny_model(family: str, **config_overrides):
    settings = copy.deepcopy(_COMMON | FAMILIES[family] | config_overrides)
    is_multimodal = family in ("glm5_next", "mistral4")
    kind = transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM
    if family == "glm5_next":  # transformers has it only with its vision tower
        settings = {"text_config": settings, "vision_config": _TINY_TOWER | {"out_hidden_size": 8}}
    config = transformers.AutoConfig.for_model(family, **settings)
    model = kind.from_config(config, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager")
    generator = torch.Generator().manual_seed(_SEEDS.get(family, 0))
    for name, weight in model.state_dict().items():
        if name.endswith("tid2eid"):
            weight.copy_(torch.rand(len(weight), config.n_routed_experts, generator=generator).topk(weight.shape[1])[1])
        if not weight.is_floating_point():
            continue
        weight.copy_(_random_weight(name, weight.shape, generator))
        if name.endswith("A_log"):
            weight.copy_(torch.linspace(-4, 0, len(weight)).bfloat16())  # some heads remember for hundreds of tokens
        elif name.endswith("gate_up_proj_bias"):
            weight[:, ::13] *= 32  # so that the activation's limit is reached
        elif family == "gemma4_text" and "q_norm" in name:
            weight /= 8  # its scores have no other scale
        elif family in _ZERO_CENTRED_FAMILIES and "norm" in name and "linear_attn" not in name:
            weight -= 1  # these models add it back
    return model.eval().requires_grad_(False)


def _random_weight(name, shape, generator):
    """Each matrix keeps its input's size, and no norm or bias is neutral, so every tensor shows in the logits."""
    noise = torch.randn(shape, generator=generator)
    if "norm" in name or name.endswith(("layer_scalar", "router.scale", "per_expert_scale")):
        weight = 1 + 0.2 * noise
    elif name.endswith("bias"):
        weight = 0.2 * noise
    else:
        weight = noise * shape[-1] ** -0.5
    return weight.bfloat16().float()  # so that a 16-bit copy is the same model


def _save_tokenizer(folder):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    ).save_pretrained(folder)
