"""How many draft tokens are worth verifying. Each one touches more experts, so it may well be none."""

import math
from collections.abc import Sequence
from itertools import islice

from engine.speculation.drafters import Drafter

_FIRST_EXPONENT = 0.6
_FIRST_WEIGHT = 0.5  # as much as one step of two rows after a step of one
_MEMORY = 0.97
_LEAST_EXPONENT = 0.05
_LEAST_GAIN = 1.03  # the estimates are rough, so a near tie goes to the plain step
_HOPELESS = 0.05


class DraftPolicy:
    """Chooses how many draft tokens a step verifies, from their chances and from what an extra row costs.

    It takes a step's time to grow as a power of its rows, and fits the exponent to consecutive steps. Those are close
    in time and have the same requests, so the fit is blind to the machine's other load and to the context's length.
    """

    def __init__(self) -> None:
        self._weight = self._weighted_sum = 0.0
        self._last = (0, 0, 0.0)  # requests, rows and seconds

    @property
    def exponent(self) -> float:
        fitted = (self._weighted_sum + _FIRST_WEIGHT * _FIRST_EXPONENT) / (self._weight + _FIRST_WEIGHT)
        return min(max(fitted, _LEAST_EXPONENT), 1.0)

    def record(self, num_requests: int, num_rows: int, seconds: float) -> None:
        """A step that only decoded."""
        (last_requests, last_rows, last_seconds), self._last = self._last, (num_requests, num_rows, seconds)
        if num_requests == last_requests and num_rows != last_rows:
            growth = math.log(num_rows / last_rows)
            exponent = min(max(math.log(seconds / last_seconds) / growth, -0.5), 1.5)  # a hiccup counts little
            self._weight = _MEMORY * self._weight + growth**2
            self._weighted_sum = _MEMORY * self._weighted_sum + growth**2 * exponent
        elif num_rows == num_requests:
            # A fit that has stopped all drafting would otherwise never be corrected.
            self._weight *= 0.998
            self._weighted_sum *= 0.998

    def choose(self, offers: Sequence[tuple[Drafter | None, int]], most: int | None = None) -> list[list[int]]:
        """For each request's drafter and lookahead slots, the drafts that give the step most tokens a second."""
        guesses = []
        for owner, (drafter, num_lookahead_slots) in enumerate(offers):
            reach = 1.0
            for token, chance in islice(drafter.guesses(), num_lookahead_slots) if drafter else ():
                if (reach := reach * chance) < _HOPELESS:
                    break
                guesses.append((reach, owner, token))
        guesses.sort(key=lambda guess: -guess[0])  # stable, so each request's stay in order
        drafts: list[list[int]] = [[] for _ in offers]
        for _, owner, token in guesses[: self._best_count(len(offers), [guess[0] for guess in guesses[:most]])]:
            drafts[owner].append(token)
        return drafts

    def _best_count(self, num_requests: int, reaches: list[float]) -> int:
        best_count, best_gain, expected, exponent = 0, _LEAST_GAIN, float(num_requests), self.exponent
        for count, reach in enumerate(reaches, 1):
            expected += reach
            gain = expected / num_requests / (1 + count / num_requests) ** exponent
            if gain > best_gain:
                best_count, best_gain = count, gain
        return best_count
