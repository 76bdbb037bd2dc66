"""A layer's routed experts, shared between those that its card holds and the workers."""

import contextlib
import sys
from collections.abc import Callable, Mapping

import torch

from engine.backends.cuda.cards import Cards, SampledTimer
from engine.backends.cuda.expert_layer import ExpertLayer
from engine.backends.cuda.feed import Feed
from engine.backends.cuda.hand_off import HandOff
from engine.backends.cuda.streaming import Streamer, layers_to_prefetch
from ktcore.description import ModelDescription
from ktcore.messages import Profile


class RoutedExperts:
    """Runs each MoE layer's routed experts: those held on the card, and the rest by the workers or by streaming.

    It owns the hand-off, the feed and the streamer, which start-up sets if there are workers.
    """

    def __init__(self, cards: Cards, layers: Mapping[int, ExpertLayer]) -> None:
        self._cards = cards
        self.layers = layers
        self.hand_off: HandOff | None = None
        self.feed: Feed | None = None
        self.streamer: Streamer | None = None
        self.stream_from = sys.maxsize  # tokens in a step
        self.is_profile_run = False  # the workers get no work, so that a step shows only what it costs the card
        self._timer: SampledTimer | None = None

    def start(
        self, index: int, x: torch.Tensor, ids: torch.Tensor, topk_weights: torch.Tensor, is_real: torch.Tensor | None
    ) -> Callable[[], torch.Tensor]:
        """The workers' share is submitted first, so that the card computes its own meanwhile."""
        layer = self.layers[index]
        kernels = self._cards.use(layer.card)
        on_card, elsewhere = layer.divide(ids, is_real)
        wait = None if layer.is_whole else self._start_elsewhere(index, x, elsewhere, topk_weights)
        if layer.stacks is None:
            assert wait
            return wait
        with self._timer.timing(index) if self._timer else contextlib.nullcontext():
            ours = kernels.matmul.experts(x, *layer.stacks, on_card, topk_weights, layer.extras)
        return lambda: ours if wait is None else wait().add_(ours)

    def _start_elsewhere(
        self, index: int, x: torch.Tensor, ids: torch.Tensor, topk_weights: torch.Tensor
    ) -> Callable[[], torch.Tensor]:
        layer = self.layers[index]
        if self.streamer and self._should_stream(len(x)):
            matmul = self._cards.use(layer.card).matmul
            total = self.streamer.run(matmul, index, x, ids, topk_weights)
            return lambda: total
        assert self.hand_off
        return self.hand_off.submit(
            layer.card, index, x, torch.full_like(ids, -1) if self.is_profile_run else ids, topk_weights
        )

    def _should_stream(self, tokens: int) -> bool:
        return tokens >= self.stream_from and not self._cards.is_capturing

    def prefetch(self, description: ModelDescription, tokens: int, outputs: int) -> None:
        """Call it as an eager step starts, so that a long one copies experts during the attention before them."""
        if self.streamer and self._should_stream(tokens):
            self.streamer.begin(layers_to_prefetch(description, tokens, outputs, self.stream_from))

    def start_timing(self, main_layers: int) -> None:
        """Picks a layer to time, once the held experts are final. It is not the MTP layer, which some steps skip."""
        if holders := [index for index, layer in self.layers.items() if layer.held and index < main_layers]:
            self._timer = SampledTimer(self.layers[holders[0]].card, holders[0], len(holders))

    def check_workers(self) -> None:
        if self.hand_off:
            self.hand_off.check()

    def count_step(self) -> None:
        if self._timer:
            self._timer.count_step()

    def take_profile(self) -> Profile:
        seconds, hand_off_seconds, nbytes = 0.0, 0.0, 0
        if self.hand_off:
            costs = self.hand_off.channel.take_costs()
            seconds, hand_off_seconds, nbytes = costs.expert_seconds, costs.hand_off_seconds, costs.expert_bytes
        if streamer := self.streamer:
            seconds, nbytes = seconds + streamer.seconds, nbytes + streamer.nbytes
            streamer.seconds, streamer.nbytes = 0.0, 0
        if self._timer:  # the card and the workers compute at the same time
            seconds = max(seconds, self._timer.take_seconds())
        load = []
        for index, layer in self.layers.items():
            load.append((index, layer.load.tolist()))
            layer.load.zero_()
        return Profile(expert_seconds=seconds, hand_off_seconds=hand_off_seconds, expert_bytes=nbytes, expert_load=load)
