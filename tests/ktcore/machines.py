"""Machines as /sys describes them. They are written out from each vendor's CPU numbering, not captured."""

import os
from dataclasses import dataclass, replace

from ktcore import hardware


@dataclass(frozen=True)
class Machine:
    cores: int  # a core's second thread is numbered this much higher
    cpulists: list[str]  # by node
    distances: list[str]
    has_memory: str
    cores_per_cache: int | None = None  # by default a node has one last-level cache
    siblings_adjacent: bool = False  # instead, CPUs 2n and 2n + 1 share a core

    def siblings(self, cpu):
        if self.siblings_adjacent:
            return f"{cpu & ~1}-{cpu | 1}"
        return f"{cpu % self.cores},{cpu % self.cores + self.cores}"

    def cache_sharers(self, cpu):
        first = cpu % self.cores // self.cores_per_cache * self.cores_per_cache
        return ",".join(f"{start}-{start + self.cores_per_cache - 1}" for start in (first, first + self.cores))


def every_other(first):
    return ",".join(map(str, range(first, 32, 2)))


ONE_SOCKET = Machine(8, ["0-15"], ["10"], "0")
XEON = Machine(16, ["0-7,16-23", "8-15,24-31"], ["10 21", "21 10"], "0-1")
XEON_ALTERNATING = replace(XEON, cpulists=[every_other(0), every_other(1)])
XEON_CXL = Machine(16, [*XEON.cpulists, ""], ["10 21 14", "21 10 24", "14 24 10"], "0-2")
EPYC = Machine(32, ["0-15,32-47", "16-31,48-63"], ["10 32", "32 10"], "0-1", cores_per_cache=4)
EPYC_NPS2 = Machine(
    32,
    ["0-15", "16-31", "32-47", "48-63"],
    ["10 12 32 32", "12 10 32 32", "32 32 10 12", "32 32 12 10"],
    "0-3",
    siblings_adjacent=True,
)
THREADRIPPER = Machine(  # two of its four dies have no memory
    16,
    ["0-3,16-19", "8-11,24-27", "4-7,20-23", "12-15,28-31"],
    ["10 16 16 16", "16 10 16 16", "16 16 10 16", "16 16 16 10"],
    "0,2",
)


def node_meminfo(node, free, cached):
    sizes = {"MemTotal": 32 << 30, "MemFree": free, "Active(file)": cached // 2, "Inactive(file)": cached // 2}
    return "\n".join(f"Node {node} {name}: {size >> 10:15} kB" for name, size in sizes.items())


def install(machine, root, monkeypatch, affinity=None, memory_nodes=None, quota=None):
    """Has ktcore see `machine`, with 64 GiB free."""
    files = {
        "proc/meminfo": f"MemAvailable: {64 << 20} kB",
        "proc/self/cgroup": "0::/",
        "proc/self/status": f"Name:\tpython\nMems_allowed_list:\t{memory_nodes or machine.has_memory}",
        "sys/fs/cgroup/cpu.max": f"{int(quota * 1000) if quota else 'max'} 1000",
        "sys/devices/system/node/online": f"0-{len(machine.cpulists) - 1}",
        "sys/devices/system/node/has_memory": machine.has_memory,
    }
    for node, (cpus, distances) in enumerate(zip(machine.cpulists, machine.distances, strict=True)):
        files[f"sys/devices/system/node/node{node}/cpulist"] = cpus
        files[f"sys/devices/system/node/node{node}/distance"] = distances
        files[f"sys/devices/system/node/node{node}/meminfo"] = node_meminfo(node, free=8 << 30, cached=24 << 30)
    for cpu in range(2 * machine.cores):
        files[f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"] = machine.siblings(cpu)
        if machine.cores_per_cache:
            files[f"sys/devices/system/cpu/cpu{cpu}/cache/index3/shared_cpu_list"] = machine.cache_sharers(cpu)
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}\n")
    monkeypatch.setattr(hardware, "_ROOT", root)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(affinity or range(2 * machine.cores)))
