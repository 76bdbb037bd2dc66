"""Makes one tensor of a quantised weight's codes and scales. Each function raises ValueError if they do not fit.

Codes, and the scales of MXFP4 and NVFP4, are given as tensors of raw bytes.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from engine.weights import formats
from engine.weights.extents import Extent
from engine.weights.formats import EXPONENTS, RAW_BYTES
from engine.weights.planes import JoiningReader, Planes, WidenedNvfp4
from engine.weights.tensor import Tensor

Tile = tuple[int, int]  # the rows and columns that share a scale

_MX_TILE = (1, 32)
_NVFP4_TILE = (1, 16)
_INT4_FORMATS = {"F16": "Q4_0", "BF16": "INT4"}  # by the type of the scales


def join_mxfp4(codes: Tensor, exponents: Tensor) -> Tensor:
    count, rows, blocks = exponents.shape
    if {codes.format, exponents.format} != {RAW_BYTES} or codes.shape != (count, rows, blocks * 16):
        raise ValueError(f"blocks of the shape {codes.shape} and scales of the shape {exponents.shape} are not MXFP4")
    return _join("MXFP4", 2 * codes.columns, codes, exponents, _MX_TILE)


def join_nvfp4(codes: Tensor, scales: Tensor, matrix_scales: Tensor) -> Tensor:
    count, rows, groups = scales.shape
    if codes.shape != (count, rows, groups * 8):
        raise ValueError(f"codes of the shape {codes.shape} and scales of the shape {scales.shape} are not NVFP4")
    columns, scale_of = 2 * codes.columns, _one_for_each(codes, matrix_scales)
    if columns % formats.block_of("NVFP4")[0] == 0:
        return _join("NVFP4", columns, codes, scales, _NVFP4_TILE, scale_of)

    def read(matrix: int) -> Planes:
        planes = codes.read(matrix), scales.read(matrix)
        return WidenedNvfp4("F32", range(rows), range(columns), *planes, _NVFP4_TILE, scale_of(matrix))

    return Tensor("F32", count, rows, columns, JoiningReader(read), extents=codes.whole_extents)


def scale_nvfp4_blocks(blocks: Tensor, columns: int, matrix_scales: Tensor) -> Tensor:
    """GGUF's blocks already hold their scales, and lack only the matrix's own."""
    return _join("NVFP4", columns, blocks, None, (1, 1), _one_for_each(blocks, matrix_scales))


def join_int4(codes: Tensor, scales: Tensor, tiles: Sequence[Tile]) -> Tensor:
    """Symmetric codes, each stored as its value plus 8."""
    if scales.format not in _INT4_FORMATS:
        raise ValueError(f"INT4 with {scales.format} scales is not supported")
    columns = 2 * codes.columns
    tile = _find_tile((codes.count, codes.rows, columns), scales, [*tiles, (1, columns)])
    if tile[1] % 32:
        raise ValueError(f"INT4 in groups of {tile[1]} is not supported, only in multiples of 32")
    return _join(_INT4_FORMATS[scales.format], columns, codes, scales, tile)


def join_float8(codes: Tensor, scales: Tensor, tiles: Sequence[Tile]) -> Tensor:
    """`scales` are floats or E8M0 exponents: one for each matrix, row, 32 weights, or tile of one of these sizes."""
    count, rows, columns = codes.shape
    if scales.size in (1, count):
        tile, scale_of = (rows, columns), _one_for_each(codes, scales)
        scales = Tensor("F32", count, 1, 1, lambda matrix: np.full((1, 1), scale_of(matrix), np.float32).view(np.uint8))
    else:
        tile = _find_tile(codes.shape, scales, [*tiles, _MX_TILE, (1, columns)])
    if scales.format == EXPONENTS and tile[1] == 32 and columns % formats.block_of("MXFP8")[0] == 0:
        return _join("MXFP8", columns, codes, scales, tile)
    fitting = (name for name in ("F8_128", "F8_32") if math.gcd(columns, tile[1]) % formats.block_of(name)[0] == 0)
    format = next(fitting, "F32")  # rows that no block divides are widened, which loses nothing
    narrow_scales = None if scales.format == "F32" else scales.format
    return _join(format, columns, codes, scales, tile, narrow_scales=narrow_scales)


def _find_tile(shape: tuple[int, int, int], scales: Tensor, tiles: Sequence[Tile]) -> Tile:
    count, rows, columns = shape
    for tile in tiles:
        if scales.shape == (count, -(-rows // tile[0]), -(-columns // tile[1])):
            return tile
    sizes = " or ".join(f"{tile[0]} x {tile[1]}" for tile in tiles)
    raise ValueError(f"weights of the shape {shape} and scales of the shape {scales.shape} do not fit {sizes} tiles")


def _one_for_each(codes: Tensor, scales: Tensor) -> Callable[[int], float]:
    """The matrices of a stack have a scale each, or share one."""
    if scales.size not in (1, codes.count):
        raise ValueError(f"{scales.size} scales do not fit a stack of {codes.count}")
    each = scales.rows * scales.columns
    return lambda matrix: float(scales.floats(matrix % scales.size // each).flat[matrix % each])


def _join(
    format: str,
    columns: int,
    codes: Tensor,
    scales: Tensor | None,
    tile: Tile,
    row_scale: Callable[[int], float] = lambda _: 1.0,
    narrow_scales: str | None = None,
) -> Tensor:
    if columns % (size := formats.block_of(format)[0]):
        raise ValueError(f"rows of {columns} weights are not whole {format} blocks of {size}")

    def read(matrix: int) -> Planes:
        extent = range(codes.rows), range(columns)
        planes = codes.read(matrix), scales.read(matrix) if scales else None
        return Planes(format, *extent, *planes, tile, row_scale(matrix), narrow_scales)

    def extents(matrix: int) -> Sequence[Extent]:
        return [*codes.extents(matrix), *(scales.extents(matrix) if scales else ())]

    return Tensor(format, codes.count, codes.rows, columns, JoiningReader(read), codes.is_mapped, extents)
