"""Which requests run: who gets a place and pages next, and who gives them up."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ktcore.messages import EngineReady
from kvpool.manager import CacheManager
from scheduler import claims
from scheduler.request import Request
from scheduler.room import Room
from scheduler.shares import Share, ShareTree, parting_level

PATIENCE = 256  # steps that a request may be passed over, and the fewest between two that are promoted for it
TURN = 64  # tokens that a promoted request is sure of
_LENGTH_PER_TURN_TOKEN = 16  # a long request costs more to resume, so it gets a longer turn
_FREE_TOKENS = 512  # of the pool, which a request may take from others without waiting longer for it
_TINY_TOKENS = 128  # a request of this size passes even if it is part of a backlog
_STEPS_PER_TAKEN_TOKEN = 4  # so that computing the taken tokens again is a small part of the time
_NUM_CANDIDATES = 8
_STEPS_BETWEEN_LOOKS = 8  # while nothing changes but the requests' ages
_STEPS_BETWEEN_SEARCHES = 32  # for a request to promote, which looks at every open one


class _Move(NamedTuple):
    request: Request
    victim: Request | None = None  # whose place it takes


class Batch:
    """Owns the running requests, in order of start, and the line of the waiting ones.

    Shares and priorities alone could starve a request. So one at a time is promoted for having been passed over, the
    oldest first. It starts within a bounded number of steps, and is not preempted until it has had a turn. The oldest
    open request can always be promoted and fits the pool alone, so it keeps gaining tokens, and each request becomes
    the oldest.
    """

    def __init__(self, engine: EngineReady, caches: CacheManager, preempt: Callable[[Request], None]) -> None:
        self.running: list[Request] = []
        self.has_changed = False  # something has happened that may let a waiting request start
        self._num_places = engine.max_batch_size
        self._caches = caches
        self._preempt = preempt
        self._tree = ShareTree()
        self._promoted: Request | None = None
        self._evicted: list[Request] = []  # preempted for pages, of which most are still cached; the latest is last
        self._promoted_at = self._next_look = self._next_search = 0  # steps

    @property
    def num_waiting(self) -> int:
        return self._tree.num_waiting

    def add(self, request: Request, step: int) -> None:
        request.waiting_since = step
        self._tree.open(request)
        self.has_changed = True

    def start(self, request: Request, step: int) -> None:
        request.started_at = request.served_at = step
        request.length_at_start = len(request.tokens)
        self._forget_eviction(request)
        self._tree.start(request, step)
        self.running.append(request)

    def stop(self, request: Request, step: int) -> None:
        if len(request.tokens) > request.length_at_start:
            request.waiting_since, request.num_fruitless_runs = step, 0
        else:
            request.num_fruitless_runs += 1
        self.running.remove(request)
        self._tree.stop(request)
        self.has_changed = True

    def remove(self, request: Request) -> None:
        if request.is_running:
            self.running.remove(request)
        self._forget_eviction(request)
        self._tree.close(request)
        self.has_changed = True

    def fill(self, step: int, oldest_first: Iterable[Request]) -> bool:
        """Starts every request that may. False if one is to take a place whose holder's steps must return first."""
        if self._promoted and _has_had_its_turn(self._promoted):
            self._promoted, self._next_search = None, step + PATIENCE
        if not self.num_waiting or not (self.has_changed or step >= self._next_look or not self.running):
            return True
        if not self._promoted and step >= self._next_search:
            self._promoted, self._next_search = self._find_overdue(step, oldest_first), step + _STEPS_BETWEEN_SEARCHES
            self._promoted_at = step
        while self.num_waiting and (move := self._choose_move(step)):
            if move.victim:
                if move.victim.num_in_flight:
                    self.has_changed = True
                    return False
                self._preempt(move.victim)
            self._start_from_cache(move.request, step)
        self.has_changed, self._next_look = False, step + _STEPS_BETWEEN_LOOKS
        return True

    def hand_over_idle_place(self, step: int) -> bool:
        """Every running request waits for rows, so one gives way to one that is less likely to. Returns whether it did.

        The other rules count steps, and none is run meanwhile. Nothing may be in flight.
        """
        room = Room(self._caches.pool, self.running)
        holders = [request for request in self.running if request is not self._promoted]
        for request in (*self._tree.first_in_line(_NUM_CANDIDATES), *self._tree.shortest(_NUM_CANDIDATES)):
            victim = claims.find_idle_place(request, holders)
            if victim and (room.fits(request) or self._may_take_pages(request, room, step, victim)):
                self._preempt(victim)
                self._start_from_cache(request, step)
                return True
        return False

    def free_pages(self) -> None:
        """Preempts one request, because a step lacks pages. Nothing may be in flight."""
        self._evicted.append(self._choose_page_victim(Room(self._caches.pool, self.running).pages))
        self._preempt(self._evicted[-1])

    def _start_from_cache(self, request: Request, step: int) -> None:
        self.start(request, step)
        self._caches.reuse_pages(request.cache, request.max_hit_length)

    def _forget_eviction(self, request: Request) -> None:
        if request in self._evicted:
            self._evicted.remove(request)

    def _choose_page_victim(self, pages: dict[Request, int]) -> Request:
        if (promoted := self._promoted) and promoted in pages:
            others = [request for request in pages if request is not promoted]
            started = [request for request in others if request.is_running]
            passers = claims.find_passers(promoted, started) + others[len(started) :]
            pages = {request: pages[request] for request in passers or others}
        return claims.choose_page_victim(pages)

    def _choose_move(self, step: int) -> _Move | None:
        room, is_full = Room(self._caches.pool, self.running), len(self.running) == self._num_places
        promoted = self._promoted if self._promoted and not self._promoted.is_running else None
        if promoted and (not self.running or step - self._promoted_at >= self._count_steps_to_wait(promoted, room)):
            if not is_full:
                return _Move(promoted)
            passers = [each for each in claims.find_passers(promoted, self.running) if claims.has_had_a_run(each, step)]
            if passers:
                return _Move(promoted, claims.choose_victim(dict.fromkeys(passers, 1)))
        return self._take_a_place(room, step) if is_full else self._use_a_free_place(room, step)

    def _use_a_free_place(self, room: Room, step: int) -> _Move | None:
        blocked = None  # the first that waits for pages, for which the next free ones are saved
        for request in self._candidates():
            if room.fits(request):
                if blocked is None or self._may_pass(request, blocked, room):
                    return _Move(request)
            elif request is not self._promoted and self._may_take_pages(request, room, step):
                return _Move(request)
            blocked = blocked or request
        return None

    def _candidates(self) -> Iterable[Request]:
        """The first nearly always starts, so the others are found only if it does not."""
        [first] = self._tree.first_in_line(1)
        yield from (request for request in self._evicted[-1:] if request.priority <= first.priority)
        if self._promoted and not self._promoted.is_running:
            yield self._promoted
        yield first
        yield from self._tree.first_in_line(_NUM_CANDIDATES)[1:]
        yield from self._tree.shortest(_NUM_CANDIDATES // 2)

    def _take_a_place(self, room: Room, step: int) -> _Move | None:
        holders = [request for request in self.running if request is not self._promoted]
        for request in self._tree.first_in_line(_NUM_CANDIDATES):
            if request is self._promoted:
                continue
            victim = claims.find_place(request, holders)
            if victim is None and request.started_at is None:
                victim = claims.find_turn(request, holders, self._tree, step)
            elif victim is None and step - request.waiting_since >= PATIENCE:
                rested = [holder for holder in holders if _has_had_its_turn(holder)]
                victim = claims.find_turn(request, rested, self._tree, step)
            if victim and (room.fits(request) or self._may_take_pages(request, room, step, victim)):
                return _Move(request, victim)
        return None

    def _may_pass(self, request: Request, blocked: Request, room: Room) -> bool:
        """Only a small one, or one within its share. Others would use up the pages that are saved for `blocked`."""
        num_needed = room.count_needed(request)
        most_tokens = math.inf
        if claims.has_backlog(request):
            most_tokens = _TINY_TOKENS
        elif blocked is self._promoted or blocked in self._evicted:
            most_tokens = _FREE_TOKENS
        is_small = num_needed <= min(room.count_needed(blocked) / 2, most_tokens / self._caches.pool.page_size)
        if is_small or request.priority < blocked.priority:
            return True
        return self._is_within_share(request, blocked, room.pages | {request: num_needed})

    def _may_take_pages(self, request: Request, room: Room, step: int, leaving: Request | None = None) -> bool:
        """Whether it may start though the pool is spoken for, because others would be preempted before it.

        Pages are taken only as steps need them. So a short request beside a long prompt usually preempts nobody.
        """
        pages = room.pages | {request: room.count_needed(request)}
        if leaving:
            del pages[leaving]
        was_just_preempted = request.started_at is not None and step - request.waiting_since < _STEPS_BETWEEN_LOOKS
        while sum(pages.values()) > self._caches.pool.num_pages:
            victim = self._choose_page_victim(pages) if len(pages) > 1 else request
            if victim is request:
                return not was_just_preempted and self._may_borrow_pages(request, pages)
            if was_just_preempted or not (
                victim.priority > request.priority or self._may_take_from(victim, request, pages, room, step)
            ):
                return False
            del pages[victim]
        # If nobody has to go, it lacks only the pages of closed requests, whose last steps are about to return.
        return leaving is not None or len(pages) <= len(self.running)

    def _may_take_from(
        self, victim: Request, request: Request, pages: dict[Request, int], room: Room, step: int
    ) -> bool:
        """A client that has nothing running takes its share at once. Another first gives requests time to end."""
        side = request.shares[parting_level(request, victim)]
        wait = self._count_steps_to_wait(request, room) + PATIENCE * claims.has_backlog(request)
        has_waited = step - max(side.served_at, request.waiting_since) >= wait
        return (has_waited or not side.num_running) and self._is_within_share(request, victim, pages)

    def _count_steps_to_wait(self, request: Request, room: Room) -> int:
        """Before it takes pages that others, running or just preempted, would have to compute again."""
        num_owed = sum(len(each.tokens) for each in self._evicted[-1:] if each is not request)
        return max(room.count_lacking_tokens(request) + num_owed - _FREE_TOKENS, 0) * _STEPS_PER_TAKEN_TOKEN

    def _may_borrow_pages(self, request: Request, pages: dict[Request, int]) -> bool:
        """A new short request may use pages that the promoted one's prompt has yet to reach."""
        promoted = self._promoted
        if promoted is None or promoted not in pages or request.started_at is not None:
            return False
        num_borrowed = sum(count for each, count in pages.items() if each is not promoted)
        return 2 * num_borrowed <= promoted.cache.table.count_missing_pages(len(promoted.tokens))

    def _is_within_share(self, request: Request, rival: Request, pages: dict[Request, int]) -> bool:
        return claims.is_within_share(request, rival, pages, self._tree, self._caches.pool.num_pages)

    def _find_overdue(self, step: int, oldest_first: Iterable[Request]) -> Request | None:
        """A request that has waited long, and for which there would be room but for those that passed it."""
        oldest: dict[Share, Request] = {}  # of each client
        for index, request in enumerate(oldest_first):
            if index == 0 and _is_thrashing(request, step):
                return request
            if not request.is_running:
                oldest.setdefault(request.shares[0], request)
            if len(oldest) == _NUM_CANDIDATES:
                break
        room, in_line = Room(self._caches.pool, self.running), self._tree.first_in_line(_NUM_CANDIDATES)
        for request in (*oldest.values(), *in_line):
            if step - max(request.waiting_since, request.http_request.served_at) < PATIENCE:
                continue
            passers = claims.find_passers(request, self.running)
            if not passers and (self.running or request is in_line[0]):
                continue
            num_held = sum(room.pages.values()) - sum(room.pages[passer] for passer in passers)
            if num_held + room.count_needed(request) <= self._caches.pool.num_pages or not num_held:
                return request
        return None


def _is_thrashing(request: Request, step: int) -> bool:
    """Whether it keeps starting, and losing its pages again before it gains a token."""
    has_gained = len(request.tokens) > request.length_at_start and request.is_running
    return request.num_fruitless_runs > 1 and not has_gained and step - request.waiting_since >= PATIENCE


def _has_had_its_turn(request: Request) -> bool:
    turn = TURN + request.length_at_start // _LENGTH_PER_TURN_TOKEN
    return not request.is_open or (request.is_running and len(request.tokens) - request.length_at_start >= turn)
