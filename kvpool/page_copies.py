"""What the engine does to the pool's pages before it computes a step."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Protocol

from ktcore.messages import Fetched, Step
from kvpool.tiers import Tiers


class MovablePages(Protocol):
    def move(self, source: int, target: int) -> None:
        """Copies one page to another, and returns when that is done."""


class PageCopies:
    """Resizes the pool, starts the tiers' transfers and moves pages, in an order in which none spoils another.

    Saves run in the background. So a page is given up, or moved into, only once its last save has read it.
    """

    def __init__(
        self, pool: MovablePages, num_pages: int, reserve_pages: Callable[[int], None], tiers: Tiers | None
    ) -> None:
        self._pool = pool
        self._num_pages = num_pages
        self._reserve_pages = reserve_pages
        self._tiers = tiers
        self._num_used_pages = 0

    def start(self, step: Step) -> list[Future[Fetched]]:
        """Returns the step's fetches. On return, its chunks may run."""
        num_used_pages = self._num_pages if step.num_used_pages is None else step.num_used_pages
        self._wait_for_saves(range(num_used_pages, self._num_used_pages))
        self._num_used_pages = num_used_pages
        self._reserve_pages(num_used_pages)
        fetches = self._tiers.start(step) if self._tiers else []
        for move in step.moves:
            self._wait_for_saves([move.target])
            self._pool.move(move.source, move.target)
        return fetches

    def _wait_for_saves(self, pages: Iterable[int]) -> None:
        if self._tiers:
            self._tiers.wait_for_saves(pages)
