"""Gives each of a server's models CPUs of its own, so that no model's threads spin on a core that another needs."""

import contextlib
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from ktcore import hardware, topology
from ktcore.errors import UserError
from ktcore.settings import Settings

logger = logging.getLogger(__name__)

CARDS_VARIABLE = "CUDA_VISIBLE_DEVICES"


def share_cores(models: Sequence[Settings], parts: Sequence[int] | None = None) -> list[Settings]:
    """Fills in `cpus`. Models with the same --cpus divide those, and models with none divide the rest.

    Those with no --cpu-infer divide in the ratio of their `parts`, or else equally.
    """
    if len(models) <= 1:
        return list(models)
    allowed = frozenset(os.sched_getaffinity(0))
    chosen = [_cpus_of(settings) for settings in models]
    pools = [cpus or allowed.difference(*chosen) or allowed for cpus in chosen]
    if sum(map(len, set(pools))) > len(frozenset().union(*pools)):
        logger.warning("--cpus leaves some CPUs to several models, which will slow each other down")
    shared: dict[int, Settings] = {}
    for pool in dict.fromkeys(pools):
        members = [index for index, each in enumerate(pools) if each == pool]
        capacity = max(1, hardware.allowed_cpus() * len(pool) // len(allowed))  # this pool's part of a cgroup's quota
        ratio = [parts[index] if parts else 1 for index in members]
        divided = _divide([models[index] for index in members], ratio, pool, capacity)
        shared |= dict(zip(members, divided, strict=True))
    return [shared[index] for index in range(len(models))]


def confine(settings: Settings) -> None:
    """Keeps this process, for good, to the model's CPUs and cards."""
    if cpus := _cpus_of(settings):
        for thread in Path("/proc/self/task").iterdir():  # libraries start some as they are imported
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread.name), cpus)
    if settings.visible_devices is not None:
        os.environ[CARDS_VARIABLE] = settings.visible_devices


@contextlib.contextmanager
def confined(settings: Settings) -> Iterator[None]:
    """Within the block, the calling thread sees the machine as the model's daemons will."""
    with contextlib.ExitStack() as stack:
        if cpus := _cpus_of(settings):
            stack.callback(os.sched_setaffinity, 0, os.sched_getaffinity(0))
            os.sched_setaffinity(0, cpus)
        if settings.visible_devices is not None:
            stack.callback(_set_cards, os.environ.get(CARDS_VARIABLE))
            _set_cards(settings.visible_devices)
        yield


def _set_cards(cards: str | None) -> None:
    if cards is None:
        del os.environ[CARDS_VARIABLE]
    else:
        os.environ[CARDS_VARIABLE] = cards


def _cpus_of(settings: Settings) -> frozenset[int]:
    """Empty if the settings name none."""
    allowed = frozenset(os.sched_getaffinity(0))
    cpus = allowed.intersection(topology.parse_list(settings.cpus or ""))
    if settings.cpus and not cpus:
        raise UserError(f"--cpus {settings.cpus} has none of this process's CPUs, which are {describe_cpus(allowed)}")
    return cpus


def describe_cpus(cpus: frozenset[int]) -> str:
    """In the kernel's notation, such as `0-3,8`."""
    firsts, lasts = (sorted(cpu for cpu in cpus if cpu + step not in cpus) for step in (-1, 1))
    return ",".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True))


def _divide(models: Sequence[Settings], parts: Sequence[int], pool: frozenset[int], capacity: int) -> list[Settings]:
    """Each model gets whole cores on every node, so it has as many workers as alone, and so the same logits."""
    nodes = topology.usable_nodes(set(pool))
    num_cores = sum(map(len, nodes))
    if num_cores < len(models):
        # A lone thread has no pool to spin for, and the kernel moves it to whichever core is idle.
        logger.warning("%d models share %d cores, so each gets one thread", len(models), num_cores)
        return [each.model_copy(update={"cpus": describe_cpus(pool), "cpu_infer": 1}) for each in models]
    if min(map(len, nodes)) < len(models):
        nodes = [[core for node in nodes for core in node]]
    threads = _count_threads([each.cpu_infer for each in models], parts, min(num_cores, capacity), capacity)
    shares: list[set[int]] = [set() for _ in models]
    for node in nodes:
        cores = iter(node)
        for share, count in zip(shares, _apportion(len(node), threads), strict=True):
            share.update(cpu for _ in range(count) for cpu in next(cores))
    divided = []
    for settings, cpus, count in zip(models, shares, threads, strict=True):
        update: dict[str, object] = {"cpus": describe_cpus(frozenset(cpus))}
        if settings.cpu_infer or capacity < num_cores:  # otherwise the default follows from the CPUs
            for_workers = min(len(nodes), settings.cpu_infer or capacity)
            update["cpu_infer"] = min(max(count, for_workers), len(cpus))
        divided.append(settings.model_copy(update=update))
    return divided


def _count_threads(asked: Sequence[int | None], parts: Sequence[int], num_cores: int, capacity: int) -> list[int]:
    """A --cpu-infer comes first, and the other models divide the cores that are left."""
    open_parts = [part for part, count in zip(parts, asked, strict=True) if count is None]
    rest = iter(_apportion(num_cores - sum(filter(None, asked)), open_parts))
    threads = [count or next(rest) for count in asked]
    if sum(threads) <= capacity:
        return threads
    fewer = _apportion(capacity, threads)
    if any(count and count > granted for count, granted in zip(asked, fewer, strict=True)):
        counts = ", ".join(map(str, fewer))
        logger.warning(
            "--cpu-infer asks for more than the %d CPUs that the models share; they get %s", capacity, counts
        )
    return fewer


def _apportion(total: int, weights: Sequence[int]) -> list[int]:
    """In proportion to the weights, and at least one each, even if that makes more than `total`."""
    counts = [1] * len(weights)
    for _ in range(total - len(weights) if weights else 0):
        counts[max(range(len(weights)), key=lambda index: weights[index] / counts[index])] += 1
    return counts
