"""The names under which full pages are cached."""

import hashlib
import struct
from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ktcore.messages import ImageSpan


class Content(NamedTuple):
    """Input that its placeholder tokens do not identify, such as an image."""

    start: int  # the position of its first token
    length: int
    digest: bytes


def image_content(span: ImageSpan) -> Content:
    """Two spans of one image differ in their rows, and the grid decides the RoPE positions of all that follows."""
    return Content(span.start, span.length, span.digest + f" {span.first_row} {span.grid[0]} {span.grid[1]}".encode())


def root_key(salt: str) -> bytes:
    """What a chain starts from. Its hash is not the pages', so no salt can spell the key of somebody's page."""
    return hashlib.blake2s(salt.encode(errors="surrogatepass")).digest()


def page_key(parent: bytes, tokens: Sequence[int], contents: Iterable[Content] = ()) -> bytes:
    """Name a page by its tokens and the contents that start in it, and through `parent` by all that comes earlier.

    The hash is cryptographic because a hit is never compared with the tokens: a collision would hand
    one user's context to another.
    """
    text = parent + array("I", tokens).tobytes()
    for start, length, digest in contents:
        text += struct.pack("<III", start, length, len(digest)) + digest
    return hashlib.sha256(text).digest()
