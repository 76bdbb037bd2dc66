"""Divides a card's spare VRAM, its arena, between the KV pool and the expert cache. Start-up and `plan` both use it.

An arena holds each paged layer's tensor, and then the dedicated slots. Shared slots lie over the tensors' upper pages,
and hold experts only while the pool does not use those pages.
"""

import heapq
import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from engine.placement.capacity import PAGE_SIZE
from ktcore.errors import UserError
from ktcore.settings import Settings
from ktcore.sizes import describe_size

RESERVED_TOKENS = 4096  # no slot lies over their pages, so a short conversation never disturbs the cache

_ALIGNMENT = 256
_UNLIMITED_PAGES = 2**31  # on a card that has no layer with full attention


class LayerExperts(NamedTuple):
    num_experts: int
    slot_bytes: int


class VramBudget(NamedTuple):
    """What one card has left for the KV pool and experts, and what each of those costs there."""

    card: str
    spare: int  # bytes, beside the weights and a step's working space
    page_bytes: Sequence[int]  # of a page in each paged tensor on this card
    experts: Mapping[int, LayerExperts]  # for each of its layers that the workers serve


class Slot(NamedTuple):
    """The room for one expert of any layer whose experts have this size."""

    offset: int
    nbytes: int
    first_page: int  # the lowest that it lies over. A dedicated slot has the number of pages in the pool.


class Arena(NamedTuple):
    nbytes: int
    pool_offsets: list[int]  # where each paged tensor starts
    slots: list[Slot]  # a growing pool takes them from the end of this list

    def expert_bytes(self, used_pages: int) -> int:
        """The size of the expert cache while the pool uses this many pages."""
        return sum(slot.nbytes for slot in self.slots if slot.first_page >= used_pages)


class VramAllocation(NamedTuple):
    pages: int
    reserved_pages: int  # the first so many are under no slot
    arenas: list[Arena]  # for each budget


def divide_memory(
    budgets: Sequence[VramBudget], settings: Settings, wanted_pages: int, useful_pages: int, page_size: int = PAGE_SIZE
) -> VramAllocation:
    """Sizes the KV pool and lays the slots out.

    What --cache-lens and --gpu-experts ask for comes first. Then the pool gets up to `wanted_pages`, then dedicated
    slots get what is left, and then the pool grows toward `useful_pages`. Last, an adaptive cache of automatic size
    gets shared slots for the experts that still have none.
    """
    dealers, is_automatic = [_SlotDealer(budget) for budget in budgets], settings.gpu_experts == "auto"
    if is_automatic:
        pages = min(wanted_pages, max(0, min(_pages_beside(budget, []) for budget in budgets)))
        rooms = (budget.spare - (pages + 1) * sum(budget.page_bytes) for budget in budgets)
        dedicated = [dealer.fill(room) for dealer, room in zip(dealers, rooms, strict=True)]
    else:
        dedicated = [_slots_for_each_layer(budget, int(settings.gpu_experts)) for budget in budgets]
    affordable, tightest = min(
        (_pages_beside(budget, sizes), index)
        for index, (budget, sizes) in enumerate(zip(budgets, dedicated, strict=True))
    )
    if affordable < (wanted_pages if settings.cache_lens else 1):
        blames_experts = not is_automatic and bool(dedicated[tightest])
        raise UserError(_shortfall(budgets[tightest], settings, max(0, affordable) * page_size, blames_experts))
    pages = wanted_pages if settings.cache_lens else min(affordable, max(useful_pages, wanted_pages))
    is_shared = is_automatic and settings.expert_cache == "adaptive"
    shared_pages = range(math.ceil(RESERVED_TOKENS / page_size) if is_shared else pages, pages)
    arenas = [_lay_out(*each, shared_pages) for each in zip(budgets, dedicated, dealers, strict=True)]
    reserved_pages = min((slot.first_page for arena in arenas for slot in arena.slots), default=pages)
    return VramAllocation(pages, reserved_pages, arenas)


