"""How much of this machine the process may use. In a container that is less than the machine has."""

import importlib.util
import math
import os
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from ktcore.errors import UserError

_ROOT = Path("/")  # tests point this at a copy of /proc and /sys
_NVIDIA_SMI_TIMEOUT_SECONDS = 20
_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([KMGT])(?:i?B)?|B)", re.IGNORECASE)


def usable_cores() -> int:
    """Physical cores. A second thread on a core adds no memory bandwidth, so this is the best thread count."""
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = {read_system_file(topology.format(cpu)) or str(cpu) for cpu in os.sched_getaffinity(0)}
    return min(len(cores), allowed_cpus())


def allowed_cpus() -> int:
    """Logical CPUs. A fractional quota rounds down, because one throttled thread stalls all the others."""
    quotas = (max(1, math.floor(quota)) for quota in _cpu_quotas())
    return min([len(os.sched_getaffinity(0)), *quotas])


def available_memory() -> int:
    """Bytes that can be allocated without swapping. Page cache counts as free, since the kernel gives it up."""
    return min([_read_counters(_ROOT / "proc/meminfo")["MemAvailable:"] * 1024, *_memory_headrooms()])


def total_memory() -> int:
    """Bytes of RAM, or the cgroup's limit. Unlike the free memory, every daemon reads the same figure."""
    limits = (_read(group / "memory.max") or _read(group / "memory.limit_in_bytes") for group in _cgroups("memory"))
    installed = _read_counters(_ROOT / "proc/meminfo")["MemTotal:"] * 1024
    return min([installed, *(int(limit) for limit in limits if limit.isdigit())])


def own_memory() -> int:
    """Bytes that this process has taken out of `available_memory`. Files that it has mapped are not among them."""
    sizes = re.findall(r"^RssAnon:\s*(\d+) kB", read_system_file("proc/self/status"), re.MULTILINE)
    return sum(map(int, sizes)) * 1024


def gpu_memory(kind: Literal["free", "total"] = "free") -> list[int]:
    """Bytes on each NVIDIA card, in the order of CUDA_VISIBLE_DEVICES if that is set."""
    return [nbytes for _, nbytes in visible_gpus(kind)]


def visible_gpus(kind: Literal["free", "total"]) -> list[tuple[str, int]]:
    """As `gpu_memory`, with the number that nvidia-smi gives each card."""
    cards = _query_cards(kind)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return [(index, free) for index, _, free in cards]
    chosen = []
    for entry in map(str.strip, visible.split(",")):
        by_uuid = entry.startswith("GPU-")
        matches = [(i, free) for i, uuid, free in cards if (uuid.startswith(entry) if by_uuid else i == entry)]
        if len(matches) != 1:
            break  # CUDA ignores everything from the first entry that names no card
        chosen += matches
    return chosen


def has_cuda_torch() -> bool:
    """Importing torch to ask it would take seconds."""
    torch = importlib.util.find_spec("torch")
    build = _read(Path(torch.origin).with_name("version.py")) if torch and torch.origin else ""
    return bool(re.search(r"^cuda\b.*= *['\"]\d", build, re.MULTILINE))


def missing_cuda_software() -> str | None:
    """What keeps this installation's engine from using a card."""
    if not has_cuda_torch():
        return "the installed torch was built without CUDA; install a CUDA build of it"
    if not (importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings")):
        return "cuda-bindings is not installed; install ktserve[cuda]"
    return None


def parse_size(text: str) -> int:
    """Units are powers of 1024 however they are spelt, as on the box of a 24 GB card."""
    size = _SIZE.fullmatch(text.strip())
    if size is None:
        raise UserError(f"{text!r} is not a size with a unit, such as 24GB or 512MB")
    return int(float(size[1]) * 1024 ** "BKMGT".index((size[2] or "B").upper()))


def read_system_file(path: str | Path) -> str:
    """A file of /proc or /sys, named from the root. Empty if this kernel or container lacks it."""
    return _read(_ROOT / path)


def _query_cards(kind: str) -> list[tuple[str, str, int]]:
    command = ["nvidia-smi", f"--query-gpu=index,uuid,memory.{kind}", "--format=csv,noheader,nounits"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=_NVIDIA_SMI_TIMEOUT_SECONDS)
    except (OSError, subprocess.SubprocessError):
        return []
    # A card that cannot report its memory says "[N/A]". It keeps its place, so that later cards keep their numbers.
    rows = re.findall(r"^(\d+), (\S+), (\d*)", done.stdout, re.MULTILINE)
    return [(index, uuid, int(mebibytes or 0) << 20) for index, uuid, mebibytes in rows]


def _cpu_quotas() -> Iterator[float]:
    for group in _cgroups("cpu"):
        version_1 = [_read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")]
        quota, period = _read(group / "cpu.max").split() or version_1
        if quota.isdigit():  # no quota is "max" or "-1"
            yield int(quota) / int(period)


def _memory_headrooms() -> Iterator[int]:
    for group in _cgroups("memory"):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        usage = _read(group / "memory.current") or _read(group / "memory.usage_in_bytes")
        if limit.isdigit() and usage.isdigit():
            counters = _read_counters(group / "memory.stat")
            # Version 1 counts a group's descendants only under "total_".
            cache = sum(counters.get(f"total_{key}", counters.get(key, 0)) for key in ("active_file", "inactive_file"))
            yield max(0, int(limit) - int(usage) + cache)


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors, whose limits all apply, under both versions.

    A container may see its own group at the mount point, under a path that does not exist there.
    Walking up reaches it.
    """
    for line in _read(_ROOT / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = _ROOT / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (mount / ancestor for ancestor in (group, *group.parents))


def _read_counters(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, _read(path).splitlines())}


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
