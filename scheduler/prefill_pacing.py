"""How much prompt a step may take while no stream is decoding, so that a request that arrives does not wait long."""

import math
import sys
from bisect import bisect_left

from ktcore.messages import ScheduledChunk
from scheduler.budget import SHORT_PROMPT_TOKENS, divide_budget, is_short
from scheduler.request import Request
from scheduler.shares import Share
from scheduler.step_costs import StepCosts, StepSize

_GAPS_PER_STEP = 2  # an arrival waits for one such step, which leaves a third gap for its own
_MOST_SPEED_LOST = 0.035  # the promise is 5%, and the fixed cost is only an estimate
_FEWEST_TOKENS = 32  # a shorter step leaves most experts unread, and so hides the fixed cost
_PROBE_TOKENS = 64
_PROBED_PROMPT_TOKENS = 1024  # a shorter prompt would feel the extra step
_STEPS_BETWEEN_PROBES = 64
_TOKENS_PER_TILE = 16


class PrefillPacer:
    """Owns the costs of the steps with prompts. Streamed steps are measured apart from those of the workers.

    A step is cut down towards two stream gaps, but only as far as that costs the prompts little of their speed.
    """

    def __init__(self, gap_seconds: float, min_streamed_tokens: int | None) -> None:
        self._gap_seconds = gap_seconds
        self._min_streamed_tokens = min_streamed_tokens or sys.maxsize
        self._costs, self._streamed_costs = StepCosts(), StepCosts()
        self._steps_since_short = _STEPS_BETWEEN_PROBES

    def record(self, chunks: list[ScheduledChunk], seconds: float) -> None:
        size = _size_of(chunks)
        if _is_telling(chunks):
            self._costs_at(size.tokens).record(size, seconds)
            self._steps_since_short = 0 if size.tokens <= 2 * _PROBE_TOKENS else self._steps_since_short + 1

    def is_long(self, chunks: list[ScheduledChunk]) -> bool:
        """Whether this step may take more than a gap."""
        size = _size_of(chunks)
        costs = self._costs_at(size.tokens)
        return _is_telling(chunks) and (costs.is_empty or costs.predict(size) > self._gap_seconds)

    def budget(self, running: list[Request], chunk_size: int) -> int:
        """With short prompts beside long ones, the step is just large enough to finish the short ones."""
        most = self._budget_for_long_prompts(running, chunk_size)
        if not (short := self._find_short_prompts(running)):
            return most

        def finishes_them(budget: int) -> bool:
            counts = divide_budget(running, budget)
            return all(counts.get(request) == request.num_pending for request in short)

        enough = bisect_left(range(most), True, lo=min(len(running), most), key=finishes_them)
        return enough if enough < self._min_streamed_tokens else most

    def _find_short_prompts(self, running: list[Request]) -> list[Request]:
        """Any prompt that the workers read much sooner than a streamed step ends is short too."""
        is_streaming = self._min_streamed_tokens < sys.maxsize
        limit = max(SHORT_PROMPT_TOKENS, self._min_streamed_tokens // 2 if is_streaming else 0)
        pending: dict[Share, int] = {}
        for request in running:
            pending[request.http_request] = pending.get(request.http_request, 0) + request.num_pending
        return [
            request
            for request in running
            if request.num_pending > 1 and is_short(request.http_request, pending[request.http_request], limit)
        ]

    def _budget_for_long_prompts(self, running: list[Request], chunk_size: int) -> int:
        num_pending = sum(request.num_pending for request in running)
        whole = min(num_pending, chunk_size)
        is_streamed, costs = whole >= self._min_streamed_tokens, self._costs_at(whole)
        least = max(2 * len(running) + 1, _FEWEST_TOKENS, self._min_streamed_tokens if is_streamed else 0)
        if whole <= least:
            return chunk_size
        may_probe = not is_streamed and num_pending >= _PROBED_PROMPT_TOKENS and least <= _PROBE_TOKENS <= whole / 2
        if may_probe and self._steps_since_short >= _STEPS_BETWEEN_PROBES and self._may_be_long(running, whole):
            return _PROBE_TOKENS
        if costs.is_empty:
            return chunk_size
        aim = _GAPS_PER_STEP * self._gap_seconds
        timely = bisect_left(range(whole), aim, lo=least, key=lambda each: costs.predict(_size_at(running, each)))
        if costs.fixed_seconds is None:
            # If a short step was quick, so is the fixed part of it, and trying a middling one risks little.
            budget = timely if may_probe and timely >= 3 * _PROBE_TOKENS and not self._steps_since_short else whole
        else:
            seconds = num_pending / whole * costs.predict(_size_at(running, whole))
            num_extra_steps = int(_MOST_SPEED_LOST * seconds / max(costs.fixed_seconds, 1e-9))
            thrifty = num_pending / (math.ceil(num_pending / whole) + num_extra_steps) if num_extra_steps else whole
            budget = max(timely, math.ceil(thrifty))
        return min(math.ceil(budget / _TOKENS_PER_TILE) * _TOKENS_PER_TILE, chunk_size)

    def _may_be_long(self, running: list[Request], budget: int) -> bool:
        return self._costs.is_empty or self._costs.predict(_size_at(running, budget)) > self._gap_seconds

    def _costs_at(self, num_tokens: int) -> StepCosts:
        return self._streamed_costs if num_tokens >= self._min_streamed_tokens else self._costs


def _is_telling(chunks: list[ScheduledChunk]) -> bool:
    """Whether a step is mostly prompt, and long enough to say what prompts cost."""
    return sum(chunk.count for chunk in chunks) >= max(_FEWEST_TOKENS, 2 * len(chunks))


def _size_of(chunks: list[ScheduledChunk]) -> StepSize:
    return StepSize.of((chunk.start, chunk.count) for chunk in chunks)


def _size_at(running: list[Request], budget: int) -> StepSize:
    return StepSize.of((request.num_scheduled, count) for request, count in divide_budget(running, budget).items())
