"""A worker's side of the staging ring."""

import contextlib
import itertools
import os
import socket
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import msgpack

from engine.experts.staging import MAX_MESSAGE_BYTES, Request, map_ring
from engine.model import Model
from engine.placement.stream_sizes import matrix_offsets
from engine.weights.formats import Bytes


class RingFiller:
    """Its threads work while the kernels' threads have nothing to do."""

    def __init__(self, model: Model, worker: int, workers: int, threads: int, cpus: Sequence[int]) -> None:
        self._model = model
        self._share = slice(worker, None, workers)
        # A new thread would otherwise inherit the one CPU of the pinned thread that starts it.
        allowed = cpus or os.sched_getaffinity(0)
        self._copiers = ThreadPoolExecutor(max(1, threads), "staging", os.sched_setaffinity, (0, allowed))

    def start(self, memory: int, requests: int) -> None:
        """Serves one engine until it has gone. The descriptors stay the caller's."""
        arguments = map_ring(memory), socket.socket(fileno=os.dup(requests))
        threading.Thread(target=self._serve, args=arguments, name="staging", daemon=True).start()

    def _serve(self, memory: Bytes, engine: socket.socket) -> None:
        with engine, contextlib.suppress(ConnectionError):
            while message := engine.recv(MAX_MESSAGE_BYTES):
                self._fill(memory, Request(*msgpack.unpackb(message)))
                engine.send(b"filled")

    def _fill(self, ring: Bytes, request: Request) -> None:
        weights = self._model.gated_weights(request.layer, "_exps")
        offsets, stacks = matrix_offsets(weights), list(weights)

        def copy(task: tuple[int, int]) -> None:
            part, place = task
            matrix = stacks[part].read(request.experts[place])
            start = request.offset + place * offsets[-1] + offsets[part]
            ring[start : start + matrix.size].reshape(matrix.shape)[:] = matrix

        tasks = list(itertools.product(range(len(stacks)), range(len(request.experts))))
        list(self._copiers.map(copy, tasks[self._share]))
