"""JSON as it goes to clients and into the store."""

import functools
import itertools
import json
import secrets
from collections.abc import Callable, Iterator
from json.encoder import encode_basestring_ascii
from typing import Any

Json = dict[str, Any]
Framer = Callable[[str], str]  # from a piece of text to what a stream says for it
_HOLE = secrets.token_hex(16)
_ITEMS_PER_PIECE = 64

# Output stays ASCII, because some clients split a stream into lines at U+2028 and U+0085 too.
_encoder = functools.partial(json.JSONEncoder, separators=(",", ":"), allow_nan=False, check_circular=False)
to_json = _encoder(default=list).encode  # an iterator stands for an array


def stencil(write: Framer) -> Framer:
    """The same frames for less work, since all but the text is encoded once. `write` must make it a JSON string."""
    around = write(_HOLE).split(to_json(_HOLE))
    return lambda text: encode_basestring_ascii(text).join(around)


def json_pieces(document: Json | list[Json], items_per_piece: int = _ITEMS_PER_PIECE) -> Iterator[str]:
    """The text of `to_json`. The document's iterators are read as the pieces are, so its arrays never exist whole."""
    arrays: list[Iterator[object]] = []

    def leave_hole(array: Iterator[object]) -> str:
        arrays.append(array)
        return _HOLE

    first, *rest = _encoder(default=leave_hole).encode(document).split(to_json(_HOLE))
    return itertools.chain([first], *map(_array_pieces, arrays, rest, itertools.repeat(items_per_piece)))


def _array_pieces(items: Iterator[object], text_after: str, items_per_piece: int) -> Iterator[str]:
    separator = "["
    while batch := list(itertools.islice(items, items_per_piece)):
        yield separator + to_json(batch)[1:-1]
        separator = ","
    yield ("[]" if separator == "[" else "]") + text_after
