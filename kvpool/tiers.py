"""Copies pages between the pool and the tiers below it, in the background.

A page is written through to every tier once it is full, so that evicting it from the pool costs nothing.
Three threads keep a slow disk from everything else: one copies pages out of the pool, one writes those
copies to disk, and one fetches. The two that touch the pool never call the disk, so they can always be joined.
"""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Protocol

from ktcore.messages import Fetch, Fetched, ScheduledChunk, Step, TierFill, Transfer
from kvpool.disk import DiskTier
from kvpool.disk_thread import FLUSH_SECONDS, MAX_UNWRITTEN_BYTES, DiskThread, log_failure
from kvpool.host import HostTier
from kvpool.snapshot_store import SnapshotStore


class PoolMemory(Protocol):
    @property
    def page_bytes(self) -> int: ...

    def read(self, page: int) -> memoryview:
        """A copy."""

    def write(self, page: int, contents: memoryview) -> None: ...

    def written_pages(self, chunk: ScheduledChunk) -> list[int]:
        """Those of the chunk's new pages that it may write to."""


class Tiers:
    """Owns the threads that copy pages, and closes the disk and the snapshots that it is given.

    All methods are for one thread, the one that runs steps.
    """

    def __init__(
        self, pool: PoolMemory, host: HostTier | None, disk: DiskTier | None, snapshots: SnapshotStore | None = None
    ) -> None:
        self._snapshots = snapshots
        self._pool = pool
        self._host = host
        self._disk = disk
        self.has_disk = disk is not None
        self._saver, self._fetcher = (ThreadPoolExecutor(1, name) for name in ("save", "fetch"))
        self._writer = DiskThread("write")
        self._saving: dict[int, Future[None]] = {}  # each page's last save; there are no more than the pool has pages
        self._unwritten: dict[bytes, memoryview] = {}
        self._is_closing = threading.Event()
        if disk:
            self._write_later(disk.open)

    def fill(self) -> list[TierFill]:
        size = self._pool.page_bytes
        host = [TierFill("host", self._host.num_pages * size, self._host.capacity * size)] if self._host else []
        return host + ([self._disk.fill] if self._disk else [])

    def start(self, step: Step) -> list[Future[Fetched]]:
        """Starts a step's copies, and returns its fetches. On return, its chunks may overwrite their new pages."""
        for transfer in step.saves:
            self.save(transfer)
        for save in step.snapshot_saves:
            assert self._snapshots
            self._snapshots.save(save)
        for chunk in step.chunks:
            if chunk.new_pages:
                self.wait_for_saves(self._pool.written_pages(chunk))
        return [self.fetch(fetch) for fetch in step.fetches]

    def save(self, transfer: Transfer) -> None:
        self._saving |= dict.fromkeys(transfer.pages, self._saver.submit(self._save, transfer))

    def wait_for_saves(self, pages: Iterable[int]) -> None:
        """Call it before overwriting pages. It waits at most for copies in memory."""
        for page in pages:
            if saving := self._saving.pop(page, None):
                saving.result()

    def fetch(self, fetch: Fetch) -> Future[Fetched]:
        """Fetches finish in order."""
        return self._fetcher.submit(self._fetch, fetch, self._saver.submit(lambda: None))

    def drain(self) -> None:
        """Waits until nothing reads or writes the pool."""
        for thread in (self._saver, self._fetcher):
            thread.submit(lambda: None).result()

    def flush(self, seconds: float | None = None) -> None:
        """Waits until the pages saved so far are on disk."""
        self._saver.submit(lambda: None).result()
        wait([self._writer.submit(lambda: None)], seconds)

    def close(self) -> None:
        self._is_closing.set()
        if self._disk:
            self._disk.close()
        if self._snapshots:
            self._snapshots.close()
        self.flush(FLUSH_SECONDS)
        self._writer.stop()
        for thread in (self._saver, self._fetcher):
            thread.shutdown(cancel_futures=True)

    def _save(self, transfer: Transfer) -> None:
        """A tier evicts in LRU order, and a tail is useless without its head, so the tail is saved first."""
        for index in reversed(range(len(transfer.pages))):
            page, key, depth = transfer.pages[index], transfer.keys[index], transfer.first + index
            contents = None
            if self._host and depth < self._host.capacity and (contents := self._host.get(key)) is None:
                contents = self._pool.read(page)
                self._host.put(key, contents)
            if self._disk and depth < self._disk.capacity:
                self._save_to_disk(self._disk, page, key, contents)

    def _save_to_disk(self, disk: DiskTier, page: int, key: bytes, contents: memoryview | None) -> None:
        if len(self._unwritten) * self._pool.page_bytes > MAX_UNWRITTEN_BYTES:
            return
        if key in self._unwritten or disk.is_likely_there(key):
            self._write_later(lambda: disk.touch(key))
            return
        copy = self._pool.read(page) if contents is None else contents
        self._unwritten[key] = copy

        def write() -> None:
            disk.put(key, copy)
            del self._unwritten[key]

        self._write_later(write)

    def _write_later(self, job: Callable[[], None]) -> None:
        self._writer.submit(job).add_done_callback(log_failure)

    def _fetch(self, fetch: Fetch, earlier_saves: Future[None]) -> Fetched:
        earlier_saves.result()  # they may read the pages to be written, or bring the ones to be read
        transfer, search, num_host, num_disk = fetch.transfer, fetch.search, 0, 0
        for page, key in zip(transfer.pages, transfer.keys, strict=True):
            if self._is_closing.is_set():
                break
            if self._host and (contents := self._host.get(key)) is not None:
                self._pool.write(page, contents)
                num_host += 1
            elif self._disk and (contents := self._unwritten.get(key) or self._disk.get(key)) is not None:
                self._pool.write(page, contents)
                num_disk += 1
            else:
                break
        if not (search and self._snapshots):
            return Fetched(num_host, num_disk)
        reached = search.keys[: transfer.first + num_host + num_disk]
        return Fetched(num_host, num_disk, self._snapshots.search(search.slot, reached))
