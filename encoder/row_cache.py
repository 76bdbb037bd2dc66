"""Keeps the rows of recent images, so that an image which every turn repeats is encoded once."""

import asyncio
from collections import Counter, OrderedDict
from collections.abc import Awaitable, Callable

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.float32]


class RowCache:
    """Holds at most `capacity` bytes, and drops the least recently used first.

    An image has at most one encoding in progress, which lasts for as long as somebody waits for it.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._rows = OrderedDict[bytes, Rows]()
        self._encodings: dict[bytes, asyncio.Task[Rows]] = {}
        self._num_waiting = Counter[bytes]()
        self.nbytes = 0

    async def get(self, digest: bytes, encode: Callable[[], Awaitable[Rows]]) -> tuple[Rows, bool]:
        """The rows, and whether they were made for an earlier caller."""
        if digest in self._rows:
            self._rows.move_to_end(digest)
            return self._rows[digest], True
        if not (is_shared := digest in self._encodings):
            self._encodings[digest] = asyncio.create_task(self._fill(digest, encode))
        self._num_waiting[digest] += 1
        try:
            return await asyncio.shield(self._encodings[digest]), is_shared
        finally:
            self._num_waiting[digest] -= 1
            if not self._num_waiting[digest]:
                del self._num_waiting[digest]
                self._encodings.pop(digest).cancel()

    async def _fill(self, digest: bytes, encode: Callable[[], Awaitable[Rows]]) -> Rows:
        rows = await encode()
        if rows.nbytes <= self._capacity:
            self._rows[digest] = rows
            self.nbytes += rows.nbytes
            while self.nbytes > self._capacity:
                self.nbytes -= self._rows.popitem(last=False)[1].nbytes
        return rows
