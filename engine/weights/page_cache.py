"""Moves chunks of a file into the kernel's page cache and out of it. All of it is advice, so failures are ignored."""

import contextlib
import ctypes
import itertools
import mmap
import os
import random
import re
import resource
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

HUGE_PAGE_BYTES = 2 << 20
CHUNK_BYTES = 2 * HUGE_PAGE_BYTES  # the cache may hold a file in huge pages, and drops only whole ones

_MADV_POPULATE_READ = 22
_ADVICE_BYTES = 128 << 10  # Linux cuts each WILLNEED down to the device's read-ahead, which is this by default
_SAMPLES, _MISSES_OF_A_COLD_FILE = 16, 3
_KERNEL = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
_FAULTS_READ_HUGE_PAGES = _KERNEL >= (5, 18) and mmap.PAGESIZE == 4096

# Unlike `mmap.madvise`, it releases the GIL.
madvise = ctypes.CDLL(None).madvise
madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class FileChunk(NamedTuple):
    path: Path
    number: int


def read_chunk(chunk: FileChunk) -> None:
    offset = chunk.number * CHUNK_BYTES
    with contextlib.suppress(OSError), _opened(chunk.path) as file:
        size = min(CHUNK_BYTES, os.fstat(file).st_size - offset)
        if size > 0 and not (_FAULTS_READ_HUGE_PAGES and _fault_in(file, offset, size)):
            for start in range(offset, offset + size, _ADVICE_BYTES):
                os.posix_fadvise(file, start, _ADVICE_BYTES, os.POSIX_FADV_WILLNEED)


def drop_chunk(chunk: FileChunk) -> None:
    """The kernel keeps the pages that any process has mapped."""
    with contextlib.suppress(OSError), _opened(chunk.path) as file:
        os.posix_fadvise(file, chunk.number * CHUNK_BYTES, CHUNK_BYTES, os.POSIX_FADV_DONTNEED)


def is_cached(path: Path, numbers: Sequence[int]) -> bool:
    """Whether most of these chunks are in the page cache, judged by reads that refuse to wait for the disk.

    mincore would call a file cached whenever this user may not write to it. A miss fetches its page, so the samples
    are random: another process must not find them.
    """
    with contextlib.suppress(OSError), _opened(path) as file:
        os.posix_fadvise(file, 0, 0, os.POSIX_FADV_RANDOM)
        last, chance = os.fstat(file).st_size - 1, random.Random()
        offsets = (
            number * CHUNK_BYTES + chance.randrange(CHUNK_BYTES) for number in chance.choices(numbers, k=_SAMPLES)
        )
        misses = (offset for offset in offsets if _is_miss(file, min(offset, last)))
        return len(list(itertools.islice(misses, _MISSES_OF_A_COLD_FILE))) < _MISSES_OF_A_COLD_FILE
    return False


def _is_miss(file: int, offset: int) -> bool:
    """A fast disk may answer before the read has given up, so this thread's count of blocks read is compared too."""
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_inblock
    try:
        os.preadv(file, [bytearray(1)], offset, os.RWF_NOWAIT)
    except BlockingIOError:
        return True
    return resource.getrusage(resource.RUSAGE_THREAD).ru_inblock > before


def _fault_in(file: int, offset: int, size: int) -> bool:
    """WILLNEED fills the cache with small pages, which take ten times the CPU time of huge ones to add and remove.

    A fault in a mapping that asks for huge pages reads a whole one, and with MADV_RANDOM nothing beyond it.
    """
    with mmap.mmap(file, size, prot=mmap.PROT_READ, offset=offset) as mapping:
        address = np.frombuffer(mapping, np.uint8).__array_interface__["data"][0]
        advices = mmap.MADV_HUGEPAGE, mmap.MADV_RANDOM, _MADV_POPULATE_READ
        return all(madvise(address, size, advice) == 0 for advice in advices)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    """Briefly, since a checkpoint may have hundreds of files."""
    file = os.open(path, os.O_RDONLY)
    try:
        yield file
    finally:
        os.close(file)
