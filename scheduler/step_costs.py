"""What a step of prompt costs, fitted to measured steps, and how much of that is spent once whatever its length."""

from collections import deque
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

_STEPS_PER_CLASS = 4  # remembered for each power of two of tokens, so that many long steps leave the short ones in
_STEPS_FOR_SPEED = 2  # the slower counts
_TELLING_RATIO = 2  # steps that differ less in length cannot tell a fixed cost from noise


class StepSize(NamedTuple):
    tokens: int
    attended: int  # positions, summed over the tokens

    @classmethod
    def of(cls, starts_and_counts: Iterable[tuple[int, int]]) -> "StepSize":
        spans = list(starts_and_counts)
        return cls(sum(count for _, count in spans), sum(count * (start + count // 2) for start, count in spans))


class _Line(NamedTuple):
    """Seconds. The fixed part is mostly that of reading the weights, which a step does once for all its tokens."""

    fixed: float
    token: float
    position: float = 0.0

    def at(self, size: StepSize) -> float:
        return self.fixed + self.token * size.tokens + self.position * size.attended


class StepCosts:
    """Owns the times of a few recent steps of each length."""

    def __init__(self) -> None:
        self._classes: dict[int, deque[tuple[StepSize, float]]] = {}
        self._latest: deque[tuple[StepSize, float]] = deque(maxlen=_STEPS_FOR_SPEED)

    def record(self, size: StepSize, seconds: float) -> None:
        self._classes.setdefault(size.tokens.bit_length(), deque(maxlen=_STEPS_PER_CLASS)).append((size, seconds))
        self._latest.append((size, seconds))
        self.__dict__.pop("_line", None)

    @property
    def is_empty(self) -> bool:
        return not self._latest

    @property
    def fixed_seconds(self) -> float | None:
        """None until steps of different enough lengths have been measured."""
        return None if self._line is None else self._line.fixed * self._slowing(self._line)

    def predict(self, size: StepSize) -> float:
        """Needs a measurement. With no fixed cost known, time is taken to go by tokens."""
        line = self._line or _Line(0.0, 1.0)
        return line.at(size) * self._slowing(line)

    def _slowing(self, line: _Line) -> float:
        return max(seconds / line.at(size) for size, seconds in self._latest)

    @cached_property
    def _line(self) -> _Line | None:
        steps = [step for steps in self._classes.values() for step in steps]
        lengths = [size.tokens for size, _ in steps]
        if not steps or max(lengths) < _TELLING_RATIO * min(lengths):
            return None
        # Each row is divided by its step's time, because noise is in proportion to it. Noise can also make a cost come
        # out negative, and then the fit is made without it.
        rows = [[1 / seconds, size.tokens / seconds, size.attended / seconds] for size, seconds in steps]
        for terms in ((0, 1, 2), (0, 1), (1, 2), (1,)):
            if costs := _fit_to_one([[row[term] for term in terms] for row in rows]):
                if min(costs) >= 0:
                    return _Line(*(costs[terms.index(term)] if term in terms else 0.0 for term in range(3)))
                if terms == (0, 1) and costs[1] < 0:  # longer steps took no longer
                    return _Line(min(seconds for _, seconds in steps), 0.0)
        return None


def _fit_to_one(rows: Sequence[Sequence[float]]) -> list[float] | None:
    """The weights that bring each row's sum closest to 1, by least squares. None if the rows do not determine them."""
    columns = list(zip(*rows, strict=True))
    system = [[*(_dot(column, other) for other in columns), sum(column)] for column in columns]
    for index, column in enumerate(columns):
        pivot = system[index][index]
        if pivot <= 1e-9 * _dot(column, column):
            return None
        unit = [value / pivot for value in system[index]]
        system = [[value - row[index] * each for value, each in zip(row, unit, strict=True)] for row in system]
        system[index] = unit
    return [row[-1] for row in system]


def _dot(one: Sequence[float], other: Sequence[float]) -> float:
    return sum(a * b for a, b in zip(one, other, strict=True))
