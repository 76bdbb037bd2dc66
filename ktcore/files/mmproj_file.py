"""A GGUF that holds a model's vision tower and projector, as llama.cpp's converter writes with `--mmproj`."""

import contextlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ktcore.errors import UserError
from ktcore.files import naming
from ktcore.files.gguf_header import read_gguf_header
from ktcore.files.vision_families import VISION_FAMILIES, VisionFamily


def find_beside(model: Path) -> list[Path]:
    """The mmproj files near this GGUF that may be its own, by their names. The likeliest comes first."""
    names: list[str] = []
    for folder in naming.home_folders(str(model)):
        with contextlib.suppress(OSError):
            names += (str(path) for path in Path(folder).iterdir() if path.is_file())
    return [Path(name) for name in naming.mmproj_files(names, str(model))]


def first_match(model: Path, candidates: Iterable[Path]) -> Path | None:
    """People keep many models in one folder, so an mmproj there that fits another model is no fault."""
    for mmproj in candidates:
        with contextlib.suppress(UserError):
            check_match(model, mmproj)
            return mmproj
    return None


def may_have_one(model: Path) -> bool:
    """Whether this GGUF is of an architecture that has a vision tower, and has a token for images."""
    try:
        metadata = _metadata(model)
    except UserError:  # the engine explains a broken file
        return False
    return any(
        metadata.get("general.architecture") in family.architectures
        and family.placeholder in metadata.get("tokenizer.ggml.tokens", ())
        for family in VISION_FAMILIES
    )


def family_of(mmproj: Path, metadata: Mapping[str, Any]) -> VisionFamily:
    if metadata.get("general.architecture") != "clip":
        raise UserError(f"{mmproj} is not an mmproj file: its architecture is not 'clip'")
    if not metadata.get("clip.has_vision_encoder"):
        raise UserError(f"{mmproj} holds no vision tower")
    # A file that also holds an audio tower has a key for each.
    projector = metadata.get("clip.vision.projector_type") or metadata.get("clip.projector_type")
    for family in VISION_FAMILIES:
        if family.projector == projector:
            return family
    supported = ", ".join(sorted(family.projector for family in VISION_FAMILIES))
    raise UserError(
        f"{mmproj} has the projector type {projector!r:.40}, which is not supported; these are: {supported}"
    )


def check_match(model: Path, mmproj: Path) -> None:
    """Reads headers only. Two releases with the same architecture and width cannot be told apart."""
    tower = _metadata(mmproj)
    family, text = family_of(mmproj, tower), _metadata(model)
    mismatch = f"{mmproj} is not the vision tower of {model}"
    if (architecture := text.get("general.architecture")) not in family.architectures:
        raise UserError(f"{mismatch}: a {family.projector} projector does not go with a {architecture!r:.40} model")
    own, wanted = tower.get("clip.vision.projection_dim"), text.get(f"{architecture}.embedding_length")
    if own != wanted:
        raise UserError(f"{mismatch}: its rows are {own!r:.40} wide, and the model's are {wanted!r:.40}")
    own, wanted = len(deepstack_layers(tower)), text.get(f"{architecture}.n_deepstack_layers", 0)
    if own != wanted:
        raise UserError(f"{mismatch}: it has {own} deepstack layers, and the model takes {wanted!r:.40}")
    if family.placeholder not in text.get("tokenizer.ggml.tokens", [family.placeholder]):
        raise UserError(f"{mismatch}: the model's vocabulary lacks {family.placeholder}")


def deepstack_layers(metadata: Mapping[str, Any]) -> list[int]:
    """The tower's layers whose output is also added to one of the language model's first layers."""
    flags = metadata.get("clip.vision.is_deepstack_layers")
    return [layer for layer, flag in enumerate(flags) if flag] if isinstance(flags, list) else []


def _metadata(path: Path) -> Mapping[str, Any]:
    return read_gguf_header(path, check_sizes=False).metadata
