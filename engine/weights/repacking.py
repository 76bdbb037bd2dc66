"""Copies tensors from their files into the kernels' layout, in the files' order and on all of a device's threads."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from typing import NamedTuple

import cpp_ext
from engine.weights import formats
from engine.weights.chunk_claims import ChunkClaims
from engine.weights.extents import Extent, narrow
from engine.weights.formats import Bytes
from engine.weights.planes import Planes, StoredMatrix
from engine.weights.read_ahead import ReadAhead, helper_threads, window_for
from engine.weights.tensor import Tensor

_ROWS_OF_A_STRIP = 32
_BATCHES_IN_A_WINDOW = 4

_Part = tuple[cpp_ext.Matrices, int, int, Bytes | cpp_ext.Planes]  # as `Matrices.load_parts` takes them


class _Piece(NamedTuple):
    """Some rows of one matrix."""

    tensor: Tensor
    target: cpp_ext.Matrices
    matrix: int
    start: int
    stop: int
    nbytes: int
    extents: Sequence[Extent]

    def place(self) -> tuple[str, int]:
        return (str(self.extents[0].path), self.extents[0].offset) if self.extents else ("", 0)

    def open(self) -> _Part:
        stored = self.tensor.read_stored(self.matrix)
        if self.stop - self.start < self.tensor.rows:
            stored = stored[self.start : self.stop]
        return self.target, self.matrix, self.start, native_source(stored)


def native_source(stored: StoredMatrix) -> Bytes | cpp_ext.Planes:
    return stored.native() if isinstance(stored, Planes) else stored


def repack(
    device: cpp_ext.Device,
    targets: Mapping[Tensor, cpp_ext.Matrices],
    claims: ChunkClaims | None,
    on_loaded: Callable[[int], None],
) -> None:
    """While this thread repacks one batch, another lets go of the batch before it and opens the next."""
    file_bytes = sum(tensor.nbytes for tensor in targets) * max(claims.workers if claims else 0, 1)
    batch_bytes = window_for(file_bytes) // _BATCHES_IN_A_WINDOW
    pieces = [piece for tensor, target in targets.items() for piece in _cut(tensor, target, batch_bytes)]
    batches = list(_batched(sorted(pieces, key=_Piece.place), batch_bytes))
    extents = [[extent for piece in batch for extent in piece.extents] for batch in batches]
    opened: dict[int, list[_Part]] = {}
    with ReadAhead(extents, claims) as read_ahead, helper_threads("opening") as helpers:

        def advance(index: int) -> None:
            if index >= 2:
                del opened[index - 2]  # which unmaps its pages, or they could not be dropped
                read_ahead.release(index - 2)
            if index < len(batches):
                read_ahead.wait_for(index)
                opened[index] = _open(batches[index], helpers)

        advance(0)
        for index, batch in enumerate(batches):
            following = helpers.submit(advance, index + 1)
            cpp_ext.Matrices.load_parts(device, opened[index])
            on_loaded(sum(piece.nbytes for piece in batch))
            following.result()
        if batches:
            advance(len(batches) + 1)


def _open(batch: Sequence[_Piece], helpers: Executor) -> list[_Part]:
    """A mapped piece is only a view. Opening any other computes it, as by a transposition, so threads share those."""
    computed = helpers.map(_Piece.open, [piece for piece in batch if not piece.tensor.is_mapped])
    return [*(piece.open() for piece in batch if piece.tensor.is_mapped), *computed]


def _cut(tensor: Tensor, target: cpp_ext.Matrices, most_bytes: int) -> Iterator[_Piece]:
    """A matrix that is computed stays whole, or each of its pieces would compute it again."""
    row_bytes = formats.row_bytes(tensor.format, tensor.columns)
    rows = max(most_bytes // (_ROWS_OF_A_STRIP * row_bytes), 1) * _ROWS_OF_A_STRIP if tensor.is_mapped else tensor.rows
    for matrix in range(tensor.count):
        whole = tensor.extents(matrix)
        for start in range(0, tensor.rows, rows):
            stop = min(start + rows, tensor.rows)
            extents = whole if rows >= tensor.rows else narrow(whole, tensor.rows, start, stop)
            yield _Piece(tensor, target, matrix, start, stop, (stop - start) * row_bytes, extents)


def _batched(pieces: Sequence[_Piece], most_bytes: int) -> Iterator[list[_Piece]]:
    """A batch is limited in the span of its file too, of which a worker copies only a share."""
    batch: list[_Piece] = []
    total, path, start = 0, "", 0
    for piece in pieces:
        own_path, offset = piece.place()
        if own_path != path or max(total, offset - start) + piece.nbytes > most_bytes:
            if batch:
                yield batch
            batch, total, path, start = [], 0, own_path, offset
        batch.append(piece)
        total += piece.nbytes
    if batch:
        yield batch
