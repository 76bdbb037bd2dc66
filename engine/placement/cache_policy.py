"""Which experts a card's cache should hold. It is numpy with no clock, so a benchmark can replay routing on it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]

EMPTY = -1
COPY_COST = 3  # a refill reads and writes RAM about as much as the CPU does to compute that expert this many times

# Time is counted in rounds. A round is as many tokens as give the average expert one use, so the same constants suit
# models that choose 8 of 32 experts and 8 of 256.
_HALF_LIVES = np.array([4.0, 64.0])  # in rounds: one average follows the subject, and one the workload
_BLEND = np.array([0.5, 0.5], np.float32)
_PAYBACK_ROUNDS = 8.0  # a refill must be expected to earn its cost within this many
_MOST_ROUNDS_PER_STEP = 32.0  # a long chunk counts for no more: it sets the subject, but only shifts the workload
# The budget for refills in flight. A slow link finishes fewer, and so is asked for fewer.
_REFILLS_PER_LAYER = 1
_REFILL_BYTES = 256 * 2**20


class _Offer(NamedTuple):
    gain: float  # in uses a round
    nbytes: int
    slot: int
    expert: int


class Move(NamedTuple):
    source: int  # a slot
    target: int


class CachePolicy:
    """Frequency with decay, and a margin that a newcomer must beat the coldest expert by, to pay for its copy.

    An expert's number is its index in the flattened [layer, expert] table. All layers whose experts have one size
    compete for the slots of that size. The policy owns `owners`, each slot's expert. Only the first `num_open` slots
    may have one, and a slot keeps its new owner at least from `choose` until `finish`.
    """

    margin = COPY_COST / _PAYBACK_ROUNDS  # in uses a round

    def __init__(self, slot_sizes: Sequence[int], expert_sizes: Integers, counts: Integers) -> None:
        """Both tables are [layer, expert]. A size of 0 marks padding, and the counts are those of earlier runs."""
        self.owners = np.full(len(slot_sizes), EMPTY, np.int64)
        self.num_open = len(slot_sizes)
        self.num_evictions = 0  # by refills
        self._slot_sizes = np.array(slot_sizes, np.int64)
        self._is_refilling = np.zeros(len(slot_sizes), bool)
        self._is_owner = np.zeros(expert_sizes.size + 1, bool)  # the last entry takes the writes for EMPTY
        self._slots = {size: np.flatnonzero(self._slot_sizes == size) for size in sorted(set(slot_sizes))}
        self._experts = {size: np.flatnonzero(expert_sizes == size) for size in self._slots}
        self._widths = np.count_nonzero(expert_sizes, axis=1, keepdims=True).clip(min=1)
        smoothed = (counts + 1.0) * (expert_sizes > 0)
        uses = smoothed * self._widths / smoothed.sum(1, keepdims=True).clip(min=1)
        self._averages = np.stack([uses] * len(_HALF_LIVES)).astype(np.float32)  # of each expert's uses in a round

    @property
    def ready_slots(self) -> Integers:
        """The slots whose experts a step may use."""
        return np.flatnonzero((self.owners != EMPTY) & ~self._is_refilling)

    def observe(self, counts: Integers) -> None:
        """Takes in a step's tokens for each expert. A layer keeps its own time, since the last may see fewer tokens."""
        rounds = counts.sum(1, keepdims=True) / self._widths
        kept = 0.5 ** (rounds.clip(max=_MOST_ROUNDS_PER_STEP) / _HALF_LIVES[:, None, None])
        gains = (1 - kept) / np.where(rounds > 0, rounds, 1)
        self._averages *= kept.astype(np.float32)
        self._averages += gains.astype(np.float32) * counts.astype(np.float32)

    def fill(self, most_per_layer: int | None = None) -> None:
        """Chooses the starting set, with the hottest experts in the first slots. Among equals, layers take turns."""
        scores = self.scores()[:-1]
        ranks = np.argsort(-scores.reshape(self._averages.shape[1:]), kind="stable").argsort().ravel()
        for size, slots in self._slots.items():
            experts = self._experts[size]
            experts = experts[ranks[experts] < (most_per_layer or len(ranks))]
            self._place(slots, experts[np.lexsort((ranks[experts], -scores[experts]))][: len(slots)])

    def choose(self) -> list[int]:
        """Gives slots new owners, the best gains first, as far as the budget goes. Returns those slots, to refill."""
        count = len(self._widths) * _REFILLS_PER_LAYER - int(np.count_nonzero(self._is_refilling))
        budget, scores = _REFILL_BYTES - int(self._slot_sizes[self._is_refilling].sum()), self.scores()
        offers = sorted((offer for size in self._slots for offer in self._offers(size, scores, count)), reverse=True)
        slots = []
        for _, nbytes, slot, expert in offers[:count]:
            if budget <= 0:
                break
            budget -= nbytes
            self.num_evictions += int(self.owners[slot] != EMPTY)
            self._place(np.array(slot), np.array(expert))
            slots.append(slot)
        self._is_refilling[slots] = True
        return slots

    def finish(self, slots: Sequence[int]) -> None:
        self._is_refilling[slots] = False

    def resize(self, num_open: int) -> list[Move]:
        """Opens or closes slots, while none is being refilled. Hot experts in closed slots take over the coldest's."""
        scores, moves = self.scores(), []
        for slots in self._slots.values():
            by_heat = slots[np.argsort(scores[self.owners[slots]], kind="stable")]
            leaving, staying = by_heat[by_heat >= num_open][::-1], by_heat[by_heat < num_open]
            pairs = (Move(*pair) for pair in zip(leaving.tolist(), staying.tolist(), strict=False))
            moves += [move for move in pairs if scores[self.owners[move.source]] > scores[self.owners[move.target]]]
        sources, targets = np.array(moves, np.int64).reshape(-1, 2).T
        moved, closed = self.owners[sources], np.arange(num_open, self.num_open)
        self._place(closed, np.full_like(closed, EMPTY))
        self._place(targets, moved)
        self.num_open = num_open
        return moves

    def _place(self, slots: Integers, experts: Integers) -> None:
        self._is_owner[self.owners[slots]] = False
        self.owners[slots] = experts
        self._is_owner[experts] = True

    def scores(self) -> NDArray[np.float32]:
        """Each expert's expected uses in a round. The last entry is that of EMPTY, which any expert beats."""
        return np.append(_BLEND @ self._averages.reshape(len(_BLEND), -1), np.float32(-1e9))

    def _offers(self, size: int, scores: NDArray[np.float32], most: int) -> list[_Offer]:
        """Pairs the hottest experts outside with the coldest slots, and keeps the pairs that gain enough."""
        slots, experts = self._slots[size], self._experts[size]
        slots, experts = slots[(slots < self.num_open) & ~self._is_refilling[slots]], experts[~self._is_owner[experts]]
        most = min(most, len(slots), len(experts))
        if most <= 0:
            return []
        slots, experts = slots[_least(scores[self.owners[slots]], most)], experts[_least(-scores[experts], most)]
        gains = scores[experts] - scores[self.owners[slots]]
        pays = gains > self.margin
        offers = zip(gains[pays].tolist(), slots[pays].tolist(), experts[pays].tolist(), strict=True)
        return [_Offer(gain, size, slot, expert) for gain, slot, expert in offers]


def _least(values: NDArray[np.float32], count: int) -> Integers:
    """The indices of the smallest values, smallest first."""
    some = np.argpartition(values, count - 1)[:count]
    return some[np.argsort(values[some], kind="stable")]
