"""Reads a few rows from all over a table that stays in its file."""

import mmap

import numpy as np
from numpy.typing import NDArray

from engine.weights import formats
from engine.weights.formats import Bytes, Floats
from engine.weights.page_cache import madvise
from engine.weights.planes import Planes
from engine.weights.tensor import Tensor


class ScatteredRows:
    """Holds the table's file mapping. Rows are numbered through the whole stack, and only those asked for are read."""

    def __init__(self, table: Tensor) -> None:
        self._table = table
        self._matrices = [table.read_stored(matrix) for matrix in range(table.count)]

    def floats(self, numbers: NDArray[np.int64]) -> Floats:
        table = self._table
        matrices, rows = np.divmod(numbers, table.rows)
        for matrix, row in zip(matrices.tolist(), rows.tolist(), strict=True):
            stored = self._matrices[matrix]
            for view in stored.views(row) if isinstance(stored, Planes) else [stored[row]]:
                _read_ahead(view)
        gathered = np.empty((len(numbers), formats.row_bytes(table.format, table.columns)), np.uint8)
        for matrix in set(matrices.tolist()):
            stored, is_here = self._matrices[matrix], matrices == matrix
            own = rows[is_here]
            gathered[is_here] = stored.gather(own).join() if isinstance(stored, Planes) else stored[own]
        return formats.to_floats(table.format, gathered)


def _read_ahead(view: Bytes) -> None:
    """Starts reading without waiting.

    Page faults would read the rows one after another, and each with megabytes of its surroundings.
    """
    address = view.__array_interface__["data"][0]
    start = address - address % mmap.PAGESIZE
    madvise(start, address - start + view.nbytes, mmap.MADV_WILLNEED)
