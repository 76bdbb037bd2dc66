"""How one step's tokens are divided among the running requests."""

from scheduler.request import Request


def divide_budget(running: list[Request], budget: int) -> dict[Request, int]:
    """Each request's number of tokens: one for each decoder, and then the rest for prompts.

    `running` is oldest first and no longer than `budget`.
    """
    counts: dict[Request, int] = {}
    prompts: dict[Request, int] = {}
    for request in running:
        num_pending = request.num_pending
        if num_pending == 1:
            counts[request] = 1
        elif num_pending:
            prompts[request] = num_pending
    if prompts:
        counts |= _divide_among_prompts(prompts, budget - len(counts))
    return counts


def _divide_among_prompts(prompts: dict[Request, int], budget: int) -> dict[Request, int]:
    """Shortest first, so that a short prompt passes a long one. The oldest is sure of half, so none starves."""
    oldest = next(iter(prompts))
    reserved = min(prompts[oldest], (budget + 1) // 2)
    left = budget - reserved
    counts = {}
    for request in sorted(prompts, key=prompts.__getitem__):
        if request is oldest:
            left += reserved
        if count := min(prompts[request], left):
            counts[request] = count
            left -= count
    return counts
