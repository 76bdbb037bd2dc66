"""The cache tier on disk. A page is one file: a header, and then its contents."""

import hashlib
import logging
import struct
import time
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from ktcore.messages import TierFill
from kvpool.disk_thread import DiskThread
from kvpool.folder import CacheFolder, size_on_disk

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
STALL_SECONDS = 10.0  # for one file; a sleeping drive spins up in less
_MAGIC = b"KTKV"
_HEADER = struct.Struct("<4sI32s16s")  # magic, version, the digest that names the file, checksum
_SECONDS_BETWEEN_WARNINGS = 600


class Found(NamedTuple):
    key: bytes
    contents: memoryview


class DiskTier:
    """Owns one model's pages, or its snapshots, in the cache folder, and the thread that reads them.

    Nothing here raises: what cannot be read is a miss, and what cannot be written is a warning.
    One thread may `get` and `find` while another does the rest.
    """

    def __init__(self, folder: Path, cap: int, identity: str, page_bytes: int) -> None:
        """`identity` is all that decides a page's contents, beside its key."""
        self.capacity = cap // size_on_disk(_HEADER.size + page_bytes)  # in pages
        self._verified: set[str] = set()
        self._folder = CacheFolder(folder, self._verified.discard)
        self._cap = cap
        self._identity = hashlib.sha256(f"{FORMAT_VERSION} {identity}".encode(errors="surrogateescape")).digest()
        self._page_bytes = page_bytes
        self._next_warnings: dict[str, float] = {}
        self._reader = DiskThread("read")
        self._deadline = 0.0  # for the file that is being read
        self._given_up: Future[Found | None] | None = None  # the last search that stalled
        self._closed: Future[Any] = Future()

    @property
    def fill(self) -> TierFill:
        """Without asking the disk."""
        return TierFill("disk", self._folder.used_bytes, self._cap)

    def open(self) -> None:
        """Brings the folder under the cap, and shows at once whether it can be written to."""
        try:
            self._folder.trim(self._cap)
        except OSError as error:
            self._warn("write to", error.strerror)

    def is_likely_there(self, key: bytes) -> bool:
        """Without asking the disk. Only this process's own reads and writes are known."""
        return self._name(key) in self._verified

    def get(self, key: bytes) -> memoryview | None:
        found = self.find([key])
        return found.contents if found else None

    def find(self, keys: Sequence[bytes]) -> Found | None:
        """The first that is there. A read that stalls is a miss, and so is every other until that one returns.

        A search reads into memory of its own, so one that has been given up can overwrite nothing.
        """
        if not keys or self._closed.done():
            return None
        if not self._is_stalled:
            self._deadline = time.monotonic() + STALL_SECONDS
            search = self._reader.submit(lambda: self._search(keys))
            while not (search.done() or self._closed.done()) and (left := self._seconds_left()) > 0:
                wait([search, self._closed], left, FIRST_COMPLETED)
            if search.done():
                return search.result()
            self._given_up = search
        if not self._closed.done():
            self._warn("read", f"it has not answered for {STALL_SECONDS:g} seconds, so prompts are computed instead")
        return None

    def close(self) -> None:
        """Ends reading, and the wait for a read. Pages can still be written."""
        if not self._closed.done():
            self._closed.set_result(None)
            self._reader.stop()

    def touch(self, key: bytes) -> None:
        try:
            self._folder.touch(self._name(key))
        except FileNotFoundError:
            self._note(key, False)
        except OSError as error:
            self._warn("write to", error.strerror)

    def put(self, key: bytes, contents: memoryview) -> None:
        try:
            self._folder.write(self._name(key), [memoryview(self._header(key, contents)), contents], self._cap)
        except OSError as error:
            self._warn("write to", error.strerror)
        else:
            self._note(key, True)

    @property
    def _is_stalled(self) -> bool:
        return self._given_up is not None and not self._given_up.done()

    def _seconds_left(self) -> float:
        now = time.monotonic()  # first, or it could be held against the deadline of a file that was read meanwhile
        return self._deadline - now

    def _search(self, keys: Sequence[bytes]) -> Found | None:
        contents = memoryview(bytearray(self._page_bytes))
        for key in keys:
            if self._is_stalled:
                break  # nobody waits for this search any more
            self._deadline = time.monotonic() + STALL_SECONDS
            if self._read(key, contents):
                return Found(key, contents)
        return None

    def _read(self, key: bytes, out: memoryview) -> bool:
        header = memoryview(bytearray(_HEADER.size))
        try:
            is_whole = self._folder.read(self._name(key), [header, out]) and header == self._header(key, out)
        except OSError:
            is_whole = False
        self._note(key, is_whole)
        return is_whole

    def _note(self, key: bytes, is_there: bool) -> None:
        if len(self._verified) > 2 * self.capacity:  # other servers have evicted most of them
            self._verified.clear()
        if is_there:
            self._verified.add(self._name(key))
        else:
            self._verified.discard(self._name(key))

    def _digest(self, key: bytes) -> bytes:
        return hashlib.sha256(self._identity + key).digest()

    def _name(self, key: bytes) -> str:
        return f"{self._digest(key).hex()}.page"

    def _header(self, key: bytes, contents: memoryview) -> bytes:
        return _HEADER.pack(_MAGIC, FORMAT_VERSION, self._digest(key), xxhash.xxh3_128_digest(contents))

    def _warn(self, action: str, reason: str | None) -> None:
        if time.monotonic() >= self._next_warnings.get(action, 0.0):
            self._next_warnings[action] = time.monotonic() + _SECONDS_BETWEEN_WARNINGS
            logger.warning("cannot %s the disk cache in %s: %s", action, self._folder.path, reason)
