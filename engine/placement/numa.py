"""Keeps a thread pool on its CPUs, and the weights that each thread reads on that thread's NUMA node."""

import contextlib
import logging
import os
from collections.abc import Iterator, Sequence

import cpp_ext
from ktcore import topology
from ktcore.sizes import describe_size

logger = logging.getLogger(__name__)

_SHARE_KEPT_FREE = 1 / 32  # of a node, which is above the kernel's own watermarks
_BYTES_BETWEEN_CHECKS = 1 << 30  # more than all the daemons on a node load in one batch each


class WeightBinding:
    """Binds the weights that a device allocates from now on. Call `check_room` as they are written.

    First touch is not enough: when the page cache fills a node, Linux takes pages from another rather than evict any.
    A binding makes it evict, but gets the process killed once nothing is left. So it is relaxed just before that.
    """

    def __init__(self, device: cpp_ext.Device, cpus: Sequence[int]) -> None:
        """`cpus` has one for each of the device's threads, or none if they are not pinned."""
        self._device = device
        self._bound: list[int] = []
        if not cpus or not topology.has_several_nodes():
            return
        nodes = topology.nodes_of(cpus)
        try:
            device.bind_weights(nodes)
        except RuntimeError as error:
            _warn_of_refusal("the weights are not bound to NUMA nodes", error)
            return
        self._bound = sorted(set(nodes))
        logger.info("the weights are bound to NUMA nodes %s", ",".join(map(str, self._bound)))
        self.check_room()

    def check_room(self) -> None:
        for node in list(self._bound):
            available, total = topology.node_memory(node)
            if available < _BYTES_BETWEEN_CHECKS + total * _SHARE_KEPT_FREE:
                self._device.relax_binding(node)
                self._bound.remove(node)
                logger.warning(
                    "NUMA node %d has only %s left, so weights may spill to other nodes, where they are slower to read",
                    node,
                    describe_size(available),
                )


def interleave_memory(cpus: Sequence[int]) -> None:
    """Spreads what any thread may read, such as the KV pool. Call it before starting the threads, which inherit it."""
    if len(nodes := sorted(set(topology.nodes_of(cpus)))) > 1:
        try:
            cpp_ext.interleave_memory(nodes)
        except RuntimeError as error:
            _warn_of_refusal("the KV pool is not spread over the NUMA nodes", error)


@contextlib.contextmanager
def running_on(cpus: Sequence[int]) -> Iterator[None]:
    """Keeps the calling thread on these CPUs, if any, for a while. Threads that it starts later may run anywhere."""
    if not cpus:
        yield
        return
    allowed = os.sched_getaffinity(0)
    with contextlib.suppress(OSError):  # a cpuset may shrink under a running server
        os.sched_setaffinity(0, cpus)
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def _warn_of_refusal(consequence: str, error: RuntimeError) -> None:
    logger.warning("%s, which may be slower (%s); a container needs the SYS_NICE capability", consequence, error)
