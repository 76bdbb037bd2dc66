"""The multi-token-prediction (MTP) layer that DeepSeek-V3, GLM and the hybrid Qwens' files carry after their last."""

import re

from engine.families.parts import LayerSource

# Each part as safetensors name it, and then as GGUF does.
TENSOR_NAMES = {
    stored: f"nextn_{part.replace('.', '_')}"
    for part in ("eh_proj", "enorm", "hnorm", "embed_tokens", "shared_head.norm", "shared_head.head")
    for stored in (part, f"nextn.{part.replace('.', '_')}")
}
NORMS = ("nextn_enorm", "nextn_hnorm", "nextn_shared_head_norm")
# Qwen's safetensors keep the layer apart from the others, under these names.
_APART = re.compile(r"(?:model\.)?mtp\.(?:layers\.(\d+)\.)?(.+)")
_APART_NAMES = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head.norm",
}


def among_layers(stem: str, num_layers: int) -> str:
    """The name that a tensor would have if its MTP layer were numbered after the model's own."""
    match = _APART.fullmatch(stem)
    if match is None:
        return stem
    return f"model.layers.{num_layers + int(match[1] or 0)}.{_APART_NAMES.get(match[2], match[2])}"


def arrange_mtp_layer(layer: LayerSource) -> None:
    """Splits its projection of an embedding and a hidden state, end to end, into one for each."""
    config, size = layer.config, layer.config.count("hidden_size")
    if "nextn_eh_proj" not in layer:
        raise config.complaint(
            "--speculate mtp needs a multi-token-prediction layer, and these weights have none "
            "(a GGUF may have been converted without it); use --speculate ngram"
        )
    joint = layer.pop("nextn_eh_proj")
    if joint.shape != (1, size, 2 * size) or size % joint.block_size:
        raise config.complaint(f"eh_proj, {joint.format} of the shape {joint.shape}, has no two halves of {size}")
    layer["nextn_embedding_proj"] = joint.take_columns(0, size)
    layer["nextn_hidden_proj"] = joint.take_columns(size, 2 * size)
    # The layer was trained with the model's own embedding and output, which some files repeat here.
    for name in ("nextn_embed_tokens", "nextn_shared_head_head"):
        if name in layer:
            layer.pop(name)
