"""Keeps a window of the model's files in the page cache: read ahead of a load, and dropped behind it."""

import contextlib
import itertools
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from engine.weights import page_cache
from engine.weights.chunk_claims import ChunkClaims
from engine.weights.extents import Extent
from engine.weights.page_cache import CHUNK_BYTES, FileChunk
from engine.weights.tensor import Tensor
from ktcore import hardware

_READERS = 16  # each waits for one read, so this is the depth of the disk's queue
_SMALLEST_WINDOW, _LARGEST_WINDOW = 16 << 20, 256 << 20
_SMALLEST_DROPPED_MODEL = 128 << 20
_LONGEST_CLAIMED_GAP = 8  # in chunks
_PATIENCE_SECONDS = 10.0  # with another worker
_POLL_SECONDS = 0.002
# Taken before anything is pinned. A new thread would otherwise inherit the one CPU of the thread that starts it.
_CPUS = os.sched_getaffinity(0)


def window_for(nbytes: int) -> int:
    """How far a load of so many bytes reads ahead. With workers, as much again may wait for the slowest."""
    return min(max(nbytes // 32, _SMALLEST_WINDOW), _LARGEST_WINDOW)


def helper_threads(name: str) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_READERS, name, _unpin)


class ReadAhead(contextlib.ExitStack):
    """Owns the reading threads of one load, which is a list of batches that are copied in order.

    A chunk is read once, before its first batch. It is dropped after its last, unless another daemon still claims it,
    which then drops it in its turn. With no `claims` nothing is dropped.
    """

    def __init__(self, batches: Sequence[Iterable[Extent]], claims: ChunkClaims | None) -> None:
        super().__init__()
        self._first_needed: list[list[FileChunk]] = [[] for _ in batches]
        last_batch: dict[FileChunk, int] = {}
        for index, extents in enumerate(batches):
            for chunk in _chunks_of(extents):
                if chunk not in last_batch:
                    self._first_needed[index].append(chunk)
                last_batch[chunk] = index
        self._window = window_for(len(last_batch) * CHUNK_BYTES) // CHUNK_BYTES
        self._unread = itertools.chain.from_iterable(self._first_needed)
        self._reads: deque[Future[None]] = deque()
        self._readers = helper_threads("reading")
        self.callback(self._readers.shutdown)
        self._last_needed: list[list[FileChunk]] = [[] for _ in batches]
        self._left_to_others: deque[FileChunk] = deque()
        self._dropped_files: set[Path] = set()
        self._claims, self._keeps_in_step = claims, False
        if claims:
            self._claim(claims, last_batch)

    def wait_for(self, batch: int) -> None:
        """Returns once its chunks have been read. Call it for each batch in turn."""
        needed = len(self._first_needed[batch])
        chunks = itertools.islice(self._unread, needed + self._window - len(self._reads))
        self._reads += [self._readers.submit(page_cache.read_chunk, chunk) for chunk in chunks]
        for _ in range(needed):
            self._reads.popleft().result()

    def release(self, batch: int) -> None:
        """Call it for each batch in turn, once it has been copied and its views are gone."""
        if not (claims := self._claims):
            return
        for chunk in self._last_needed[batch]:
            claims.release(chunk)  # before the question, so that of two daemons at least one finds itself the last
            if chunk.path not in self._dropped_files:
                continue
            if not claims.is_claimed_by_another(chunk):
                self._readers.submit(page_cache.drop_chunk, chunk)
            elif self._keeps_in_step:
                self._left_to_others.append(chunk)
        if self._keeps_in_step:
            self._keeps_in_step = _wait_until(lambda: self._are_others_near(claims))

    def _claim(self, claims: ChunkClaims, last_batch: Mapping[FileChunk, int]) -> None:
        numbers: dict[Path, list[int]] = {}
        for chunk in last_batch:
            numbers.setdefault(chunk.path, []).append(chunk.number)
        self._dropped_files = _files_to_drop(numbers)
        for path in numbers:
            # The kernel keeps locks in a list and merges neighbours, so the gaps between slices are claimed too.
            own = sorted(numbers[path])
            for number, following in itertools.pairwise([*own, own[-1] + 1]):
                stop = following if following - number <= _LONGEST_CLAIMED_GAP else number + 1
                self._last_needed[last_batch[FileChunk(path, number)]] += [
                    FileChunk(path, each) for each in range(number, stop)
                ]
        claims.claim(itertools.chain.from_iterable(self._last_needed))
        if claims.workers > 1 and self._dropped_files:
            _wait_until(claims.have_all_workers_claimed)
            self._keeps_in_step = True

    def _are_others_near(self, claims: ChunkClaims) -> bool:
        """A worker that ran far ahead of another would fill the page cache for it."""
        if len(self._left_to_others) > self._window:
            self._left_to_others = deque(filter(claims.is_claimed_by_another, self._left_to_others))
        return len(self._left_to_others) <= self._window


def reading_ahead(tensors: Sequence[Tensor]) -> Iterator[Tensor]:
    """Yields each once it is in the page cache, while the next ones are being read. It drops nothing."""
    extents = [[each for matrix in range(tensor.count) for each in tensor.extents(matrix)] for tensor in tensors]
    with ReadAhead(extents, None) as read_ahead:
        for index, tensor in enumerate(tensors):
            read_ahead.wait_for(index)
            yield tensor


def _chunks_of(extents: Iterable[Extent]) -> Iterator[FileChunk]:
    for extent in extents:
        for number in range(extent.offset // CHUNK_BYTES, (extent.offset + extent.nbytes - 1) // CHUNK_BYTES + 1):
            yield FileChunk(extent.path, number)


def _files_to_drop(numbers: Mapping[Path, Sequence[int]]) -> set[Path]:
    """While RAM is plentiful, a file that was cached stays so, and the next start need not read it from the disk."""
    size = 0
    for path in numbers:
        with contextlib.suppress(OSError):  # whoever reads it explains that
            size += path.stat().st_size
    if size < _SMALLEST_DROPPED_MODEL:
        return set()
    has_room = 4 * size <= hardware.available_memory()
    return {path for path in numbers if not (has_room and page_cache.is_cached(path, numbers[path]))}


def _wait_until(is_done: Callable[[], bool]) -> bool:
    """False if it gave up: a worker that is missing or frozen must not stop the others."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not is_done():
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True


def _unpin() -> None:
    with contextlib.suppress(OSError):  # the container's CPUs may have changed since
        os.sched_setaffinity(0, _CPUS)
