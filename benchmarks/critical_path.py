"""How long traced loops would take on many threads: the thread pool's work stealing, played with the tasks' times."""

import heapq
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

import cpp_ext


@dataclass(frozen=True)
class Loop:
    serial_seconds: float  # since the loop before
    ranges: Sequence[Sequence[float]]  # each task's seconds. A step's last entry has none, and is no barrier

    @property
    def work_seconds(self) -> float:
        return sum(map(sum, self.ranges))


@dataclass(frozen=True)
class Latencies:
    barrier: float  # seconds to start a loop and to learn that it is over
    steal: float  # seconds to claim tasks from another thread's share


def best_of(traces: Sequence[Sequence[cpp_ext.TracedLoop]]) -> list[Loop]:
    """The least time of every task and every serial part over repeats of one step, which leaves out interruptions."""
    return [
        Loop(
            min(repeat.serial_seconds for repeat in repeats),
            [np.min(times, 0).tolist() for times in zip(*(repeat.task_seconds for repeat in repeats), strict=True)],
        )
        for repeats in zip(*traces, strict=True)
    ]


def count_barriers(loops: Sequence[Loop]) -> int:
    return sum(bool(loop.ranges) for loop in loops)


def step_seconds(loops: Sequence[Loop], threads: int, latencies: Latencies) -> float:
    spans = sum(loop.serial_seconds + makespan(loop, threads, latencies.steal) for loop in loops)
    return spans + count_barriers(loops) * latencies.barrier


def makespan(loop: Loop, threads: int, steal_seconds: float) -> float:
    """As in thread_pool.cpp, a thread claims a quarter of what is left of its own share, and then of the next ones."""
    shares = [deque(_share(loop, thread, threads)) for thread in range(threads)]
    free = [(0.0, 0, thread) for thread in range(threads)]  # since when, how many shares it has emptied, and who
    unclaimed, end = sum(map(len, shares)), 0.0
    while unclaimed:
        now, offset, thread = heapq.heappop(free)
        if not (share := shares[(thread + offset) % threads]):
            heapq.heappush(free, (now, offset + 1, thread))
            continue
        count, take = -(-len(share) // 4), share.pop if offset else share.popleft
        now += sum(take() for _ in range(count)) + (steal_seconds if offset else 0)
        unclaimed, end = unclaimed - count, max(end, now)
        heapq.heappush(free, (now, offset, thread))
    return end


def _share(loop: Loop, thread: int, threads: int) -> list[float]:
    def part(tasks: Sequence[float]) -> Sequence[float]:
        return tasks[-(-len(tasks) * thread // threads) : -(-len(tasks) * (thread + 1) // threads)]

    return [seconds for tasks in loop.ranges for seconds in part(tasks)]
