"""The cards in use as one machine, whose work can be captured across all of them."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch

from engine.backends.cuda.driver import Card
from engine.backends.cuda.fused import Norm, Sum
from engine.backends.cuda.self_check import Kernels
from ktcore.description import Mixer

Recording = list[Callable[[], object]]  # CUDA graphs' replays and copies between cards, to be called in order


class Rows:
    """Activations, a row for each token, and the card that has them. `PendingRows` are the other kind."""

    def __init__(self, values: torch.Tensor, card: Card) -> None:
        self._values, self.card = values, card

    @property
    def values(self) -> torch.Tensor:
        return self._values

    def as_sum(self) -> Sum:
        return Sum.of(self.values)

    def fuse_norm(self, norm: Norm) -> torch.Tensor | None:
        """The norm of whole rows, if it can be computed along with them."""
        return None


class Cards:
    """Holds each card's kernels, and tracks which card is current and whether its work is being captured.

    A CUDA graph belongs to one card. So a step is captured as a `Recording`: a graph for each stretch on one card, and
    the copies between cards. At most one card is capturing at a time.
    """

    def __init__(self, kernels: Mapping[Card, Kernels]) -> None:
        self.kernels = kernels
        self.last_used = next(iter(kernels))
        self._current: Card | None = None
        self._recording: Recording | None = None
        self._end_graph: Callable[[], Callable[[], None]] | None = None

    def __iter__(self) -> Iterator[Card]:
        return iter(self.kernels)

    @property
    def is_capturing(self) -> bool:
        return self._recording is not None

    def use(self, card: Card) -> Kernels:
        """Call it before queueing any work for a card."""
        if card is not self._current:
            self._leave()
            card.activate()
            self._current = self.last_used = card
            if self.is_capturing:
                self._end_graph = card.begin_capture()
        return self.kernels[card]

    def to_card(self, rows: Rows, card: Card) -> torch.Tensor:
        values = rows.values  # which may queue work on their own card
        if rows.card is card:
            return values
        self._leave()
        moved = torch.empty_like(values, device=card.device)
        copy = functools.partial(moved.copy_, values, non_blocking=True)  # torch orders it on both cards' streams
        copy()  # during a capture too, which does no harm between two graphs
        if self._recording is not None:
            self._recording.append(copy)
        return moved

    def call_before_launch(self, function: Callable[[], object]) -> None:
        """Calls it now and, during a capture, once at the start of each replay."""
        function()
        if self._recording is not None and function not in self._recording:
            self._recording.insert(0, function)

    def synchronize(self) -> None:
        self._leave()
        for card in self:
            card.synchronize()

    @contextlib.contextmanager
    def capturing(self) -> Iterator[Recording]:
        """Work that is queued inside this block does not run, but is captured into the recording."""
        self.synchronize()
        self._recording = []
        try:
            yield self._recording
            self._leave()
        finally:
            with contextlib.suppress(RuntimeError):  # a capture that has failed must be ended all the same
                self._leave()
            self._recording = None

    def _leave(self) -> None:
        end_graph, self._end_graph, self._current = self._end_graph, None, None
        if end_graph and self._recording is not None:
            self._recording.append(end_graph())


class SampledTimer:
    """Times one layer's work on its card, and takes the other layers to cost the same."""

    def __init__(self, card: Card, layer: int, layers: int) -> None:
        self._layer, self._layers = layer, layers
        self.started, self.stopped = card.new_timestamp(), card.new_timestamp()
        self._seconds = 0.0

    @contextlib.contextmanager
    def timing(self, layer: int) -> Iterator[None]:
        if layer == self._layer:
            self.started.record()
        yield
        if layer == self._layer:
            self.stopped.record()

    def count_step(self) -> None:
        self._seconds += self.started.elapsed_time(self.stopped) / 1000 * self._layers

    def take_seconds(self) -> float:
        seconds, self._seconds = self._seconds, 0.0
        return seconds


class MixerTimer:
    """Estimates the time in the layers' mixers (attention or the delta net), by timing one layer of each kind."""

    def __init__(self, mixers: Sequence[Mixer], homes: Sequence[Card]) -> None:
        firsts = {mixer: mixers.index(mixer) for mixer in mixers}
        self._timers = {
            first: SampledTimer(homes[first], first, mixers.count(mixer)) for mixer, first in firsts.items()
        }

    def start(self, layer: int) -> None:
        if layer in self._timers:
            self._timers[layer].started.record()

    def stop(self, layer: int) -> None:
        if layer in self._timers:
            self._timers[layer].stopped.record()

    def count_step(self) -> None:
        for timer in self._timers.values():
            timer.count_step()

    def take_seconds(self) -> float:
        return sum(timer.take_seconds() for timer in self._timers.values())
