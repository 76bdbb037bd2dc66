"""For a long step, copies a layer's experts through the card, a few at a time, instead of leaving them to the CPU."""

import itertools
import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from engine.backends.cuda.driver import Card, Event
from engine.backends.cuda.matmul.interface import Matmul
from engine.backends.cuda.matmul.weights import DeviceMatrices, upload_extras, view
from engine.experts.staging import MOST_EXPERTS, StagingRing, stack_offsets
from engine.weights.gated import GatedWeights
from ktcore import notify

SLOTS = 2
_SLOT_BYTES = 128 * 2**20  # milliseconds of PCIe, so that a slot's fixed costs do not show
_RECOVERY_PER_LAYER = 0.01


def slot_bytes(layers: Iterable[GatedWeights]) -> int:
    return max(stack_offsets(weights, _experts_within(weights, _SLOT_BYTES))[-1] for weights in layers)


def expert_bytes(weights: GatedWeights) -> int:
    return sum(tensor.nbytes for tensor in weights) // weights.gate.count


def held_bytes(weights: GatedWeights) -> int:
    """Of an expert that stays on a card, with its biases."""
    return expert_bytes(weights) + sum(torch.float32.itemsize * bias.columns for bias in weights.biases or ())


def _experts_within(weights: GatedWeights, nbytes: int) -> int:
    return max(1, min(nbytes // expert_bytes(weights), weights.gate.count, MOST_EXPERTS))


class BreakEven:
    """The step length from which streaming a layer beats the workers.

    The workers' time grows with the tokens, and streaming's does not. The estimate of the streaming rate follows recent
    layers, but is never better than the one measured at start-up.
    """

    def __init__(self, cpu_seconds_per_token: float, seconds_per_byte: float, layer_bytes: int) -> None:
        self._tokens_per_second_per_byte = layer_bytes / cpu_seconds_per_token
        self._measured = self._seconds_per_byte = seconds_per_byte

    @property
    def tokens(self) -> int:
        return math.ceil(self._seconds_per_byte * self._tokens_per_second_per_byte)

    def favours_streaming(self, tokens: int) -> bool:
        if tokens >= self.tokens:
            return True
        if tokens >= self._measured * self._tokens_per_second_per_byte:
            # Only recent slowness rules streaming out. The estimate drifts back, so that it is tried again.
            self._seconds_per_byte += _RECOVERY_PER_LAYER * (self._measured - self._seconds_per_byte)
        return False

    def observe(self, seconds_per_byte: float) -> None:
        """Takes in a streamed layer's rate, which falls to the disk's once the files have left the page cache."""
        self._seconds_per_byte = max(self._measured, (self._seconds_per_byte + seconds_per_byte) / 2)


@dataclass
class _Slot:
    offset: int  # in the ring
    on_card: torch.Tensor
    copied: Event  # after this the workers may fill its part of the ring again
    used: Event  # after this the next copy may overwrite `on_card`


class Streamer:
    """Owns the pinned staging ring, and two buffers on each card that take turns.

    While the card multiplies by one group of experts, the next group is copied to it, and the workers stage the one
    after that in the ring.
    """

    def __init__(self, ring: StagingRing, cards: Sequence[Card]) -> None:
        cards[0].pin(ring.memory, self)
        self._ring, self._staged = ring, torch.from_numpy(ring.memory)
        size = len(ring.memory) // SLOTS
        self._slots = {
            card: [
                _Slot(
                    index * size,
                    torch.empty(size, dtype=torch.uint8, device=card.device),
                    card.record_event(),
                    card.record_event(),
                )
                for index in range(SLOTS)
            ]
            for card in cards
        }
        self.seconds, self.nbytes = 0.0, 0  # in all
        self.seconds_per_byte = 0.0  # of the last layer

    def run(
        self,
        card: Card,
        matmul: Matmul,
        layer: int,
        weights: GatedWeights,
        x: torch.Tensor,
        ids: torch.Tensor,
        topk_weights: torch.Tensor,
    ) -> torch.Tensor:
        """`Matmul.experts` for experts that are not on the card. Only those that a token chose are copied."""
        choices, order = ids.flatten().sort()
        numbers = torch.arange(weights.gate.count + 1, dtype=ids.dtype, device=ids.device)
        firsts = torch.searchsorted(choices, numbers).tolist()  # where each expert's tokens start
        wanted = [expert for expert in range(weights.gate.count) if firsts[expert] < firsts[expert + 1]]
        places = torch.searchsorted(choices.new_tensor(wanted), choices, out_int32=True)
        tokens, topk_weights = order // ids.shape[1], topk_weights.flatten()[order]

        started, total = time.perf_counter(), torch.zeros_like(x)
        size, slots = _experts_within(weights, _SLOT_BYTES), self._slots[card]
        groups = [wanted[first : first + size] for first in range(0, len(wanted), size)]
        if groups:
            self._ring.request(slots[0].offset, layer, groups[0])
        extras = upload_extras(weights, card.device, wanted)
        for index, group in enumerate(groups):
            slot, following = slots[index % SLOTS], slots[(index + 1) % SLOTS]
            stacks = self._copy(card, slot, weights, len(group))
            if index + 1 < len(groups):
                following.copied.synchronize()
                self._ring.request(following.offset, layer, groups[index + 1])
            span = slice(firsts[group[0]], firsts[group[-1] + 1])
            # Triton wants aligned pointers, so the slice is copied.
            routing = places[span, None] - index * size, topk_weights[span, None].clone()
            own = extras.take_experts(index * size, (index + 1) * size)
            total.index_add_(0, tokens[span], matmul.experts(x[tokens[span]], *stacks, *routing, own))
            slot.used = card.record_event()
        card.synchronize()
        if wanted:
            self._count(time.perf_counter() - started, len(wanted) * expert_bytes(weights))
        return total

    def _copy(
        self, card: Card, slot: _Slot, weights: GatedWeights, count: int
    ) -> tuple[DeviceMatrices, DeviceMatrices, DeviceMatrices]:
        offsets = stack_offsets(weights, count)
        self._ring.wait()
        slot.copied = card.copy_on_side_stream(
            slot.on_card[: offsets[-1]], self._staged[slot.offset :][: offsets[-1]], slot.used
        )
        gate, up, down = (
            view(slot.on_card[start:stop], tensor.format, count, tensor.rows, tensor.columns)
            for tensor, (start, stop) in zip(weights, itertools.pairwise(offsets), strict=True)
        )
        return gate, up, down

    def _count(self, seconds: float, nbytes: int) -> None:
        self.seconds, self.nbytes = self.seconds + seconds, self.nbytes + nbytes
        self.seconds_per_byte = seconds / nbytes
        notify.alive()  # a streamed step is long, and this is progress
