"""The NUMA nodes that this process may use, and which of their CPUs the engine and each expert worker get."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain, zip_longest
from pathlib import Path
from typing import TypeVar

from ktcore.hardware import read_system_file

Core = tuple[int, ...]  # the allowed CPUs of one physical core
Node = list[Core]  # in the order in which to use them

_NODES = Path("sys/devices/system/node")
_CPUS = Path("sys/devices/system/cpu")
_Item = TypeVar("_Item")


def usable_nodes(allowed: set[int] | None = None) -> list[Node]:
    """The nodes with both CPUs and memory for us. CPUs with no memory of their own join the nearest that has some."""
    return [_cores_of(cpus) for cpus in _cpus_by_node(allowed or os.sched_getaffinity(0)).values()]


def has_several_nodes() -> bool:
    """Whether a page could come from more than one node, even if all our CPUs are on one."""
    return len(_nodes_with_memory(_online_nodes())) > 1


def nodes_of(cpus: Sequence[int]) -> list[int]:
    """The kernel's number for the node whose memory each of these CPUs uses, even if the caller is pinned elsewhere."""
    homes = {cpu: node for node, members in _cpus_by_node(set(cpus)).items() for cpu in members}
    return [homes.get(cpu, 0) for cpu in cpus]


def node_memory(node: int) -> tuple[int, int]:
    """Its available bytes, among which the page cache counts, and all its bytes."""
    lines = re.findall(r"(\S+): +(\d+) kB", read_system_file(_NODES / f"node{node}/meminfo"))
    sizes = defaultdict(int, {name: int(kilobytes) << 10 for name, kilobytes in lines})
    return sizes["MemFree"] + sizes["Active(file)"] + sizes["Inactive(file)"], sizes["MemTotal"]


def default_worker_count() -> int:
    """One per node. Slices are equal, so a node with under half of another's cores would hold the rest up."""
    sizes = [len(node) for node in usable_nodes()]
    return len(sizes) if len(sizes) > 1 and 2 * min(sizes) >= max(sizes) else 0


def assign_cpus(nodes: Sequence[Node], workers: int, threads: int) -> list[list[int]]:
    """For each worker, a CPU for each of its threads. Every core gets a thread before any gets a second."""
    shares = _share_cores(nodes, workers)
    cores = _interleave([(worker, core) for core in share] for worker, share in enumerate(shares))
    slots = _interleave([(worker, cpu) for cpu in core] for worker, core in cores)
    taken = slots[: max(threads, workers)]
    return [[cpu for owner, cpu in taken if owner == worker] for worker in range(workers)]


def pinned_cpus(workers: int, threads: int) -> list[list[int]]:
    """As `assign_cpus`, in the order of the nodes, or nothing if the threads are better left to the kernel.

    An engine on the CPU takes all the lists end to end, so that each CPU has one of its threads and one of a worker's.
    Servers that share a machine would pick the same CPUs. So we pin only for workers on several nodes, or with a thread
    for every core, when no core is left unused. On one node with no workers there is nothing to gain.
    """
    nodes = usable_nodes()
    fills_machine = sum(map(len, nodes)) <= threads <= len(os.sched_getaffinity(0))
    is_pinned = (workers or fills_machine) if len(nodes) > 1 else (workers and fills_machine)
    if not is_pinned:
        return []
    shares = assign_cpus(nodes, max(workers, 1), threads)
    return [[cpu for _, cpu in sorted(zip(nodes_of(cpus), cpus, strict=True))] for cpus in shares]


def _share_cores(nodes: Sequence[Node], workers: int) -> list[list[Core]]:
    """A worker has whole nodes, or part of one. Workers share a core only if their node has too few."""
    if workers <= len(nodes):
        return [_interleave(group) for group in _split(nodes, workers)]
    return [
        list(share) or [node[index % len(node)]]
        for node, tenants in zip(nodes, _split(range(workers), len(nodes)), strict=True)
        for index, share in enumerate(_split(node, len(tenants)))
    ]


def _cpus_by_node(allowed: set[int]) -> dict[int, set[int]]:
    online = _online_nodes()
    with_memory = _nodes_with_memory(online)
    cpus: defaultdict[int, set[int]] = defaultdict(set)
    for node in online if with_memory else ():
        ours = allowed.intersection(parse_list(read_system_file(_NODES / f"node{node}/cpulist")))
        cpus[node if node in with_memory else _nearest(node, with_memory, online)] |= ours
    return {node: cpus[node] for node in sorted(cpus) if cpus[node]} or {0: allowed}


def _online_nodes() -> list[int]:
    return parse_list(read_system_file(_NODES / "online"))


def _nodes_with_memory(online: list[int]) -> list[int]:
    status = dict(line.partition(":")[::2] for line in read_system_file("proc/self/status").splitlines())
    in_cpuset = parse_list(status.get("Mems_allowed_list", "")) or online
    populated = parse_list(read_system_file(_NODES / "has_memory")) or online
    return [node for node in online if node in in_cpuset and node in populated]


def _nearest(node: int, candidates: list[int], online: list[int]) -> int:
    distances = dict(zip(online, map(int, read_system_file(_NODES / f"node{node}/distance").split()), strict=False))
    return min(candidates, key=lambda other: (distances.get(other, 0), abs(other - node)))


def _cores_of(cpus: set[int]) -> Node:
    """They alternate between last-level caches, because one chiplet's link cannot carry a node's bandwidth."""
    by_cache: defaultdict[str, Node] = defaultdict(list)
    for cpu in sorted(cpus):
        siblings = parse_list(read_system_file(_CPUS / f"cpu{cpu}/topology/thread_siblings_list"))
        core = tuple(sorted(cpus.intersection([cpu, *siblings])))
        if cpu == core[0]:
            by_cache[read_system_file(_CPUS / f"cpu{cpu}/cache/index3/shared_cpu_list")].append(core)
    return _interleave(by_cache.values())


def parse_list(text: str) -> list[int]:
    """The kernel's notation for sets, such as `0-3,8`."""
    spans = (span.split("-") for span in text.strip().split(",") if span)
    return [number for span in spans for number in range(int(span[0]), int(span[-1]) + 1)]


def _split(items: Sequence[_Item], parts: int) -> list[Sequence[_Item]]:
    return [items[len(items) * part // parts : len(items) * (part + 1) // parts] for part in range(parts)]


def _interleave(groups: Iterable[Sequence[_Item]]) -> list[_Item]:
    return [item for item in chain.from_iterable(zip_longest(*groups)) if item is not None]
