"""Answer one generation request over HTTP, in any dialect, for as long as its client is there."""

import asyncio
import contextlib
import logging
import re
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Iterator
from dataclasses import replace
from typing import Protocol

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from gateway.errors import ApiError, ContextOverflow, internal_failure
from gateway.events import Event, Reply, Usage, collect
from gateway.generation.generator import Generator
from gateway.generation.job import Job
from gateway.generation.model_table import ModelTable
from gateway.generation.preparation import prepare_off_loop
from gateway.generation.sharing import client_of
from gateway.http.body import TooManyValues, read_body
from gateway.http.exchange import Exchange
from gateway.http.routing import Routed, body_limit, route
from gateway.json_encoding import Json, json_pieces, to_json
from gateway.limits import MAX_BODY_BYTES
from gateway.observability.request_log import CLIENT_LEFT, log_refusal
from gateway.request import Caller
from gateway.threads import BYTES_PER_TOKEN, off_loop

logger = logging.getLogger(__name__)

KEEP_ALIVE_SECONDS = 5  # a stream is never silent for twice this
_PROMPT_OF_IDS = re.compile(rb'"prompt"\s*:\s*\[[\d,\s]*')


class Dialect(Protocol):
    def __call__(self, fields: Json, model_name: str, *, reads_images: bool) -> Exchange: ...


