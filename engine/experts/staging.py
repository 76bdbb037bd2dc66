"""A little shared memory that workers fill with experts, as the files have them, for a card to copy from.

Workers hold their own slices repacked, which a card cannot read. So they copy from the file mapping.
"""

import contextlib
import itertools
import math
import mmap
import os
import socket
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import msgpack
import numpy as np

import cpp_ext
from engine.model import Model
from engine.weights.formats import Bytes
from engine.weights.gated import GatedWeights

MOST_EXPERTS = 256  # in one request
_MAX_REQUEST_BYTES = 4096
_ALIGNMENT = 256


def stack_offsets(weights: GatedWeights, experts: int) -> list[int]:
    """Where the gate, up and down stacks of this many experts start in a slot, and where the last ends."""
    sizes = (math.ceil(tensor.nbytes // tensor.count * experts / _ALIGNMENT) * _ALIGNMENT for tensor in weights)
    return list(itertools.accumulate(sizes, initial=0))


class StagingRing:
    """The engine's side. One request is open at a time."""

    def __init__(self, nbytes: int, workers: int) -> None:
        self._descriptor = os.memfd_create("kt-staging")
        os.ftruncate(self._descriptor, nbytes)
        self.memory = _map(self._descriptor)
        pairs = [socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET) for _ in range(workers)]
        self._ours, self._theirs = zip(*pairs, strict=True)

    @contextlib.contextmanager
    def handing_over(self, worker: int) -> Iterator[list[int]]:
        """Afterwards only the worker has its end of the socket, so that its death closes it."""
        with self._theirs[worker] as theirs:
            yield [self._descriptor, theirs.fileno()]

    def request(self, offset: int, layer: int, experts: Sequence[int]) -> None:
        message = msgpack.packb([offset, layer, list(experts)])
        for peer in self._ours:
            with contextlib.suppress(ConnectionError):  # `wait` reports it
                peer.send(message)

    def wait(self) -> None:
        for index, peer in enumerate(self._ours):
            if not _receive(peer):
                raise cpp_ext.WorkerLost(f"expert worker {index} has died, or cannot read the model's files")

    def close(self) -> None:
        for peer in (*self._ours, *self._theirs):
            peer.close()
        os.close(self._descriptor)


class RingFiller:
    """A worker's side. Its threads work while the kernels' threads have nothing to do."""

    def __init__(self, model: Model, worker: int, workers: int, threads: int, cpus: Sequence[int]) -> None:
        self._model = model
        self._share = slice(worker, None, workers)
        # A new thread would otherwise inherit the one CPU of the pinned thread that starts it.
        allowed = cpus or os.sched_getaffinity(0)
        self._copiers = ThreadPoolExecutor(max(1, threads), "staging", os.sched_setaffinity, (0, allowed))

    def start(self, memory: int, requests: int) -> None:
        """Serves one engine until it has gone. The descriptors stay the caller's."""
        arguments = _map(memory), socket.socket(fileno=os.dup(requests))
        threading.Thread(target=self._serve, args=arguments, name="staging", daemon=True).start()

    def _serve(self, memory: Bytes, engine: socket.socket) -> None:
        with engine, contextlib.suppress(ConnectionError):
            while message := engine.recv(_MAX_REQUEST_BYTES):
                offset, layer, experts = msgpack.unpackb(message)
                self._fill(memory[offset:], self._model.gated_weights(layer, "_exps"), experts)
                engine.send(b"filled")

    def _fill(self, slot: Bytes, weights: GatedWeights, experts: Sequence[int]) -> None:
        offsets, stacks = stack_offsets(weights, len(experts)), list(weights)

        def copy(task: tuple[int, int]) -> None:
            part, place = task
            matrix = stacks[part].read(experts[place])
            start = offsets[part] + place * matrix.size
            slot[start : start + matrix.size].reshape(matrix.shape)[:] = matrix

        tasks = list(itertools.product(range(len(stacks)), range(len(experts))))
        list(self._copiers.map(copy, tasks[self._share]))


def _map(descriptor: int) -> Bytes:
    return np.frombuffer(mmap.mmap(descriptor, 0), np.uint8)


def _receive(peer: socket.socket) -> bytes:
    try:
        return peer.recv(_MAX_REQUEST_BYTES)
    except ConnectionError:
        return b""
