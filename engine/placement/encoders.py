"""Where each of kt-encoder's models runs, and the memory that is kept for it before the engines divide the rest."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from engine.placement.working_memory import PROCESS_BYTES
from ktcore.encoder_models import EncoderModel
from ktcore.errors import UserError
from ktcore.settings import Settings

RAM = "RAM"
ENCODER = "kt-encoder"

_BYTES_PER_WEIGHT = 4
_LIBRARY_BYTES = 600 * 2**20  # of RAM, for torch and transformers
# Activations grow with a model's width and with its largest input. These bounds are estimates.
_LEAST_WORKING_BYTES, _MOST_WORKING_BYTES = 2**28, 2**31


class Guest(NamedTuple):
    """A model, and the first card that it could run on."""

    model: EncoderModel
    card: str | None = None
    card_bytes: int = 0


@dataclass(frozen=True)
class EncoderPlan:
    placed: Sequence[tuple[EncoderModel, str]] = ()  # each with its device

    def rows(self) -> dict[str, dict[str, int]]:
        """Bytes, by what they hold and then by device."""
        if not self.placed:
            return {}
        rows = {model.title: {device: _BYTES_PER_WEIGHT * model.num_weights} for model, device in self.placed}
        devices = dict.fromkeys([RAM, *(device for _, device in self.placed)])
        rows["working space"] = {device: self._working_bytes(device) for device in devices}
        if towers := [model for model, _ in self.placed if model.kind == "tower"]:
            rows["image cache"] = {RAM: towers[0].settings.image_cache}
        return rows

    def needed(self, device: str) -> int:
        return sum(row.get(device, 0) for row in self.rows().values())

    def settle(self, settings: Settings, name: str | None = None) -> Settings:
        """Replaces a model's --encoder-device auto with its place."""
        for model, device in self.placed:
            if model.name == (name or settings.model_name):
                return settings.model_copy(update={"encoder_device": "cpu" if device == RAM else "cuda"})
        return settings

    def _working_bytes(self, device: str) -> int:
        """One image and one batch of texts are computed at a time."""
        largest = {True: 0, False: 0}
        for model in (model for model, own in self.placed if own == device):
            nbytes = min(max(_BYTES_PER_WEIGHT * model.num_weights, _LEAST_WORKING_BYTES), _MOST_WORKING_BYTES)
            largest[model.kind == "tower"] = max(largest[model.kind == "tower"], nbytes)
        return sum(largest.values()) + (_LIBRARY_BYTES if device == RAM else PROCESS_BYTES)


def place_encoders(guests: Sequence[Guest], room: Mapping[str, int]) -> EncoderPlan:
    """`room` is what the engines can spare of each card. Models that insist on a card come first."""
    placed: list[tuple[EncoderModel, str]] = []
    for model, card, _ in sorted(guests, key=lambda guest: guest.model.settings.encoder_device != "cuda"):
        insists = model.settings.encoder_device == "cuda"
        if card is None and insists:
            raise UserError("--encoder-device cuda needs an NVIDIA card and a CUDA build of torch")
        fits = card is not None and EncoderPlan([*placed, (model, card)]).needed(card) <= room[card]
        placed.append((model, card if card and (fits or insists) else RAM))
    return EncoderPlan(placed)
