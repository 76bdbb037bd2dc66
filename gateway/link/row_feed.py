"""Answers the scheduler's requests for image rows."""

import asyncio
import logging
from bisect import bisect_right
from collections import Counter, deque
from collections.abc import Awaitable, Callable

import numpy as np
from numpy.typing import NDArray

from gateway.errors import ApiError, internal_failure
from ktcore.messages import ImageRows, ImageSpan, Message, RowsWanted

logger = logging.getLogger(__name__)

# Gives all the rows of the image with this digest, as [rows, width], or raises ApiError. It may be called again for the
# same image, and is cancelled when nobody waits for it.
RowSource = Callable[[bytes], Awaitable[NDArray[np.float32]]]


class SharedImages:
    """One request's images that are being encoded or sent. Choices that need one at the same time share it."""

    def __init__(self) -> None:
        self._rows: dict[bytes, asyncio.Future[NDArray[np.float32]]] = {}
        self._num_holders = Counter[bytes]()

    def acquire(self, digest: bytes, source: RowSource) -> None:
        if digest not in self._rows:
            self._rows[digest] = asyncio.ensure_future(source(digest))
        self._num_holders[digest] += 1

    async def rows(self, digest: bytes) -> NDArray[np.float32]:
        return await asyncio.shield(self._rows[digest])

    def release(self, digest: bytes) -> None:
        self._num_holders[digest] -= 1
        if not self._num_holders[digest]:
            self._rows.pop(digest).cancel()


class RowFeed:
    """Sends one choice's rows in the order asked for, until it is closed. It holds only the image that it read last."""

    def __init__(
        self,
        spans: list[ImageSpan],
        source: RowSource,
        images: SharedImages,
        send: Callable[[Message], bool],
        fail: Callable[[ApiError], None],
    ) -> None:
        self._spans = spans
        self._source = source
        self._images = images
        self._send = send
        self._fail = fail
        self._wanted: deque[RowsWanted] = deque()
        self._held: bytes | None = None  # a digest
        self._task: asyncio.Task[None] | None = None

    @property
    def is_idle(self) -> bool:
        return self._task is None or self._task.done()

    def ask(self, wanted: RowsWanted) -> None:
        self._wanted.append(wanted)
        if self.is_idle:
            self._task = asyncio.create_task(self._run())

    def close(self) -> None:
        if self._task:
            self._task.cancel()
        if self._held is not None:
            self._images.release(self._held)

    async def _run(self) -> None:
        try:
            while self._wanted:
                self._send(await self._read(self._wanted.popleft()))
                await asyncio.sleep(0)  # other requests' tokens pass between two slices
        except ApiError as error:
            self._fail(error)
        except Exception:
            logger.exception("could not get an image's rows")
            self._fail(internal_failure())

    async def _read(self, wanted: RowsWanted) -> ImageRows:
        span = self._spans[bisect_right(self._spans, wanted.start, key=lambda span: span.start) - 1]
        if span.digest != self._held:
            self._images.acquire(span.digest, self._source)
            if self._held is not None:
                self._images.release(self._held)
            self._held = span.digest
        first = span.first_row + wanted.start - span.start
        rows = (await self._images.rows(span.digest))[first : first + wanted.count]
        return ImageRows(wanted.request_id, wanted.start, wanted.count, rows.tobytes())
