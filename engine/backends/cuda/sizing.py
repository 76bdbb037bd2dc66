"""Divides what the cards have left between the KV pool and copies of the busiest experts."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.placement.capacity import PAGE_SIZE
from ktcore.errors import UserError
from ktcore.settings import Settings
from ktcore.sizes import describe_size

Counts = Mapping[int, NDArray[np.int64]]  # by layer: the tokens that each expert has had

_UNLIMITED_PAGES = 2**31  # on a card that has no layer with full attention


class Room(NamedTuple):
    card: str
    spare: int  # bytes, beside the weights and a step's working space
    page_bytes: int  # over this card's layers
    expert_bytes: Mapping[int, int]  # of one expert, for each of its layers that the workers serve


class Division(NamedTuple):
    pages: int
    experts: dict[int, list[int]]  # by layer


def divide_memory(
    rooms: Sequence[Room], counts: Counts, settings: Settings, wanted_pages: int, useful_pages: int
) -> Division:
    """What was asked for comes first. Then the pool up to `wanted_pages`, then experts, and then the pool again."""
    if settings.gpu_experts == "auto":
        pages = min(wanted_pages, _pages_beside(rooms, {}))
        experts = {layer: held for room in rooms for layer, held in _fill(room, counts, pages).items()}
    else:
        number = int(settings.gpu_experts)
        experts = {layer: _busiest(counts[layer])[:number] for room in rooms for layer in room.expert_bytes}
    experts = {layer: sorted(held) for layer, held in experts.items()}
    affordable = _pages_beside(rooms, experts)
    if affordable < (wanted_pages if settings.cache_lens else 1):
        raise UserError(_shortfall(rooms, experts, settings, affordable))
    return Division(wanted_pages if settings.cache_lens else min(affordable, max(useful_pages, wanted_pages)), experts)


def _busiest(counts: NDArray[np.int64]) -> list[int]:
    return [int(expert) for expert in np.argsort(-counts, kind="stable")]


def _by_worth(layers: Sequence[int], counts: Counts) -> Iterator[tuple[int, int]]:
    """By their share of their layer's tokens. Among equals, as before any were counted, the layers take turns."""
    ranked = []
    for layer in layers:
        shares = (counts[layer] + 1.0) / (counts[layer] + 1.0).sum()
        ranked += [(-shares[expert], rank, layer, expert) for rank, expert in enumerate(_busiest(counts[layer]))]
    return ((layer, expert) for _, _, layer, expert in sorted(ranked))


def _fill(room: Room, counts: Counts, pages: int) -> dict[int, list[int]]:
    left = room.spare - (pages + 1) * room.page_bytes
    experts: dict[int, list[int]] = {layer: [] for layer in room.expert_bytes}
    for layer, expert in _by_worth(list(experts), counts):
        if room.expert_bytes[layer] <= left:
            left -= room.expert_bytes[layer]
            experts[layer].append(expert)
    return experts


def _left_for_pool(room: Room, experts: Mapping[int, Sequence[int]]) -> int:
    return room.spare - sum(len(experts.get(layer, ())) * nbytes for layer, nbytes in room.expert_bytes.items())


def _pages_in(room: Room, experts: Mapping[int, Sequence[int]]) -> float:
    """One more page takes what a graph's padded rows write."""
    left = _left_for_pool(room, experts)
    return left // room.page_bytes - 1 if room.page_bytes else np.copysign(_UNLIMITED_PAGES, left)


def _pages_beside(rooms: Sequence[Room], experts: Mapping[int, Sequence[int]]) -> int:
    return int(max(0, min(_pages_in(room, experts) for room in rooms)))


def _shortfall(rooms: Sequence[Room], experts: Mapping[int, Sequence[int]], settings: Settings, pages: int) -> str:
    room = min(rooms, key=lambda room: _pages_in(room, experts))
    remedies = [f"lower --cache-lens from {settings.cache_lens} to {pages * PAGE_SIZE} or less"] if pages else []
    if settings.gpu_experts != "auto" and any(experts.get(layer) for layer in room.expert_bytes):
        remedies.append("lower --gpu-experts")
    left = f"its weights and working space leave {describe_size(max(0, room.spare))}"
    return f"{room.card} is too small: {left}; {', or '.join([*remedies, 'lower --chunk-size'])}"
