"""Gives a checkpoint's tensors the engine's names, which are GGUF's, and one layout."""

import re
from collections import defaultdict
from collections.abc import Mapping

from engine.families import mtp
from engine.families.config import Config
from engine.families.parts import Family
from engine.weights.stored import MappedFiles, open_tensor, weight_names
from engine.weights.tensor import Tensor, stack
from ktcore.files.checkpoint import Checkpoint

_MODEL_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.tok_embeddings": "token_embd",
    "model.embed": "token_embd",
    "model.norm": "output_norm",
    "model.head": "output",
    "model.lm_head": "output",
    **{f"model.hc_head{at}{part}": f"output_hc_{part}" for part in ("fn", "base", "scale") for at in ("_", ".hc_")},
    "model.hyper_connection_mixer.hc_norm": "output_hc_norm",
    "model.hyper_connection_mixer.input_mix_weight_down": "output_hc_down",
    "model.hyper_connection_mixer.input_mix_weight_up": "output_hc_up",
}
# The names within a layer that most families share. `#` is an expert's number.
_LAYER_NAMES = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "post_attention_norm": "ffn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "mlp.gate": "ffn_gate_inp",
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps",
    "mlp.experts.down_proj": "ffn_down_exps",
    "self_attn.indexer.wq_b": "indexer_q",
    "self_attn.indexer.wk": "indexer_k",
    "self_attn.indexer.k_norm": "indexer_k_norm",
    "self_attn.indexer.weights_proj": "indexer_proj",
    "indexer.attn_q_b": "indexer_q",
    "indexer.attn_k": "indexer_k",
    "indexer.q_proj": "indexer_q",
    "indexer.k_proj": "indexer_k",
    **{f"indexer.{part}": f"indexer_{part}" for part in ("q_norm", "k_norm", "proj")},
    **mtp.TENSOR_NAMES,
    **{
        f"mlp.{theirs}{part}_proj": f"ffn_{part}{ours}"
        for part in ("gate", "up", "down")
        for theirs, ours in (
            ("", ""),
            ("experts.#.", ".#"),
            ("shared_experts.", "_shexp"),
            ("shared_expert.", "_shexp"),
        )
    },
}
# The vision and audio towers, and what joins them to the text model.
_NOT_TEXT = re.compile(
    r"(?:model\.)?(?:visual\.|vision[._]|audio_|embed_vision\.|embed_audio\.|aligner\.|image_|patch_merge"
    r"|connector\.|(?:pre_mm|mm|multi_modal)_projector)"
)
# transformers saves Kimi-K2.5's layers as "blocks".
_IN_LAYER = re.compile(r"(?:model\.layers|model\.blocks|layers|blk)\.(\d+)\.(.+)")
_EXPERT_NUMBER = re.compile(r"(?<=\.)\d+(?=\.|$)")
_ONE_EXPERT = re.compile(r"(blk\.\d+\.ffn_(?:gate|up|down))\.(\d+)")


def name_tensors(
    checkpoint: Checkpoint, config: Config, family: Family, layers: int, has_mtp: bool
) -> dict[str, Tensor]:
    """Names lose their ".weight". Layers beyond `layers` are MTP layers, of which `has_mtp` keeps the first."""
    files, layer_names = MappedFiles(), {**_LAYER_NAMES, **family.tensor_names}
    tensors = {}
    for stored in weight_names(checkpoint):
        name = _translate(stored, layers, has_mtp, layer_names)
        if name is not None:
            tensors[name] = open_tensor(files, checkpoint, stored)
    for name in tensors:
        if not config.is_gguf and name.rpartition(".")[2] in family.zero_centred_norms:
            tensors[name] = tensors[name].map_floats(lambda weights: weights + 1)
    _stack_experts(tensors, config)
    family.arrange(tensors, config)
    _split_gate_and_up(tensors)
    return tensors


def _translate(stored: str, layers: int, has_mtp: bool, layer_names: Mapping[str, str]) -> str | None:
    if _NOT_TEXT.match(stored) or stored.endswith("rotary_emb.inv_freq"):
        return None
    stored = stored.replace("language_model.", "").replace("text_model.", "")
    stem, suffix = (stored.removesuffix(".bias"), ".bias") if stored.endswith(".bias") else (stored, "")
    stem = mtp.among_layers(stem.removesuffix(".weight"), layers)
    in_layer = _IN_LAYER.fullmatch(stem)
    if in_layer is None:
        return _MODEL_NAMES.get(f"model.{stem.removeprefix('model.')}", stem) + suffix
    if int(in_layer[1]) >= layers + has_mtp:
        return None
    expert = _EXPERT_NUMBER.search(in_layer[2])
    pattern = _EXPERT_NUMBER.sub("#", in_layer[2])
    return f"blk.{in_layer[1]}.{layer_names.get(pattern, pattern)}{suffix}".replace("#", expert[0] if expert else "#")


def _stack_experts(tensors: dict[str, Tensor], config: Config) -> None:
    """Safetensors, and the first Mixtral GGUFs, have a tensor for each expert."""
    stacks: defaultdict[str, dict[int, Tensor]] = defaultdict(dict)
    for name in list(tensors):
        if match := _ONE_EXPERT.fullmatch(name):
            stacks[match[1]][int(match[2])] = tensors.pop(name)
    for name, experts in stacks.items():
        kinds = {(expert.format, expert.shape) for expert in experts.values()}
        if max(experts) >= len(experts) or len(kinds) > 1 or experts[0].count > 1:
            raise config.complaint(f"the experts of {name} have gaps in their numbers, or differ in type or shape")
        tensors[f"{name}_exps"] = stack([experts[number] for number in range(len(experts))])


def _split_gate_and_up(tensors: dict[str, Tensor]) -> None:
    for name in [
        name for name in tensors if name.endswith((".ffn_gate_up", ".ffn_gate_up_shexp", ".ffn_gate_up_exps"))
    ]:
        both = tensors.pop(name)
        tensors[name.replace("gate_up", "gate")] = both.take_rows(0, both.rows // 2)
        tensors[name.replace("gate_up", "up")] = both.take_rows(both.rows // 2, both.rows)
