"""Opens model files, and explains the ways in which a download goes wrong."""

import contextlib
import json
import mmap
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ktcore.errors import UserError
from ktcore.files.tensor_entry import TensorEntry

_LFS_POINTER = b"version https://git-lfs"


class TruncatedHeaderError(UserError):
    """The file ends inside its header."""


@contextlib.contextmanager
def mapped(path: Path) -> Iterator[mmap.mmap]:
    try:
        if path.stat().st_size == 0:
            raise UserError(f"{path} is empty; download it again")
        with path.open("rb") as file:
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    with data:
        if data[: len(_LFS_POINTER)] == _LFS_POINTER:
            raise UserError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`")
        yield data


def read_json_object(path: Path) -> dict[str, Any]:
    with mapped(path) as data:
        return parse_json_object(data[:], str(path))


def parse_json_object(text: bytes, source: str) -> dict[str, Any]:
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{source} is not valid JSON: {error}") from error
    if not isinstance(parsed, dict):
        raise UserError(f"{source} is not a JSON object")
    return parsed


def check_complete(path: Path, size: int, tensors: Iterable[TensorEntry]) -> None:
    needed = max((tensor.offset + tensor.nbytes for tensor in tensors), default=0)
    if needed > size:
        raise UserError(
            f"{path} is truncated: it has {size:,} bytes and its tensors need {needed:,}; download it again"
        )
