"""A tensor that has not been read yet, and the ways to cut and join one without reading it."""

import functools
import itertools
import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from engine.weights import formats
from engine.weights.extents import Extent, indivisible, narrow
from engine.weights.formats import Bytes, Floats
from engine.weights.planes import JoiningReader, Planes, StoredMatrix


@dataclass(frozen=True, eq=False)
class Tensor:
    """A stack of equal matrices. A vector is one matrix of one row. Tensors are equal only to themselves."""

    format: str
    count: int
    rows: int
    columns: int
    read: Callable[[int], Bytes]  # one matrix, as [rows, bytes per row]
    is_mapped: bool = False  # `read_stored` returns views of a file, which cost no memory to keep
    extents: Callable[[int], Sequence[Extent]] = lambda _: ()  # what `read` touches in the files, codes before scales

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.count, self.rows, self.columns

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.count * self.rows * formats.row_bytes(self.format, self.columns)

    @property
    def block_size(self) -> int:
        return formats.block_of(self.format)[0]

    def read_stored(self, matrix: int) -> StoredMatrix:
        """As `read`, but a matrix whose file keeps the codes apart from the scales is left so."""
        return self.read.read_stored(matrix) if isinstance(self.read, JoiningReader) else self.read(matrix)

    def whole_extents(self, matrix: int) -> Sequence[Extent]:
        """The `extents` of a tensor that is computed from this one."""
        return indivisible(self.extents(matrix))

    def floats(self, matrix: int = 0) -> Floats:
        return formats.to_floats(self.format, self.read(matrix))

    def vector(self) -> Floats:
        return self.floats().reshape(-1)

    def take_matrices(self, start: int, stop: int, step: int = 1) -> "Tensor":
        which = range(start, stop, step)
        read = JoiningReader(lambda matrix: self.read_stored(which[matrix]))
        return replace(self, count=len(which), read=read, extents=lambda matrix: self.extents(which[matrix]))

    def take_rows(self, start: int, stop: int, step: int = 1) -> "Tensor":
        read = JoiningReader(lambda matrix: self.read_stored(matrix)[start:stop:step])

        def extents(matrix: int) -> Sequence[Extent]:
            return narrow(self.extents(matrix), self.rows, start, stop)

        return replace(self, rows=len(range(start, stop, step)), read=read, extents=extents)

    def take_periodic_rows(self, period: int, start: int, stop: int) -> "Tensor":
        """The same span out of every `period` rows."""
        if period == self.rows:
            return self.take_rows(start, stop)
        if stop - start == 1:
            return self.take_rows(start, self.rows, period)
        rows = self.rows // period * (stop - start)

        def read(matrix: int) -> Bytes:
            periods = self.read(matrix).reshape(self.rows // period, period, -1)
            return np.ascontiguousarray(periods[:, start:stop]).reshape(rows, -1)

        return Tensor(self.format, self.count, rows, self.columns, read, extents=self.whole_extents)

    def take_columns(self, start: int, stop: int) -> "Tensor":
        """Both bounds are multiples of the block size."""
        span = slice(formats.blocks_bytes(self.format, start), formats.blocks_bytes(self.format, stop))
        tail = formats.row_scale_bytes(self.format)

        def read(matrix: int) -> StoredMatrix:
            stored = self.read_stored(matrix)
            if isinstance(stored, Planes):
                return stored.take_columns(start, stop)
            return np.concatenate([stored[:, span], stored[:, -tail:]], 1) if tail else stored[:, span]

        return replace(self, columns=stop - start, read=JoiningReader(read))

    def split_rows(self, count: int) -> "Tensor":
        """One matrix as a stack of its consecutive parts. Reading may build it, so it is kept until all are read."""
        rows, read_whole = self.rows // count, functools.cache(self.read_stored)
        lock, reads = threading.Lock(), itertools.count(1)

        def read(part: int) -> StoredMatrix:
            if self.is_mapped:
                return self.read_stored(0)[part * rows : (part + 1) * rows]
            with lock:
                whole = read_whole(0)
                if next(reads) % count == 0:
                    read_whole.cache_clear()
            return whole[part * rows : (part + 1) * rows]

        def extents(part: int) -> Sequence[Extent]:
            return narrow(self.extents(0), self.rows, part * rows, (part + 1) * rows)

        return replace(self, count=count, rows=rows, read=JoiningReader(read), extents=extents)

    def join_rows(self) -> "Tensor":
        """The stack as one matrix."""

        def read(_: int) -> Bytes:
            return np.concatenate([self.read(matrix) for matrix in range(self.count)])

        def extents(_: int) -> Sequence[Extent]:
            return [extent for matrix in range(self.count) for extent in self.whole_extents(matrix)]

        return Tensor(self.format, 1, self.count * self.rows, self.columns, read, extents=extents)

    def transpose(self) -> "Tensor":
        """Blocks cannot be turned, and requantising would add error, so such weights expand to 16 bits."""
        format = self.format if self.format in formats.FLOAT_FORMATS else "F16"

        def read(matrix: int) -> Bytes:
            rows = self.read(matrix) if format == self.format else formats.from_floats(format, self.floats(matrix))
            return np.ascontiguousarray(rows.view(f"u{formats.row_bytes(format, 1)}").T).view(np.uint8)

        return Tensor(format, self.count, self.columns, self.rows, read, extents=self.whole_extents)

    def map_floats(self, function: Callable[[Floats], Floats]) -> "Tensor":
        """The result is float32, so this is for small tensors."""
        return Tensor("F32", *self.shape, lambda matrix: formats.from_floats("F32", function(self.floats(matrix))))


def concatenate(parts: Sequence[Tensor]) -> Tensor:
    """The rows of each in turn. They differ in nothing but their number of rows."""

    def read(matrix: int) -> Bytes:
        return np.concatenate([part.read(matrix) for part in parts])

    def extents(matrix: int) -> Sequence[Extent]:
        return [extent for part in parts for extent in part.whole_extents(matrix)]

    return replace(parts[0], rows=sum(part.rows for part in parts), read=read, is_mapped=False, extents=extents)


def stack(matrices: Sequence[Tensor]) -> Tensor:
    """All have the same format and shape."""
    read = JoiningReader(lambda matrix: matrices[matrix].read_stored(0))
    return replace(matrices[0], count=len(matrices), read=read, extents=lambda matrix: matrices[matrix].extents(0))


def from_array(values: Floats, format: str = "F32") -> Tensor:
    count, rows, columns = stack_shape(values.shape)
    matrices = values.reshape(count, rows, columns)
    return Tensor(format, count, rows, columns, lambda matrix: formats.from_floats(format, matrices[matrix]))


def stack_shape(shape: Sequence[int]) -> tuple[int, int, int]:
    *outer, rows, columns = (1, 1, *shape)
    return math.prod(outer), rows, columns
