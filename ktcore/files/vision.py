"""Says from a model's files whether it reads images, and where its vision tower is. No weight is read."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ktcore.errors import UserError
from ktcore.files import mmproj_file, naming
from ktcore.files.checkpoint import open_checkpoint
from ktcore.files.gguf_header import read_gguf_header
from ktcore.files.locate import ModelFiles
from ktcore.files.reading import read_json_object
from ktcore.files.tensor_entry import TensorEntry
from ktcore.files.vision_families import VisionFamily, family_of_config

_FLOAT_TYPES = ("F32", "F16", "BF16")
_AUDIO_TENSORS = ("a.", "mm.a.")  # Gemma-4's mmproj also holds its audio tower

_GEMMA_BUDGETS = (70, 140, 280, 560, 1120)  # the only ones that the model was trained with
_GEMMA_DEFAULT_BUDGET = 280


@dataclass(frozen=True)
class VisionFiles:
    family: VisionFamily
    source: Path  # the mmproj file, or the safetensors folder
    tensors: Mapping[str, TensorEntry]  # of the tower and its projector alone, without any leading "model."
    metadata: Mapping[str, Any]  # the mmproj's; empty for safetensors
    config: Mapping[str, Any]  # config.json; empty for an mmproj
    processor: Mapping[str, Any]  # the image processor's settings; beside an mmproj, those of --model-path, if any

    @property
    def num_weights(self) -> int:
        return sum(math.prod(entry.shape) for entry in self.tensors.values())


class _TextOnly(Exception):
    """The model has a vision tower that cannot be used. The message says why."""


def find_vision(files: ModelFiles, *, check_sizes: bool = True) -> VisionFiles | None:
    """None if the model reads only text. With `check_sizes` off, the files may hold only their headers."""
    try:
        return _open(files, check_sizes)
    except _TextOnly:
        return None


def text_only_notice(files: ModelFiles) -> str | None:
    """Why a model that seems to have a vision tower reads only text."""
    try:
        if _open(files, check_sizes=False) is None and files.gguf_shards and files.allows_images:
            for mmproj in mmproj_file.find_beside(files.gguf_shards[0]):
                mmproj_file.check_match(files.gguf_shards[0], mmproj)
    except (_TextOnly, UserError) as reason:
        return f"serving text only: {reason}"
    return None


def gemma_token_budget(vision: VisionFiles, max_tokens: int) -> int:
    """The most tokens that Gemma-4 gives an image. They attend to each other, so one chunk must hold them all."""
    own = vision.processor.get("max_soft_tokens")
    most = min(own if isinstance(own, int) else _GEMMA_DEFAULT_BUDGET, max_tokens)
    return max((budget for budget in _GEMMA_BUDGETS if budget <= most), default=_GEMMA_BUDGETS[0])


def _open(files: ModelFiles, check_sizes: bool) -> VisionFiles | None:
    if files.mmproj:
        return _open_mmproj(files.mmproj, files.folder, check_sizes)
    if files.gguf_shards or files.folder is None or not files.allows_images:
        return None
    return _open_folder(files, files.folder, check_sizes)


def _open_mmproj(mmproj: Path, folder: Path | None, check_sizes: bool) -> VisionFiles:
    header = read_gguf_header(mmproj, check_sizes=check_sizes)
    tensors = {name: entry for name, entry in header.tensors.items() if not name.startswith(_AUDIO_TENSORS)}
    processor = _read_processor(folder) if folder else {}
    return VisionFiles(mmproj_file.family_of(mmproj, header.metadata), mmproj, tensors, header.metadata, {}, processor)


def _open_folder(files: ModelFiles, folder: Path, check_sizes: bool) -> VisionFiles | None:
    config = read_json_object(folder / naming.config_file(folder))
    if not (config.get("vision_config") or config.get("vision_encoder")):
        return None
    if (family := family_of_config(config)) is None:
        raise _TextOnly(f"the vision tower of {files.name} is of a kind that is not supported")
    stored = open_checkpoint(files, check_sizes=check_sizes).tensors
    named = {name.removeprefix("model."): entry for name, entry in stored.items()}
    tensors = {name: entry for name, entry in named.items() if name.startswith(family.modules)}
    if not tensors:
        raise _TextOnly(f"{folder} lacks the weights of its vision tower")
    if others := sorted({entry.dtype for entry in tensors.values()}.difference(_FLOAT_TYPES)):
        raise _TextOnly(f"the vision tower in {folder} is quantised ({', '.join(others)}), which is not supported")
    try:
        processor = _read_processor(folder)
    except UserError as error:
        raise _TextOnly(str(error)) from error
    if not processor:
        raise _TextOnly(f"{folder} lacks {naming.PREPROCESSOR_FILE}, which says how to prepare an image")
    return VisionFiles(family, folder, tensors, {}, config, processor)


def _read_processor(folder: Path) -> dict[str, Any]:
    """transformers 5 saves the settings within the processor's file, and they win over the older file's."""
    newer, older = (
        read_json_object(folder / name) if (folder / name).exists() else {}
        for name in (naming.PROCESSOR_FILE, naming.PREPROCESSOR_FILE)
    )
    nested = newer.get("image_processor")
    return nested if isinstance(nested, dict) else older
