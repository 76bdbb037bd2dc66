"""Copies tensors from their files into the kernels' layout, in the files' order and on all of a device's threads."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from typing import NamedTuple

import cpp_ext
from engine.weights.chunk_claims import ChunkClaims
from engine.weights.extents import Extent, narrow
from engine.weights.formats import Bytes
from engine.weights.planes import Planes, StoredMatrix
from engine.weights.read_ahead import ReadAhead, helper_threads, window_for
from engine.weights.tensor import Tensor

_ROWS_OF_A_STRIP = 32
_BATCHES_IN_A_WINDOW = 4


class _Piece(NamedTuple):
    """Some rows of one matrix."""

    tensor: Tensor
    matrix: int
    start: int
    stop: int
    extents: Sequence[Extent]

    @property
    def nbytes(self) -> int:
        return self.tensor.nbytes // (self.tensor.count * self.tensor.rows) * (self.stop - self.start)

    @property
    def place(self) -> tuple[str, int]:
        return (str(self.extents[0].path), self.extents[0].offset) if self.extents else ("", 0)

    def read(self) -> Bytes | cpp_ext.Planes:
        return native_source(self.tensor.read_stored(self.matrix)[self.start : self.stop])


def native_source(stored: StoredMatrix) -> Bytes | cpp_ext.Planes:
    return stored.native() if isinstance(stored, Planes) else stored


def repack(
    device: cpp_ext.Device,
    targets: Mapping[Tensor, cpp_ext.Matrices],
    claims: ChunkClaims | None,
    on_loaded: Callable[[int], None],
) -> None:
    batch_bytes = window_for(sum(tensor.nbytes for tensor in targets)) // _BATCHES_IN_A_WINDOW
    pieces = sorted((piece for tensor in targets for piece in _cut(tensor, batch_bytes)), key=lambda piece: piece.place)
    batches = list(_batched(pieces, batch_bytes))
    extents = [[extent for piece in batch for extent in piece.extents] for batch in batches]
    with ReadAhead(extents, claims) as read_ahead, helper_threads("converting") as converters:
        for index in read_ahead:
            _repack_batch(device, targets, batches[index], converters)
            on_loaded(sum(piece.nbytes for piece in batches[index]))


def _repack_batch(
    device: cpp_ext.Device, targets: Mapping[Tensor, cpp_ext.Matrices], batch: Sequence[_Piece], converters: Executor
) -> None:
    """A mapped piece is only a view. Reading any other computes it, as by a transposition, so threads share those."""
    mapped = [piece for piece in batch if piece.tensor.is_mapped]
    computed = [piece for piece in batch if not piece.tensor.is_mapped]
    converted = (converters.map if len(computed) > 1 else map)(_Piece.read, computed)
    sources = zip(mapped + computed, [*map(_Piece.read, mapped), *converted], strict=True)
    parts = [(targets[piece.tensor], piece.matrix, piece.start, source) for piece, source in sources]
    cpp_ext.Matrices.load_parts(device, parts)


def _cut(tensor: Tensor, most_bytes: int) -> Iterator[_Piece]:
    """A matrix that is computed stays whole, or each of its pieces would compute it again."""
    strip_bytes = _ROWS_OF_A_STRIP * tensor.nbytes // (tensor.count * tensor.rows)
    rows = max(most_bytes // strip_bytes, 1) * _ROWS_OF_A_STRIP if tensor.is_mapped else tensor.rows
    for matrix in range(tensor.count):
        extents = tensor.extents(matrix)
        for start in range(0, tensor.rows, rows):
            stop = min(start + rows, tensor.rows)
            yield _Piece(tensor, matrix, start, stop, narrow(extents, tensor.rows, start, stop))


def _batched(pieces: Sequence[_Piece], most_bytes: int) -> Iterator[list[_Piece]]:
    """A batch is limited in the span of its file too, of which a worker copies only a share."""
    batch: list[_Piece] = []
    total, path, start = 0, "", 0
    for piece in pieces:
        own_path, offset = piece.place
        if own_path != path or max(total, offset - start) + piece.nbytes > most_bytes:
            if batch:
                yield batch
            batch, total, path, start = [], 0, own_path, offset
        batch.append(piece)
        total += piece.nbytes
    if batch:
        yield batch