class WatchedResponse(Response, ABC):
    """Starlette notices a lost client only in a stream, and on some servers only at the next write."""

    _body_limit = MAX_BODY_BYTES

    @abstractmethod
    async def _answer(self, body: bytes, request: Request, send: Send) -> None:
        """It is cancelled when the client leaves."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            with logging_refusal(caller_of(request)):
                body = await read_body(request, self._body_limit)
        except ClientDisconnect:
            return
        answering = asyncio.create_task(self._answer(body, request, send))
        # With the body read, the only message left to receive is the disconnect.
        leaving = asyncio.ensure_future(receive())
        try:
            done, _ = await asyncio.wait((answering, leaving), return_when=asyncio.FIRST_COMPLETED)
        finally:
            answering.cancel()
            leaving.cancel()
        if answering in done:
            answering.result()


class GenerationResponse(WatchedResponse):
    def __init__(self, dialect: Dialect, models: ModelTable) -> None:
        super().__init__()
        self._dialect = dialect
        self._models = models
        self._body_limit = body_limit(models)

    async def _answer(self, body: bytes, request: Request, send: Send) -> None:
        caller, exchange = caller_of(request), None
        try:
            with logging_refusal(caller):
                routed = await route(body, self._models)
                generator, serving, model = routed.generator, routed.serving, routed.generator.model
                exchange = await off_loop(len(body), lambda: self._translate(body, routed))
                exchange.adapt(caller, generator.scheduler.settings)
                await exchange.recall()
                caller.hold_bytes(exchange.num_recalled_bytes)
                asked = exchange.request
                size = routed.size_without_images(asked, exchange.num_recalled_bytes)
                images = await generator.describe_images(asked, caller, serving.context_length)
                jobs = await prepare_off_loop(asked, size, model, serving, client_of(asked, caller), images)
        except ContextOverflow as overflow:
            if not (exchange and exchange.streamed and exchange.streams_overflow):
                raise
            await _Stream(exchange, send).refuse(overflow)
            return
        caller = self._models.logged(replace(caller, reply_id=exchange.id), model.name)
        if reply := await _run(generator, exchange, jobs, caller, send):
            await _send_whole(exchange, reply, request, send)

    def _translate(self, body: bytes, routed: Routed) -> Exchange:
        generator = routed.generator
        return self._dialect(_parse(body, routed), generator.model.name, reads_images=generator.reads_images)


async def _run(generator: Generator, exchange: Exchange, jobs: list[Job], caller: Caller, send: Send) -> Reply | None:
    """Returns the reply unless it was streamed."""
    if not jobs:
        return Reply([], Usage(0, 0, 0))
    with generator.generating(exchange.request, jobs, caller, is_streamed=exchange.streamed) as generated:
        exchange.prepared(jobs)
        events = exchange.recording(generated)
        if not exchange.streamed:
            return await collect(events, len(jobs))
        await _Stream(exchange, send).relay(events, len(jobs[0].submit.prompt))
    return None


def _parse(body: bytes, routed: Routed) -> Json:
    context_length = routed.serving.context_length
    try:
        return routed.fields()
    except TooManyValues:
        # If they are one prompt's token ids, the client should hear what it would of any prompt that is too long.
        if (ids := _PROMPT_OF_IDS.search(body)) and (count := body.count(b",", *ids.span()) + 1) > context_length:
            raise ContextOverflow("prompt", context_length, count) from None
        raise


async def _send_whole(exchange: Exchange, reply: Reply, request: Request, send: Send) -> None:
    asked, usage = exchange.request, reply.usage
    num_echoed = usage.prompt_tokens * asked.choices_per_prompt if asked.echo else 0
    size = BYTES_PER_TOKEN * (num_echoed + usage.completion_tokens)
    if asked.num_logprobs is None:
        content = await off_loop(size, lambda: to_json(exchange.whole(reply)))
        await Response(content, media_type="application/json")(request.scope, request.receive, send)
        return
    # Scores take up to 2 KB of JSON for each token, so they are written only as fast as the client reads them.
    await send_pieces(await off_loop(size, lambda: json_pieces(exchange.whole(reply))), send)


async def send_pieces(pieces: Iterator[str], send: Send) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"application/json")]})
    for piece in pieces:
        await send({"type": "http.response.body", "body": piece.encode(), "more_body": True})
        await asyncio.sleep(0)
    await send({"type": "http.response.body"})


def caller_of(request: Request) -> Caller:
    address = request.client.host if request.client else ""
    user_agent = request.headers.get("user-agent", "")
    caller = Caller("-", address, request.scope["path"], user_agent, time.monotonic(), request.scope.get("auth"))
    return replace(caller, hold_bytes=request.scope.get("hold_bytes", caller.hold_bytes))


@contextlib.contextmanager
def logging_refusal(caller: Caller) -> Iterator[None]:
    """For a request that ends before it is generated, which would have logged it."""
    try:
        yield
    except ApiError as error:
        log_refusal(caller, error)
        raise
    except (asyncio.CancelledError, ClientDisconnect):
        log_refusal(caller, CLIENT_LEFT)
        raise


class _Stream:
    def __init__(self, exchange: Exchange, send: Send) -> None:
        self._exchange = exchange
        self._send = send
        self._is_quiet = True  # no event was written since the last look

    async def relay(self, events: AsyncIterator[Event], num_prompt_tokens: int) -> None:
        await self._start(num_prompt_tokens)
        keeping_alive = asyncio.create_task(self._keep_alive())
        ending = ""
        try:
            async for event in events:
                if frames := self._exchange.frames(event):
                    self._is_quiet = False
                    await self._write(frames)
        except ApiError as error:
            ending = self._exchange.failure(error)
        except Exception:
            logger.exception("reply %s failed", self._exchange.id)
            ending = self._exchange.failure(internal_failure())
        finally:
            keeping_alive.cancel()
        await self._write(ending, more=False)

    async def refuse(self, error: ApiError) -> None:
        await self._start(0)
        await self._write(self._exchange.failure(error), more=False)

    async def _start(self, num_prompt_tokens: int) -> None:
        headers = [
            (b"content-type", self._exchange.stream_media_type.encode()),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),  # or nginx holds the tokens back
        ]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._write(self._exchange.opening(num_prompt_tokens))

    async def _keep_alive(self) -> None:
        """It looks at a flag now and then, so that no token has to reset a timer."""
        while True:
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            if self._is_quiet:
                await self._write(self._exchange.keep_alive())
            self._is_quiet = True

    def _write(self, text: str, more: bool = True) -> Awaitable[None]:
        return self._send({"type": "http.response.body", "body": text.encode(), "more_body": more})
