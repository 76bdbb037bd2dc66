"""Each cache group's pool, with every layer's part on that layer's card."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from engine.backends.cuda.attention import LayerCache
from engine.backends.cuda.attention.cache import KvDtype, page_width
from engine.backends.cuda.driver import Card
from engine.backends.cuda.recurrence import new_states
from engine.backends.tensor_pages import TensorPages
from engine.placement.capacity import PAGE_SIZE, Capacity, entries_per_page, page_size_for
from ktcore.description import CacheSpec, KvSpec, ModelDescription, StateSpec
from ktcore.errors import UserError

_LAYOUT_VERSION = 1


class PoolPlace(NamedTuple):
    """Where a card's paged tensors lie, in the order of `Pools.page_bytes`."""

    arena: torch.Tensor  # uint8
    offsets: Sequence[int]


class Pools:
    """Owns the tensors of the KV cache and the recurrent states.

    The pools of sliding windows and states have a known size, and are allocated at once. Those of full attention, the
    paged groups, wait for `allocate_paged`, because they get the VRAM that the profile run leaves. They share it
    with the expert cache, so a page from `reserved_pages` on may be written only once that has given it up.
    """

    def __init__(
        self, description: ModelDescription, homes: Sequence[Card], capacity: Capacity, kv_dtype: KvDtype = "f16"
    ) -> None:
        self.groups = description.cache_groups
        self.pages = 0  # of each paged group
        self.reserved_pages = 0
        self.page_size = page_size_for(self.groups)  # the tokens in one of those
        self.caches: dict[tuple[int, KvSpec], LayerCache] = {}  # by layer and spec
        self.states: dict[tuple[int, StateSpec], torch.Tensor] = {}
        self._homes, self._capacity, self._kv_dtype = homes, capacity, kv_dtype
        self._paged = [spec for spec in self.groups if isinstance(spec, KvSpec) and spec.kind == "paged"]
        if self.page_size != PAGE_SIZE and not all(spec.is_sparse for spec in self._paged):
            raise UserError(
                f"the cuda backend's full attention reads pages of {PAGE_SIZE} tokens, but this model's compressed "
                f"caches need pages of {self.page_size}; use --backend cpu"
            )
        for spec in self.groups:
            if spec not in self._paged:
                self._allocate(spec)

    def size(self, spec: CacheSpec | None) -> int:
        return self.pages if spec is None or spec in self._paged else self._capacity.pool_size(spec)

    def page_bytes(self, card: Card) -> list[int]:
        """In each of the paged groups' tensors on this card."""
        return [torch.float16.itemsize * self._width(spec) for _, spec in self._paged_on(card)]

    def allocate_paged(self, pages: int) -> None:
        """Replaces the paged tensors by ones with memory of their own."""
        self.pages = self.reserved_pages = pages
        for spec in self._paged:
            self._allocate(spec)

    def place_paged(self, pages: int, reserved_pages: int, memory: Mapping[Card, PoolPlace]) -> None:
        """Replaces the paged tensors by views of the cards' arenas."""
        self.pages, self.reserved_pages = pages, reserved_pages
        for card, (arena, offsets) in memory.items():
            for (layer, spec), offset, nbytes in zip(self._paged_on(card), offsets, self.page_bytes(card), strict=True):
                data = arena[offset : offset + (pages + 1) * nbytes].view(torch.float16).view(pages + 1, -1)
                self.caches[layer, spec] = self._new_cache(layer, spec, data)

    def as_bytes(self) -> dict[CacheSpec, TensorPages]:
        tensors: dict[tuple[int, CacheSpec], torch.Tensor] = {key: cache.data for key, cache in self.caches.items()}
        tensors.update(self.states.items())
        identity = f"cuda {_LAYOUT_VERSION}" + (" int8" if self._kv_dtype == "int8" else "")
        return {
            spec: TensorPages([tensors[layer, spec] for layer in layers], self.size(spec), identity)
            for spec, layers in self.groups.items()
        }

    def _allocate(self, spec: CacheSpec) -> None:
        for layer in self.groups[spec]:
            if isinstance(spec, StateSpec):
                self.states[layer, spec] = new_states(spec, self.size(spec), self._homes[layer].device)
            else:
                self.caches[layer, spec] = self._new_cache(layer, spec)

    def _new_cache(self, layer: int, spec: KvSpec, data: torch.Tensor | None = None) -> LayerCache:
        device, entries = self._homes[layer].device, entries_per_page(spec, self.groups)
        return LayerCache(spec, self.size(spec), device, entries=entries, kv_dtype=self._kv_dtype, data=data)

    def _paged_on(self, card: Card) -> list[tuple[int, KvSpec]]:
        return [(layer, spec) for spec in self._paged for layer in self.groups[spec] if self._homes[layer] is card]

    def _width(self, spec: KvSpec) -> int:
        return page_width(spec, entries_per_page(spec, self.groups), self._kv_dtype)
