"""POST /markdown: renders the page's replies in a worker process.

Parsing and lexing are pure Python, so on a thread they would hold the GIL that the streams need. A process can also
be ended when a text takes too long, and a crash in it costs nothing but that text's formatting.
"""

import asyncio
import contextlib
import json
import logging
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field
from starlette.requests import ClientDisconnect

from gateway.http.body import parse_object, read_body, validate
from gateway.threads import off_loop

logger = logging.getLogger(__name__)

MAX_TEXTS = 32  # as in markdown/renderer.js
MAX_CHARACTERS = 2**20  # of each; a longer text is shown plain

_PLAIN = b"null"


class Texts(BaseModel):
    texts: list[str] = Field(max_length=MAX_TEXTS)


class Renderer:
    """Owns the worker, which starts with the first text and exits with us. Only the one thread touches it."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "markdown")
        self._worker: subprocess.Popen[bytes] | None = None

    async def render(self, text: str) -> bytes:
        """The worker's JSON, or `null` for a text that is to be shown plain."""
        if len(text) > MAX_CHARACTERS:
            return _PLAIN
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._exchange, text)

    def _exchange(self, text: str) -> bytes:
        worker = self._running_worker()
        assert worker.stdin and worker.stdout
        with contextlib.suppress(BrokenPipeError):
            worker.stdin.write(json.dumps(text).encode() + b"\n")
            worker.stdin.flush()
        if (answer := worker.stdout.readline()).endswith(b"\n"):
            return answer
        logger.warning("the Markdown worker ended with status %d, on a text of %d characters", worker.wait(), len(text))
        return _PLAIN

    def _running_worker(self) -> subprocess.Popen[bytes]:
        if self._worker is None or self._worker.poll() is not None:
            self._worker = subprocess.Popen(
                [sys.executable, "-P", "-m", "gateway.web.markdown.worker"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                process_group=0,  # out of the reach of a terminal's Ctrl-C
            )
        return self._worker


def markdown_routes() -> APIRouter:
    router, renderer = APIRouter(), Renderer()

    @router.post("/markdown", include_in_schema=False)
    async def markdown(request: Request) -> Response:
        try:
            body = await read_body(request)
        except ClientDisconnect:
            return Response(status_code=400)
        given = await off_loop(len(body), lambda: validate(Texts, parse_object(body)))
        # One text at a time, so that pages take turns.
        renderings = [
            _PLAIN if await request.is_disconnected() else await renderer.render(text) for text in given.texts
        ]
        return Response(b"[%b]" % b",".join(renderings), media_type="application/json")

    return router
