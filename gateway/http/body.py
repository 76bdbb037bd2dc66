"""Read a request's body as JSON, whatever its Content-Type says, and check it against a schema."""

import json
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError, ValidationInfo
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gateway.errors import ApiError, bad_field, unsupported
from gateway.limits import (
    MAX_BODY_BYTES,
    MAX_IMAGE_BYTES,
    MAX_JSON_DEPTH,
    MAX_JSON_PARTS,
    MAX_JSON_VALUES,
    MAX_OPEN_BODY_BYTES,
    SMALL_BODY_BYTES,
)
from gateway.threads import in_slices, off_loop

Schema = TypeVar("Schema", bound=BaseModel)

_SLICE_LENGTH = 2**16
# In valid JSON, a quote that is followed by such letters and not escaped can only open a string.
_LONG_BASE64 = re.compile(rb'"(?<!\\")(?:data:[^",]{0,128},)?[A-Za-z0-9+/_\\-]{1024}')
_TOO_DEEP = f"The request body is nested more than {MAX_JSON_DEPTH} levels deep"


class CannotHonour(ValueError):
    """Raised by a validator for what is well formed, but beyond us. Its text names the thing."""


class TooManyValues(ApiError):
    """The body was not parsed."""


class LimitOpenBodies:
    """Counts the bytes that open requests have sent, fetched or recalled, from their arrival until the reply ends.

    Large bodies queue for a thread, so without a limit they could fill the memory. A small one is never refused.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._num_open_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        num_received = num_counted = 0

        def hold(count: int) -> None:
            nonlocal num_received, num_counted
            num_received += count
            if (num_new := num_received - SMALL_BODY_BYTES - num_counted) > 0:
                if self._num_open_bytes + num_new > MAX_OPEN_BODY_BYTES:
                    problem = f"The server already holds {MAX_OPEN_BODY_BYTES} bytes of large requests"
                    raise ApiError(429, problem, code="queue_full", retry_after=5)
                self._num_open_bytes += num_new
                num_counted += num_new

        async def receive_counting() -> Message:
            message = await receive()
            hold(len(message.get("body", b"")))
            return message

        scope["hold_bytes"] = hold
        try:
            await self._app(scope, receive_counting, send)
        finally:
            self._num_open_bytes -= num_counted


async def read_body(request: Request, limit: int = MAX_BODY_BYTES) -> bytes:
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > limit:
        raise too_large(limit)
    pieces, size = [bytearray()], 0
    async for chunk in request.stream():
        if (size := size + len(chunk)) > limit:
            raise too_large(limit)
        if len(pieces[-1]) > SMALL_BODY_BYTES:
            pieces.append(bytearray())
        pieces[-1] += chunk
    return _joined(pieces) if size <= MAX_BODY_BYTES else await off_loop(size, lambda: _joined(pieces))


def _joined(pieces: list[bytearray]) -> bytes:
    """Python lets go of the GIL to join a large body, but only if every piece is immutable."""
    return b"".join([bytes(pieces.pop(0)) for _ in range(len(pieces))])


def too_large(limit: int = MAX_BODY_BYTES, aside: str = "") -> ApiError:
    return ApiError(413, f"The request body is larger than {limit} bytes{aside}", code="request_too_large")


def parse_object(body: bytes) -> dict[str, Any]:
    try:
        body, lifted = _without_long_base64(body) if len(body) > MAX_BODY_BYTES else (body, {})
        _refuse_too_many_values(body)
        document = json.loads(body)
    except RecursionError:
        raise ApiError(400, _TOO_DEEP) from None
    except ValueError as error:
        raise ApiError(400, f"The request body is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise ApiError(400, "The request body must be a JSON object")
    cleaned: dict[str, Any] = _clean(document, 1, lifted)
    return cleaned


def _without_long_base64(body: bytes) -> tuple[bytes, dict[str, str]]:
    """The body with a key in the place of each such string, and the strings by their keys.

    Only images let a body be this large. Parsed in one piece it would hold the GIL for most of a second, and a single
    emoji in it would make its text take four bytes for each character.
    """
    prefix, lifted, kept = secrets.token_hex(16), dict[str, str](), bytearray()
    done = 0
    while match := _LONG_BASE64.search(body, done, done + MAX_BODY_BYTES - len(kept)):
        start = match.start()
        end = body.find(b'"', match.end(), start + MAX_BODY_BYTES) + 1
        if not end:
            break
        if body[end - 2 : end] == b'\\"':  # it is text, and the quote may be a part of it
            kept += body[done:end]
        else:
            key = f"{prefix}{len(lifted)}"
            lifted[key] = json.loads(body[start:end])
            kept += body[done:start] + f'"{key}"'.encode()
        done = end
    if len(kept) + len(body) - done > MAX_BODY_BYTES:
        raise too_large(aside=f", apart from images of up to {MAX_IMAGE_BYTES} bytes each")
    return bytes(kept + body[done:]), lifted


def _refuse_too_many_values(body: bytes) -> None:
    """The parser holds the GIL throughout, and many millions of tiny values would take it seconds and gigabytes."""
    if len(body) <= MAX_JSON_PARTS:
        return
    num_values = num_parts = 0
    for markup in _outside_strings(body):
        num_values += markup.count(b",")
        num_parts += markup.count(b"{") + markup.count(b"[") + markup.count(b":")
        if num_values > MAX_JSON_VALUES:
            raise TooManyValues(400, f"The request body has more than {MAX_JSON_VALUES} values")
        if num_parts > MAX_JSON_PARTS:
            raise TooManyValues(400, f"The request body has more than {MAX_JSON_PARTS} objects, arrays and fields")


def _outside_strings(body: bytes) -> Iterator[bytes]:
    unescaped, num_quotes = body.replace(b"\\\\", b"").replace(b'\\"', b""), 0
    for start in range(0, len(unescaped), _SLICE_LENGTH):
        stretches = unescaped[start : start + _SLICE_LENGTH].split(b'"')
        yield b"".join(stretches[num_quotes % 2 :: 2])
        num_quotes += len(stretches) - 1


def holds_only(items: Sequence[object], types: set[type]) -> bool:
    return all(types.issuperset(map(type, part)) for part in in_slices(items))


def validate(schema: type[Schema], fields: dict[str, Any], reads_images: bool = False) -> Schema:
    try:
        return schema.model_validate(fields, context={"reads_images": reads_images})
    except ValidationError as error:
        first = error.errors(include_input=False, include_url=False)[0]
        path = "".join(f"[{part}]" if isinstance(part, int) else f".{part[:80]}" for part in first["loc"])
        path = path.removeprefix(".")
        if isinstance(cause := first.get("ctx", {}).get("error"), CannotHonour):
            raise unsupported(path, str(cause)) from None
        raise bad_field(path, first["msg"].removeprefix("Value error, ")) from None


def model_reads_images(info: ValidationInfo) -> bool:
    """For a validator: what `validate` was told of the request's model."""
    return bool(info.context and info.context["reads_images"])


def _clean(value: Any, depth: int, lifted: Mapping[str, str]) -> Any:
    if isinstance(value, str):
        return _without_lone_surrogates(lifted.get(value, value) if lifted else value)
    if not isinstance(value, list | dict):
        return value
    if depth > MAX_JSON_DEPTH:
        raise ApiError(400, _TOO_DEEP)
    if isinstance(value, list):
        is_numbers = bool(value) and type(value[0]) is int and holds_only(value, {int, float})
        return value if is_numbers else [_clean(item, depth + 1, lifted) for item in value]
    return {_clean(name, depth, lifted): _clean(item, depth + 1, lifted) for name, item in value.items()}


def _without_lone_surrogates(text: str) -> str:
    # JavaScript clients cut strings in mid-emoji. Refusing would wedge a conversation whose history has one.
    return text if text.isascii() else text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