def wanted_bytes(budget: VramBudget, settings: Settings, wanted_pages: int) -> int:
    """What the pool and --gpu-experts N want of a card. Only the rest is there to make it faster."""
    number = 0 if settings.gpu_experts == "auto" else int(settings.gpu_experts)
    return (wanted_pages + 1) * sum(budget.page_bytes) + sum(_slots_for_each_layer(budget, number))


def count_useful_pages(context_length: int, max_batch_size: int, page_size: int) -> int:
    """A whole context for each request of a batch."""
    return max_batch_size * math.ceil(context_length / page_size)


class _SlotDealer:
    """Picks the size of each next slot, so that every size gets slots for the same share of its experts."""

    def __init__(self, budget: VramBudget) -> None:
        self._experts: Counter[int] = Counter()
        self._slots: Counter[int] = Counter()
        for layer in budget.experts.values():
            self._experts[layer.slot_bytes] += layer.num_experts

    def deal(self, room: int) -> int:
        """Returns 0 if no expert that lacks a slot fits."""
        sizes = (size for size, count in self._experts.items() if size <= room and self._slots[size] < count)
        size = min(sizes, key=lambda size: self._slots[size] / self._experts[size], default=0)
        self._slots[size] += 1
        return size

    def fill(self, room: int) -> list[int]:
        sizes = []
        while size := self.deal(room):
            sizes.append(size)
            room -= size
        return sizes


def _slots_for_each_layer(budget: VramBudget, number: int) -> list[int]:
    return [layer.slot_bytes for layer in budget.experts.values() for _ in range(min(number, layer.num_experts))]


def _pages_beside(budget: VramBudget, slot_sizes: Sequence[int]) -> int:
    """The pages that fit beside these slots, less the spare one that a CUDA graph's padded rows write to."""
    left, page_bytes = budget.spare - sum(slot_sizes), sum(budget.page_bytes)
    return left // page_bytes - 1 if page_bytes else int(math.copysign(_UNLIMITED_PAGES, left))


def _lay_out(budget: VramBudget, dedicated: Sequence[int], dealer: _SlotDealer, shared_pages: range) -> Arena:
    pages = shared_pages.stop
    sizes = (math.ceil((pages + 1) * nbytes / _ALIGNMENT) * _ALIGNMENT for nbytes in budget.page_bytes)
    *pool_offsets, pool_end = itertools.accumulate(sizes, initial=0)
    *offsets, end = itertools.accumulate(dedicated, initial=pool_end)
    slots = [Slot(offset, size, pages) for offset, size in zip(offsets, dedicated, strict=True)]
    slots += _shared_slots(pool_offsets, budget.page_bytes, dealer, shared_pages)
    return Arena(end, pool_offsets, sorted(slots, key=lambda slot: -slot.first_page))


def _shared_slots(starts: Sequence[int], page_bytes: Sequence[int], dealer: _SlotDealer, pages: range) -> list[Slot]:
    """Packs each tensor downward from its spare page, always in the tensor whose free pages reach highest.

    So what is left over is at the bottom, where the pool grows into it for nothing.
    """
    slots = []
    tops = [(-pages.stop, start, nbytes, pages.stop * nbytes) for start, nbytes in zip(starts, page_bytes, strict=True)]
    while tops:
        _, start, nbytes, top = heapq.heappop(tops)
        top -= top % _ALIGNMENT
        if size := dealer.deal(top - pages.start * nbytes):
            slots.append(Slot(start + top - size, size, (top - size) // nbytes))
            heapq.heappush(tops, (-slots[-1].first_page, start, nbytes, top - size))
    return slots


def _shortfall(budget: VramBudget, settings: Settings, tokens: int, blames_experts: bool) -> str:
    remedies = [f"lower --cache-lens from {settings.cache_lens} to {tokens} or less"] if tokens else []
    if blames_experts:
        remedies.append("lower --gpu-experts")
    left = f"its weights and working space leave {describe_size(max(0, budget.spare))}"
    return f"{budget.card} is too small: {left}; {', or '.join([*remedies, 'lower --chunk-size'])}"
