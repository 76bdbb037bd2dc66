"""What `plan` knows of the experts that the workers hold for a card: the cost of moving them, and the card's cache."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import cpp_ext
from engine.model import Model
from engine.placement import stream_sizes
from engine.placement.devices import CPU, Placement
from engine.placement.vram_arena import Arena, LayerExperts, VramAllocation, VramBudget, wanted_bytes
from engine.weights.gated import GatedWeights
from ktcore.settings import Settings


class CacheSize(NamedTuple):
    nbytes: int
    num_experts: int


@dataclass(frozen=True)
class ExpertCachePlan:
    """By card, the expert cache while the KV pool keeps to its reserved tokens, and while it is full."""

    largest: Mapping[str, CacheSize]
    smallest: Mapping[str, CacheSize]
    reserved_tokens: int
    num_experts: int  # that the workers hold


class ServedExperts:
    """Holds each card's layers whose experts are the workers', and sizes what start-up allocates for them."""

    def __init__(self, model: Model, settings: Settings, placement: Placement) -> None:
        self._description, self._settings = model.description, settings
        self._layers: dict[str, dict[int, GatedWeights]] = {}
        for index in model.description.expert_layers:
            if placement.experts(index) == CPU != (card := placement.router(index)):
                self._layers.setdefault(card, {})[index] = model.gated_weights(index, "_exps")
        self._weights = [weights for layers in self._layers.values() for weights in layers.values()]
        self.num_workers = max(settings.expert_workers, 1) if self._layers else 0
        self.is_streaming = bool(self._layers) and settings.stream_experts != "off"

    def channel_bytes(self, chunk_size: int) -> int:
        if not self.num_workers:
            return 0
        active = max(experts.routing.active for experts in self._description.expert_layers.values())
        return cpp_ext.ChannelShape(chunk_size, self._description.hidden_size, active, self.num_workers).size_in_bytes

    def staging_bytes(self, device: str) -> int:
        """The ring in RAM, which refills the cache too, or the fewest buffers that a card streams through."""
        if device == CPU:
            has_ring = self.is_streaming or (self._layers and self._settings.gpu_experts != "0")
            return stream_sizes.ring_bytes(self._weights) if has_ring else 0
        return stream_sizes.MIN_BUFFERS * self._buffer_bytes(device)

    def slot_bytes(self, device: str) -> int:
        """Of the experts that --gpu-experts N asks for."""
        return wanted_bytes(self.budget(device, 0, []), self._settings, 0)

    def budget(self, card: str, spare: int, page_bytes: list[int]) -> VramBudget:
        layers = self._layers.get(card, {}).items()
        experts = {index: LayerExperts(each.gate.count, stream_sizes.slot_bytes(each)) for index, each in layers}
        return VramBudget(card, spare, page_bytes, experts)

    def prefetch_bytes(self, budget: VramBudget, wanted_pages: int) -> int:
        """The further buffers, which come out of the expert cache's share."""
        if not (size := self._buffer_bytes(budget.card)):
            return 0
        spare = budget.spare - wanted_bytes(budget, self._settings, wanted_pages)
        return (stream_sizes.count_buffers(self._layers[budget.card].values(), spare) - stream_sizes.MIN_BUFFERS) * size

    def describe_cache(self, cards: list[str], allocation: VramAllocation, page_size: int) -> ExpertCachePlan | None:
        if not self._layers:
            return None
        largest, smallest = (
            {card: _size_at(arena, used_pages) for card, arena in zip(cards, allocation.arenas, strict=True)}
            for used_pages in (allocation.reserved_pages, allocation.pages)
        )
        num_experts = sum(weights.gate.count for weights in self._weights)
        return ExpertCachePlan(largest, smallest, allocation.reserved_pages * page_size, num_experts)

    def _buffer_bytes(self, card: str) -> int:
        is_streamed = self.is_streaming and card in self._layers
        return stream_sizes.buffer_bytes(self._layers[card].values()) if is_streamed else 0


def _size_at(arena: Arena, used_pages: int) -> CacheSize:
    return CacheSize(arena.expert_bytes(used_pages), sum(slot.first_page >= used_pages for slot in arena.slots))
