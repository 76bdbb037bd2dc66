"""Brings experts from the workers to a card, for streamed steps and for the expert cache alike."""

# torch leaves an event's methods untyped.
# mypy: disable-error-code="no-untyped-call"

import itertools
import logging
import time
from collections import deque
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from engine.backends.cuda.driver import Card, Event
from engine.experts.staging import MAX_OPEN_REQUESTS, MAX_REQUEST_EXPERTS, Request, StagingRing
from engine.placement.stream_sizes import matrix_offsets, slot_bytes
from engine.weights.gated import GatedWeights

logger = logging.getLogger(__name__)

_PIECES_PER_RING = 8
_POLL_SECONDS = 100e-6  # no call waits for both a socket and a card's event; a piece takes ten times this


@dataclass(eq=False)
class Transfer:
    """Some experts on their way to a card."""

    card: Card
    layer: int
    arena: torch.Tensor
    after: Event
    is_urgent: bool
    last_copy: Event  # or `after`, until one is queued
    num_unqueued: int = 0  # of its pieces

    @property
    def copied(self) -> Event | None:
        """None until all its copies are queued. The event completes once they are done."""
        return None if self.num_unqueued else self.last_copy

    @property
    def is_done(self) -> bool:
        return self.copied is not None and self.copied.query()


@dataclass
class _Piece:
    """The part of a transfer that one request to the workers covers. A small one lets the card start early."""

    transfer: Transfer
    experts: list[int]
    offsets: Sequence[int]  # in the arena
    slot_bytes: int
    start: int = 0  # in the ring

    @property
    def nbytes(self) -> int:
        return len(self.experts) * self.slot_bytes

    def runs(self) -> Iterator[tuple[int, int, int]]:
        """The start in the ring, the offset in the arena and the length of each stretch that one copy can take."""
        shifts = (offset - place * self.slot_bytes for place, offset in enumerate(self.offsets))
        done = 0
        for shift, neighbours in itertools.groupby(shifts):
            nbytes = len(list(neighbours)) * self.slot_bytes
            yield self.start + done, shift + done, nbytes
            done += nbytes


