"""Whose place or pages a request may take. These rules only compare requests, and change nothing."""

from collections.abc import Iterable, Mapping

from scheduler.request import Request
from scheduler.shares import Share, ShareTree, parting_level, split

# Shares of pages are rarely equal, so only a clearly smaller one is spared. Otherwise the latest to start gives way.
_NEARLY_THE_MOST = 2 / 3
_SHORTEST_RUN = 32  # steps, before an equal may take a request's place
_SHORT_LINE = 4
_MUCH_LONGER = 4


def choose_victim(holdings: Mapping[Request, int], slack: float = 1.0) -> Request:
    """Among the least urgent, the latest to start of the client, and then of the HTTP request, that holds the most.

    `holdings` is in order of start. A share that holds more than `slack` times the most counts as holding the most.
    """
    least_urgent = max(request.priority for request in holdings)
    requests, level = [request for request in holdings if request.priority == least_urgent], 0
    while len(requests) > 1 and requests[-1].shares[level].request is None:
        groups = split(requests, level)
        held = {share: sum(holdings[request] for request in group) for share, group in groups.items()}
        enough = slack * max(held.values())
        share = next(each.shares[level] for each in reversed(requests) if held[each.shares[level]] >= enough)
        requests, level = groups[share], level + 1
    return requests[-1]


def choose_page_victim(pages: Mapping[Request, int]) -> Request:
    return choose_victim(pages, _NEARLY_THE_MOST)


def find_place(request: Request, running: list[Request]) -> Request | None:
    """A request that is less urgent, or whose share would still have as many places. So none is ever taken back."""
    yielding = [
        other
        for other in running
        if other.priority > request.priority or (other.priority == request.priority and _lead(other, request) > 1)
    ]
    return choose_victim(dict.fromkeys(yielding, 1)) if yielding else None


def find_idle_place(request: Request, idle: list[Request]) -> Request | None:
    """Among requests that wait for image rows, one that needs them more, and that `find_place` would not put back."""
    yielding = [
        other
        for other in idle
        if _need_for_rows(other) > _need_for_rows(request)
        and (other.priority > request.priority or (other.priority == request.priority and _lead(other, request) > 0))
    ]
    return choose_victim(dict.fromkeys(yielding, 1)) if yielding else None


def find_turn(request: Request, running: list[Request], tree: ShareTree, step: int) -> Request | None:
    """With more equals than places, one that has had a run gives way to one that has no place: the longest run first.

    So does one that reads a much longer prompt, since it resumes from the pages that it has filled. In a long line,
    turns would only make every reply late.
    """
    parents = tree.parents(request)
    for other in running:
        if other.priority != request.priority or other.http_request is request.http_request:
            continue
        level = parting_level(request, other)
        if request.shares[level].num_running or len(parents[level].line) > _SHORT_LINE:
            continue
        num_unread = len(other.tokens) - other.num_scheduled
        if has_had_a_run(other, step) or num_unread > _MUCH_LONGER * max(len(request.tokens), _SHORTEST_RUN):
            return other
    return None


def has_had_a_run(request: Request, step: int) -> bool:
    return request.started_at is not None and step - request.started_at >= _SHORTEST_RUN


def has_backlog(request: Request) -> bool:
    """Whether it is one of many that its key, user or HTTP request has waiting, which a chat is not."""
    return any(len(share.line) > _SHORT_LINE for share in request.shares)


def find_passers(request: Request, running: list[Request]) -> list[Request]:
    """The running requests that got in line after this one, and that ageing may therefore take from.

    Those that came before it will end, and until then some later ones are spared: other clients', while its own client
    is being served, and more urgent ones, while a request of its own priority is.
    """
    passers: list[Request] = []
    earlier: list[Request] = []
    for other in running:
        (passers if other.tickets[parting_level(request, other)] > request.arrival else earlier).append(other)
    if any(other.shares[0] is request.shares[0] for other in earlier):
        passers = [other for other in passers if other.shares[0] is request.shares[0]]
    if any(other.priority >= request.priority for other in earlier):
        passers = [other for other in passers if other.priority >= request.priority]
    return passers


def is_within_share(
    request: Request, rival: Request, pages: Mapping[Request, int], tree: ShareTree, num_pages: int
) -> bool:
    """Whether the side of `request` has at most an equal part of the pool. `pages` includes what it would take."""
    level = parting_level(request, rival)
    side = request.shares[level]
    if side.request is not None:
        return False  # the choices of one HTTP request have no claims on each other
    part = float(num_pages)
    for parent in tree.parents(request)[: level + 1]:
        part /= len(parent.children)
    return sum(pages[each] for each in _under(side, pages)) <= part


def _need_for_rows(request: Request) -> int:
    """0 without images, 1 if it has read them and so probably finds them cached, and 2 if it has yet to."""
    if request.rows is None:
        return 0
    return 1 if len(request.tokens) > len(request.submit.prompt) else 2


def _under(share: Share, requests: Iterable[Request]) -> Iterable[Request]:
    return (request for request in requests if share in request.shares)


def _lead(one: Request, other: Request) -> int:
    """How many more places the side of `one` has than that of `other`."""
    level = parting_level(one, other)
    return one.shares[level].num_running - other.shares[level].num_running
