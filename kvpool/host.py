"""The cache tier in host RAM."""

import threading
from collections import OrderedDict


class HostTier:
    """Drops the least recently used page when it is full. Safe to share between threads."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity  # in pages
        self._pages: OrderedDict[bytes, memoryview] = OrderedDict()
        self._lock = threading.Lock()

    @property
    def num_pages(self) -> int:
        return len(self._pages)

    def get(self, key: bytes) -> memoryview | None:
        """Counts as a use. The contents never change, and stay valid after the page is dropped."""
        with self._lock:
            if key not in self._pages:
                return None
            self._pages.move_to_end(key)
            return self._pages[key]

    def put(self, key: bytes, contents: memoryview) -> None:
        with self._lock:
            self._pages[key] = contents
            self._pages.move_to_end(key)
            while len(self._pages) > self.capacity:
                self._pages.popitem(last=False)
