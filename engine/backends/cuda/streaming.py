"""For a long step, copies a layer's experts through the card, a few at a time, instead of leaving them to the CPU."""

import itertools
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from engine.backends.cuda.driver import Card, Event
from engine.backends.cuda.expert_layer import ExpertLayer
from engine.backends.cuda.feed import Feed, Transfer
from engine.backends.cuda.matmul.interface import Matmul
from engine.backends.cuda.matmul.weights import ExpertExtras, in_arena, rearrange
from engine.placement import stream_sizes
from engine.weights.gated import GatedWeights
from ktcore import notify
from ktcore.description import ModelDescription

_MAX_UNCHOSEN = 0.1  # the share of a layer's experts that even routing leaves out; real routing leaves out more


def expert_bytes(weights: GatedWeights) -> int:
    return sum(tensor.nbytes for tensor in weights) // weights.gate.count


def layers_to_prefetch(description: ModelDescription, tokens: int, outputs: int, stream_from: int) -> list[int]:
    """The main MoE layers in which a step chooses so many experts that each is worth copying before it is chosen."""
    last, layers = len(description.layers) - 1, []
    for index, experts in description.expert_layers.items():
        # Unless an MTP layer follows, the last layer's experts get only the rows that are sampled.
        rows = outputs if index == last and description.prediction_layer is None else tokens
        unchosen = (1 - experts.routing.active / experts.count) ** rows
        if index <= last and rows >= stream_from and unchosen < _MAX_UNCHOSEN:
            layers.append(index)
    return layers


class _Buffer(NamedTuple):
    memory: torch.Tensor
    used: Event  # after this the next copy may overwrite it


class _Group(NamedTuple):
    """Experts of one layer that share a buffer."""

    experts: list[int]
    buffer: _Buffer
    transfer: Transfer


class _Work(NamedTuple):
    """One matmul by some of a group's experts. Each of its (token, expert) pairs is a row with one choice."""

    experts: torch.Tensor  # all of the group's
    tokens: torch.Tensor
    slots: torch.Tensor  # [pairs, 1]: the places of the pairs' experts in the group
    weights: torch.Tensor  # [pairs, 1]
    loads: list[int]  # each expert's number of pairs in this matmul


def _divide_work(
    ids: torch.Tensor, topk_weights: torch.Tensor, load: Sequence[int], groups: Sequence[Sequence[int]]
) -> Iterator[list[_Work]]:
    """Sorts a layer's pairs by group. `load` has each expert's number of pairs, so nothing waits for the card."""
    # By expert, its turn and its slot in its group; then the experts in turn. The last column is for an id of -1.
    table, in_turn = np.full((3, len(load) + 1), len(load), np.int32), list(itertools.chain(*groups))
    table[0, in_turn], table[2, : len(in_turn)] = range(len(in_turn)), in_turn
    table[1, in_turn] = [slot for group in groups for slot in range(len(group))]
    turns, slots, experts = torch.from_numpy(table).to(ids.device, non_blocking=True)
    order = turns[ids.flatten()].argsort(stable=True)
    tokens, slots, weights = order // ids.shape[1], slots[ids.flatten()[order]], topk_weights.flatten()[order]
    start = 0
    for group, first in zip(groups, itertools.accumulate(map(len, groups), initial=0), strict=False):
        work = []
        for loads in _split_loads([load[expert] for expert in group], len(ids)):
            span = slice(start, start := start + sum(loads))
            # Triton wants aligned pointers, so the slices that go to it are copied.
            routing = slots[span, None].clone(), weights[span, None].clone()
            work.append(_Work(experts[first : first + len(group)], tokens[span], *routing, loads))
        yield work


def _split_loads(loads: list[int], most: int) -> list[list[int]]:
    """Deals a group's experts, in order, to matmuls of at most so many pairs.

    A pair takes several rows of scratch. In a repetitive prompt every token may choose the same few experts, and one
    matmul by them all would then need many times the VRAM that start-up measured.
    """
    parts: list[list[int]] = []
    total = most
    for slot, pairs in enumerate(loads):
        if pairs and total + pairs > most:
            parts.append([0] * len(loads))
            total = 0
        if pairs:
            parts[-1][slot], total = pairs, total + pairs
    return parts


def _extras_of(extras: ExpertExtras, experts: torch.Tensor) -> ExpertExtras:
    gate, up, down = (None if bias is None else bias[experts] for bias in extras[:3])
    return extras._replace(gate_bias=gate, up_bias=up, down_bias=down)


def _grouped(layer: ExpertLayer, experts: list[int]) -> deque[list[int]]:
    size = stream_sizes.experts_per_buffer(layer.weights)
    return deque(experts[first : first + size] for first in range(0, len(experts), size))


