"""Answers on the gateway's port while `ktserve run` downloads and converts: the page, its status, and else a 503."""

import socket
import threading
from dataclasses import asdict

import uvicorn
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from gateway.dialects.failures import error_response
from gateway.errors import unavailable
from gateway.json_encoding import to_json
from gateway.server.access import guard
from ktcore import loading
from ktcore.settings import Settings

_OUTAGE = "its files are being prepared"
_RETRY_AFTER_SECONDS = 5


def serve_stand_in(settings: Settings, listener: socket.socket, is_over: threading.Event) -> None:
    """Returns once `is_over` is set, and leaves `listener` open."""

    class Server(uvicorn.Server):
        async def on_tick(self, counter: int) -> bool:
            return await super().on_tick(counter) or is_over.is_set()

    config = uvicorn.Config(
        guard(_answer, settings),
        loop="asyncio",
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="warning",
        access_log=False,
        timeout_graceful_shutdown=1,
        ssl_certfile=settings.ssl_certfile,
        ssl_keyfile=settings.ssl_keyfile,
    )
    if not is_over.is_set():
        Server(config).run([listener.dup()])


async def _answer(scope: Scope, receive: Receive, send: Send) -> None:
    if scope["path"] == "/status":
        status = {"outage": _OUTAGE, "loading": [asdict(loading.latest)] if loading.latest else []}
        response = Response(to_json(status), media_type="application/json", headers={"Cache-Control": "no-store"})
    else:
        error = unavailable(_OUTAGE)
        error.retry_after = _RETRY_AFTER_SECONDS
        response = error_response(scope["path"], error)
    await response(scope, receive, send)
