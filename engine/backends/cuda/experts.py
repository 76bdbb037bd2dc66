"""A layer's routed experts, shared between those that its card holds and the workers."""

import contextlib
import sys
from collections.abc import Callable, Mapping

import torch

from engine.backends.cuda.cards import Cards, SampledTimer
from engine.backends.cuda.expert_cache import ExpertCache
from engine.backends.cuda.expert_layer import ExpertLayer
from engine.backends.cuda.feed import Feed
from engine.backends.cuda.fused import SIGNALLED_TOKENS, Sum
from engine.backends.cuda.hand_off import HandOff
from engine.backends.cuda.streaming import Streamer, layers_to_prefetch
from ktcore import notify
from ktcore.description import ModelDescription
from ktcore.messages import Profile


class RoutedExperts:
    """Runs each MoE layer's routed experts: those held on the card, and the rest by the workers or by streaming.

    It owns the hand-off, the feed and the streamer, which start-up sets if there are workers, and each card's
    expert cache.
    """

    def __init__(self, cards: Cards, layers: Mapping[int, ExpertLayer]) -> None:
        self._cards = cards
        self.layers = layers
        self.hand_off: HandOff | None = None
        self.feed: Feed | None = None
        self.streamer: Streamer | None = None
        self.caches: list[ExpertCache] = []
        self.stream_from = sys.maxsize  # tokens in a step
        self.is_profile_run = False  # the workers get no work, so that a step shows only what it costs the card
        self._timer: SampledTimer | None = None

    def start(
        self, index: int, x: torch.Tensor, ids: torch.Tensor, topk_weights: torch.Tensor, is_real: torch.Tensor | None
    ) -> Callable[[], Sum]:
        """The workers' share is submitted first, so that the card computes its own meanwhile."""
        notify.alive()  # a full chunk on the workers takes minutes, and a stalled card soon blocks these launches
        layer = self.layers[index]
        on_card, rest = self._divide(index, x, ids, topk_weights, is_real)
        if layer.stacks is None:
            return rest
        with self._timer.timing(index) if self._timer else contextlib.nullcontext():
            ours = self._cards.use(layer.card).matmul.experts(x, *layer.stacks, on_card, topk_weights, layer.extras)
        return lambda: rest().plus(Sum.of(ours))

    def _divide(
        self, index: int, x: torch.Tensor, ids: torch.Tensor, topk_weights: torch.Tensor, is_real: torch.Tensor | None
    ) -> tuple[torch.Tensor, Callable[[], Sum]]:
        """Starts the choices that the card does not hold. Returns the others, and what waits for the first ones."""
        layer, hand_off = self.layers[index], self.hand_off
        fused = self._cards.use(layer.card).fused if len(x) <= SIGNALLED_TOKENS else None
        if layer.is_whole:
            tables = layer.places, layer.load
            return fused.divide(ids, is_real, *tables) if fused else _divide_choices(layer, ids, is_real)[0], Sum.of
        assert hand_off
        is_streamed = self._should_stream(len(x))
        if fused and hand_off.uses_signals and not is_streamed and not self.is_profile_run:
            on_card, job = hand_off.signal(self._cards, index, layer, x, ids, topk_weights, is_real)
            return on_card, lambda: Sum((), job)
        on_card, missed = _divide_choices(layer, ids, is_real)
        if self.streamer and is_streamed:
            total = self.streamer.run(self._cards.use(layer.card).matmul, index, x, missed, topk_weights)
            return on_card, lambda: Sum.of(total)
        wait = hand_off.submit(layer.card, index, x, missed.fill_(-1) if self.is_profile_run else missed, topk_weights)
        return on_card, lambda: Sum.of(wait())

    def _should_stream(self, tokens: int) -> bool:
        return tokens >= self.stream_from and not self._cards.is_capturing

    def prefetch(self, description: ModelDescription, tokens: int, outputs: int) -> None:
        """Call it as an eager step starts, so that a long one copies experts during the attention before them."""
        if self.streamer and self._should_stream(tokens):
            self.streamer.begin(layers_to_prefetch(description, tokens, outputs, self.stream_from))

    def start_timing(self, main_layers: int) -> None:
        """Picks a layer to time, once the caches are filled. It is not the MTP layer, which some steps skip."""
        if holders := [index for index, layer in self.layers.items() if layer.stacks and index < main_layers]:
            self._timer = SampledTimer(self.layers[holders[0]].card, holders[0], len(holders))

    def overlap(self) -> None:
        """Call it once for each step, between its launch and the wait for it."""
        if self.feed:
            self.feed.poll()
        for cache in self.caches:
            cache.overlap()

    def reserve_pages(self, num_pages: int) -> None:
        for cache in self.caches:
            cache.reserve_pages(num_pages)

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
        parts = [cache.take_profile() for cache in self.caches]
        return Profile(
            expert_seconds=seconds,
            hand_off_seconds=hand_off_seconds,
            expert_bytes=nbytes,
            expert_load=sorted(load for part in parts for load in part.expert_load),
            expert_cache_hits=sum(part.expert_cache_hits for part in parts),
            expert_cache_lookups=sum(part.expert_cache_lookups for part in parts),
            expert_cache_copied_bytes=sum(part.expert_cache_copied_bytes for part in parts),
        )


def _divide_choices(
    layer: ExpertLayer, ids: torch.Tensor, is_real: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Counts the choices. Returns those that the card holds, and those that it does not. Each has -1 for the rest."""
    is_counted = torch.ones_like(ids, dtype=torch.bool) if is_real is None else is_real.expand_as(ids)
    layer.load.index_add_(0, ids.flatten(), is_counted.flatten().long())
    is_held = layer.places.index_select(0, ids.flatten()).view_as(ids) >= 0
    return torch.where(is_counted & is_held, ids, -1), torch.where(is_counted & ~is_held, ids, -1)
