"""One sequence's page tables: the pages that it shares with others, and those of its windows and states."""

import math
from bisect import bisect_left
from collections import deque
from collections.abc import Sequence

from ktcore.messages import CacheGroup, Transfer
from kvpool.keys import Content, page_key, root_key
from kvpool.pool import PagePool

NO_PAGE = -1  # in a window's table, for the pages that were behind the window before the sequence resumed


class PageTable:
    """A sequence's pages in the paged groups, in order: first the published ones, then unpublished ones to write to.

    vLLM calls it a block table. It holds each of its pages in the pool, and owns the chain of their prefix keys.
    `tokens` is the request's own list, which it may append to but not otherwise change.
    """

    __slots__ = ("_contents", "_keys", "_pool", "_root", "_tokens", "capacity", "num_published", "pages")

    def __init__(self, pool: PagePool, tokens: Sequence[int], salt: str = "", contents: Sequence[Content] = ()) -> None:
        self.pages: list[int] = []
        self.capacity = 0  # in tokens
        self._pool = pool
        self._tokens = tokens
        self._root = root_key(salt)
        self._contents: dict[int, list[Content]] = {}  # by the page in which each starts
        for content in sorted(contents):
            self._contents.setdefault(content.start // pool.page_size, []).append(content)
        self.num_published = 0
        self._keys: list[bytes] = []  # kept across a release, so that no page is hashed twice
        self._hash_pages(len(tokens) // pool.page_size)

    def reuse_prefix(self, limit: int) -> int:
        """Take cached pages that lie within the first `limit` tokens, and return how many tokens are covered.

        It may be repeated, to pick up pages cached meanwhile, until the table first grows.
        """
        num_pages = limit // self._pool.page_size
        self._hash_pages(num_pages)
        for index in range(len(self.pages), num_pages):
            page = self._pool.acquire(self._keys[index])
            if page is None:
                break
            self.pages.append(page)
        self.num_published = len(self.pages)
        self.capacity = len(self.pages) * self._pool.page_size
        return self.capacity

    def count_shared_pages(self, limit: int) -> int:
        """How many of the pages that `reuse_prefix` would take are held already, and so cost the pool nothing."""
        num_pages = limit // self._pool.page_size
        self._hash_pages(num_pages)
        # Whoever holds a page holds its ancestors, so the held keys are a prefix and can be bisected.
        return bisect_left(self._keys, True, hi=num_pages, key=lambda key: not self._pool.is_held(key))

    def first_missing_key(self, limit: int, start: int = 0) -> bytes | None:
        """The key of the first unpublished page between the positions `start` and `limit`, if there is a full one."""
        end = max(self.num_published * self._pool.page_size, start) + self._pool.page_size
        return self.key_at(end) if end <= limit else None

    def key_at(self, position: int) -> bytes:
        """The key of the page that ends at this position, which is also the key of a snapshot there."""
        num_pages = position // self._pool.page_size
        self._hash_pages(num_pages)
        return self._keys[num_pages - 1]

    def keys(self, num_pages: int) -> list[bytes]:
        self._hash_pages(num_pages)
        return self._keys[:num_pages]

    def transfer(self, first: int, end: int) -> Transfer:
        """Names the pages at these indices, for a copy to or from the cache tiers."""
        self._hash_pages(end)
        return Transfer(self.pages[first:end], self._keys[first:end], first)

    def count_missing_pages(self, num_tokens: int) -> int:
        """How many pages `grow` would allocate."""
        if num_tokens <= self.capacity:
            return 0
        return -((self.capacity - num_tokens) // self._pool.page_size)

    def grow(self, num_tokens: int) -> None:
        """Make room for the first `num_tokens` tokens."""
        while self.capacity < num_tokens:
            self.pages.append(self._pool.allocate())
            self.capacity += self._pool.page_size

    def publish(self, num_tokens: int) -> None:
        """Cache the pages that the first `num_tokens` tokens fill. Those must have been computed successfully."""
        num_full = num_tokens // self._pool.page_size
        if num_full > self.num_published:
            self._hash_pages(num_full)
            for index in range(self.num_published, num_full):
                self._pool.publish(self.pages[index], self._keys[index])
            self.num_published = num_full

    def release(self) -> None:
        """Let go of every page. The tail goes first, so it is evicted first: it is useless without its head."""
        self.truncate(0)

    def truncate(self, num_pages: int) -> None:
        """Keep only this many of the published pages, and no unpublished one."""
        self.num_published = num_pages
        while len(self.pages) > num_pages:
            self._pool.release(self.pages.pop())
        self.capacity = len(self.pages) * self._pool.page_size

    def _hash_pages(self, num_pages: int) -> None:
        keys, size = self._keys, self._pool.page_size
        for index in range(len(keys), num_pages):
            tokens = self._tokens[index * size : (index + 1) * size]
            keys.append(page_key(keys[-1] if keys else self._root, tokens, self._contents.get(index, ())))


class PrivateTable:
    """A sequence's pages in a window or state group. Nobody shares them, and it holds only those that it still needs.

    The engine runs steps in order and nothing else touches these pages. So a page may be given to another sequence
    as soon as its last step has been sent, without waiting for that step to return.
    """

    def __init__(self, pool: PagePool, group: CacheGroup) -> None:
        self.pages: deque[int] = deque()
        self._pool = pool
        self._group = group
        self._length = 0  # of the engine's copy of the table, which still lists the pages that `slide` has freed

    def grow(self, start: int, end: int) -> list[int]:
        """Make room to compute these positions, and return what the engine is to append to its table."""
        needed = needed_pages(self._group, start, end)
        skipped = [NO_PAGE] * (0 if self._length else needed.start)
        added = [self._pool.allocate() for _ in range(self._length + len(skipped), needed.stop)]
        self._length += len(skipped) + len(added)
        self.pages += added
        return skipped + added

    def slide(self, position: int) -> None:
        """Let go of the pages that no token from this position on will read."""
        for _ in range(self._length - len(self.pages), needed_pages(self._group, position, position).start):
            self._pool.release(self.pages.popleft())

    def release(self) -> None:
        while self.pages:
            self._pool.release(self.pages.pop())


def needed_pages(group: CacheGroup, start: int, end: int) -> range:
    """The indices in a window's or state's table that computing these positions reads or writes."""
    if group.kind == "state":
        return range(1)
    return range(max(start + 1 - group.window, 0) // group.page_size, -(-end // group.page_size))


def count_window_pages(window: int, page_size: int, max_batch_size: int, chunk_size: int, max_draft: int) -> int:
    """The size of a window group's pool. It covers the worst case, so a window never makes a request wait.

    A request holds its window, with a part of a page at either end, and its share of a step. It also holds the
    lookahead slots of the step before, since that has not yet said how far the window has moved.
    """
    each = math.ceil((window + max_draft) / page_size) + math.ceil((max_draft + 1) / page_size) + 1
    return max_batch_size * each + math.ceil(chunk_size / page_size)
