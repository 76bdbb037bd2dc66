"""The MoE layers on a card: where each held expert lies, and how many tokens each expert has had."""

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray

from engine.backends.cuda.driver import Card
from engine.backends.cuda.matmul.weights import DeviceMatrices, in_arena, rearrange, upload_extras, upload_into
from engine.placement import stream_sizes
from engine.weights.gated import GatedWeights

NOT_HELD = -1

_ROW_ALIGNMENT = 16  # entries, so that Triton compiles one kernel for every layer's row


class ExpertTables:
    """Owns `places` and `load` of a card's MoE layers. Each is one tensor, so that a step costs one copy each way.

    The host changes `host_places`, and must `publish` it before it queues another layer.
    """

    def __init__(self, card: Card, weights: Mapping[int, GatedWeights]) -> None:
        width = -(-max(each.gate.count for each in weights.values()) // _ROW_ALIGNMENT) * _ROW_ALIGNMENT
        self.card = card
        self.host_places = np.full((len(weights), width), NOT_HELD, np.int64)
        self.places = torch.full(self.host_places.shape, NOT_HELD, dtype=torch.int64, device=card.device)
        self.load = torch.zeros_like(self.places)
        self.layers = {index: ExpertLayer(each, self, row) for row, (index, each) in enumerate(weights.items())}

    def publish(self) -> None:
        """Steps that are queued already keep the old places. It does not wait for them."""
        places = torch.from_numpy(self.host_places)
        self.places.copy_(places.pin_memory() if self.places.is_cuda else places, non_blocking=True)


class ExpertLayer:
    """One MoE layer on its card.

    `places` and `load` are int64, with an entry for each expert, and never move, so a CUDA graph may read and add to
    them. A place is the offset of the expert's slot in the layer's arena, or negative if the card does not hold it.
    """

    def __init__(self, weights: GatedWeights, tables: ExpertTables, row: int) -> None:
        self.weights, self.card, self.count = weights, tables.card, weights.gate.count
        self.places, self.load = tables.places[row, : self.count], tables.load[row, : self.count]
        self.host_places: NDArray[np.int64] = tables.host_places[row, : self.count]
        self.extras = upload_extras(weights, self.card.device, range(self.count))
        *self._starts, self.slot_bytes = stream_sizes.matrix_offsets(weights)
        self.use_arena(None)

    @property
    def held(self) -> list[int]:
        experts: list[int] = np.flatnonzero(self.host_places >= 0).tolist()
        return experts

    def use_arena(self, arena: torch.Tensor | None, *, is_whole: bool = False) -> None:
        """Starts with no expert held. It must not follow a capture, since a graph has the old arena's address."""
        self.is_whole = is_whole  # the card will hold every expert for good, and needs no worker
        self.host_places[:] = NOT_HELD
        self.stacks: tuple[DeviceMatrices, DeviceMatrices, DeviceMatrices] | None = None
        if arena is not None:
            gate, up, down = (
                in_arena(tensor, arena[start:], self.places)
                for tensor, start in zip(self.weights, self._starts, strict=True)
            )
            self.stacks = gate, up, down

    def hold_all(self) -> None:
        """Reads every expert from the model's files, into an arena of the layer's own."""
        slots = torch.empty(self.count, self.slot_bytes, dtype=torch.uint8, device=self.card.device)
        self.use_arena(slots.flatten(), is_whole=True)
        for expert, slot in enumerate(slots):
            self.upload(expert, slot)
        self.host_places[:] = np.arange(self.count) * self.slot_bytes

    def upload(self, expert: int, slot: torch.Tensor) -> None:
        """Copies an expert from the model's files, and waits for the copy."""
        for tensor, start in zip(self.weights, self._starts, strict=True):
            upload_into(slot[start:], tensor, expert)

    def rearrange(self, slot: torch.Tensor) -> None:
        """Puts an expert that the feed has brought, as the file's blocks, in the card's layout."""
        for tensor, matrix in zip(self.weights, self.matrices_in(slot), strict=True):
            rearrange(matrix, tensor.format)

    def matrices_in(self, slot: torch.Tensor) -> list[torch.Tensor]:
        """The bytes of gate, up and down, without the padding between them."""
        parts = zip(self.weights, self._starts, strict=True)
        return [slot[start : start + tensor.nbytes // self.count] for tensor, start in parts]
