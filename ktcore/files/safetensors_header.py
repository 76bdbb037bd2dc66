"""Reads and checks the header of one safetensors file. The `safetensors` package does not reveal offsets."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeGuard

from ktcore.errors import UserError
from ktcore.files.reading import TruncatedHeaderError, check_complete, mapped, parse_json_object
from ktcore.files.tensor_entry import TensorEntry

_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_VALUE_BYTES = {
    **dict.fromkeys(("BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2", "F8_E8M0"), 1),
    **dict.fromkeys(("U16", "I16", "F16", "BF16"), 2),
    **dict.fromkeys(("U32", "I32", "F32"), 4),
    **dict.fromkeys(("U64", "I64", "F64"), 8),
}


def read_safetensors_header(path: Path, *, check_sizes: bool = True) -> Mapping[str, TensorEntry]:
    """With `check_sizes` off, the file may end where its header does. The format does not align tensors."""
    path = Path(path)
    with mapped(path) as data:
        size = len(data)
        data_start = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES], "little")
        if data_start > _MAX_HEADER_BYTES:
            raise UserError(f"{path} is not a safetensors file: it starts with {data[:8]!r}")
        if data_start > size:
            raise TruncatedHeaderError(f"{path} is truncated: it ends inside its header; download it again")
        records = parse_json_object(data[_LENGTH_BYTES:data_start], f"the header of {path}")
    records.pop("__metadata__", None)
    tensors = {name: _locate(path, name, record, data_start) for name, record in records.items()}
    if check_sizes:
        check_complete(path, size, tensors.values())
    return tensors


def _locate(path: Path, name: str, record: Any, data_start: int) -> TensorEntry:
    fields = record if isinstance(record, dict) else {}
    dtype, shape, offsets = fields.get("dtype"), fields.get("shape"), fields.get("data_offsets")
    if not (isinstance(dtype, str) and _are_sizes(shape) and _are_sizes(offsets) and len(offsets) == 2):
        raise UserError(f"{path} is corrupt: the tensor {name!r} lacks a valid dtype, shape or data_offsets")
    start, end = offsets
    if dtype not in _VALUE_BYTES:
        raise UserError(f"{path}: the tensor {name!r} has the unknown type {dtype!r}")
    nbytes = math.prod(shape) * _VALUE_BYTES[dtype]
    if end - start != nbytes:
        raise UserError(f"{path} is corrupt: the tensor {name!r} has {end - start} bytes, which is not {shape} {dtype}")
    return TensorEntry(path, data_start + start, nbytes, dtype, tuple(shape))


def _are_sizes(values: Any) -> TypeGuard[list[int]]:
    return isinstance(values, list) and all(type(value) is int and 0 <= value < 2**63 for value in values)
