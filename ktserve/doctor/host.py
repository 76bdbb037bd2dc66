"""What the doctor finds out about the machine, cards aside. It names no host, user or path."""

import contextlib
import mmap
import os
import platform
import re
import resource
import shutil
from importlib import metadata

import cpp_ext
from ktcore import hardware, topology
from ktcore.hardware import read_system_file
from ktcore.settings import Settings
from ktcore.sizes import describe_size
from ktserve.bench.bandwidth import machine_bandwidth
from ktserve.doctor.findings import Finding, Findings, gigabytes_per_second

_PACKAGES = "ktserve", "torch", "triton", "flashinfer-python", "cuda-bindings", "numpy", "gguf", "transformers"
_FEATURES = re.compile(r"avx.*|amx.*|fma|f16c|asimd.*|i8mm|bf16|sve.*")
_TRIAL_BYTES = 32 << 20


def software() -> Findings:
    libc = " ".join(platform.libc_ver())
    yield Finding("system", f"{platform.system()} {platform.release()} {platform.machine()}, {libc}")
    yield Finding("Python", platform.python_version())
    for package in _PACKAGES:
        try:
            yield Finding(package, metadata.version(package))
        except metadata.PackageNotFoundError:
            yield Finding(package, "not installed")


def processor() -> Findings:
    facts = _facts("proc/cpuinfo")
    yield Finding("model", facts.get("model name") or f"{platform.machine()}, part {facts.get('CPU part', 'unknown')}")
    yield Finding("usable", f"{hardware.usable_cores()} cores, {hardware.allowed_cpus()} threads")
    features = (facts.get("flags") or facts.get("Features", "")).split()
    yield Finding("features", " ".join(filter(_FEATURES.fullmatch, features)) or "none that the kernels use")


def native_kernels() -> Findings:
    *vectorised, portable = cpp_ext.instruction_sets()
    for name in vectorised:
        if kernel := cpp_ext.find_disagreement(name):
            yield Finding(name, f"{kernel} disagrees with the portable kernel, so this set is not used", "FAIL")
        else:
            yield Finding(name, "its kernels agree with the portable ones")
    if not vectorised:
        yield Finding(portable, "this CPU has none of the instruction sets that there are kernels for", "slow")


def memory() -> Findings:
    total = _kilobytes(_facts("proc/meminfo"), "MemTotal")
    yield Finding("RAM", f"{describe_size(hardware.available_memory())} available to us, of {describe_size(total)}")


def numa() -> Findings:
    nodes = topology.usable_nodes()
    yield Finding("NUMA nodes", f"{len(nodes)}, with {' + '.join(str(len(node)) for node in nodes)} cores")
    if len(nodes) > 1 and read_system_file("proc/sys/kernel/numa_balancing") not in ("", "0"):
        yield Finding(
            "NUMA balancing", "on, so the kernel keeps unmapping the weights; sysctl kernel.numa_balancing=0", "slow"
        )


def huge_pages() -> Findings:
    """The setting alone does not tell: fragmented memory has no huge pages to give."""
    mode = re.search(r"\[(\w+)\]", read_system_file("sys/kernel/mm/transparent_hugepage/enabled"))
    if mode is None or mode[1] == "never":
        remedy = "write madvise to /sys/kernel/mm/transparent_hugepage/enabled" if mode else "this kernel has none"
        yield Finding("huge pages", f"off; {remedy}", "slow")
        return
    before = _huge_bytes()
    with mmap.mmap(-1, _TRIAL_BYTES, mmap.MAP_PRIVATE) as trial:
        trial.madvise(mmap.MADV_HUGEPAGE)
        trial[:: mmap.PAGESIZE] = bytes(_TRIAL_BYTES // mmap.PAGESIZE)
        share = min(1.0, (_huge_bytes() - before) / _TRIAL_BYTES)
    yield Finding("huge pages", f"{mode[1]}; {share:.0%} of a trial allocation got them", "slow" if share < 0.5 else "")


def shared_memory() -> Findings:
    """The workers' channel is a memfd, which counts as RAM and takes none of /dev/shm."""
    with os.fdopen(os.memfd_create("ktserve-doctor")) as file:
        os.posix_fallocate(file.fileno(), 0, _TRIAL_BYTES)
    yield Finding("shared memory", f"a memfd of {describe_size(_TRIAL_BYTES)} works; only the RAM limits it")
    with contextlib.suppress(OSError):
        yield Finding("/dev/shm", f"{describe_size(shutil.disk_usage('/dev/shm').free)} free, and not needed")
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    yield Finding("locked memory", "unlimited" if limit == resource.RLIM_INFINITY else f"up to {describe_size(limit)}")


def bandwidth(settings: Settings) -> Findings:
    """Decoding reads each active weight once, so this over a token's bytes is the most that the CPU can do."""
    threads, nodes = (
        min(settings.cpu_infer or hardware.usable_cores(), hardware.allowed_cpus()),
        topology.usable_nodes(),
    )
    yield Finding("bandwidth", _read_rate(settings, threads))
    allowed = os.sched_getaffinity(0)
    for index, node in enumerate(nodes if len(nodes) > 1 else []):
        os.sched_setaffinity(0, [core[0] for core in node])  # new threads inherit it, and take this node's memory
        try:
            rate = _read_rate(settings, min(threads, len(node)))
        finally:
            os.sched_setaffinity(0, allowed)
        yield Finding(f"node {index} alone", rate)


def _read_rate(settings: Settings, threads: int) -> str:
    rate = machine_bandwidth(settings.model_copy(update={"cpu_infer": threads}))
    return f"{gigabytes_per_second(rate)} read, with --cpu-infer {threads}"


def _huge_bytes() -> int:
    return _kilobytes(_facts("proc/self/smaps_rollup"), "AnonHugePages")


def _kilobytes(facts: dict[str, str], name: str) -> int:
    return int(facts.get(name, "0").split()[0]) << 10


def _facts(path: str) -> dict[str, str]:
    lines = (line.partition(":") for line in read_system_file(path).splitlines())
    return {name.strip(): value.strip() for name, _, value in lines}
