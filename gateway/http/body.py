"""Read a request's body as JSON, whatever its Content-Type says, and check it against a schema."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gateway.errors import ApiError, bad_field, unsupported
from gateway.limits import (
    MAX_BODY_BYTES,
    MAX_JSON_DEPTH,
    MAX_JSON_PARTS,
    MAX_JSON_VALUES,
    MAX_OPEN_BODY_BYTES,
    SMALL_BODY_BYTES,
)
from gateway.threads import in_slices

Schema = TypeVar("Schema", bound=BaseModel)

_SLICE_LENGTH = 2**16
_TOO_DEEP = f"The request body is nested more than {MAX_JSON_DEPTH} levels deep"


class CannotHonour(ValueError):
    """Raised by a validator for what is well formed, but beyond us. Its text names the thing."""


class TooManyValues(ApiError):
    """The body was not parsed."""


class LimitOpenBodies:
    """Counts the bytes that open requests have sent, from their arrival until the reply ends.

    Large bodies queue for a thread, so without a limit they could fill the memory. A small one is never refused.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._num_open_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        num_received = num_counted = 0

        async def receive_counting() -> Message:
            nonlocal num_received, num_counted
            message = await receive()
            num_received += len(message.get("body", b""))
            if (num_new := num_received - SMALL_BODY_BYTES - num_counted) > 0:
                if self._num_open_bytes + num_new > MAX_OPEN_BODY_BYTES:
                    problem = f"The server already holds {MAX_OPEN_BODY_BYTES} bytes of large requests"
                    raise ApiError(429, problem, code="queue_full", retry_after=5)
                self._num_open_bytes += num_new
                num_counted += num_new
            return message

        try:
            await self._app(scope, receive_counting, send)
        finally:
            self._num_open_bytes -= num_counted


async def read_body(request: Request) -> bytes:
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > MAX_BODY_BYTES:
        raise _too_large()
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise _too_large()
    return bytes(body)


def _too_large() -> ApiError:
    return ApiError(413, f"The request body is larger than {MAX_BODY_BYTES} bytes", code="request_too_large")


def parse_object(body: bytes) -> dict[str, Any]:
    _refuse_too_many_values(body)
    try:
        document = json.loads(body)
    except RecursionError:
        raise ApiError(400, _TOO_DEEP) from None
    except ValueError as error:
        raise ApiError(400, f"The request body is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise ApiError(400, "The request body must be a JSON object")
    cleaned: dict[str, Any] = _clean(document, depth=1)
    return cleaned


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


def validate(schema: type[Schema], fields: dict[str, Any]) -> Schema:
    try:
        return schema.model_validate(fields)
    except ValidationError as error:
        first = error.errors(include_input=False, include_url=False)[0]
        path = "".join(f"[{part}]" if isinstance(part, int) else f".{part[:80]}" for part in first["loc"])
        path = path.removeprefix(".")
        if isinstance(cause := first.get("ctx", {}).get("error"), CannotHonour):
            raise unsupported(path, str(cause)) from None
        raise bad_field(path, first["msg"].removeprefix("Value error, ")) from None


def _clean(value: Any, depth: int) -> Any:
    if isinstance(value, str):
        return _without_lone_surrogates(value)
    if not isinstance(value, list | dict):
        return value
    if depth > MAX_JSON_DEPTH:
        raise ApiError(400, _TOO_DEEP)
    if isinstance(value, list):
        is_numbers = bool(value) and type(value[0]) is int and holds_only(value, {int, float})
        return value if is_numbers else [_clean(item, depth + 1) for item in value]
    return {_without_lone_surrogates(name): _clean(item, depth + 1) for name, item in value.items()}


def _without_lone_surrogates(text: str) -> str:
    # JavaScript clients cut strings in mid-emoji. Refusing would wedge a conversation whose history has one.
    return text if text.isascii() else text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
