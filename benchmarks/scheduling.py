"""The policy's time for a step of 64 decoding requests: alone, with a million tokens cached, and with 4,096 waiting.

python -m benchmarks.scheduling
"""

import statistics
import time
from collections import deque

from ktcore.messages import CacheGroup, ChunkResult, EngineReady, Fetched, Sampling, Step, StepResult, Submit
from scheduler.policy import Scheduler
from scheduler.request import Request

_REQUESTS, _PROMPT_TOKENS, _STEPS, _ROUNDS = 64, 500, 160, 9
_ENGINE = EngineReady(
    80_000, 16, 2**17, 2**20, 2048, _REQUESTS, max_draft=15, has_tiers=True, groups=[CacheGroup("paged", 80_000, 16)]
)


class _Loop:
    """A scheduler whose engine answers at once."""

    def __init__(self, num_cached_tokens: int = 0, num_waiting: int = 0) -> None:
        self._scheduler = Scheduler(_ENGINE, stream_gap_seconds=0.5)
        self._in_flight: deque[Step] = deque()
        self._lacking: dict[str, int] = {}  # prompt tokens that are not computed yet
        for _ in range(num_cached_tokens // 20_000):
            self._submit(20_000, 1)
        while self._scheduler.num_running + self._scheduler.num_waiting:
            self.step()
        for _ in range(_REQUESTS):
            self._submit(_PROMPT_TOKENS, 10_000)
        while any(self._lacking.values()):
            self.step()
        for _ in range(num_waiting):
            self._submit(_PROMPT_TOKENS, 10_000)

    def _submit(self, length: int, max_tokens: int) -> None:
        name = len(self._lacking)
        self._lacking[str(name)] = length
        self._scheduler.submit(Request(Submit(str(name), [name] * length, Sampling(), max_tokens, [])))

    def step(self) -> tuple[float, float]:
        """The seconds to form a step, and to take in a result."""
        started = time.perf_counter()
        self._in_flight += iter(self._scheduler.next_step, None)
        forming = time.perf_counter() - started
        step, results = self._in_flight.popleft(), []
        for chunk in step.chunks:
            lacking = self._lacking[chunk.request_id] = max(self._lacking[chunk.request_id] - chunk.count, 0)
            results.append(ChunkResult(chunk.request_id, [] if lacking else [7], num_unused=chunk.num_lookahead_slots))
        started = time.perf_counter()
        self._scheduler.complete(StepResult(step.step_id, results, 1e-4))
        completing = time.perf_counter() - started
        for _ in step.fetches:
            self._scheduler.complete_fetch(Fetched(0, 0))
        return forming, completing


def main() -> None:
    loops = {"alone": _Loop(), "a million tokens cached": _Loop(1_000_000), "4,096 waiting": _Loop(num_waiting=4096)}
    means: dict[str, list[list[float]]] = {name: [] for name in loops}
    for _ in range(_ROUNDS):
        for name, loop in loops.items():
            steps = [loop.step() for _ in range(_STEPS)]
            means[name].append([statistics.fmean(part) for part in zip(*steps, strict=True)])
    for name, rounds in means.items():
        forming, completing = (1e6 * statistics.median(part) for part in zip(*rounds, strict=True))
        print(f"{name}: {forming:.0f} µs to form a step, {completing:.0f} µs to take in its result")


if __name__ == "__main__":
    main()