class Streamer:
    """Owns the buffers that streamed experts pass through. Each is free, or has one group of experts.

    A buffer is given its next group as soon as the matmuls by its last are queued. Once a layer needs no more groups,
    that is a group of the next layer, so the copies go on during that layer's attention. Real routing leaves many
    experts out even of a long step. So those that were busiest in earlier steps go first, and those that turn out not
    to be chosen are dropped if they have not yet left the workers.
    """

    def __init__(self, feed: Feed, layers: Mapping[int, ExpertLayer]) -> None:
        self._feed, self._layers = feed, layers
        self._free: dict[Card, deque[_Buffer]] = {layer.card: deque() for layer in layers.values()}
        self._groups: dict[int, deque[_Group]] = {index: deque() for index in layers}
        self._upcoming: deque[int] = deque()  # the layers of this step that are yet to run, and worth prefetching
        self._unfetched: deque[list[int]] = deque()  # the groups that have no buffer yet, of the first of those
        self._recent_load = {index: np.zeros(layer.count) for index, layer in layers.items()}
        self.seconds, self.nbytes = 0.0, 0  # in all
        for card in self._free:
            self._add_buffers(card, stream_sizes.MIN_BUFFERS)

    def grow(self, card: Card, spare: int) -> int:
        """Takes a share of a card's spare bytes for more buffers, once. Returns the bytes that it took."""
        if card not in self._free:
            return 0
        count = stream_sizes.count_buffers(self._weights_on(card), spare)
        return self._add_buffers(card, count - stream_sizes.MIN_BUFFERS)

    def begin(self, layers: Sequence[int]) -> None:
        """Starts a step in which these layers, in this order, will each use most of their experts."""
        for index, groups in self._groups.items():  # left by a step that failed
            while groups:
                self._free[self._layers[index].card].append(groups.popleft().buffer)
        self._upcoming = deque(index for index in layers if index in self._layers and not self._layers[index].is_whole)
        self._list_unfetched()
        self._prefetch()

    def run(
        self, matmul: Matmul, index: int, x: torch.Tensor, ids: torch.Tensor, topk_weights: torch.Tensor
    ) -> torch.Tensor:
        """`Matmul.experts` for experts that are not on the card. It returns once the last matmul is queued."""
        layer, groups = self._layers[index], self._groups[index]
        load = self._await_load(layer, ids)
        started, total = time.perf_counter(), torch.zeros_like(x)
        if self._upcoming and self._upcoming[0] == index:
            self._next_layer()
        self._recent_load[index] = self._recent_load[index] / 2 + load
        chosen, prefetched = set(np.flatnonzero(load).tolist()), [group.experts for group in groups]
        self.nbytes -= self._feed.narrow({group.transfer for group in groups}, chosen) * expert_bytes(layer.weights)
        missing = _grouped(layer, sorted(chosen.difference(*prefetched)))
        order = [*prefetched, *missing]
        self._fetch_next(index, missing)
        for work in _divide_work(ids, topk_weights, load, order):
            if work:
                self._multiply(matmul, layer, groups[0], x, work, total)
            self._free[layer.card].append(_Buffer(groups.popleft().buffer.memory, layer.card.record_event()))
            self._fetch_next(index, missing)
        self.seconds += time.perf_counter() - started
        notify.alive()  # a streamed step is long, and this is progress
        return total

    def _await_load(self, layer: ExpertLayer, ids: torch.Tensor) -> list[int]:
        """The number of tokens that chose each expert."""
        load = ids.new_zeros(layer.count + 1).index_add_(0, ids.flatten() + 1, ids.new_ones(ids.numel()))
        # The card is still at the layer's attention. Reading the result now would block, and the copies would stop.
        self._feed.wait_until(layer.card.record_event().query)
        return load[1:].tolist()

    def _multiply(
        self, matmul: Matmul, layer: ExpertLayer, group: _Group, x: torch.Tensor, work: list[_Work], total: torch.Tensor
    ) -> None:
        self._feed.wait_until(lambda: group.transfer.copied is not None)
        assert group.transfer.copied
        layer.card.wait_for(group.transfer.copied)
        memory, (*starts, size) = group.buffer.memory, stream_sizes.matrix_offsets(layer.weights)
        slots = memory[: len(group.experts) * size].view(-1, size)
        places, stacks = torch.arange(0, slots.numel(), size, device=memory.device), []
        for tensor, start in zip(layer.weights, starts, strict=True):
            rearrange(slots[:, start : start + tensor.nbytes // tensor.count], tensor.format)
            stacks.append(in_arena(tensor, memory[start:], places))
        gate, up, down = stacks
        extras = _extras_of(layer.extras, work[0].experts)
        for _, tokens, choices, weights, loads in work:
            total.index_add_(0, tokens, matmul.experts(x[tokens], gate, up, down, choices, weights, extras, loads))

    def _fetch_next(self, index: int, missing: deque[list[int]]) -> None:
        self._fetch(index, missing)
        if not missing:
            self._prefetch()

    def _fetch(self, index: int, groups: deque[list[int]]) -> None:
        """Takes groups from the front of the queue, while their card has a free buffer."""
        layer = self._layers[index]
        free, size = self._free[layer.card], stream_sizes.slot_bytes(layer.weights)
        while groups and free:
            buffer, experts = free.popleft(), groups.popleft()
            offsets = range(0, len(experts) * size, size)
            transfer = self._feed.fetch(layer.card, index, experts, buffer.memory, offsets, buffer.used, is_urgent=True)
            self._groups[index].append(_Group(experts, buffer, transfer))
            self.nbytes += len(experts) * expert_bytes(layer.weights)

    def _prefetch(self) -> None:
        if self._upcoming:
            self._fetch(self._upcoming[0], self._unfetched)

    def _next_layer(self) -> None:
        self._upcoming.popleft()
        self._list_unfetched()

    def _list_unfetched(self) -> None:
        if self._upcoming:
            layer, load = self._layers[self._upcoming[0]], self._recent_load[self._upcoming[0]]
            busiest, held = np.argsort(-load, kind="stable").tolist(), set(layer.held)
            self._unfetched = _grouped(layer, [expert for expert in busiest if expert not in held])

    def _weights_on(self, card: Card) -> list[GatedWeights]:
        return [layer.weights for layer in self._layers.values() if layer.card is card]

    def _add_buffers(self, card: Card, count: int) -> int:
        size = stream_sizes.buffer_bytes(self._weights_on(card))
        for _ in range(count):
            memory = torch.empty(size, dtype=torch.uint8, device=card.device)
            self._free[card].append(_Buffer(memory, card.record_event()))
        return count * size
