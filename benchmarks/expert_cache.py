"""Hit rates of expert caches on a real model's routing, and what they copy. It needs no card.

python -m benchmarks.expert_cache [MODEL] [--routing FILE.npy] [--choices 8 1]

Six conversations change subject six times each, between code and prose. A turn is a prompt, which is one step, and a
reply, which is a step for each token. Only replies are scored. The first two conversations give the routing counts, the
third was used to set the policy's constants, and the last three are scored.

The CPU computes a miss. A cache learns of a step while the next runs, and a slot that it then refills is useless for
two more steps. The net rate charges each copy as three misses. The optimum knows the future, has no budget or
delay, and may bypass the cache. No cache that admits experts as they are used can hit more often. It ignores what
copies cost, so its net rate is no bound.
"""

import argparse
import itertools
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.recorded_routing import PROMPT_TOKENS, Routing, record
from engine.placement.cache_policy import COPY_COST, CachePolicy, Integers

_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
_EXPERT_BYTES = 3 * 1024 * 512 * 9 // 16  # that model's, in Q4_K
_SHARES = (0.1, 0.25, 0.5)
_COUNTED, _SCORED = slice(0, 2), slice(3, None)
_REFILL_STEPS = 2  # the workers fill the ring during one, and the card copies from it during the next


class Step(NamedTuple):
    counts: Integers  # [layer, expert]
    is_scored: bool


class Score(NamedTuple):
    hits: int
    copies: int


class LeastRecentlyUsed(CachePolicy):
    """Every miss displaces the expert that has gone unused longest, within the same budget for copies."""

    margin = 0.0

    def __init__(self, slot_sizes: list[int], expert_sizes: Integers, counts: Integers) -> None:
        super().__init__(slot_sizes, expert_sizes, counts)
        self._last_used = np.append(counts.ravel() / (counts.max() + 1) - 1, -np.inf)  # at first, in the counts' order
        self._steps = itertools.count()

    def observe(self, counts: Integers) -> None:
        used = np.flatnonzero(counts)
        self._last_used[used] = next(self._steps) + counts.ravel()[used] / (counts.max() + 1)

    def scores(self) -> np.ndarray:
        return self._last_used


def steps_of(routing: Routing, experts: int) -> Iterator[Step]:
    for turn in routing.reshape(-1, *routing.shape[2:]):
        counts = (turn[..., None] == np.arange(experts)).sum(2)
        yield Step(counts[:PROMPT_TOKENS].sum(0), False)
        yield from (Step(token, True) for token in counts[PROMPT_TOKENS:])


def replay(policy: CachePolicy, steps: list[Step], *, is_fixed: bool = False) -> Score:
    """Calls the policy in the order that the cuda backend does."""
    policy.fill()
    hits = copies = 0
    in_flight: deque[list[int]] = deque([] for _ in range(_REFILL_STEPS))
    for number, step in enumerate(steps):
        if step.is_scored:
            hits += int(step.counts.ravel()[policy.owners[policy.ready_slots]].sum())
        if number and not is_fixed:
            policy.observe(steps[number - 1].counts)
            policy.finish(in_flight.popleft())
            in_flight.append(policy.choose())
            copies += len(in_flight[-1])
    return Score(hits, copies)


def optimum(steps: list[Step], slots: int) -> Score:
    """Belady's rule with bypass: after a step, keep those of the held and the used experts that are needed soonest.

    It starts with the set of its choice.
    """
    used = np.array([step.counts.ravel() > 0 for step in steps])
    wanted = used & np.array([[step.is_scored] for step in steps])
    numbers = np.where(wanted, np.arange(len(steps))[:, None], len(steps))
    next_use = np.minimum.accumulate(numbers[::-1])[::-1]  # at or after each step
    held = np.argsort(next_use[0], kind="stable")[:slots]
    hits, copies = int(wanted[0, held].sum()), 0
    for number in range(1, len(steps)):
        newcomers = np.setdiff1d(np.flatnonzero(used[number - 1]), held, assume_unique=True)
        candidates = np.concatenate([held, newcomers])
        kept = np.argsort(next_use[number, candidates], kind="stable")[:slots]
        held, copies = candidates[kept], copies + int((kept >= slots).sum())
        hits += int(wanted[number, held].sum())
    return Score(hits, copies)


def compare(routing: Routing, experts: int, share: float) -> dict[str, Score]:
    counts = sum(step.counts for step in steps_of(routing[_COUNTED], experts))
    assert isinstance(counts, np.ndarray)
    steps, slots = list(steps_of(routing[_SCORED], experts)), round(share * counts.size)
    sizes = [_EXPERT_BYTES] * slots, np.full_like(counts, _EXPERT_BYTES)
    return {
        "fixed, first start": replay(CachePolicy(*sizes, 0 * counts), steps, is_fixed=True),
        "fixed, from counts": replay(CachePolicy(*sizes, counts), steps, is_fixed=True),
        "LRU": replay(LeastRecentlyUsed(*sizes, counts), steps),
        "adaptive, first start": replay(CachePolicy(*sizes, 0 * counts), steps),
        "adaptive, from counts": replay(CachePolicy(*sizes, counts), steps),
        "offline optimum": optimum(steps, slots),
    }


def report(routing: Routing, experts: int) -> None:
    replies = routing[_SCORED, :, PROMPT_TOKENS:]
    tokens, columns = replies[..., 0, 0].size, [compare(routing, experts, share) for share in _SHARES]
    print(f"\n{routing.shape[-1]} of {experts} experts for each of {tokens} tokens: hits, net hits, MB copied a token")
    print(" " * 22 + "".join(f"{share:>19.0%} held" for share in _SHARES))
    for name in columns[0]:
        cells = (
            f"{hits / replies.size:9.1%}{(hits - COPY_COST * copies) / replies.size:8.1%}"
            f"{copies * _EXPERT_BYTES / 1e6 / tokens:7.2f}"
            for hits, copies in (column[name] for column in columns)
        )
        print(f"{name:22}{''.join(cells)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default=_MODEL, help="bytes are always for the default's experts in Q4_K")
    parser.add_argument("--routing", type=Path, help="keeps the recording there, and reads it if it exists")
    parser.add_argument(
        "--choices", type=int, nargs="+", default=[8, 1], help="counts only a token's best few, as in a sparser model"
    )
    options = parser.parse_args()
    if min(options.choices) < 1:
        parser.error("--choices must be at least 1")
    if Path(options.model).is_file():
        parser.error("transformers records the routing, so the model must be a safetensors folder or a hub name")
    if options.routing and options.routing.exists():
        routing = np.load(options.routing)
    else:
        routing = record(options.model)
        if options.routing:
            with options.routing.open("wb") as file:
                np.save(file, routing)
    for choices in options.choices:
        report(routing[..., :choices], int(routing.max()) + 1)


if __name__ == "__main__":
    main()
