"""Tells a server's daemons which chunks of the model's files the others have yet to copy.

A claim is a shared lock on one byte of the runtime folder, at an offset that stands for the file and the chunk. So it
takes no file or message, and a crash releases it. The model's own files are not locked, because on a network file
system that would reach other machines, which have page caches of their own.
"""

import contextlib
import fcntl
import functools
import os
import struct
import weakref
import zlib
from collections.abc import Iterable
from pathlib import Path

from engine.weights.page_cache import FileChunk

_FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length, pid
_CHUNK_BITS = 24


class ChunkClaims:
    """One daemon's claims, which last as long as this object. Where locks cannot be had, it seems to be alone."""

    def __init__(self, runtime_dir: Path, worker: int = 0, workers: int = 0) -> None:
        """The engine gives no `workers`: it shares only a few chunks with them, and does not keep in step."""
        self._worker = worker
        self.workers = workers
        self._folder = -1
        with contextlib.suppress(OSError):
            self._folder = os.open(runtime_dir, os.O_RDONLY)
            weakref.finalize(self, os.close, self._folder)

    def claim(self, chunks: Iterable[FileChunk]) -> None:
        """All that this daemon will need. A worker then shows that it has claimed, for the rest of its life."""
        for chunk in chunks:
            self._lock(fcntl.F_OFD_SETLK, fcntl.F_RDLCK, _offset(chunk))
        if self.workers:
            self._lock(fcntl.F_OFD_SETLK, fcntl.F_RDLCK, self._worker)

    def release(self, chunk: FileChunk) -> None:
        self._lock(fcntl.F_OFD_SETLK, fcntl.F_UNLCK, _offset(chunk))

    def is_claimed_by_another(self, chunk: FileChunk) -> bool:
        return self._lock(fcntl.F_OFD_GETLK, fcntl.F_WRLCK, _offset(chunk)) == fcntl.F_RDLCK

    def have_all_workers_claimed(self) -> bool:
        others = (worker for worker in range(self.workers) if worker != self._worker)
        return all(self._lock(fcntl.F_OFD_GETLK, fcntl.F_WRLCK, worker) != fcntl.F_UNLCK for worker in others)

    def _lock(self, command: int, kind: int, offset: int) -> int | None:
        """For F_OFD_GETLK it returns the kind of another's lock that is in the way, or F_UNLCK."""
        with contextlib.suppress(OSError, ValueError):
            return int(_FLOCK.unpack(fcntl.fcntl(self._folder, command, _FLOCK.pack(kind, 0, offset, 1, 0)))[0])
        return None


def _offset(chunk: FileChunk) -> int:
    return _first_offset(chunk.path) + chunk.number


@functools.cache
def _first_offset(path: Path) -> int:
    """The offsets below the first file's are the workers' own."""
    return 1 + zlib.crc32(os.fsencode(path.resolve())) << _CHUNK_BITS
