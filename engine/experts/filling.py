"""A worker's side of the staging ring. It writes its slice of each expert there, in the file's layout."""

import contextlib
import itertools
import os
import socket
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import msgpack

import cpp_ext
from engine.experts.slicing import ExpertSlice
from engine.experts.staging import MAX_MESSAGE_BYTES, Request, map_ring
from engine.placement.stream_sizes import matrix_offsets
from engine.weights.formats import Bytes, blocks_bytes, row_bytes
from engine.weights.gated import GatedWeights
from engine.weights.native import NativeWeights


class LoadedSlice(NamedTuple):
    """One of a worker's slices of a layer, as the kernels hold it."""

    part: ExpertSlice
    layer: cpp_ext.ExpertLayer
    matrices: Sequence[cpp_ext.Matrices]  # its gate, up and down


def load_slice(native: NativeWeights, part: ExpertSlice, *, from_file: bool) -> LoadedSlice:
    layer = native.expert_layer(part.weights, part.experts.start, part.experts.step, from_file=from_file)
    return LoadedSlice(part, layer, [native.matrices(tensor, from_file=from_file) for tensor in part.weights])


class FileReader:
    """The fallback, which copies whole matrices from the model's files. The workers take them in turn."""

    def __init__(
        self, layers: Mapping[int, GatedWeights], worker: int, workers: int, threads: int, cpus: Sequence[int]
    ) -> None:
        self._layers, self._share = layers, slice(worker, None, workers)
        # A new thread would otherwise inherit the one CPU of the pinned thread that starts it.
        allowed = cpus or os.sched_getaffinity(0)
        self._copiers = ThreadPoolExecutor(max(1, threads), "staging", os.sched_setaffinity, (0, allowed))

    def fill(self, stacks: Sequence[Bytes], request: Request) -> None:
        tensors = list(self._layers[request.layer])

        def copy(task: tuple[int, int]) -> None:
            part, place = task
            stacks[part][place] = tensors[part].read(request.experts[place])

        tasks = list(itertools.product(range(len(stacks)), range(len(request.experts))))
        list(self._copiers.map(copy, tasks[self._share]))


class RingFiller:
    """Answers an engine's requests on a thread of its own, which hands the copying to the device's idle threads.

    The experts come from the worker's own memory, so the model's files need not stay in the page cache.
    """

    def __init__(
        self,
        device: cpp_ext.Device,
        cpus: Sequence[int],
        layers: Mapping[int, GatedWeights],
        slices: Mapping[int, Sequence[LoadedSlice]],
        reader: FileReader,
    ) -> None:
        """`cpus` are the device's, if it is pinned."""
        self._device, self._cpus, self._layers, self._slices = device, cpus, layers, slices
        self._reader = reader
        self._lock = threading.Lock()  # a dead engine's last request may overlap with the next engine's first

    def start(self, memory: int, requests: int) -> None:
        """Serves one engine until it has gone. The descriptors stay the caller's."""
        arguments = map_ring(memory), socket.socket(fileno=os.dup(requests))
        threading.Thread(target=self._serve, args=arguments, name="staging", daemon=True).start()

    def _serve(self, ring: Bytes, engine: socket.socket) -> None:
        self._move(is_urgent=False)
        with engine, contextlib.suppress(ConnectionError):
            while message := engine.recv(MAX_MESSAGE_BYTES):
                request = Request(*msgpack.unpackb(message))
                self._move(is_urgent=request.is_urgent)
                with self._lock:
                    self.fill(ring, request)
                engine.send(b"filled")

    def _move(self, *, is_urgent: bool) -> None:
        """Every job waits for the thread on the first CPU, so this one goes there only while there are no jobs."""
        if self._cpus:
            os.sched_setaffinity(0, self._cpus[:1] if is_urgent else self._cpus[1:] or self._cpus)

    def fill(self, ring: Bytes, request: Request) -> None:
        stacks = list(_stacks_in(ring[request.offset :], self._layers[request.layer], len(request.experts)))
        if request.reads_files:
            self._reader.fill(stacks, request)
            return
        parts = []
        for part, _, matrices in self._slices[request.layer]:
            which = [part.experts.index(expert) if expert in part.experts else -1 for expert in request.experts]
            shares = _shares_of(stacks, self._layers[request.layer], part)
            parts += [(stack, which, share) for stack, share in zip(matrices, shares, strict=True)]
        cpp_ext.unpack(self._device, parts, caller_helps=request.is_urgent)


def _stacks_in(memory: Bytes, weights: GatedWeights, count: int) -> Iterator[Bytes]:
    """The gate, up and down matrices in consecutive slots, each as [experts, rows, bytes per row]."""
    *starts, size = matrix_offsets(weights)
    slots = memory[: count * size].reshape(count, size)
    for tensor, start in zip(weights, starts, strict=True):
        yield slots[:, start : start + tensor.nbytes // tensor.count].reshape(count, tensor.rows, -1)


def _shares_of(stacks: Sequence[Bytes], weights: GatedWeights, part: ExpertSlice) -> list[Bytes]:
    """A slice's rows of gate and up, and its columns of down. Only the last slice writes down's row scale, if any."""
    gate, up, down = stacks
    start, stop = part.first_inner, part.first_inner + part.weights.down.columns
    bytes_up_to = row_bytes if stop == weights.down.columns else blocks_bytes
    span = slice(blocks_bytes(weights.down.format, start), bytes_up_to(weights.down.format, stop))
    return [gate[:, start:stop], up[:, start:stop], down[..., span]]
