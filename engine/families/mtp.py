"""The multi-token-prediction (MTP) layer that the files of DeepSeek, GLM and Qwen carry after a model's last layer."""

import re

from engine.families.parts import LayerSource
from engine.weights.tensor import Tensor, stack
from ktcore.description import GatedStreams, ModelDescription
from ktcore.errors import UserError

# Each part as safetensors name it, and then as GGUF does.
TENSOR_NAMES = {
    **{
        stored: f"nextn_{part.replace('.', '_')}"
        for part in ("eh_proj", "enorm", "hnorm", "embed_tokens", "shared_head.norm", "shared_head.head")
        for stored in (part, f"nextn.{part.replace('.', '_')}")
    },
    **{
        f"{prefix}{theirs}": f"nextn_{ours}"
        for theirs, ours in {
            "e_proj": "embedding_proj",
            "h_proj": "hidden_proj",
            **{f"hc_head_{part}": f"output_hc_{part}" for part in ("fn", "base", "scale", "norm", "down", "up")},
        }.items()
        for prefix in ("", "nextn.")
    },
}
NORMS = ("nextn_enorm", "nextn_hnorm", "nextn_shared_head_norm", "nextn_output_hc_norm")
# The safetensors of Qwen and of DeepSeek-V4 keep the layer apart from the others, under these names.
_APART = re.compile(r"(?:model\.)?mtp\.(?:(?:layers\.)?(\d+)\.)?(.+)")
_APART_NAMES = {
    "fc": "eh_proj",
    "fc_embedding": "e_proj",
    "fc_hidden": "h_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head.norm",
    "emb.tok_emb": "embed_tokens",
    "head": "shared_head.head",
    "hyper_connection_mixer.hc_norm": "hc_head_norm",
    "hyper_connection_mixer.input_mix_weight_down": "hc_head_down",
    "hyper_connection_mixer.input_mix_weight_up": "hc_head_up",
}
# The layer was trained with the model's own embedding and output, which some files repeat. Nothing follows the last
# merge of the streams, so its weights for writing back to them have no use.
_UNUSED = ("nextn_embed_tokens", "nextn_shared_head_head", "hyper_connection_mixer.block_inject_weight")


class NoMtpLayer(UserError):
    """The weights have no MTP layer of a kind that we run, as opposed to a damaged one."""


def among_layers(stem: str, num_layers: int) -> str:
    """The name that a tensor would have if its MTP layer were numbered after the model's own."""
    match = _APART.fullmatch(stem)
    if match is None:
        return stem
    return f"model.layers.{num_layers + int(match[1] or 0)}.{_APART_NAMES.get(match[2], match[2])}"


def take_from_mtp_file(tensors: dict[str, Tensor], index: int) -> dict[str, Tensor]:
    """The layer's tensors among those of a separate file. The rest are copies of the model's, or a whole model.

    llama.cpp runs such a file as a model, so DeepSeek-V4's has the layer's merge of the streams as its `output_hc`.
    """
    prefix, is_whole_model = f"blk.{index}.", any(name.startswith("blk.0.") for name in tensors)
    merge = {f"{prefix}nextn_{name}": each for name, each in tensors.items() if name.startswith("output_hc")}
    return ({} if is_whole_model else merge) | {name: each for name, each in tensors.items() if name.startswith(prefix)}


def arrange_mtp_layer(layer: LayerSource, model: ModelDescription) -> None:
    """Brings the tensors that only an MTP layer has to the shapes of `engine.weights.layout`."""
    _require_layer(layer)
    layer.discard(*_UNUSED)
    if "nextn_eh_proj" in layer:
        _split_projection(layer, model.hidden_size)
    if rule := model.residual_of(layer.index):
        # One matrix projects every stream, which for the backends is a stack with a matrix for each.
        layer["nextn_hidden_proj"] = stack([layer["nextn_hidden_proj"]] * rule.streams)
    if isinstance(rule, GatedStreams):
        layer.regroup("nextn_output_hc_norm", rule.streams)
        layer.regroup("nextn_hnorm", 1)


def _require_layer(layer: LayerSource) -> None:
    needs = f"{layer.config.source}: --speculate mtp needs a multi-token-prediction layer"
    if "main_proj" in layer:
        raise NoMtpLayer(f"{needs}, and these weights have a DSpark drafter in its place; use --speculate ngram")
    if "nextn_eh_proj" not in layer and "nextn_hidden_proj" not in layer:
        elsewhere = "name a separate mtp-*.gguf with --mtp-path, or " if layer.config.is_gguf else ""
        raise NoMtpLayer(f"{needs}, and these weights have none; {elsewhere}use --speculate ngram")


def _split_projection(layer: LayerSource, size: int) -> None:
    """It projects an embedding and a hidden state, end to end."""
    joint = layer.pop("nextn_eh_proj")
    if joint.shape != (1, size, 2 * size) or size % joint.block_size:
        raise layer.config.complaint(f"eh_proj, {joint.format} of the shape {joint.shape}, has no two halves of {size}")
    layer["nextn_embedding_proj"] = joint.take_columns(0, size)
    layer["nextn_hidden_proj"] = joint.take_columns(size, 2 * size)
