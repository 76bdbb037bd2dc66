"""Who has what: a tree of clients and their HTTP requests, and the order in which their waiting requests start."""

from bisect import bisect_left, insort
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count, islice
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from scheduler.request import Request

_Rank = tuple[int, int, int]  # the most urgent waiting priority, the places held, and the ticket; lowest goes first


@dataclass(slots=True, eq=False)
class Share:
    """A key, a user or an HTTP request, or at a leaf one request. Siblings have equal claims on their parent's part."""

    name: str | int
    ticket: int  # drawn when it joined its parent's line, and again whenever it was served with more left to start
    request: "Request | None" = None  # at a leaf
    children: dict[str | int, "Share"] = field(default_factory=dict)
    line: list[tuple[_Rank, "Share"]] = field(default_factory=list)  # the children with waiting requests, sorted
    rank: _Rank | None = None  # in its parent's line, while it is there
    num_open: int = 0
    num_running: int = 0
    served_at: int = 0  # the step at which one of its requests last started


class ShareTree:
    """Owns a `Share` for every part of an open request's `client_path`, and keeps each one's line sorted.

    A change touches one path of the tree, so no operation looks at every waiting request.
    """

    def __init__(self) -> None:
        self.root = Share("", 0)
        self._tickets = count(1)
        self._by_length: list[tuple[int, int, Request]] = []  # the waiting requests, which gain no tokens

    @property
    def num_waiting(self) -> int:
        return len(self._by_length)

    def open(self, request: "Request") -> None:
        """The request waits, behind those of its priority that came before."""
        ticket, share = next(self._tickets), self.root
        request.shares = []
        path: list[str | int] = [*request.submit.client_path] or [ticket]
        for name in (*path, ticket):
            if name not in share.children:
                share.children[name] = Share(name, ticket)
            share = share.children[name]
            share.num_open += 1
            if not share.line:
                share.ticket = ticket
            request.shares.append(share)
        share.request = request
        self._file(request, is_waiting=True)

    def start(self, request: "Request", step: int) -> None:
        request.tickets = [max(share.ticket, request.arrival) for share in request.shares]
        ticket = next(self._tickets)
        for share in request.shares:
            share.num_running += 1
            share.served_at = step
            if share.num_open > share.num_running:
                share.ticket = ticket
        self._file(request, is_waiting=False)

    def stop(self, request: "Request") -> None:
        """The request waits again, at the place in line that it had."""
        for share in request.shares:
            share.num_running -= 1
        self._file(request, is_waiting=True)

    def close(self, request: "Request") -> None:
        was_running = request.is_running
        for parent, share in self._links(request):
            share.num_running -= was_running
            share.num_open -= 1
            if not share.num_open:
                del parent.children[share.name]
        self._file(request, is_waiting=False)
        request.shares[-1].request = None  # or the cycle would keep its tokens until a full collection

    def first_in_line(self, limit: int) -> list["Request"]:
        """The next request of each client in turn, then of each one's other HTTP requests."""
        return list(islice(_take_turns(self.root, limit), limit))

    def shortest(self, limit: int) -> list["Request"]:
        return [request for _, _, request in self._by_length[:limit]]

    def parents(self, request: "Request") -> list[Share]:
        return [self.root, *request.shares[:-1]]

    def _links(self, request: "Request") -> list[tuple[Share, Share]]:
        return list(zip(self.parents(request), request.shares, strict=True))

    def _file(self, request: "Request", *, is_waiting: bool) -> None:
        leaf, length = request.shares[-1], (len(request.tokens), request.arrival)
        if is_waiting:
            insort(self._by_length, (*length, request))
        elif leaf.rank is not None:
            del self._by_length[bisect_left(self._by_length, length)]
        priority = request.priority if is_waiting else None
        for parent, share in reversed(self._links(request)):
            if share.rank is not None:
                del parent.line[bisect_left(parent.line, (share.rank,))]
            share.rank = None if priority is None else (priority, share.num_running, share.ticket)
            if share.rank is not None:
                insort(parent.line, (share.rank, share))
            priority = parent.line[0][0][0] if parent.line else None


def _take_turns(share: Share, limit: int) -> Iterator["Request"]:
    if first := share.line and share.line[0][1].request:
        yield first  # an HTTP request's choices start in order
        return
    turns = deque(_take_turns(child, limit) for _, child in share.line[:limit])
    while turns:
        if request := next(turns[0], None):
            yield request
            turns.rotate(-1)
        else:
            turns.popleft()


def parting_level(one: "Request", other: "Request") -> int:
    """Where two requests' paths part, which is where they compete. It is 0 for those of different clients."""
    level = 0
    while one.shares[level] is other.shares[level]:
        level += 1
    return level


def split(requests: Iterable["Request"], level: int) -> dict[Share, list["Request"]]:
    """Groups requests, whose paths agree above this level, by their shares at it. The order is kept."""
    groups: dict[Share, list[Request]] = {}
    for request in requests:
        groups.setdefault(request.shares[level], []).append(request)
    return groups
