"""The files in which `--quantize` keeps its results: how they are named, and which model each was made from."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from ktcore.errors import UserError
from ktcore.files.checkpoint import Checkpoint
from ktcore.files.gguf_header import read_gguf_header

ARCHITECTURE = "ktserve-quantize-cache"
SOURCE_KEY = "ktserve.quantize_cache.source"  # the model's folder; a file may lack it
_NAME_VERSION = 1  # it stays, so that a file of an older format is replaced, and not left to fill the disk
_FILE_NAME = re.compile(r"(?P<source_id>[0-9a-f]{24})-(?P<format>q8_0|q4_0)(-mtp)?\.(gguf|partial)")


@dataclass(frozen=True)
class ConvertedFile:
    path: Path
    source_id: str
    format: str
    source: Path | None


def identify(checkpoint: Checkpoint) -> str:
    """Changes when any source file, or the configuration that says how to read it, does."""
    paths = sorted({entry.path for entry in checkpoint.tensors.values()})
    files = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    return hashlib.sha256(repr((_NAME_VERSION, files, checkpoint.config)).encode()).hexdigest()[:24]


def conversion_path(folder: Path, checkpoint: Checkpoint, format: str, suffix: str = "") -> Path:
    return folder / f"{identify(checkpoint)}-{format.lower()}{suffix}.gguf"


def conversion_lock(path: Path, timeout: float = -1) -> FileLock:
    """Held while the file is written, or removed."""
    return FileLock(path.with_suffix(".lock"), timeout=timeout)


def converted_files(folder: Path) -> list[ConvertedFile]:
    """Unfinished and damaged ones too. The folder may also hold the user's own files, which are left out."""
    found = []
    for path in sorted(folder.iterdir()) if folder.exists() else []:
        if (name := _FILE_NAME.fullmatch(path.name)) is None or not path.is_file():
            continue
        try:
            metadata = read_gguf_header(path, check_sizes=False).metadata
        except UserError:
            metadata = {}
        if metadata.get("general.architecture", ARCHITECTURE) == ARCHITECTURE:
            source = Path(str(metadata[SOURCE_KEY])) if SOURCE_KEY in metadata else None
            found.append(ConvertedFile(path, name["source_id"], name["format"], source))
    return found
