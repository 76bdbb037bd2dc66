"""The gateway's CPU time for each streamed token, and how long a huge prompt stalls the streams.

python -m benchmarks.gateway_load [MODEL]

A real gateway runs with the model's tokenizer and template. This process is its clients and its scheduler, which
gives every open request one token in each step, so no weights are computed and each token is a write of its own.
"""

import argparse
import asyncio
import contextlib
import inspect
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any

import httpx

from gateway.generation.model import load_model
from ktcore.link import Listener, PeerJoined
from ktcore.messages import Cancel, Progress, RequestUpdate, Serving, Submit
from ktcore.settings import Settings
from ktserve.private_server import on_loopback

_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages", "/api/chat")
_STEP_SECONDS = 0.02
_LONG_PROMPT_TOKENS = 100_000
_SERVING = Serving(context_length=2**20, vocab_size=2**20)
_TEXT = inspect.getsource(argparse)  # code and prose, as agents send and receive
# With a tool on offer, the reply is searched for calls as it streams.
_FUNCTION = {"name": "run", "description": "Run a command", "parameters": {"type": "object"}}
_TOOLS = {
    "/v1/chat/completions": [{"type": "function", "function": _FUNCTION}],
    "/v1/responses": [{"type": "function", **_FUNCTION}],
    "/v1/messages": [{"name": "run", "input_schema": {"type": "object"}}],
    "/api/chat": [{"type": "function", "function": _FUNCTION}],
}


class PacedScheduler:
    def __init__(self, path: Path, reply: list[int]) -> None:
        self._listener = Listener(path)
        self._reply = reply
        self._peer = b""
        self.open: dict[str, Iterator[int]] = {}
        self.num_tokens = 0

    async def run(self) -> None:
        with contextlib.closing(self._listener):
            while True:
                self._step(self._receive())
                await asyncio.sleep(_STEP_SECONDS)

    def _receive(self) -> list[RequestUpdate]:
        """A request for one token is finished at once."""
        finished = []
        for peer, message in self._listener.receive():
            self._peer = peer
            if isinstance(message, PeerJoined):
                self._listener.send(self._peer, _SERVING)
            elif isinstance(message, Cancel):
                self.open.pop(message.request_id, None)
            elif isinstance(message, Submit) and message.max_tokens == 1:
                finished.append(RequestUpdate(message.request_id, self._reply[:1], 0, finish_reason="length"))
            elif isinstance(message, Submit):
                self.open[message.request_id] = itertools.cycle(self._reply)
        return finished

    def _step(self, finished: list[RequestUpdate]) -> None:
        updates = finished + [RequestUpdate(name, [next(tokens)], 0) for name, tokens in self.open.items()]
        if updates:
            self.num_tokens += len(updates)
            self._listener.send(self._peer, Progress(updates, len(self.open), 0, 0.0))


class Stream(asyncio.Protocol):
    """Reads without parsing, so that the clients leave the cores to the gateway."""

    def __init__(self) -> None:
        self.last_read = time.monotonic()
        self.longest_gap = 0.0

    def data_received(self, data: bytes) -> None:
        now = time.monotonic()
        self.longest_gap, self.last_read = max(self.longest_gap, now - self.last_read), now


def request_body(route: str, text: str, **options: Any) -> bytes:
    field = {"/v1/completions": "prompt", "/v1/responses": "input"}.get(route)
    prompt = {field: text} if field else {"messages": [{"role": "user", "content": text}]}
    return json.dumps({**prompt, "tools": _TOOLS.get(route), **options}).encode()


@contextlib.asynccontextmanager
async def streaming(port: int, route: str, count: int, scheduler: PacedScheduler) -> AsyncIterator[list[Stream]]:
    body = request_body(route, "Hello", stream=True)
    head = f"POST {route} HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\nContent-Length: {len(body)}\r\n\r\n".encode()
    loop = asyncio.get_running_loop()
    connections = [await loop.create_connection(Stream, "127.0.0.1", port) for _ in range(count)]
    for transport, _ in connections:
        transport.write(head + body)
    await _until_open(scheduler, count)
    await asyncio.sleep(0.5)
    yield [stream for _, stream in connections]
    if len(scheduler.open) != count:
        sys.exit(f"a stream of {route} ended early")
    for transport, _ in connections:
        transport.close()
    await _until_open(scheduler, 0)


