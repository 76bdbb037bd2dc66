"""Starts the engine's thread pool, on the CPUs that it shares with the expert workers."""

import itertools
import logging

import cpp_ext
from engine.experts.client import ExpertWorkers
from engine.placement import numa
from ktcore import hardware, topology

logger = logging.getLogger(__name__)


def start_device(threads: int, instruction_set: str, workers: ExpertWorkers | None) -> tuple[cpp_ext.Device, list[int]]:
    """The list has a CPU for each thread, or none if they are not pinned.

    The caller is the first thread. It is left free, since the threads that it starts for grammars and the cache tiers
    would inherit its one CPU. It should run each step within `numa.running_on(cpus[:1])`.
    """
    shares = topology.pinned_cpus(len(workers.sockets) if workers else 0, threads)
    cpus = list(itertools.chain(*shares))[:threads]
    numa.interleave_memory(cpus)
    device = cpp_ext.Device(threads, instruction_set)
    if cpus:
        with numa.running_on(cpus[:1]):
            device.pin(cpus)
        logger.info("the engine is pinned to CPUs %s", ",".join(map(str, sorted(cpus))))
    # With a CPU for every thread of both sides, spinning is quicker, and the shared expert overlaps with the others.
    if workers and (cpus or 2 * threads > hardware.allowed_cpus()):
        workers.channel.take_turns()
    return device, cpus
