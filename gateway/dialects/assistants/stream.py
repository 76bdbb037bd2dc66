"""A run's server-sent events. The run does not wait for their reader, and goes on without one."""

import asyncio
from collections.abc import AsyncIterator, Iterable

from starlette.responses import StreamingResponse

from gateway.dialects.assistants.lifecycle import Notice
from gateway.http.responding import KEEP_ALIVE_SECONDS
from gateway.json_encoding import Json, to_json
from gateway.store.records import shown

_DONE = "event: done\ndata: [DONE]\n\n"


class RunStream:
    def __init__(self, is_wanted: bool) -> None:
        self._is_read = is_wanted
        self._frames: asyncio.Queue[str] = asyncio.Queue()

    def announce(self, notices: Iterable[Notice]) -> None:
        for event, record in notices:
            self.send(event, shown(record))

    def send(self, event: str, data: Json) -> None:
        if self._is_read:
            self._frames.put_nowait(f"event: {event}\ndata: {to_json(data)}\n\n")

    def close(self) -> None:
        self._frames.put_nowait(_DONE)

    def response(self) -> StreamingResponse:
        headers = {"cache-control": "no-cache", "x-accel-buffering": "no"}
        return StreamingResponse(self._read(), headers=headers, media_type="text/event-stream")

    async def _read(self) -> AsyncIterator[str]:
        frame = ""
        try:
            while frame != _DONE:
                try:
                    async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                        frame = await self._frames.get()
                except TimeoutError:
                    frame = ": keep-alive\n\n"
                yield frame
        finally:
            self._is_read = False
