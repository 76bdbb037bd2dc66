"""The allocator of one pool of the KV cache: who holds its pages, what they contain, and which to evict next."""

from collections import Counter, OrderedDict
from collections.abc import Iterable


class PoolError(RuntimeError):
    """The pool was misused or its counts are inconsistent. It is always a bug, never a full pool."""


class PagePool:
    """Owns the reference counts and the prefix index of a pool. Each operation but `audit` takes constant time a page.

    Every page is in one of three states:

    - held: at least one page table names it.
    - idle: nobody holds it, but its contents are in the prefix index until it is evicted.
    - blank: nobody holds it and its contents are worthless.

    A holder of a page holds the whole chain before it, and lets go tail first. So a page is never
    evicted before its descendants, and every cached page can be reached from the start of its chain.
    """

    def __init__(self, num_pages: int, page_size: int) -> None:
        self.num_pages = num_pages
        self.page_size = page_size
        self._num_holders = [0] * num_pages
        self._keys: dict[int, bytes] = {}
        # Requests that compute one prefix side by side each have a copy. An idle page is the only copy.
        self._copies: dict[bytes, list[int]] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._blank = list(reversed(range(num_pages)))  # a stack, so that untouched memory stays untouched

    @property
    def num_available(self) -> int:
        return len(self._blank) + len(self._idle)

    @property
    def usage(self) -> float:
        """The share of pages that are held."""
        return 1 - self.num_available / self.num_pages

    @property
    def blank_pages(self) -> list[int]:
        """The one that would be allocated next is last."""
        return self._blank.copy()

    def allocate(self) -> int:
        """Hold a page to write to. The cache loses a page only when no blank one is left."""
        if not self._blank:
            if not self._idle:
                raise PoolError("every page is held")
            self._evict(next(iter(self._idle)))
        page = self._blank.pop()
        self._num_holders[page] = 1
        return page

    def acquire(self, key: bytes) -> int | None:
        """Hold the cached page with this key, if there is one, to read from."""
        copies = self._copies.get(key)
        if copies is None:
            return None
        page = copies[0]
        self._idle.pop(page, None)
        self._num_holders[page] += 1
        return page

    def __contains__(self, key: bytes) -> bool:
        return key in self._copies

    def is_held(self, key: bytes) -> bool:
        """Whether a page with this key could be acquired without lowering `num_available`."""
        copies = self._copies.get(key)
        return copies is not None and self._num_holders[copies[0]] > 0

    def publish(self, page: int, key: bytes) -> None:
        """Enter a full page in the prefix index. Nobody may write to it afterwards."""
        if self._num_holders[page] != 1 or page in self._keys:
            raise PoolError(f"page {page} is shared, free or already published")
        copies = self._copies.setdefault(key, [])
        copies.append(page)
        self._keys[page] = key
        if copies[0] in self._idle:
            self._evict(copies[0])

    def release(self, page: int) -> None:
        if self._num_holders[page] == 0:
            raise PoolError(f"page {page} is not held")
        self._num_holders[page] -= 1
        if self._num_holders[page] > 0:
            return
        if page not in self._keys:
            self._make_blank(page)
            return
        self._idle[page] = None
        if len(self._copies[self._keys[page]]) > 1:
            self._evict(page)

    def discard(self, key: bytes) -> None:
        """Evict the page with this key now, if there is one and nobody holds it."""
        if key in self and not self.is_held(key):
            self._evict(self._copies[key][0])

    def audit(self, tables: Iterable[Iterable[int]]) -> None:
        """Raise unless the counts and the index agree with each other and with `tables`, the pages of every holder."""
        rules = self._rules(Counter(page for table in tables for page in table))
        if broken := [rule for rule, holds in rules.items() if not holds]:
            raise PoolError(f"it is no longer true that {'; '.join(broken)}")

    def _rules(self, held: Counter[int]) -> dict[str, bool]:
        indexed = [(page, key) for key, copies in self._copies.items() for page in copies]
        return {
            "holder counts match the page tables": self._num_holders == [held[p] for p in range(self.num_pages)],
            "a page is held, idle or blank": sorted([*held, *self._idle, *self._blank]) == [*range(self.num_pages)],
            "the index lists the pages that have keys": sorted(indexed) == sorted(self._keys.items()),
            "a shared page is published": all(page in self._keys for page, count in held.items() if count > 1),
            "a blank page is not published": self._keys.keys().isdisjoint(self._blank),
            "an idle page is its key's only copy": all(
                page in self._keys and self._copies.get(self._keys[page]) == [page] for page in self._idle
            ),
        }

    def _evict(self, page: int) -> None:
        del self._idle[page]
        key = self._keys.pop(page)
        self._copies[key].remove(page)
        if not self._copies[key]:
            del self._copies[key]
        self._make_blank(page)

    def _make_blank(self, page: int) -> None:
        self._blank.append(page)