class Feed:
    """Owns the pinned staging ring, and the pieces of the transfers that are passing through it.

    A piece waits for room in the ring, is filled by the workers, and is copied on its card's side stream. Pieces take
    these stages in order, and keep their room until their copy is done.

    The feed has no thread. The engine's thread moves it on whenever it calls one of these methods, which it must not do
    while it captures a graph. In between, the workers and the card go on with all that they were given.
    """

    def __init__(self, ring: StagingRing, layers: Mapping[int, GatedWeights], card: Card) -> None:
        card.pin(ring.memory, self)
        self._ring, self._staged = ring, torch.from_numpy(ring.memory)
        self._layers, self._card = layers, card
        self._reads_files = False
        self._slot_bytes = {index: slot_bytes(weights) for index, weights in layers.items()}
        self._waiting: deque[_Piece] = deque()
        self._filling: deque[_Piece] = deque()
        self._copying: deque[tuple[_Piece, Event]] = deque()
        self._num_filled = 0
        self._end = 0  # of the newest piece in the ring

    @property
    def is_idle(self) -> bool:
        return not (self._waiting or self._filling or self._copying)

    def check(self) -> bool:
        """Fetches an expert in each of the model's formats, and compares it with the file. Call it once, at start.

        If one is wrong, the workers read the files from then on. Returns False if that does not help either.
        """
        layers = {tuple((each.format, each.shape) for each in weights): i for i, weights in self._layers.items()}
        if all(map(self._matches_file, layers.values())):
            return True
        self._reads_files = True
        if all(map(self._matches_file, layers.values())):
            logger.warning("experts reach the card from the model's files: those from the workers' memory were wrong")
            return True
        logger.warning("experts are not streamed, and the expert cache is fixed: the workers' copies arrived wrong")
        return False

    def fetch(
        self,
        card: Card,
        layer: int,
        experts: Sequence[int],
        arena: torch.Tensor,
        offsets: Sequence[int],
        after: Event,
        *,
        is_urgent: bool = False,
    ) -> Transfer:
        """Starts to copy one or more experts, each to its offset in a flat uint8 tensor. It never blocks.

        Nothing is written before `after` completes. `is_urgent` says that the workers get no job meanwhile.
        """
        transfer, size = Transfer(card, layer, arena, after, is_urgent, last_copy=after), self._slot_bytes[layer]
        step = max(1, min(len(self._staged) // _PIECES_PER_RING // size, MAX_REQUEST_EXPERTS))
        for first in range(0, len(experts), step):
            span = slice(first, first + step)
            self._waiting.append(_Piece(transfer, [*map(int, experts[span])], offsets[span], size))
            transfer.num_unqueued += 1
        self._request_fills()
        return transfer

    def narrow(self, transfers: Container[Transfer], wanted: Container[int]) -> int:
        """Leaves the other experts out of these transfers, unless they are in the ring already. Returns how many."""
        num_dropped = 0
        for piece in (piece for piece in self._waiting if piece.transfer in transfers):
            kept = [place for place, expert in enumerate(piece.experts) if expert in wanted]
            num_dropped += len(piece.experts) - len(kept)
            piece.experts, piece.offsets = [piece.experts[i] for i in kept], [piece.offsets[i] for i in kept]
            piece.transfer.num_unqueued -= not kept
        self._waiting = deque(piece for piece in self._waiting if piece.experts)
        return num_dropped

    def poll(self) -> None:
        """Moves every piece on as far as it can go now. It never blocks, and raises WorkerLost for a dead worker."""
        if self._filling:
            for _ in range(self._ring.count_filled() - self._num_filled):
                self._queue_copy(self._filling.popleft())
        while self._copying and self._copying[0][1].query():
            self._copying.popleft()
        self._request_fills()

    def wait_until(self, condition: Callable[[], bool]) -> None:
        """Keeps the transfers moving until the condition holds. Use it in place of any other wait for a card."""
        self.poll()
        while not condition():
            time.sleep(_POLL_SECONDS)
            self.poll()

    def drain(self) -> None:
        """Waits for every transfer. Call it before freeing memory that one may write to."""
        self.wait_until(lambda: self.is_idle)

    def _matches_file(self, layer: int) -> bool:
        weights, card = self._layers[layer], self._card
        *starts, size = matrix_offsets(weights)
        expert, slot = weights.gate.count - 1, torch.empty(size, dtype=torch.uint8, device=card.device)
        self.fetch(card, layer, [expert], slot, [0], card.record_event(), is_urgent=True)
        self.drain()
        arrived, expected = slot.cpu().numpy(), (tensor.read(expert).reshape(-1) for tensor in weights)
        return all(
            np.array_equal(arrived[at : at + len(each)], each) for at, each in zip(starts, expected, strict=True)
        )

    def _request_fills(self) -> None:
        while self._waiting and len(self._filling) < MAX_OPEN_REQUESTS:
            if (start := self._find_room(self._waiting[0].nbytes)) is None:
                return
            piece = self._waiting.popleft()
            piece.start, self._end = start, start + piece.nbytes
            self._filling.append(piece)
            layer, is_urgent = piece.transfer.layer, piece.transfer.is_urgent
            self._ring.send(Request(start, layer, piece.experts, is_urgent, self._reads_files))

    def _find_room(self, nbytes: int) -> int | None:
        """The ring is in use from the oldest piece's start to the newest one's end, which may have wrapped round."""
        if not (self._copying or self._filling):
            return 0
        oldest = (self._copying[0][0] if self._copying else self._filling[0]).start
        if self._end <= oldest:
            return self._end if self._end + nbytes <= oldest else None
        if self._end + nbytes <= len(self._staged):
            return self._end
        return 0 if nbytes <= oldest else None

    def _queue_copy(self, piece: _Piece) -> None:
        transfer = piece.transfer
        self._num_filled += 1
        for start, offset, nbytes in piece.runs():
            target, source = transfer.arena[offset : offset + nbytes], self._staged[start : start + nbytes]
            transfer.last_copy = transfer.card.copy_on_side_stream(target, source, transfer.after)
        transfer.num_unqueued -= 1
        self._copying.append((piece, transfer.last_copy))
