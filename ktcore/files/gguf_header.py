"""Reads and checks the header of one GGUF file.

`gguf.GGUFReader` makes a numpy array of every string, which takes seconds for a real vocabulary.
"""

import math
import mmap
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ktcore.errors import UserError
from ktcore.files.gguf_types import GGUF_TYPES, IK_TYPE_NAMES
from ktcore.files.reading import TruncatedHeaderError, check_complete, mapped
from ktcore.files.tensor_entry import TensorEntry

_MAGIC = b"GGUF"
_VERSIONS = (2, 3)
_DEFAULT_ALIGNMENT = 32
_MAX_DIMENSIONS = 4
_MAX_ARRAY_DEPTH = 8

_STRING, _ARRAY = 8, 9
_NUMBER_FORMATS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class GgufHeader:
    metadata: Mapping[str, Any]  # arrays are lists
    tensors: Mapping[str, TensorEntry]


class _TensorRecord(NamedTuple):
    name: str
    shape: tuple[int, ...]
    type_id: int
    offset: int  # from the start of the tensor data, which follows the last record


class _CorruptError(Exception):
    pass


class _Cursor:
    """Reads little-endian values in order. It raises EOFError before allocating for a count that cannot fit."""

    def __init__(self, data: mmap.mmap, position: int) -> None:
        self._data = data
        self.position = position

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        start = self.position
        self.position += count * struct.calcsize(f"<{code}")
        if self.position > len(self._data):
            raise EOFError
        return struct.unpack_from(f"<{count}{code}", self._data, start)

    def integer(self, code: str) -> int:
        return int(self.numbers(code, 1)[0])

    def strings(self, count: int) -> list[str]:
        # This loop is nearly all the time that a header takes, hence the local names.
        data, size, end, read_length = self._data, len(self._data), self.position, _LENGTH.unpack_from
        if end + count * 8 > size:
            raise EOFError
        strings = []
        for _ in range(count):
            start = end + 8
            if start > size or (end := start + read_length(data, end)[0]) > size:
                raise EOFError
            strings.append(data[start:end].decode("utf-8", "replace"))
        self.position = end
        return strings

    def values(self, type_id: int, count: int, depth: int = 0) -> list[Any]:
        if type_id in _NUMBER_FORMATS:
            return list(self.numbers(_NUMBER_FORMATS[type_id], count))
        if type_id == _STRING:
            return self.strings(count)
        if type_id != _ARRAY:
            raise _CorruptError(f"a metadata value has the unknown type {type_id}")
        if depth == _MAX_ARRAY_DEPTH:
            raise _CorruptError("its metadata arrays are nested too deeply")
        return [self.values(self.integer("I"), self.integer("Q"), depth + 1) for _ in range(count)]


def read_gguf_header(path: Path, *, check_sizes: bool = True) -> GgufHeader:
    """With `check_sizes` off, the file may end where its header does."""
    path = Path(path)
    with mapped(path) as data:
        if data[: len(_MAGIC)] != _MAGIC:
            raise UserError(f"{path} is not a GGUF file: it starts with {data[:8]!r}")
        try:
            header = _read_header(path, _Cursor(data, len(_MAGIC)))
        except EOFError:
            raise TruncatedHeaderError(f"{path} is truncated: it ends inside its header; download it again") from None
        except _CorruptError as error:
            raise UserError(f"{path} is corrupt: {error}") from None
        if check_sizes:
            check_complete(path, len(data), header.tensors.values())
    return header


def _read_header(path: Path, cursor: _Cursor) -> GgufHeader:
    version = cursor.integer("I")
    if version not in _VERSIONS:
        raise UserError(f"{path} has GGUF version {version}; only little-endian versions 2 and 3 can be read")
    num_tensors, num_keys = cursor.numbers("Q", 2)
    metadata = _read_metadata(cursor, num_keys)
    records = _read_tensor_records(cursor, num_tensors)
    if ik_types := sorted({IK_TYPE_NAMES[record.type_id] for record in records if record.type_id in IK_TYPE_NAMES}):
        raise UserError(
            f"{path} has tensors of ik_llama.cpp's own quant types ({', '.join(ik_types)}), for which there are no "
            "kernels; download a quantisation for mainline llama.cpp, such as Q4_K_M"
        )

    alignment = metadata.get("general.alignment", _DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment <= 0 or alignment.bit_count() != 1:
        raise _CorruptError("general.alignment is not a power of two")
    data_start = cursor.position + -cursor.position % alignment
    return GgufHeader(metadata, {record.name: _locate(path, record, data_start, alignment) for record in records})


def _read_metadata(cursor: _Cursor, count: int) -> dict[str, Any]:
    metadata: dict[str, Any] = {}
    for _ in range(count):
        (key,) = cursor.strings(1)
        # Also stops a download that was preallocated, and is still zeros from here on, at once.
        if key in metadata:
            raise _CorruptError(f"the key {key[:80]!r} appears twice")
        (metadata[key],) = cursor.values(cursor.integer("I"), 1)
    return metadata


def _read_tensor_records(cursor: _Cursor, count: int) -> list[_TensorRecord]:
    records: dict[str, _TensorRecord] = {}
    for _ in range(count):
        (name,) = cursor.strings(1)
        if name in records:
            raise _CorruptError(f"the tensor {name[:80]!r} appears twice")
        num_dimensions = cursor.integer("I")
        if num_dimensions > _MAX_DIMENSIONS:
            raise _CorruptError(f"the tensor {name[:80]!r} has {num_dimensions} dimensions")
        shape = cursor.numbers("Q", num_dimensions)[::-1]
        records[name] = _TensorRecord(name, shape, cursor.integer("I"), cursor.integer("Q"))
    return list(records.values())


def _locate(path: Path, record: _TensorRecord, data_start: int, alignment: int) -> TensorEntry:
    tensor = f"the tensor {record.name[:80]!r}"
    kind = GGUF_TYPES.get(record.type_id)
    if kind is None:
        raise UserError(f"{path}: {tensor} has the unknown quant type {record.type_id}; download another quantisation")
    if 0 in record.shape:
        raise _CorruptError(f"{tensor} has an empty dimension")
    if math.prod(record.shape[-1:]) % kind.block_values:
        raise _CorruptError(f"the rows of {tensor}, of shape {record.shape}, are not whole {kind.name} blocks")
    if record.offset % alignment:
        raise _CorruptError(f"{tensor} is not aligned to {alignment} bytes")
    nbytes = math.prod(record.shape) // kind.block_values * kind.block_bytes
    return TensorEntry(path, data_start + record.offset, nbytes, kind.name, record.shape)
