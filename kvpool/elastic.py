"""A pool whose pages cost something to use, and which therefore uses as few and as low ones as it can.

On a card, the pages above the reserved ones share their VRAM with the expert cache.
docs/internals/scheduling.md states the rule.
"""

from bisect import bisect_left, insort
from collections import Counter, OrderedDict
from dataclasses import dataclass
from operator import neg

from ktcore.messages import PageMove
from kvpool.pool import PagePool

# A sequence that has ended is leased until the pool has allocated this many times its pages to others. So if it comes
# back later than that, reading it again is at most an eighth of the work that was done in between.
LEASE_FACTOR = 8
# Keeping a page slows each step a little and losing it costs one prefill, and both grow with a sequence's length. So
# the number of steps after which keeping it no longer pays is the same for every length.
LEASE_STEPS = 32768


@dataclass(slots=True)
class _Lease:
    """Keeps the idle pages of a sequence that has ended, even above the reserved ones."""

    keys: list[bytes]  # from the first page, since a tail is useless without its head
    num_own_pages: int  # those that no later lease has, which is all that this one adds
    first_step: int
    first_allocation: int


class ElasticPool(PagePool):
    """Owns the leases of ended sequences, and keeps `num_used_pages` low.

    An idle page with no lease stays only while the pages in use would fit in the reserved ones. A lease covers a whole
    chain, so a page is still never evicted before its descendants.
    """

    def __init__(self, num_pages: int, page_size: int, num_reserved_pages: int) -> None:
        super().__init__(num_pages, page_size)
        self._num_reserved_pages = num_reserved_pages
        self._leases: list[_Lease] = []
        self._num_leases: Counter[bytes] = Counter()
        self._unleased: OrderedDict[bytes, None] = OrderedDict()  # keys of idle pages, least recently used first
        self._num_steps = self._num_allocations = 0
        self._has_changed = False  # since the leases were last checked, which most decode steps can then skip

    @property
    def num_used_pages(self) -> int:
        """Every page from this number on is blank."""
        blank, last = self._blank, self.num_pages - 1  # the highest comes first
        return self.num_pages - bisect_left(range(len(blank)), True, key=lambda index: blank[index] < last - index)

    @property
    def can_compact(self) -> bool:
        """Whether the highest page in use displaces experts, is idle, and has a blank one below it."""
        highest = self.num_used_pages - 1
        return highest >= max(self._num_reserved_pages, self._num_filled) and highest in self._idle

    @property
    def _num_filled(self) -> int:
        return self.num_pages - len(self._blank)

    def allocate(self) -> int:
        """Holds the lowest blank page. Beyond the reserved ones, it first evicts a page that has no lease."""
        if self._unleased and self._num_filled >= self._num_reserved_pages:
            self.discard(next(iter(self._unleased)))
        self._num_allocations += 1
        self._has_changed = True
        return super().allocate()

    def acquire(self, key: bytes) -> int | None:
        self._unleased.pop(key, None)
        return super().acquire(key)

    def release(self, page: int) -> None:
        super().release(page)
        if page in self._idle and self._keys[page] not in self._num_leases:
            self._unleased[self._keys[page]] = None

    def lease(self, keys: list[bytes]) -> None:
        """Call it with the keys of a sequence's published pages, just before they are released."""
        for earlier in self._leases:
            num_own_pages = len(earlier.keys) - _count_common(earlier.keys, keys)
            earlier.num_own_pages = min(earlier.num_own_pages, num_own_pages)
        self._leases.append(_Lease(keys, len(keys), self._num_steps, self._num_allocations))
        self._num_leases.update(keys)
        self._has_changed = True

    def count_step(self) -> None:
        """Ends the leases that have run out, and evicts the idle pages that nothing keeps any more."""
        self._num_steps += 1
        if self._has_changed:
            leases, self._leases, self._has_changed = self._leases, [], False
            for lease in leases:
                if self._has_run_out(lease):
                    self._end(lease)
                else:
                    self._leases.append(lease)
        while self._unleased and self._num_filled > self._num_reserved_pages:
            self.discard(next(iter(self._unleased)))

    def compact(self, max_moves: int) -> list[PageMove]:
        """Moves the highest pages to the lowest blank ones, as long as they are idle and so in no page table."""
        moves: dict[int, int] = {}
        while len(moves) < max_moves and self.can_compact:
            source, target = self.num_used_pages - 1, self._blank.pop()
            key = self._keys[target] = self._keys.pop(source)
            self._copies[key] = [target]
            self._make_blank(source)
            moves[source] = target
        if moves:
            self._idle = OrderedDict.fromkeys(moves.get(page, page) for page in self._idle)
        return [PageMove(source, target) for source, target in moves.items()]

    def _has_run_out(self, lease: _Lease) -> bool:
        return (
            self._num_allocations - lease.first_allocation >= LEASE_FACTOR * lease.num_own_pages
            or self._num_steps - lease.first_step >= LEASE_STEPS
        )

    def _end(self, lease: _Lease) -> None:
        for key in reversed(lease.keys):
            self._num_leases[key] -= 1
            if not self._num_leases[key]:
                del self._num_leases[key]
                if key in self and not self.is_held(key):
                    self._unleased[key] = None

    def _evict(self, page: int) -> None:
        self._unleased.pop(self._keys[page], None)
        super()._evict(page)

    def _make_blank(self, page: int) -> None:
        insort(self._blank, page, key=neg)

    def _rules(self, held: Counter[int]) -> dict[str, bool]:
        leased = Counter(key for lease in self._leases for key in lease.keys)
        return super()._rules(held) | {
            "the lowest blank page is allocated next": self._blank == sorted(self._blank, reverse=True),
            "lease counts match the leases": self._num_leases == leased,
            "an idle page is leased or listed as unleased": self._unleased.keys()
            == {self._keys[page] for page in self._idle} - leased.keys(),
        }


def _count_common(first: list[bytes], second: list[bytes]) -> int:
    """A key depends on all those before it, so two chains that have parted never meet again."""
    return bisect_left(range(min(len(first), len(second))), True, key=lambda index: first[index] != second[index])
