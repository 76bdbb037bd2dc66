"""Which of a server's models need kt-encoder, and how large their parts in it are."""

import math
from dataclasses import dataclass
from pathlib import Path

from ktcore.encoder_messages import EncoderKind, TextEncoderKind
from ktcore.errors import UserError
from ktcore.files.locate import ModelFiles, locate_headers, locate_model
from ktcore.files.safetensors_header import read_safetensors_header
from ktcore.files.text_encoders import locate_text_encoder, read_modules, text_encoder_kind
from ktcore.files.vision import find_vision
from ktcore.settings import Settings


@dataclass(frozen=True)
class EncoderModel:
    """An embedder, a reranker, or the vision tower of a model that generates."""

    name: str
    kind: EncoderKind
    settings: Settings
    num_weights: int

    @property
    def title(self) -> str:
        return f"the vision tower of {self.name}" if self.kind == "tower" else f"the {self.kind} {self.name}"


def find_encoder_model(settings: Settings) -> EncoderModel | None:
    """None for a model that reads only text and generates it."""
    if kind := text_encoder_kind(settings):
        return text_encoder_in(settings, locate_text_encoder(settings, weights=False), kind)
    if not settings.vision:
        return None
    try:
        locate_model(settings, weights=False, mtp=False)
    except UserError:  # it is still to be downloaded, or else its headers give the same error
        with locate_headers(settings) as files:
            return tower_in(settings, files)
    return tower_in(settings, locate_model(settings, mtp=False))  # a model in the cache may have yet to get its mmproj


def tower_in(settings: Settings, files: ModelFiles) -> EncoderModel | None:
    vision = find_vision(files, check_sizes=False)
    return EncoderModel(settings.model_name or files.name, "tower", settings, vision.num_weights) if vision else None


def text_encoder_in(settings: Settings, files: ModelFiles, kind: TextEncoderKind) -> EncoderModel:
    """If the weights are not on this machine yet, their headers are read from the hub."""
    if not (num_weights := _count_weights(files)):
        with locate_headers(settings.model_copy(update={"vision": False})) as headers:
            num_weights = _count_weights(headers)
    return EncoderModel(settings.model_name or files.name, kind, settings, num_weights)


def text_encoder_weights(files: ModelFiles) -> list[Path]:
    """Those of the files that are on this machine."""
    assert files.folder is not None
    folders = dict.fromkeys(files.folder / module.path for module in read_modules(files.folder))
    return [file for folder in folders for file in sorted(folder.glob("*.safetensors"))]


def _count_weights(files: ModelFiles) -> int:
    headers = (read_safetensors_header(file, check_sizes=False) for file in text_encoder_weights(files))
    return sum(math.prod(entry.shape) for header in headers for entry in header.values())
