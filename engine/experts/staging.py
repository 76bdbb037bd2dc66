"""The staging ring: a little shared memory that workers fill with experts, for a card to copy from.

The engine sends every worker the same requests, each for some experts of a layer at an offset in the ring. A worker
writes its share of them, and answers each request in turn.
"""

import contextlib
import mmap
import os
import socket
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgpack
import numpy as np

import cpp_ext
from engine.weights.formats import Bytes

# These two keep the open requests within a socket's buffer, so that sending never blocks.
MAX_OPEN_REQUESTS = 32
MAX_REQUEST_EXPERTS = 256
MAX_MESSAGE_BYTES = 4096


class Request(NamedTuple):
    offset: int  # of the first expert in the ring; each of the others is in the next slot
    layer: int
    experts: Sequence[int]
    is_urgent: bool  # a step is waiting for it, so the workers have nothing else to do
    reads_files: bool = False  # the fallback, for workers that cannot turn their memory back into the file's layout


class StagingRing:
    """The engine's side. It owns the memory and a socket to each worker, and counts the requests that are answered."""

    def __init__(self, nbytes: int, workers: int) -> None:
        self._descriptor = os.memfd_create("kt-staging")
        os.ftruncate(self._descriptor, nbytes)
        self.memory = map_ring(self._descriptor)
        pairs = [socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET) for _ in range(workers)]
        self._ours, self._theirs = zip(*pairs, strict=True)
        self._answers = [0] * workers

    @contextlib.contextmanager
    def handing_over(self, worker: int) -> Iterator[list[int]]:
        """Afterwards only the worker has its end of the socket, so that its death closes it."""
        with self._theirs[worker] as theirs:
            yield [self._descriptor, theirs.fileno()]

    def send(self, request: Request) -> None:
        message = msgpack.packb(request)
        for peer in self._ours:
            with contextlib.suppress(ConnectionError):  # `count_filled` reports it
                peer.send(message)

    def count_filled(self) -> int:
        """How many requests all the workers have answered so far. It never blocks."""
        for index, peer in enumerate(self._ours):
            with contextlib.suppress(BlockingIOError):
                while _receive(peer):
                    self._answers[index] += 1
                raise cpp_ext.WorkerLost(f"expert worker {index} has died, or cannot read its experts")
        return min(self._answers)

    def close(self) -> None:
        for peer in (*self._ours, *self._theirs):
            peer.close()
        os.close(self._descriptor)


def map_ring(descriptor: int) -> Bytes:
    return np.frombuffer(mmap.mmap(descriptor, 0), np.uint8)


def _receive(peer: socket.socket) -> bytes:
    try:
        return peer.recv(MAX_MESSAGE_BYTES, socket.MSG_DONTWAIT)
    except ConnectionError:
        return b""
