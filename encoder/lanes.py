"""Threads that do the encoder's work, one piece at a time, for clients in turn."""

import asyncio
import itertools
import operator
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import torch

Result = TypeVar("Result")

_current = threading.local()


class _Abandoned(BaseException):
    """Not an Exception, so that a model's own handlers let it pass."""


@dataclass
class _Piece:
    is_abandoned: bool = False
    has_advanced: bool = True  # since the watchdog last looked


@dataclass(eq=False)
class _Waiter:
    client: Sequence[str]
    turn: asyncio.Event


class Lane:
    """One thread, and the queue for it. Work in one lane never waits for work in another.

    The first waiter has the turn. When it ends, the same client's other work goes to the back.
    """

    def __init__(self, name: str, niceness: int = 0) -> None:
        # On Linux niceness is a thread's own, and the threads that torch starts from this one inherit it.
        self._pool = ThreadPoolExecutor(1, name, initializer=os.nice, initargs=(niceness,))
        self._waiters: list[_Waiter] = []
        self._running: _Piece | None = None

    async def run(self, client: Sequence[str], work: Callable[[], Result]) -> Result:
        """`client` is widest first, such as a key and then a user. Cancelling stops `work` at its next torch module."""
        waiter, piece = _Waiter(client, asyncio.Event()), _Piece()
        self._waiters.append(waiter)
        self._waiters[0].turn.set()
        try:
            await waiter.turn.wait()
            return await asyncio.get_running_loop().run_in_executor(self._pool, self._work_on, piece, work)
        finally:
            piece.is_abandoned = True
            self._waiters.remove(waiter)
            if waiter.turn.is_set() and self._waiters:
                self._waiters.sort(key=lambda other: _num_shared(other.client, client))
                self._waiters[0].turn.set()

    def has_advanced(self) -> bool:
        """Whether it is idle, or has reached another torch module since the last call."""
        if (piece := self._running) is None:
            return True
        has_advanced, piece.has_advanced = piece.has_advanced, False
        return has_advanced

    def _work_on(self, piece: _Piece, work: Callable[[], Result]) -> Result:
        self._running = _current.piece = piece
        try:
            with torch.inference_mode():
                return work()
        finally:
            self._running = None


def _num_shared(path: Sequence[str], other: Sequence[str]) -> int:
    return sum(itertools.takewhile(bool, map(operator.eq, path, other)))


def _before_module(*_: object) -> None:
    """A forward pass may take a minute on the CPU, and this is the only place within it where our code runs."""
    if piece := getattr(_current, "piece", None):
        piece.has_advanced = True
        if piece.is_abandoned:
            raise _Abandoned


torch.nn.modules.module.register_module_forward_pre_hook(_before_module)
