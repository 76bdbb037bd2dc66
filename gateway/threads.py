"""Run work off the event loop, so that a request waits only behind others of about its own size.

In one shared pool, a few large prompts take every thread and hold a short chat for seconds. Here each class of size
has threads of its own. Their number also bounds the memory that tokenizing takes at any one time.
"""

import asyncio
import bisect
import contextlib
import ctypes
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar
from weakref import WeakValueDictionary

Result = TypeVar("Result")
Item = TypeVar("Item")

BYTES_PER_TOKEN = 4  # roughly, for work whose size is known in tokens

_LARGEST_IN_CLASS = (32 * 2**10, 256 * 2**10, 2 * 2**20)  # in bytes; the last class has no limit
_THREADS_IN_CLASS = (4, 2, 2, 1)
_SLICE_LENGTH = 2**16
_M_MMAP_THRESHOLD = -3  # from <malloc.h>
_libc = ctypes.CDLL(None)
_gates = WeakValueDictionary[tuple[ThreadPoolExecutor, tuple[str, ...]], asyncio.Semaphore]()  # by pool and client


def tune_process() -> None:
    # The event loop gives up the GIL at every system call, and then waits this long for a busy thread.
    sys.setswitchinterval(0.001)
    # Left alone, glibc raises this to the largest block that it has freed, and then keeps twice that for each thread.
    _libc.mallopt(_M_MMAP_THRESHOLD, 2**20)


async def off_loop(
    size: int, work: Callable[[], Result], *, compiles_grammar: bool = False, client: tuple[str, ...] = ()
) -> Result:
    """`size` is that of the work's input, in bytes.

    Even a short schema can take seconds to compile, so work that does so has its own threads in each class.
    A `client` queues no more work than there are threads, so another's waits for one round of it at most.
    """
    size_class = bisect.bisect_left(_LARGEST_IN_CLASS, size)
    if size_class > 0 or compiles_grammar:
        work = functools.partial(_then_release_memory, work)
    pool = _pool(size_class, compiles_grammar)
    gate = _gates.setdefault((pool, client), asyncio.Semaphore(_THREADS_IN_CLASS[size_class])) if client else None
    async with gate or contextlib.nullcontext():
        return await asyncio.get_running_loop().run_in_executor(pool, work)


@functools.cache
def _pool(size_class: int, compiles_grammar: bool) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_THREADS_IN_CLASS[size_class], f"{'grammar' if compiles_grammar else 'text'}{size_class}")


def _then_release_memory(work: Callable[[], Result]) -> Result:
    """The tokenizer makes millions of small allocations, whose pages glibc would keep for this thread for ever."""
    try:
        return work()
    finally:
        _libc.malloc_trim(0)


def in_slices(items: Sequence[Item]) -> Iterator[Sequence[Item]]:
    """For millions of token ids. A built-in is quick over a slice, and between two the event loop can take the GIL."""
    return (items[start : start + _SLICE_LENGTH] for start in range(0, len(items), _SLICE_LENGTH))
