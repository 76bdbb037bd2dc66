"""The snapshots' bytes, in the engine's RAM and on disk. The cache manager decides what each slot holds."""

import functools
import threading
from collections.abc import Sequence
from concurrent.futures import wait
from itertools import takewhile

from ktcore.messages import SnapshotSave
from kvpool.disk import DiskTier
from kvpool.disk_thread import FLUSH_SECONDS, MAX_UNWRITTEN_BYTES, DiskThread, log_failure


class SnapshotStore:
    """Owns each slot's bytes, and the thread that writes them to disk.

    Filling a slot replaces its buffer and never changes it, so a write to disk can go on after the slot is reused.
    One thread may `search` into slots that nothing else names, while another does the rest.
    """

    def __init__(self, nbytes: int, num_slots: int, disk: DiskTier | None = None) -> None:
        self.num_slots = num_slots
        self._contents: dict[int, memoryview] = {}
        self._keys: dict[int, bytes] = {}  # of the slots that have been saved since they were filled
        self._disk = disk
        self._writer = DiskThread("write-snapshot")
        self._room_to_write = threading.Semaphore(max(MAX_UNWRITTEN_BYTES // nbytes, 2))

    def get(self, slot: int) -> memoryview:
        return self._contents[slot]

    def put(self, slot: int, contents: memoryview) -> None:
        self._keys.pop(slot, None)
        self._contents[slot] = contents

    def save(self, save: SnapshotSave) -> None:
        """The copy to disk is made in the background, and skipped if the disk has fallen behind."""
        self._keys[save.slot] = save.key
        if save.to_disk and self._disk and self._disk.capacity and self._room_to_write.acquire(blocking=False):
            write = functools.partial(self._write, self._disk, save.key, self.get(save.slot))
            self._writer.submit(write).add_done_callback(log_failure)

    def search(self, slot: int, keys: Sequence[bytes | None]) -> bytes | None:
        """Does a `SnapshotSearch`, and returns the key of the snapshot that it has read."""
        later = list(filter(None, takewhile(bool, reversed(keys))))  # than the last one in RAM, latest first
        if not (self._disk and (found := self._disk.find(later))):
            return None
        self._contents[slot], self._keys[slot] = found.contents, found.key
        return found.key

    def keys(self) -> list[bytes | None]:
        """Each slot's key, or None where it has none, for a new scheduler to inherit."""
        return [self._keys.get(slot) for slot in range(max(self._keys, default=-1) + 1)]

    def flush(self, seconds: float | None = None) -> None:
        wait([self._writer.submit(lambda: None)], seconds)

    def close(self) -> None:
        if self._disk:
            self._disk.close()
        self.flush(FLUSH_SECONDS)
        self._writer.stop()

    def _write(self, disk: DiskTier, key: bytes, contents: memoryview) -> None:
        try:
            if disk.is_likely_there(key):
                disk.touch(key)  # which finds out if it has been evicted
            if not disk.is_likely_there(key):
                disk.put(key, contents)
        finally:
            self._room_to_write.release()
