"""Builds a model's tower from its files. The language model's tensors are never read."""

import hashlib
import pkgutil

import PIL
import torch
import transformers
from transformers.initialization import no_init_weights

from encoder.packed_linear import pack_linears
from encoder.vision.family import Family
from encoder.vision.tower import Tower
from encoder.vision.weights import fill, read_weights
from ktcore.errors import UserError
from ktcore.files import vision_families
from ktcore.files.gguf_header import read_gguf_header
from ktcore.files.locate import ModelFiles
from ktcore.files.vision import VisionFiles, find_vision
from ktcore.settings import Settings
from ktcore.vocabulary.load import load_vocabulary
from ktcore.vocabulary.vocabulary import Vocabulary

# By name, because each one imports a model of transformers, which is slow.
_FAMILIES = {
    vision_families.GEMMA: "encoder.vision.gemma:Gemma",
    vision_families.GLM: "encoder.vision.glm:Glm",
    vision_families.KIMI: "encoder.vision.kimi:Kimi",
    vision_families.QWEN: "encoder.vision.qwen:Qwen",
    vision_families.SMOLVLM: "encoder.vision.smolvlm:SmolVlm",
}


def load_tower(settings: Settings, files: ModelFiles, device: str) -> Tower:
    """It computes in float32, whatever the type of its files."""
    if (vision := find_vision(files)) is None:
        raise UserError(f"{files.name} has no vision tower")
    family = _build(vision, settings.image_max_tokens)
    identity = _identify(family, settings.image_max_tokens, device)
    family.eval().requires_grad_(False).to(device)
    if device == "cpu":
        pack_linears(family)
    return Tower(family, _read_vocabulary(files), identity)


def _build(vision: VisionFiles, max_tokens: int) -> Family:
    try:
        family_class = pkgutil.resolve_name(_FAMILIES[vision.family])
    except ImportError as error:
        cause = f"transformers {transformers.__version__} cannot run the vision tower in {vision.source} ({error})"
        raise UserError(f"{cause}; upgrade it") from error
    weights = read_weights(vision)
    try:
        with no_init_weights():
            family: Family = family_class(vision, max_tokens)
        weights = family.from_mmproj(weights) if vision.metadata else family.from_folder(weights)
    except KeyError as error:
        raise UserError(f"the vision tower in {vision.source} lacks {error}") from error
    except Exception as error:  # transformers checks its settings with many kinds
        raise UserError(f"the vision tower in {vision.source} has settings that cannot be used: {error}") from error
    fill(family, weights, vision)
    return family


def _identify(family: Family, max_tokens: int, device: str) -> bytes:
    """The disk tier keeps pages across restarts, so this covers all that may change the rows between two starts."""
    vision, versions = family.files, (torch.__version__, transformers.__version__, PIL.__version__)
    settings = vision.metadata, vision.config, vision.processor, max_tokens, torch.device(device).type
    digest = hashlib.sha256(repr((versions, settings)).encode())
    for values in family.state_dict().values():
        digest.update(values.contiguous().numpy().data)
    return digest.digest()


def _read_vocabulary(files: ModelFiles) -> Vocabulary:
    gguf = files.gguf_shards[0] if files.gguf_shards else None
    return load_vocabulary(gguf, read_gguf_header(gguf, check_sizes=False).metadata if gguf else {}, files.folder)
