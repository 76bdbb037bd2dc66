"""Where a matrix lies in its files, which lets a load read ahead without opening the matrix."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple


class Extent(NamedTuple):
    """Consecutive rows of a file. It is only a hint: a wrong one costs speed, and never changes a weight."""

    path: Path
    offset: int
    rows: int
    row_bytes: int

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes


def narrow(extents: Iterable[Extent], rows: int, start: int, stop: int) -> list[Extent]:
    """For rows `start` to `stop` of a matrix that has `rows`. An extent with rows of its own, as of scales, stays."""
    return [
        Extent(each.path, each.offset + start * each.row_bytes, stop - start, each.row_bytes)
        if each.rows == rows
        else each
        for each in extents
    ]


def indivisible(extents: Iterable[Extent]) -> list[Extent]:
    """For a matrix that is computed from these, so that reading any of its rows reads them all."""
    return [Extent(each.path, each.offset, 1, each.nbytes) for each in extents]
