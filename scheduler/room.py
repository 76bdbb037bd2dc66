"""How much of the KV pool is spoken for."""

from functools import cached_property

from kvpool.pool import PagePool
from scheduler.request import Request


class Room:
    """What the running requests need of the pool for the tokens they have, and for a page's worth of reply each.

    Nothing is reserved, but a request that starts with less room than that would only be preempted for its trouble.
    A `Room` holds only until a request starts or stops.
    """

    def __init__(self, pool: PagePool, running: list[Request]) -> None:
        self._pool = pool
        self._running = running

    def fits(self, request: Request) -> bool:
        return self.count_needed(request) <= self._num_spare

    def count_lacking_tokens(self, request: Request) -> int:
        return (self.count_needed(request) - self._num_spare) * self._pool.page_size

    def count_needed(self, waiting: Request) -> int:
        """Pages that it would share with running requests are free.

        With windows or states that is only an estimate, which is no longer trusted once it has let the request down.
        """
        if waiting.num_fruitless_runs > 1:
            return self._count_missing(waiting)
        return self._count_missing(waiting) - waiting.cache.table.count_shared_pages(waiting.estimated_hit_length)

    @cached_property
    def pages(self) -> dict[Request, int]:
        """What each holds or needs. A shared page counts for the first to start, which is the last to be preempted."""
        seen: set[int] = set()
        pages = {}
        for request in self._running:
            num_seen = len(seen)
            seen.update(request.cache.table.pages)
            pages[request] = len(seen) - num_seen + self._count_missing(request)
        return pages

    @cached_property
    def _num_spare(self) -> int:
        return self._pool.num_available - sum(map(self._count_missing, self._running))

    def _count_missing(self, request: Request) -> int:
        horizon = len(request.tokens) + self._pool.page_size
        return request.cache.table.count_missing_pages(min(horizon, request.num_positions))
