"""Tells models apart without reading all of their weights."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from ktcore.files import naming
from ktcore.files.locate import ModelFiles

_SAMPLES_PER_FILE = 32
_SAMPLE_BYTES = 4096


def weight_files(files: ModelFiles) -> list[Path]:
    """Without a separate MTP file, which changes no reply and which the gateway need not have."""
    if files.gguf_shards or files.folder is None:
        return list(files.gguf_shards)
    return [files.folder / name for name in naming.safetensors_files(files.folder, naming.list_folder(files.folder))]


def model_id(files: ModelFiles) -> str:
    """The same for every copy of a model, on any machine. Models that differ in few weights may share it."""
    return fingerprint(weight_files(files))


def fingerprint(paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb", buffering=0) as file:
            digest.update(sample_file(file.fileno()))
    return digest.hexdigest()[:32]


def sample_file(descriptor: int) -> bytes:
    """Its size, and pieces from all over it."""
    size = os.fstat(descriptor).st_size
    offsets = (size * index // _SAMPLES_PER_FILE for index in range(_SAMPLES_PER_FILE))
    return size.to_bytes(8, "little") + b"".join(os.pread(descriptor, _SAMPLE_BYTES, offset) for offset in offsets)
