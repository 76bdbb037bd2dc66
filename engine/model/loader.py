"""Opens a model: its description and unread tensors, checked against each other."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from engine.families import FAMILIES, find_family
from engine.families.config import Config, count_layers, folder_config, gguf_config
from engine.families.mtp import arrange_mtp_layer, take_from_mtp_file
from engine.families.names import name_tensors
from engine.families.parts import Family, LayerSource
from engine.families.unread import check_unread_settings
from engine.weights.gated import GATED_PARTS, GatedBiases, GatedWeights
from engine.weights.layout import expected_shapes
from engine.weights.quantization_config import unsupported_quantization
from engine.weights.quantize import QuantizeCache
from engine.weights.tensor import Tensor
from ktcore.description import Experts, ImageInput, LatentAttention, ModelDescription
from ktcore.errors import UserError
from ktcore.files import mtp_file
from ktcore.files.checkpoint import Checkpoint, open_checkpoint
from ktcore.files.locate import ModelFiles, locate_model
from ktcore.files.vision import VisionFiles, find_vision, gemma_token_budget
from ktcore.settings import Settings

logger = logging.getLogger(__name__)

_SHAPE_KEYS = ("hidden_size", "num_attention_heads", "num_experts", "kv_lora_rank")


@dataclass(frozen=True)
class Model:
    """A description, and tensors that have been checked against it but not read."""

    family: Family
    description: ModelDescription
    tensors: Mapping[str, Tensor]  # exactly those of `expected_shapes`; tied embeddings are one object twice
    quantize_cache: QuantizeCache | None = None
    converted_files: tuple[Path, ...] = ()  # where `--quantize` keeps tensors, once they have been read
    mtp_quantize_cache: QuantizeCache | None = None
    text_only_notice: str | None = None  # set if the files have a vision tower that the model had to do without

    def without_mtp_layer(self) -> "Model":
        prefix = f"blk.{len(self.description.layers)}."
        tensors = {name: tensor for name, tensor in self.tensors.items() if not name.startswith(prefix)}
        description = replace(self.description, prediction_layer=None)
        return replace(self, description=description, tensors=tensors, mtp_quantize_cache=None)

    def gated_weights(self, layer: int, suffix: str) -> GatedWeights:
        names = [f"blk.{layer}.ffn_{part}{suffix}" for part in GATED_PARTS]
        gate, up, down = (self.tensors[name] for name in names)
        network = self.description.all_layers[layer].feed_forward
        if suffix == "_shexp":
            assert isinstance(network, Experts) and network.shared
            network = network.shared
        has_biases = isinstance(network, Experts) and network.has_biases
        biases = GatedBiases(*(self.tensors[f"{name}.bias"] for name in names)) if has_biases else None
        return GatedWeights(gate, up, down, biases, network.clamp, network.activation)


def fetch_model(settings: Settings) -> ModelFiles:
    """Finds the model's files, and downloads them only once their headers have shown a model that we can run."""
    return locate_model(settings, check=lambda headers: open_model(settings, headers, check_sizes=False))


def open_model(settings: Settings, files: ModelFiles, *, check_sizes: bool = True) -> Model:
    """A fault that concerns only images costs the model its vision tower, and it still serves text."""
    checkpoint = open_checkpoint(files, check_sizes=check_sizes)
    try:
        if vision := find_vision(files, check_sizes=check_sizes):
            return _open(settings, files, checkpoint, vision, check_sizes)
        notice = None
    except UserError as error:
        notice = f"serving text only: {error}"
    return replace(_open(settings, files, checkpoint, None, check_sizes), text_only_notice=notice)


def _open(
    settings: Settings, files: ModelFiles, checkpoint: Checkpoint, vision: VisionFiles | None, check_sizes: bool
) -> Model:
    config = gguf_config(checkpoint) if checkpoint.is_gguf else folder_config(checkpoint)
    if not checkpoint.is_gguf and (name := unsupported_quantization(checkpoint.config)):
        raise config.complaint(f"{name} quantisation is not supported; use a GGUF, or 16-bit, FP8, FP4 or INT4 weights")
    if mtp_file.is_only_a_layer(checkpoint.tensors):
        raise config.complaint("this file holds only an MTP layer; name the model, and give this file to --mtp-path")
    family = find_family(config, checkpoint.tensors)
    if checkpoint.is_gguf and checkpoint.config:
        folder = folder_config(checkpoint)
        _check_same_model(folder, config, family)
        _warn_of_other_scaling(folder, config)
    config = replace(config, has_tower=vision is not None)
    config = config.with_spellings(family.gguf_keys if config.is_gguf else family.folder_keys)
    config = family.settle(config, checkpoint).with_defaults(family.defaults)
    if (activation := config.text("hidden_act", "silu")) not in family.activations:
        raise config.complaint(f"the activation {activation!r} is not supported")

    layers = count_layers(config)
    tensors = name_tensors(checkpoint, config, family, layers, settings.uses_mtp and not files.mtp_shards)
    description = family.finish(_describe(family, config, tensors), config)
    if vision:
        least_chunk = gemma_token_budget(vision, settings.image_max_tokens) if description.needs_whole_spans else 1
        description = replace(description, images=ImageInput(family.count_deepstack_layers(config), least_chunk))
    if settings.uses_mtp:
        source = LayerSource(config, tensors, layers)
        if files.mtp_shards:
            separate = open_checkpoint(ModelFiles(files.name, files.mtp_shards, None), check_sizes=check_sizes)
            source = _add_mtp_file(source, family, separate)
            config = replace(config, source=source.config.source)
        arrange_mtp_layer(source, description)
        description = replace(description, prediction_layer=family.describe_layer(source))
    tensors.pop("rope_freqs", None)  # now part of the description
    is_tied = "output" not in tensors if config.is_gguf else config.flag("tie_word_embeddings", "output" not in tensors)
    if is_tied:
        tensors.pop("output", None)
    _check_selections(config, description)
    _check_tensors(config, description, tensors | ({"output": tensors["token_embd"]} if is_tied else {}))
    check_unread_settings(config, description)

    # The MTP layer has a file of its own, so that turning it on or off converts nothing else again.
    mtp_tensors = {name: tensors.pop(name) for name in list(tensors) if name.startswith(f"blk.{layers}.")}
    cache = _plan_conversion(settings, checkpoint, tensors)
    mtp_cache = _plan_conversion(settings, checkpoint, mtp_tensors, "-mtp")
    tensors |= (cache.tensors if cache else {}) | mtp_tensors | (mtp_cache.tensors if mtp_cache else {})
    tensors.setdefault("output", tensors["token_embd"])
    converted_files = tuple(each.path for each in (cache, mtp_cache) if each)
    return Model(family, description, tensors, cache, converted_files, mtp_cache)


