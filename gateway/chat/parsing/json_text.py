"""Pass on a JSON value as it arrives, mending the slips whose meaning is plain."""

import json
import re
import string

from gateway.chat.parsing.cursor import Cursor, Sink, Waiting, discard, read_whole
from gateway.chat.syntax import STAND_INS

_SCALAR = re.compile(r"[\w.+-]*")
_BETWEEN_STRINGS = re.compile(rf'[^"{{}}\[\]<`{STAND_INS}]*')
_IN_STRING = re.compile(r'[^"\\\x00-\x1f]*')
_CLOSERS = {"{": "}", "[": "]"}


def escaped(text: str) -> str:
    """As it stands between the quotes of a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def stream_value(cursor: Cursor, sink: Sink) -> Waiting[bool]:
    """False if the text ends first. A mark outside a string ends the value, whose missing brackets are supplied."""
    first = yield from cursor.peek()
    if first == '"':
        return (yield from _stream_string(cursor, sink))
    if first not in _CLOSERS:
        yield from cursor.stream(_SCALAR, sink)
        return bool((yield from cursor.peek()))
    closers: list[str] = []
    while character := (yield from cursor.peek()):
        if character == '"':
            yield from _stream_string(cursor, sink)
        elif character in _CLOSERS:
            closers.append(_CLOSERS[character])
            sink(cursor.take(1))
        else:
            if character == closers[-1]:
                cursor.take(1)
            sink(closers.pop())
            if not closers:
                return True
        yield from cursor.stream(_BETWEEN_STRINGS, sink)
    return False


def read_value(cursor: Cursor) -> Waiting[str]:
    """The value's JSON, or nothing if there is no whole one."""
    pieces: list[str] = []
    return "".join(pieces) if (yield from stream_value(cursor, pieces.append)) else ""


def mended(text: str) -> str:
    """The JSON of a text that is one whole value, or nothing."""

    def read(cursor: Cursor) -> Waiting[str]:
        value = yield from read_value(cursor)
        return "" if (yield from cursor.peek()) else value

    return read_whole(text, read)


def string_in(value: str) -> str:
    """What a JSON string holds. Anything else holds nothing."""
    try:
        return str(json.loads(value)).encode(errors="replace").decode() if value.startswith('"') else ""
    except ValueError:
        return ""


def _stream_string(cursor: Cursor, sink: Sink) -> Waiting[bool]:
    sink(cursor.take(1))
    is_path = yield from cursor.ahead(_is_unescaped_path)
    while True:
        yield from cursor.stream(_IN_STRING, sink)
        character = cursor.take(1)
        if character in ('"', ""):
            sink(character)
            return bool(character)
        is_literal = character != "\\" or (is_path and (yield from cursor.peek()).isalpha())
        if not is_literal and (yield from cursor.ahead(_is_escape)):
            sink(character + cursor.take(1))
        else:  # a raw line break, or a backslash that escapes nothing
            sink(escaped(character))


def _is_unescaped_path(cursor: Cursor) -> Waiting[bool]:
    """In `C:\\Users\\bob`, the first backslash shows that the second starts no escape either."""
    if not (yield from cursor.peek()).isupper() or not (cursor.take(1) and (yield from cursor.accept(":"))):
        return False
    if not (yield from cursor.sees("\\")):
        return False
    while (yield from cursor.until(("\\", '"'), discard)) == "\\":
        cursor.take(1)
        if not (yield from cursor.ahead(_is_escape)):
            return True
        cursor.take(1)
    return False


def _is_escape(cursor: Cursor) -> Waiting[bool]:
    """Whether JSON allows what follows a backslash. The one in `C:\\users` is no `\\u` escape."""
    if not (yield from cursor.accept("u")):
        return (yield from cursor.peek()) in '"\\/bfnrt'
    for _ in range(4):
        if (yield from cursor.peek()) not in string.hexdigits:
            return False
        cursor.take(1)
    return True
