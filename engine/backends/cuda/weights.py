"""A model's weights on the cards that its placement names."""

from collections.abc import Mapping

import torch

from engine.backends.cuda.driver import Card
from engine.backends.cuda.expert_layer import ExpertTables
from engine.backends.cuda.matmul.weights import DeviceMatrices, upload
from engine.backends.cuda.rowwise.interface import rope_vector
from engine.backends.cuda.self_check.tracing import trace
from engine.model import Model
from engine.placement.devices import CPU, Placement
from engine.weights.formats import Bytes
from engine.weights.gated import GatedWeights
from engine.weights.progress import LoadProgress
from engine.weights.read_ahead import reading_ahead
from engine.weights.tensor import Tensor
from ktcore import notify
from ktcore.description import Rope


class CardWeights:
    """Owns the weights' copies in VRAM, and knows which card has each tensor and each layer's cache.

    Matrices are loaded at once. A vector, such as a norm's weight, is copied to a card when an operation there first
    needs it. A lookup's table stays in its file.
    """

    def __init__(self, model: Model, placement: Placement, cards: Mapping[str, Card]) -> None:
        self.placement = placement
        self._matrices: dict[tuple[Tensor, Card], DeviceMatrices] = {}
        self._vectors: dict[tuple[Tensor | Rope, Card], torch.Tensor] = {}
        self.cache_cards = [cards[name] for name in placement.caches]
        self.expert_tables = _expert_tables(model, placement, cards)
        layers = {index: layer for tables in self.expert_tables.values() for index, layer in tables.layers.items()}
        self.expert_layers = dict(sorted(layers.items()))
        # Tied embeddings are one tensor in two roles, which may be on different devices.
        embedding = placement.tensors["token_embd"]
        self.embedding_card = self.cache_cards[0] if embedding == CPU else cards[embedding]
        self.host_embedding: Bytes | None = model.tensors["token_embd"].read(0) if embedding == CPU else None
        on_cards = {name: cards[device] for name, device in placement.tensors.items() if device != CPU}
        self._homes = {model.tensors[name]: card for name, card in on_cards.items() if name != "token_embd"}

        matrices, total = trace(model).matrices, sum(model.tensors[name].nbytes for name in on_cards)
        with LoadProgress("loading weights", total) as progress:
            names = [name for name in on_cards if model.tensors[name] in matrices]
            for name, tensor in zip(names, reading_ahead([model.tensors[name] for name in names]), strict=True):
                self.matrices(tensor, on_cards[name])
                progress.advance(tensor.nbytes)
                notify.alive()
            for index, layer in self.expert_layers.items():
                if placement.experts(index) != CPU:
                    for tensor in reading_ahead(list(layer.weights)):  # an upload needs all three
                        progress.advance(tensor.nbytes)
                    layer.hold_all()
        for tables in self.expert_tables.values():
            tables.publish()

    def home(self, tensor: Tensor) -> Card:
        return self._homes[tensor]

    def matrices(self, tensor: Tensor, card: Card) -> DeviceMatrices:
        if (tensor, card) not in self._matrices:
            self._matrices[tensor, card] = upload(tensor, card.device)
        return self._matrices[tensor, card]

    def vector(self, source: Tensor | Rope, card: Card) -> torch.Tensor:
        if (source, card) not in self._vectors:
            values = rope_vector(source) if isinstance(source, Rope) else source.vector()
            self._vectors[source, card] = torch.tensor(values, dtype=torch.float32, device=card.device)
        return self._vectors[source, card]

    def optional(self, tensor: Tensor | None, card: Card) -> torch.Tensor | None:
        return None if tensor is None else self.vector(tensor, card)


def _expert_tables(model: Model, placement: Placement, cards: Mapping[str, Card]) -> dict[Card, ExpertTables]:
    """A layer whose experts are the workers' belongs to the card that has its router."""
    weights: dict[Card, dict[int, GatedWeights]] = {}
    for index in model.description.expert_layers:
        device = placement.experts(index)
        card = cards[placement.router(index) if device == CPU else device]
        weights.setdefault(card, {})[index] = model.gated_weights(index, "_exps")
    return {card: ExpertTables(card, layers) for card, layers in weights.items()}
