"""A stack of matrices on a device, in their file's format and the card's layout."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from engine.backends.cuda.matmul.layout import ALIGNMENT, layout_of, rearrange, split_planes
from engine.backends.cuda.matmul.tables import table_on
from engine.weights.formats import row_bytes
from engine.weights.gated import GatedWeights
from engine.weights.tensor import Tensor
from ktcore.description import Activation, Clamp

__all__ = [
    "ALIGNMENT",
    "NO_EXTRAS",
    "DeviceMatrices",
    "ExpertExtras",
    "in_arena",
    "matrix_bytes",
    "rearrange",
    "upload",
    "upload_extras",
    "upload_into",
    "view",
]

_UPLOAD_BYTES = 64 << 20  # of the host's memory at a time


@dataclass(frozen=True, eq=False)
class DeviceMatrices:
    """Matrix i starts `places[i]` bytes into the arena, at a multiple of ALIGNMENT, or is absent if that is negative.

    Kernels read the table when they run, so writing to it retargets a captured graph.
    """

    format: str
    rows: int
    columns: int
    arena: torch.Tensor  # uint8, flat
    places: torch.Tensor  # int64
    stride: int | None  # from matrix to matrix, if that is fixed. Only routed experts may lack it.
    table: torch.Tensor | None  # what the format's codes index, if anything

    @property
    def count(self) -> int:
        return self.places.shape[0]

    @property
    def nbytes(self) -> int:
        return self.count * self.rows * row_bytes(self.format, self.columns)


class ExpertExtras(NamedTuple):
    """What some models' experts have beside their matrices. A bias is float32, with a row for each expert."""

    gate_bias: torch.Tensor | None = None
    up_bias: torch.Tensor | None = None
    down_bias: torch.Tensor | None = None
    clamp: Clamp | None = None
    activation: Activation = "silu"


NO_EXTRAS = ExpertExtras()


def upload_extras(weights: GatedWeights, device: torch.device, which: Sequence[int]) -> ExpertExtras:
    if weights.biases is None:
        return ExpertExtras(clamp=weights.clamp, activation=weights.activation)
    gate, up, down = (torch.from_numpy(bias.floats()[list(which)]).to(device) for bias in weights.biases)
    return ExpertExtras(gate, up, down, weights.clamp, activation=weights.activation)


def matrix_bytes(tensor: Tensor) -> int:
    """The room that one of the stack's matrices takes on a card."""
    return -(-tensor.rows * row_bytes(tensor.format, tensor.columns) // ALIGNMENT) * ALIGNMENT


def upload(tensor: Tensor, device: torch.device, which: Sequence[int] | None = None) -> DeviceMatrices:
    """Copies the stack to the device, or only the matrices `which`, in that order."""
    which = range(tensor.count) if which is None else which
    buffer = torch.empty(len(which), matrix_bytes(tensor), dtype=torch.uint8, device=device)
    for target, matrix in zip(buffer, which, strict=True):
        upload_into(target, tensor, matrix)
    return view(buffer, tensor.format, len(which), tensor.rows, tensor.columns)


def upload_into(target: torch.Tensor, tensor: Tensor, matrix: int) -> None:
    """Copies one matrix to the start of a flat uint8 buffer. It needs no other room on the card."""
    source, layout = tensor.read(matrix), layout_of(tensor.format)
    widths = layout.row_bytes(tensor.columns)
    planes = target[: tensor.rows * sum(widths)].split_with_sizes([tensor.rows * width for width in widths])
    step = max(1, _UPLOAD_BYTES // sum(widths))
    for row in range(0, tensor.rows, step):
        # The copy is because torch cannot wrap a read-only mapping.
        rows = torch.from_numpy(np.array(source[row : row + step], order="C"))
        for plane, width, part in zip(planes, widths, split_planes(rows.flatten(), tensor.format), strict=True):
            plane[row * width : (row + step) * width].view(part.dtype).copy_(part.flatten())


def view(buffer: torch.Tensor, format: str, count: int, rows: int, columns: int) -> DeviceMatrices:
    """The start of a uint8 buffer as a stack, with no copy. Its matrices must be in the card's layout when used.

    A flat buffer has its matrices back to back. One of [count, bytes] has a matrix at the start of each row.
    """
    nbytes = rows * row_bytes(format, columns)
    stride = 0 if count == 1 else nbytes if buffer.dim() == 1 else buffer.stride(0)
    _require_aligned(buffer.storage_offset(), stride)
    arena = buffer.as_strided([max(0, (count - 1) * stride + nbytes)], [1])
    places = torch.arange(count, device=buffer.device) * stride
    return DeviceMatrices(format, rows, columns, arena, places, stride, table_on(format, buffer.device))


def in_arena(tensor: Tensor, arena: torch.Tensor, places: torch.Tensor) -> DeviceMatrices:
    """Routed experts of the tensor's format and shape, each wherever `places` says at the time."""
    _require_aligned(arena.storage_offset())
    assert places.dtype == torch.int64 and places.is_contiguous()
    table = table_on(tensor.format, arena.device)
    return DeviceMatrices(tensor.format, tensor.rows, tensor.columns, arena, places, None, table)


def _require_aligned(*offsets: int | torch.SymInt) -> None:
    if any(offset % ALIGNMENT for offset in offsets):
        raise ValueError(f"matrices must start at multiples of {ALIGNMENT} bytes")
