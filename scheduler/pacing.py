"""How much prompt a step may take while a client is waiting for its next token."""

from bisect import bisect_left
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from ktcore.messages import ScheduledChunk
from scheduler.budget import divide_budget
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
    """

    def __init__(self, target_seconds: float) -> None:
        self._target_seconds = target_seconds
        self._recent: deque[_Measurement] = deque(maxlen=_STEPS_REMEMBERED)
        self._decode_steps: deque[_Measurement] = deque(maxlen=_STEPS_REMEMBERED)
        # Each with the time of a decode step then, which shows how much the machine has slowed since.
        self._prompt_steps: deque[tuple[_Measurement, float]] = deque(maxlen=_STEPS_REMEMBERED)
        self._steps_since_decode = 0

    def record(self, chunks: list[ScheduledChunk], seconds: float) -> None:
        if all(chunk.count > 1 for chunk in chunks):  # nobody decoded, so this may have been a whole chunk
            return
        load = _load_of([(chunk.start, chunk.count) for chunk in chunks])
        self._recent.append(_Measurement(load, max(seconds, _SHORTEST_STEP_SECONDS)))
        self._steps_since_decode += 1
        if load.tokens == len(chunks):
            self._decode_steps.append(self._recent[-1])
            self._steps_since_decode = 0
        elif self._decode_steps:
            self._prompt_steps.append((self._recent[-1], self._decode_seconds))

    def budget(self, running: list[Request], chunk_size: int) -> int:
        """The tokens for the next step. Prompts always get at least one."""
        num_decoding = sum(request.num_pending == 1 for request in running)
        if not num_decoding or all(request.num_pending <= 1 for request in running):
            return chunk_size
        if self._decode_steps and self._is_stale(num_decoding):
            self._decode_steps.clear()
        least = num_decoding + 1
        if not self._decode_steps:
            return least  # which measures a decode step
        floor = _FEWEST_DECODE_STEPS * self._decode_seconds
        aim = max(_AIM * self._target_seconds, _FLOOR_AIM * floor)
        budgets = range(least, chunk_size)
        return least + bisect_left(budgets, aim, key=lambda budget: self._predict(divide_budget(running, budget)))

    @property
    def _decode_seconds(self) -> float:
        return min(step.seconds for step in self._decode_steps)

    def _is_stale(self, num_decoding: int) -> bool:
        """Measuring holds prompts up, so a change in the streams calls for it only if that could move the target."""
        load, seconds = self._decode_steps[-1]
        growth = num_decoding / load.tokens
        could_set_target = _FEWEST_DECODE_STEPS * seconds * max(1, growth) > self._target_seconds
        return (could_set_target and not 0.5 <= growth <= 2) or self._steps_since_decode >= _STEPS_BETWEEN_MEASUREMENTS

    def _predict(self, counts: dict[Request, int]) -> float:
        load = _load_of((request.num_scheduled, count) for request, count in counts.items())
        from_recent = max(step.scaled_to(load) for step in self._recent)
        # Scaling up a decode step overstates the cost many times, so a new prompt starts from what the last ones took.
        from_prompts = (
            max(step.seconds, step.scaled_to(load)) * max(1, self._decode_seconds / decode_then)
            for step, decode_then in self._prompt_steps
        )
        return min(from_recent, max(from_recent / _BOLDEST_START, max(from_prompts, default=from_recent)))


def _load_of(starts_and_counts: Iterable[tuple[int, int]]) -> _Load:
    tokens = positions = 0
    for start, count in starts_and_counts:
        tokens += count
        positions += count * (_POSITIONS_PER_TOKEN + start + count // 2)
    return _Load(tokens, positions)
