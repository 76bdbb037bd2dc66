"""The MoE layers on a card: where each held expert lies, and how many tokens each expert has had."""

from collections.abc import Mapping, Sequence

import torch

from engine.backends.cuda.driver import Card
from engine.backends.cuda.matmul.weights import DeviceMatrices, upload, upload_extras
from engine.weights.gated import GatedWeights

_ROW_ALIGNMENT = 16  # entries, so that Triton compiles one kernel for every layer's row


class ExpertTables:
    """Owns `places` and `load` of a card's MoE layers. Each is one tensor, so that a step costs one copy each way."""

    def __init__(self, card: Card, weights: Mapping[int, GatedWeights]) -> None:
        width = -(-max(each.gate.count for each in weights.values()) // _ROW_ALIGNMENT) * _ROW_ALIGNMENT
        self.places = torch.full((len(weights), width), -1, dtype=torch.int64, device=card.device)
        self.load = torch.zeros_like(self.places)
        rows = zip(weights.items(), self.places, self.load, strict=True)
        self.layers = {index: ExpertLayer(each, card, places, load) for (index, each), places, load in rows}


class ExpertLayer:
    """One MoE layer on its card.

    `places` and `load` are int64, with an entry for each expert, and never move, so a CUDA graph may read and add to
    them. The place of an expert that the card does not hold is negative.
    """

    def __init__(self, weights: GatedWeights, card: Card, places: torch.Tensor, load: torch.Tensor) -> None:
        self.weights, self.card, self.count = weights, card, weights.gate.count
        self.places, self.load = places[: self.count], load[: self.count]
        self.hold([])

    def hold(self, experts: Sequence[int]) -> None:
        """Makes these the experts on the card. It must not follow a capture, since a graph has the old addresses."""
        self.held = list(experts)
        self.is_whole = len(self.held) == self.count  # the card holds every expert for good, and needs no worker
        self.stacks: tuple[DeviceMatrices, DeviceMatrices, DeviceMatrices] | None = None
        if self.held:
            gate, up, down = (upload(tensor, self.card.device, self.held) for tensor in self.weights)
            self.stacks = gate, up, down
        self.extras = upload_extras(self.weights, self.card.device, self.held)
        places = {expert: place for place, expert in enumerate(self.held)}
        self.places.copy_(torch.tensor([places.get(expert, -1) for expert in range(self.count)]))

    def divide(self, ids: torch.Tensor, is_real: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
        """Counts the choices. Returns the card's, as places in `stacks`, and the workers'. Each has -1 for the rest."""
        is_counted = torch.ones_like(ids, dtype=torch.bool) if is_real is None else is_real.expand_as(ids)
        ids = torch.where(is_counted, ids, 0)
        self.load.index_add_(0, ids.flatten(), is_counted.flatten().long())
        places = self.places.index_select(0, ids.flatten()).view_as(ids).int()
        return torch.where(is_counted, places, -1), torch.where(is_counted & (places < 0), ids, -1)
