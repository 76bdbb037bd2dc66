"""How one step's tokens are divided among the running requests."""

from collections import Counter

from scheduler.request import Request
from scheduler.shares import Share, split

SHORT_PROMPT_TOKENS = 256
_FEW_REQUESTS = 4  # a share with more open is a batch job, however short its prompts are
_LESS_URGENT_PART = 8  # less urgent prompts get one token in this many

_Counts = dict[Request, int]


def divide_budget(running: list[Request], budget: int) -> dict[Request, int]:
    """Each request's number of tokens: one for each decoder, and then the rest for prompts.

    `running` is in order of start and no longer than `budget`.
    """
    counts: _Counts = {}
    prompts: list[Request] = []
    for request in running:
        num_pending = request.num_pending
        if num_pending == 1:
            counts[request] = 1
        elif num_pending:
            prompts.append(request)
    if prompts:
        counts |= _divide_by_priority(prompts, budget - len(counts))
    return counts


def is_short(share: Share, num_pending: int, limit: int = SHORT_PROMPT_TOKENS) -> bool:
    """Whether this looks like somebody's chat, whose first token is worth hurrying."""
    return num_pending <= limit and share.num_open <= _FEW_REQUESTS


def _divide_by_priority(prompts: list[Request], budget: int) -> _Counts:
    """A loop, not a recursion, because every request may have a priority of its own."""
    counts: _Counts = {}
    while prompts and budget:
        most_urgent = min(request.priority for request in prompts)
        urgent = [request for request in prompts if request.priority == most_urgent]
        prompts = [request for request in prompts if request.priority != most_urgent]
        granted = _divide_among_shares(urgent, budget - _count_reserved(urgent, prompts, budget), 0)
        counts |= granted
        budget -= sum(granted.values())
    return counts


def _count_reserved(urgent: list[Request], others: list[Request], budget: int) -> int:
    """The tokens that are kept for the less urgent prompts."""
    if not others:
        return 0
    is_overdue = _served_at(urgent) - _served_at(others) >= _LESS_URGENT_PART  # for a budget too small to divide
    return min(max(budget // _LESS_URGENT_PART, is_overdue), _count_pending(others), budget)


def _divide_among_shares(prompts: list[Request], budget: int, level: int) -> _Counts:
    """Short prompts go first, with up to three quarters. The rest is divided equally, at each level of the tree."""
    if not budget:
        return {}
    if len(prompts) == 1 or prompts[0].shares[level].request is not None:
        return _divide_among_choices(prompts, budget)
    groups = split(prompts, level)
    wanted = {share: _count_pending(group) for share, group in groups.items()}
    granted: Counter[Share] = Counter()
    left = 3 * budget // 4
    for share in sorted((share for share in groups if is_short(share, wanted[share])), key=wanted.__getitem__):
        granted[share] = min(wanted[share], left)
        left -= granted[share]
    longest_unserved_first = sorted(groups, key=lambda share: _served_at(groups[share]))
    lacking = {share: wanted[share] - granted[share] for share in longest_unserved_first}
    granted.update(_divide_equally(lacking, budget - granted.total()))
    counts: _Counts = {}
    for share, group in groups.items():
        counts |= _divide_among_shares(group, granted[share], level + 1)
    return counts


def _divide_equally(wanted: dict[Share, int], budget: int) -> dict[Share, int]:
    """What one does not want goes to the others. Odd tokens go to the first."""
    granted, wanted = {}, dict(wanted)
    for share in sorted(wanted, key=wanted.__getitem__):
        if wanted[share] > budget // len(wanted):
            break
        granted[share] = wanted.pop(share)
        budget -= granted[share]
    return granted | {share: budget // len(wanted) + (i < budget % len(wanted)) for i, share in enumerate(wanted)}


def _divide_among_choices(prompts: list[Request], budget: int) -> _Counts:
    """Within an HTTP request: shortest first, but the first to start is sure of half, so none starves."""
    reserved = min(prompts[0].num_pending, (budget + 1) // 2)
    left = budget - reserved
    counts = {}
    for request in sorted(prompts, key=lambda request: request.num_pending):
        if request is prompts[0]:
            left += reserved
        if count := min(request.num_pending, left):
            counts[request] = count
            left -= count
    return counts


def _count_pending(prompts: list[Request]) -> int:
    return sum(request.num_pending for request in prompts)


def _served_at(prompts: list[Request]) -> int:
    return max(request.served_at for request in prompts)