def _add_mtp_file(layer: LayerSource, family: Family, separate: Checkpoint) -> LayerSource:
    """The layer keeps the model's settings, but for the lists by layer: only the file's own reach as far as it."""
    own = gguf_config(separate).with_spellings(family.gguf_keys)
    lists = {key: value for key, value in own.values.items() if isinstance(value, list)}
    config = replace(layer.config.with_values(lists), source=f"{layer.config.source} with {own.source}")
    layer.tensors.update(take_from_mtp_file(name_tensors(separate, own, family, layer.index, True), layer.index))
    return replace(layer, config=config)


def _count_key_heads(config: Config) -> int:
    return config.count("num_key_value_heads", config.count("num_attention_heads"))


def _describe(family: Family, config: Config, tensors: dict[str, Tensor]) -> ModelDescription:
    if "token_embd" not in tensors or count_layers(config) < 1:
        raise config.complaint("the model has no token embedding, or no layers")
    description = ModelDescription(
        vocab_size=tensors["token_embd"].rows,
        hidden_size=config.count("hidden_size"),
        context_length=config.count("max_position_embeddings"),
        norm_epsilon=config.norm_epsilon(),
        layers=tuple(family.describe_layer(LayerSource(config, tensors, i)) for i in range(count_layers(config))),
    )
    if description.window is None and config.is_set("sliding_window") and config.flag("use_sliding_window", True):
        # This family's windows are not described. Within one, sliding attention is full attention.
        return replace(description, context_length=min(description.context_length, config.count("sliding_window")))
    return description


def _check_selections(config: Config, description: ModelDescription) -> None:
    first = next(iter(description.attention_layers.values()), None)
    if isinstance(first, LatentAttention) and first.shares_selection:
        raise config.complaint("the first attention layer shares an indexer (indexer_types), and there is none before")


def _check_tensors(config: Config, description: ModelDescription, tensors: Mapping[str, Tensor]) -> None:
    """A tensor left over in a layer that we run would mean a model that we compute wrongly."""
    shapes = expected_shapes(description)
    for name, shape in shapes.items():
        if name not in tensors:
            raise config.complaint(f"the model has no tensor for {name}")
        if tensors[name].shape != shape:
            raise config.complaint(f"{name} has the shape {tensors[name].shape}, but the settings give {shape}")
    if unknown := sorted(tensors.keys() - shapes.keys()):
        raise config.complaint(f"the tensor {unknown[0]!r} is no part of {config.architecture} as we know it")


def _check_same_model(folder: Config, weights: Config, family: Family) -> None:
    """One release's folder may go with another's weights, so only the architecture and shapes must agree."""
    mismatch = f"--model-path is another model than the weights in {weights.source}"
    relatives = [other for other in FAMILIES if other.gguf_architecture == family.gguf_architecture]
    if not any(folder.architecture in other.model_types for other in relatives):
        raise folder.complaint(f"{mismatch}: it is {folder.architecture}, and they are {weights.architecture}")
    pairs = {key: (folder.values.get(key) or 0, weights.values.get(key) or 0) for key in _SHAPE_KEYS}
    # For MLA, files disagree on what a KV head is. Gemma-4's GGUFs have a count for each layer.
    if not weights.is_set("kv_lora_rank") and not isinstance(weights.values["num_key_value_heads"], list):
        pairs["num_key_value_heads"] = (_count_key_heads(folder), _count_key_heads(weights))
    pairs["num_hidden_layers"] = (count_layers(folder), count_layers(weights))
    for key, (ours, theirs) in pairs.items():
        if ours != theirs:
            raise folder.complaint(f"{mismatch}: this {folder.architecture} has {key} {ours}, and they have {theirs}")


def _warn_of_other_scaling(folder: Config, weights: Config) -> None:
    """Someone who adds YaRN to the folder's config expects it to act, but a GGUF's own settings are what we run."""
    theirs, ours = ([config.values.get(key) for key in ("rope_type", "factor")] for config in (folder, weights))
    if theirs[0] in ("yarn", "linear") and theirs != ours:
        logger.warning("ignoring the RoPE scaling (rope_scaling) in %s: the GGUF's own settings hold", folder.source)


def _plan_conversion(
    settings: Settings, checkpoint: Checkpoint, tensors: Mapping[str, Tensor], suffix: str = ""
) -> QuantizeCache | None:
    if settings.quantize is None:
        return None
    if checkpoint.is_gguf:
        raise UserError(f"--quantize converts safetensors, and {checkpoint.files.gguf_shards[0]} is GGUF; leave it out")
    return QuantizeCache(checkpoint, tensors, settings.quantize.upper(), settings.cache_dir, suffix)
