"""How much prompt a step may take while a client is waiting for its next token."""

import math
import sys
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ktcore.messages import ScheduledChunk
from scheduler.budget import divide_budget
from scheduler.prefill_pacing import PrefillPacer
from scheduler.request import Request

_FEWEST_DECODE_STEPS = 4  # a tighter target would leave a slow model no time for prompts
_AIM = 0.5  # of the target; the rest absorbs a step that runs slower than those before it
_FLOOR_AIM = 0.6  # a floor is there for the prompts' sake, so it keeps less in reserve
_STEPS_REMEMBERED = 2  # the less hopeful counts, so one odd measurement cannot lengthen a step
_BOLDEST_START = 3  # times what the last steps allow; an earlier prompt may have read unusually few experts
_STEPS_BETWEEN_MEASUREMENTS = 64
# A token's weights cost at least as much as attending to this many positions.
_POSITIONS_PER_TOKEN = 256
_SHORTEST_STEP_SECONDS = 1e-6


class _Load(NamedTuple):
    """A step's size, as if only its tokens cost time and as if attention cost all that it can.

    The truth lies between, so a step at most k times another by both counts takes at most k times as long.
    """

    tokens: int
    positions: int


class _Measurement(NamedTuple):
    load: _Load
    seconds: float

    def scaled_to(self, load: _Load) -> float:
        return self.seconds * max(load.tokens / self.load.tokens, load.positions / self.load.positions)


class Pacer:
    """Owns the times of the last few steps, and predicts from them how many tokens the next may have.

    A decoding request is in every step, so the gap between its tokens is one step's time.
    Steps grow from measured ones and are never scaled down from a whole chunk. A few tokens
    already read most of the experts, so a tenth of a chunk can take far more than a tenth of its time.
    A step that streams the experts is measured apart, since it says nothing of one that leaves them to the workers.
    """

    def __init__(self, target_seconds: float, min_streamed_tokens: int | None = None) -> None:
        self._target_seconds = target_seconds
        self._min_streamed_tokens = min_streamed_tokens or sys.maxsize
        self._streamed_steps: deque[_Measurement] = deque(maxlen=_STEPS_REMEMBERED)
        self._recent: deque[_Measurement] = deque(maxlen=_STEPS_REMEMBERED)
        self._decode_steps: deque[_Measurement] = deque(maxlen=_STEPS_REMEMBERED)
        # Each with the time of a decode step then, which shows how much the machine has slowed since.
        self._prompt_steps: deque[tuple[_Measurement, float]] = deque(maxlen=_STEPS_REMEMBERED)
        self._steps_since_decode = 0
        self._prefill = PrefillPacer(target_seconds, min_streamed_tokens)

    def record(self, chunks: list[ScheduledChunk], seconds: float, *, is_paced: bool = True) -> None:
        step = _Measurement(
            _load_of([(each.start, each.count) for each in chunks]), max(seconds, _SHORTEST_STEP_SECONDS)
        )
        num_decoding = sum(chunk.count == 1 for chunk in chunks)
        if num_decoding < len(chunks):
            self._prefill.record(chunks, step.seconds)
        if num_decoding + 1 < self._min_streamed_tokens <= step.load.tokens:
            self._streamed_steps.append(step)
        elif num_decoding and (is_paced or num_decoding == len(chunks)):  # otherwise this may have been a whole chunk
            self._record_paced(step, is_decode_step=num_decoding == len(chunks))

    def budget(self, running: list[Request], chunk_size: int) -> int:
        """The tokens for the next step. Prompts get at least one, unless a stream's last drafts are in flight."""
        num_decoding = sum(request.num_pending == 1 for request in running)
        if all(request.num_pending <= 1 for request in running):
            return chunk_size
        if any(request.has_only_drafts_left and request.submit.is_paced for request in running):
            return num_decoding  # that stream cannot be in this step, and may have to wait behind it
        if not any(request.num_pending == 1 and request.submit.is_paced for request in running):
            return self._prefill.budget(running, chunk_size)
        if self._decode_steps and self._is_stale(num_decoding):
            self._decode_steps.clear()
        least = num_decoding + 1
        if not self._decode_steps:
            return least  # which measures a decode step
        floor = _FEWEST_DECODE_STEPS * self._decode_seconds
        aim = max(_AIM * self._target_seconds, _FLOOR_AIM * floor)
        if not least < self._min_streamed_tokens <= chunk_size:
            return _first_to_reach(aim, least, chunk_size, running, self._predict)
        if self._predict_streamed(_load_at(running, self._min_streamed_tokens)) < aim:
            return _first_to_reach(aim, self._min_streamed_tokens, chunk_size, running, self._predict_streamed)
        return _first_to_reach(aim, least, self._min_streamed_tokens - 1, running, self._predict)

    def is_long(self, chunks: list[ScheduledChunk]) -> bool:
        return self._prefill.is_long(chunks)

    def _record_paced(self, step: _Measurement, *, is_decode_step: bool) -> None:
        self._recent.append(step)
        self._steps_since_decode += 1
        if is_decode_step:
            self._decode_steps.append(step)
            self._steps_since_decode = 0
        elif self._decode_steps:
            self._prompt_steps.append((step, self._decode_seconds))

    @property
    def _decode_seconds(self) -> float:
        return min(step.seconds for step in self._decode_steps)

    def _is_stale(self, num_decoding: int) -> bool:
        """Measuring holds prompts up, so a change in the streams calls for it only if that could move the target."""
        load, seconds = self._decode_steps[-1]
        growth = num_decoding / load.tokens
        could_set_target = _FEWEST_DECODE_STEPS * seconds * max(1, growth) > self._target_seconds
        return (could_set_target and not 0.5 <= growth <= 2) or self._steps_since_decode >= _STEPS_BETWEEN_MEASUREMENTS

    def _predict_streamed(self, load: _Load) -> float:
        """A shorter step copies the same experts, so it is not taken to be any faster."""
        return max((max(step.seconds, step.scaled_to(load)) for step in self._streamed_steps), default=math.inf)

    def _predict(self, load: _Load) -> float:
        from_recent = max(step.scaled_to(load) for step in self._recent)
        # Scaling up a decode step overstates the cost many times, so a new prompt starts from what the last ones took.
        from_prompts = (
            max(step.seconds, step.scaled_to(load)) * max(1, self._decode_seconds / decode_then)
            for step, decode_then in self._prompt_steps
        )
        return min(from_recent, max(from_recent / _BOLDEST_START, max(from_prompts, default=from_recent)))


def _first_to_reach(
    aim: float, least: int, most: int, running: list[Request], predict: Callable[[_Load], float]
) -> int:
    """The smallest budget in this range that is predicted to take `aim` seconds, or else the largest."""
    return least + bisect_left(range(least, most), aim, key=lambda budget: predict(_load_at(running, budget)))


def _load_at(running: list[Request], budget: int) -> _Load:
    return _load_of((request.num_scheduled, count) for request, count in divide_budget(running, budget).items())


def _load_of(starts_and_counts: Iterable[tuple[int, int]]) -> _Load:
    tokens = positions = 0
    for start, count in starts_and_counts:
        tokens += count
        positions += count * (_POSITIONS_PER_TOKEN + start + count // 2)
    return _Load(tokens, positions)
