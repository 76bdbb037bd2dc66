"""The names under which full pages are cached."""

import hashlib
import struct
from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Content(NamedTuple):
    """Input that its placeholder tokens do not identify, such as an image."""

    start: int  # the position of its first token
    length: int
    digest: bytes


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
