"""How many draft tokens are worth verifying. Each one touches more experts, so it may well be none."""

import math
import statistics
from collections import deque
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from engine.speculation.drafters import MAX_MTP_DRAFT, Drafter

_FIRST_EXPONENT = 0.6
_FIRST_WEIGHT = 0.5  # as much as one step of two rows after a step of one
_MEMORY = 0.97
_LEAST_EXPONENT = 0.05
_LEAST_GAIN = 1.03  # the estimates are rough, so a near tie goes to the plain step
_HOPELESS = 0.05
_FIRST_PASS_COST, _MOST_PASS_COST = 0.1, 0.5
_TIMED_PASSES = 15
_PROBING_SHARE = 0.01  # of the time, for first MTP drafts that are made only to be scored
_LONGEST_UNMEASURED_RUN, _FIRST_UNMEASURED_RUN = 128, 4  # of steps that all verify as many drafts

Offer = tuple[Sequence[Drafter], int]  # a request's drafters and lookahead slots


class _Guess(NamedTuple):
    reach: float  # the chance that it and all the guesses before it are right
    num_passes: int  # of the MTP layer, until it is known
    owner: int
    token: int | None


class DraftPolicy:
    """Chooses each request's drafter and depth, from the drafts' chances and from what making and verifying them costs.

    It takes a step's time to grow as a power of its rows, and fits the exponent to consecutive steps. Those are close
    in time and have the same requests, so the fit is blind to the machine's other load and to the context's length.
    For the same reason, a pass of the MTP layer is measured against the step that it was part of.
    """

    def __init__(self) -> None:
        self._weight = self._weighted_sum = 0.0
        self._last = (0, 0, 0.0)  # requests, rows and seconds
        self._num_unmeasured = 0  # steps with drafts, since the last that told the fit anything
        # The first guess outvotes one whole chain, which may be slow for being the first.
        self._pass_costs = deque([_FIRST_PASS_COST] * (1 + MAX_MTP_DRAFT), _TIMED_PASSES)
        self._num_without_mtp = 0  # steps

    @property
    def exponent(self) -> float:
        fitted = (self._weighted_sum + _FIRST_WEIGHT * _FIRST_EXPONENT) / (self._weight + _FIRST_WEIGHT)
        return min(max(fitted, _LEAST_EXPONENT), 1.0)

    @property
    def pass_cost(self) -> float:
        """The time of a pass of the MTP layer, as a share of a step without drafts.

        The dearer a pass, the rarer the probes that could correct this. So after a slow spell it is capped.
        """
        return min(statistics.median(self._pass_costs), _MOST_PASS_COST)

    def record(self, num_requests: int, num_rows: int, seconds: float, pass_seconds: Sequence[float] = ()) -> None:
        """A step that only decoded. `seconds` leaves out the MTP layer's passes."""
        (last_requests, last_rows, last_seconds), self._last = self._last, (num_requests, num_rows, seconds)
        if num_requests == last_requests and num_rows != last_rows:
            growth = math.log(num_rows / last_rows)
            exponent = min(max(math.log(seconds / last_seconds) / growth, -0.5), 1.5)  # a hiccup counts little
            self._weight = _MEMORY * self._weight + growth**2
            self._weighted_sum = _MEMORY * self._weighted_sum + growth**2 * exponent
            self._num_unmeasured = 0
        elif num_rows == num_requests:
            # A fit that has stopped all drafting would otherwise never be corrected.
            self._weight *= 0.998
            self._weighted_sum *= 0.998
            self._num_unmeasured = 0
        else:
            self._num_unmeasured += 1
        for each in pass_seconds:
            self._pass_costs.append(each / seconds * (num_rows / num_requests) ** self.exponent)

    def choose(self, offers: Sequence[Offer], most: int | None = None) -> list[list[int | None]]:
        """Each request's drafts for the most tokens a second. None is one that the MTP layer has yet to make."""
        drafts: list[list[int | None]] = [[] for _ in offers]
        # Steps that are all alike say nothing about the cost of a row, so now and then one goes without drafts.
        if self._num_unmeasured < (_LONGEST_UNMEASURED_RUN if self._weight else _FIRST_UNMEASURED_RUN):
            for guess in self._best_guesses(offers, most):
                drafts[guess.owner].append(guess.token)
        return drafts

    def wants_mtp(self, offers: Sequence[Offer]) -> bool:
        """Whether to make first drafts for the next step: either they would be used, or the layer is due a probe."""
        self._num_without_mtp += 1
        is_due = self._num_without_mtp * _PROBING_SHARE >= self.pass_cost
        if is_due or any(guess.num_passes for guess in self._best_guesses(offers, None)):
            self._num_without_mtp = 0
        return not self._num_without_mtp

    def _best_guesses(self, offers: Sequence[Offer], most: int | None) -> list[_Guess]:
        guesses: list[_Guess] = []
        for owner, (drafters, num_lookahead_slots) in enumerate(offers):
            chains = [_chain_of(drafter, num_lookahead_slots, owner) for drafter in drafters]
            if len(chains) > 1:  # it takes the drafter that would gain most if it had the step to itself
                chains.sort(key=lambda chain: -self._best_gain(1, chain[:most])[0])
            guesses += chains[0] if chains else ()
        guesses.sort(key=lambda guess: -guess.reach)  # stable, so each request's stay in order
        return guesses[: self._best_gain(len(offers), guesses[:most])[1]]

    def _best_gain(self, num_requests: int, guesses: Sequence[_Guess]) -> tuple[float, int]:
        """The highest speed, against that of a step without drafts, and how many of the guesses it takes."""
        best_gain, best_count, expected, num_passes = _LEAST_GAIN, 0, float(num_requests), 0
        exponent, pass_cost = self.exponent, self.pass_cost
        for count, guess in enumerate(guesses, 1):
            expected += guess.reach
            num_passes = max(num_passes, guess.num_passes)  # one pass serves all the requests
            gain = expected / num_requests / ((1 + count / num_requests) ** exponent + num_passes * pass_cost)
            if gain > best_gain:
                best_gain, best_count = gain, count
        return best_gain, best_count


def _chain_of(drafter: Drafter, length: int, owner: int) -> list[_Guess]:
    chain, reach, num_passes = [], 1.0, 0
    for token, chance in islice(drafter.guesses(), length):
        if (reach := reach * chance) < _HOPELESS:
            break
        num_passes += token is None
        chain.append(_Guess(reach, num_passes, owner, token))
    return chain
