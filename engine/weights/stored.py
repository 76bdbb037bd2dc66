"""Tensors backed by a checkpoint's files."""

import math
import mmap
import weakref
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from engine.weights import formats, scaled
from engine.weights.extents import Extent
from engine.weights.formats import Bytes
from engine.weights.page_cache import HUGE_PAGE_BYTES
from engine.weights.quantization_config import scale_tiles
from engine.weights.tensor import Tensor, from_array, stack_shape
from ktcore.errors import UserError
from ktcore.files.checkpoint import Checkpoint
from ktcore.files.tensor_entry import TensorEntry

_INTEGER_TYPES = {"I32": np.int32, "I64": np.int64}
_CODE_TYPES = ("I8", "U8", "F8_E4M3", "NVFP4")
_EXPONENT_TYPES = ("F8_E8M0", "U8")
_SHARED_TABLE_SCALE = ".ngram_embedding.weight_scale"  # one for all the shards of an FP8 n-gram table

# How the names of a quantised weight's tensors end, where the weight's own ends in "weight".
_PACKED = "weight_packed"
_SCALES = ("weight_scale_inv", "weight_scale", "scale", "qscale_weight")
_MATRIX_SCALE = "weight_scale_2"  # ModelOpt's, which multiplies
_MATRIX_DIVISOR = "weight_global_scale"  # compressed-tensors', which divides
_COMPANIONS = (*_SCALES, _MATRIX_SCALE, _MATRIX_DIVISOR, "weight_shape")
_UNSUPPORTED_COMPANIONS = {
    "weight_zero_point": "zero points",
    "weight_g_idx": "groups in activation order",
    "pre_quant_scale": "AWQ's scales for its inputs",
}
# These say how to round activations and the KV cache to 8 or 4 bits. We round both in our own way or not at all.
_ACTIVATION_SCALES = (
    *(".input_scale", ".input_global_scale", ".activation_scale", "_activation_scale", ".qscale_act"),
    *(".k_scale", ".v_scale", ".kv_scale", ".q_scale", ".prob_scale"),
)