async def _until_open(scheduler: PacedScheduler, count: int) -> None:
    async with asyncio.timeout(60):
        while len(scheduler.open) != count:
            await asyncio.sleep(_STEP_SECONDS)


def cpu_seconds(pid: int) -> tuple[float, float]:
    """User and system time, of all threads."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return int(fields[11]) / os.sysconf("SC_CLK_TCK"), int(fields[12]) / os.sysconf("SC_CLK_TCK")


def take_longest_gap_ms(streams: list[Stream]) -> float:
    longest = max(max(stream.longest_gap, time.monotonic() - stream.last_read) for stream in streams)
    for stream in streams:
        stream.longest_gap = 0.0
    return longest * 1e3


async def measure_stall(http: httpx.AsyncClient, streams: list[Stream], long_text: str, rounds: int) -> None:
    body = request_body(_ROUTES[0], long_text, max_tokens=1)
    take_longest_gap_ms(streams)
    started = time.monotonic()
    for _ in range(rounds):
        reply = (await http.post(_ROUTES[0], content=body)).raise_for_status()
    seconds = time.monotonic() - started
    disturbed = take_longest_gap_ms(streams)
    await asyncio.sleep(seconds)
    size = reply.json()["usage"]["prompt_tokens"]
    print(f"A prompt of {size:,} tokens takes {seconds / rounds * 1e3:.0f} ms (the mean of {rounds})")
    print(f"Longest gap in any stream: {disturbed:.0f} ms meanwhile, {take_longest_gap_ms(streams):.0f} ms without it")


async def measure(options: argparse.Namespace, settings: Settings, gateway: subprocess.Popen[bytes]) -> None:
    tokens = load_model(settings).vocabulary.encode(_TEXT)
    long_text = (_TEXT * (_LONG_PROMPT_TOKENS // len(tokens) + 1))[: len(_TEXT) * _LONG_PROMPT_TOKENS // len(tokens)]
    scheduler = PacedScheduler(settings.scheduler_socket, tokens[1:])
    stepping = asyncio.create_task(scheduler.run())
    async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{settings.port}", timeout=60, trust_env=False) as http:
        while not await _is_healthy(http):
            if gateway.poll() is not None:
                sys.exit("the gateway exited")
        print(f"{options.streams} streams, with a pause of {_STEP_SECONDS * 1e3:.0f} ms between steps")
        for route in _ROUTES:
            async with streaming(settings.port, route, options.streams, scheduler):
                cpu_before, tokens_before = cpu_seconds(gateway.pid), scheduler.num_tokens
                await asyncio.sleep(options.seconds)
                spans, tokens_sent = zip(cpu_before, cpu_seconds(gateway.pid), strict=True), scheduler.num_tokens
                own, kernel = (1e6 * (after - before) / (tokens_sent - tokens_before) for before, after in spans)
            print(f"{route:22} {own + kernel:5.0f} µs of CPU for each token, {kernel:.0f} of them in the kernel")
        async with streaming(settings.port, _ROUTES[0], options.streams, scheduler) as streams:
            await measure_stall(http, streams, long_text, options.rounds)
    stepping.cancel()


async def _is_healthy(http: httpx.AsyncClient) -> bool:
    await asyncio.sleep(0.1)
    with contextlib.suppress(httpx.TransportError):
        return (await http.get("/health")).is_success
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--streams", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=5, help="for each dialect")
    parser.add_argument("--rounds", type=int, default=5, help="of the long prompt")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="kt-") as runtime_dir:
        settings = on_loopback(Settings(model=options.model, runtime_dir=Path(runtime_dir)))
        flags = ["--model", options.model, "--runtime-dir", runtime_dir, "--log-level", "warning"]
        flags += ["--host", settings.host, "--port", str(settings.port)]
        with subprocess.Popen([sys.executable, "-m", "gateway.daemon", *flags]) as gateway:
            try:
                asyncio.run(measure(options, settings, gateway))
            finally:
                gateway.kill()


if __name__ == "__main__":
    main()
