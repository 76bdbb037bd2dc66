"""Writes a folder's vision tower as an mmproj file, with the names, metadata and layout that published files have."""

import json
import math
import re

import gguf
import numpy as np
from safetensors.numpy import load_file

_NAMES = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 8)
_SUFFIXES = (".weight", ".bias", ".input_min", ".input_max", ".output_min", ".output_max")
_SIZES = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "depth": "block_count",
    "num_hidden_layers": "block_count",
    "num_heads": "attention.head_count",
    "num_attention_heads": "attention.head_count",
    "patch_size": "patch_size",
    "image_size": "image_size",
    "spatial_merge_size": "spatial_merge_size",
    "rms_norm_eps": "attention.layer_norm_epsilon",
    "layer_norm_eps": "attention.layer_norm_epsilon",
    "swiglu_limit": "swiglu_clamp",
}


def mmproj_of(folder):
    """Its metadata and its float32 tensors."""
    config = json.loads((folder / "config.json").read_text())
    processor = json.loads((folder / "preprocessor_config.json").read_text())
    tower, stored = config["vision_config"], load_file(folder / "model.safetensors")
    stored = {name: values for name, values in stored.items() if re.search("vis|connector|projector", name)}
    projector, keys, stored = _LAYOUTS.get(config["model_type"], _qwen)(stored, config, processor)
    keys |= {theirs: tower[ours] for ours, theirs in _SIZES.items() if ours in tower}
    keys |= {key: processor[key] for key in ("image_mean", "image_std")}
    keys["projection_dim"] = config["text_config"]["hidden_size"]
    metadata = {f"clip.vision.{key}": value for key, value in keys.items()}
    metadata["clip.vision.projector_type" if projector == "gemma4v" else "clip.projector_type"] = projector
    metadata |= {"clip.has_vision_encoder": True, "clip.use_silu" if projector == "glm5v" else "clip.use_gelu": True}
    return metadata, {_NAMES.get_name(name, _SUFFIXES) or name: values for name, values in stored.items()}


def write_mmproj(path, metadata, tensors, kind="F32"):
    """Only the matrices of the blocks get the type `kind`."""
    writer = gguf.GGUFWriter(path, "clip")
    for key, value in metadata.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in tensors.items():
        own = gguf.GGMLQuantizationType[kind if values.ndim == 2 and name.startswith("v.blk") else "F32"]
        writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(values), own), raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _replaced(stored, replacements):
    for old, new in replacements.items():
        stored = {name.replace(old, new): values for name, values in stored.items()}
    return stored


def _with_frames_apart(stored):
    stored = _replaced(stored, {"model.visual": "visual"})
    both = stored.pop("visual.patch_embed.proj.weight")
    return stored | {"v.patch_embd.weight": both[:, :, 0], "v.patch_embd.weight.1": both[:, :, 1]}


def _qwen(stored, config, processor):
    tower = config["vision_config"]
    layers = tower.get("deepstack_visual_indexes", [])
    names = {f"visual.deepstack_merger_list.{index}": f"v.deepstack.{layer}" for index, layer in enumerate(layers)}
    names |= {f"deepstack.{layer}.linear_": f"deepstack.{layer}." for layer in layers}
    names |= {"visual.merger.norm": "v.post_ln", "visual.merger.linear_fc1": "mm.0", "visual.merger.linear_fc2": "mm.2"}
    keys = {
        "image_size": math.isqrt(tower["num_position_embeddings"]) * tower["patch_size"],
        "attention.layer_norm_epsilon": 1e-6,
        "is_deepstack_layers": [layer in layers for layer in range(tower["depth"])],
    }
    return "qwen3vl_merger", keys, _replaced(_with_frames_apart(stored), names)


def _glm(stored, config, processor):
    area = (2 * processor["patch_size"]) ** 2
    keys = {f"image_{bound}_pixels": processor[f"{bound}_image_tokens"] * area for bound in ("min", "max")}
    return "glm5v", keys, _with_frames_apart(stored)


def _gemma(stored, config, processor):
    names = {"model.vision_tower.encoder": "vision_model.model", ".linear.": ".", "_table": "_table.weight"}
    stored = {name: np.atleast_1d(values) for name, values in _replaced(stored, names).items()}
    name, side = "model.vision_tower.patch_embedder.input_proj.weight", processor["patch_size"]
    stored[name] = np.moveaxis(stored[name].reshape(-1, side, side, 3), 3, 1)
    return "gemma4v", {"image_size": 224}, stored


def _kimi(stored, config, processor):
    """In each head of the queries and keys, the pairs that turn with one axis of the image are gathered."""
    tower, names = (
        config["vision_config"],
        {"encoder.patch": "patch", "model.mm_": "mm_", "mm_projector.proj.0": "mm.1"},
    )
    size = tower["hidden_size"]
    order = np.arange(3 * size)
    pairs = order[: 2 * size].reshape(2 * tower["num_attention_heads"], -1, 2)
    order[: 2 * size] = np.concatenate([pairs[:, 0::2], pairs[:, 1::2]], axis=1).ravel()
    stored = {name: values[order] if "wqkv" in name else values for name, values in stored.items()}
    keys = {
        "image_size": tower["pos_emb_height"] * tower["patch_size"],
        "attention.layer_norm_epsilon": config["projection_layer_norm_eps"],
        "projector.scale_factor": 2,
        "image_max_pixels": processor["max_patches"] * processor["patch_size"] ** 2,
    }
    return "kimik25", keys, _replaced(stored, names | {"mm_projector.proj.2": "mm.2"})


def _smolvlm(stored, config, processor):
    keys = {"projector.scale_factor": config["scale_factor"], "preproc_image_size": processor["size"]["longest_edge"]}
    return "idefics3", keys, stored


_LAYOUTS = {"glm5_next": _glm, "gemma4": _gemma, "kimi_k25": _kimi, "idefics3": _smolvlm}