class MappedFiles:
    """Maps each file once, when it is first read."""

    def __init__(self) -> None:
        self._mappings: dict[Path, mmap.mmap] = {}

    def view(self, path: Path, offset: int, rows: int, row_bytes: int) -> Bytes:
        """The pages leave the process with the last view of them, so loading never holds the weights twice."""
        if path not in self._mappings:
            with path.open("rb") as file:
                self._mappings[path] = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        mapping = self._mappings[path]
        flat = np.frombuffer(mapping, np.uint8, rows * row_bytes, offset)
        # A fault may map a whole huge page of the file's cache, beyond the bytes that were asked for.
        start, stop = offset - offset % HUGE_PAGE_BYTES, offset + flat.size + HUGE_PAGE_BYTES
        weakref.finalize(flat, mapping.madvise, mmap.MADV_DONTNEED, start, stop - start).atexit = False
        return flat.reshape(rows, row_bytes)

    def tensor(self, name: str, entry: TensorEntry) -> Tensor:
        if entry.dtype not in formats.FILE_FORMATS:
            raise UserError(f"{entry.path}: {name!r} has the type {entry.dtype}, for which there are no kernels")
        return self.unchecked_tensor(entry)

    def raw_tensor(self, entry: TensorEntry) -> Tensor:
        """Its bytes, in the rows that it has."""
        outer = entry.shape[:-1]
        shape = (*outer, entry.nbytes // math.prod(outer))
        return self.unchecked_tensor(replace(entry, dtype=formats.RAW_BYTES, shape=shape))

    def unchecked_tensor(self, entry: TensorEntry) -> Tensor:
        count, rows, columns = stack_shape(entry.shape)
        row_bytes = formats.row_bytes(entry.dtype, columns)

        def extents(matrix: int) -> list[Extent]:
            return [Extent(entry.path, entry.offset + matrix * rows * row_bytes, rows, row_bytes)]

        return Tensor(entry.dtype, count, rows, columns, lambda matrix: self.view(*extents(matrix)[0]), True, extents)


def weight_names(checkpoint: Checkpoint) -> list[str]:
    """The names to give `open_tensor`: a quantised weight has one, which ends in "weight", however it is stored."""
    names = (name for name in checkpoint.tensors if not is_companion(checkpoint, name))
    return [name.removesuffix("_packed") if name.endswith(_PACKED) else name for name in names]


def is_companion(checkpoint: Checkpoint, name: str) -> bool:
    """Whether this stored tensor is only a part of a quantised weight, or a scale that we have no use for."""
    if name.endswith(("_scale_inv", *_ACTIVATION_SCALES, _SHARED_TABLE_SCALE)):
        return True
    # Some families have tensors of their own that are named "scale", beside float weights or none.
    module, _, ending = name.rpartition(".")
    weight = checkpoint.tensors.get(f"{module}.weight")
    is_quantised = weight.dtype in _CODE_TYPES if weight else f"{module}.{_PACKED}" in checkpoint.tensors
    return is_quantised and ending in _COMPANIONS


def open_tensor(files: MappedFiles, checkpoint: Checkpoint, name: str) -> Tensor:
    is_packed = name not in checkpoint.tensors
    entry = checkpoint.tensors[f"{name}_packed" if is_packed else name]
    if 0 in entry.shape:
        raise UserError(f"{entry.path}: the tensor {name!r} is empty")
    if entry.dtype == "U8" and name.endswith(("_blocks", "_scales")):
        # MXFP4, as [experts, rows, blocks] and for the codes a block's bytes after that.
        return files.raw_tensor(replace(entry, shape=entry.shape[:3]))
    if "conv1d" in name and entry.shape[-2:-1] == (1,):  # torch gives each channel a matrix of one row
        entry = replace(entry, shape=(*entry.shape[:-2], entry.shape[-1]))
    if is_packed or entry.dtype in _CODE_TYPES:
        try:
            return _QuantisedWeight(files, checkpoint, name, entry).open()
        except ValueError as error:
            raise UserError(f"{entry.path}: in {name!r}, {error}") from error
    return _open_integers(files, name, entry) if entry.dtype in _INTEGER_TYPES else files.tensor(name, entry)


def read_integers(files: MappedFiles, entry: TensorEntry, matrix: int = 0) -> NDArray[np.int64]:
    """One matrix of an I32 or I64 tensor, for numbers that are too large for float32, such as a hash's multipliers."""
    return files.unchecked_tensor(entry).read(matrix).view(_INTEGER_TYPES[entry.dtype]).astype(np.int64)


def _open_integers(files: MappedFiles, name: str, entry: TensorEntry) -> Tensor:
    """A table of ids, as float32, which holds every whole number up to 2^24 exactly."""

    def read(matrix: int) -> Bytes:
        numbers = read_integers(files, entry, matrix)
        if np.abs(numbers).max() > 2**24:
            raise UserError(f"{entry.path}: {name!r} holds numbers beyond 2^24, which are too large for ids")
        return numbers.astype(np.float32).view(np.uint8)

    return Tensor("F32", *stack_shape(entry.shape), read)


class _QuantisedWeight:
    """The codes of one weight, and the stored tensors beside them. Their types and shapes tell its format."""

    def __init__(self, files: MappedFiles, checkpoint: Checkpoint, name: str, entry: TensorEntry) -> None:
        self._files, self._checkpoint, self._name, self._entry = files, checkpoint, name, entry
        self._codes = files.raw_tensor(entry)

    def open(self) -> Tensor:
        """Raises ValueError if the tensors make no format that we have."""
        for ending, feature in _UNSUPPORTED_COMPANIONS.items():
            if self._beside(ending):
                raise ValueError(f"quantisation with {feature} ({ending}) is not supported")
        scales = self._find_scales()
        tensor = self._join(scales)
        is_nvfp4 = self._entry.dtype in ("I8", "U8") and scales is not None and scales.dtype == "F8_E4M3"
        if not is_nvfp4 and (self._beside(_MATRIX_SCALE) or self._beside(_MATRIX_DIVISOR)):
            raise ValueError("a second scale, for the whole matrix, is supported only for NVFP4")
        return tensor

    def _join(self, scales: TensorEntry | None) -> Tensor:
        tiles = scale_tiles(self._checkpoint.config)
        match self._entry.dtype, scales:
            case "NVFP4", _:
                return scaled.scale_nvfp4_blocks(self._codes, self._entry.shape[-1], self._floats(scales))
            case "F8_E4M3", _ if scales or self._checkpoint.is_gguf:  # GGUF leaves out a scale of 1
                return scaled.join_float8(self._codes, self._float8_scales(scales), tiles)
            case "I8" | "U8", TensorEntry(dtype="F8_E8M0" | "U8"):
                return scaled.join_mxfp4(self._codes, self._files.raw_tensor(scales))
            case "I8" | "U8", TensorEntry(dtype="F8_E4M3"):
                return scaled.join_nvfp4(self._codes, self._files.raw_tensor(scales), self._matrix_scales())
            case "I32", TensorEntry():
                return scaled.join_int4(self._codes, self._floats(scales), tiles)
        beside = f"with {scales.dtype} scales" if scales else "without block scales"
        raise ValueError(f"the type {self._entry.dtype} {beside} is not supported")

    def _beside(self, ending: str) -> TensorEntry | None:
        entry = self._checkpoint.tensors.get(self._name.removesuffix("weight") + ending)
        if entry and 0 in entry.shape:
            raise ValueError(f"the tensor {ending} is empty")
        return entry

    def _find_scales(self) -> TensorEntry | None:
        if not self._name.endswith("weight"):  # a stack of experts, as transformers saves one
            return self._beside("_scale_inv")
        own = next(filter(None, map(self._beside, _SCALES)), None)
        shared = self._name.rsplit(".", 2)[0] + ".weight_scale"
        return own or (self._checkpoint.tensors.get(shared) if shared.endswith(_SHARED_TABLE_SCALE) else None)

    def _floats(self, entry: TensorEntry | None) -> Tensor:
        if entry is None:
            return from_array(np.ones(1, np.float32))
        if entry.dtype not in formats.FLOAT_FORMATS:
            raise ValueError(f"scales of the type {entry.dtype} are not supported")
        return self._files.unchecked_tensor(entry)

    def _float8_scales(self, entry: TensorEntry | None) -> Tensor:
        if entry is None:
            return self._floats(None)
        if entry.shape == self._entry.shape[:-1]:  # one for each row
            entry = replace(entry, shape=(*entry.shape, 1))
        elif len(self._entry.shape) == 2 and entry.shape[1::2] == (1, 1):  # ModelOpt's tiles, shaped to broadcast
            entry = replace(entry, shape=entry.shape[::2])
        if entry.dtype in _EXPONENT_TYPES:
            return self._files.unchecked_tensor(replace(entry, dtype=formats.EXPONENTS))
        return self._floats(entry)

    def _matrix_scales(self) -> Tensor:
        if divisors := self._beside(_MATRIX_DIVISOR):
            return self._floats(divisors).map_floats(np.reciprocal)
        if scales := self._beside(_MATRIX_SCALE):
            return self._floats(scales)
        raise ValueError(f"NVFP4 lacks the scale of the whole matrix ({_MATRIX_SCALE} or {_MATRIX_DIVISOR})")
