"""What a step's operations read besides the weights and each other's results."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from engine.backends.cuda.attention import Layout
from engine.backends.cuda.driver import Card
from engine.backends.cuda.recurrence import StateLayout
from ktcore.description import KvSpec


@dataclass(frozen=True)
class StepInputs:
    """For a graph's bucket, every tensor keeps its address, and the rows beyond the step's tokens are padding."""

    layouts: dict[tuple[Card, KvSpec | None], Layout] = field(default_factory=dict)
    main: KvSpec | None = None  # the first paged group, if any. Every card has its layout, for tokens and positions.
    state_layouts: dict[Card, StateLayout] = field(default_factory=dict)
    embedded: torch.Tensor | None = None  # the tokens' rows, if the embedding is in RAM
    outputs: Sequence[int] | None = None  # a bucket selects every row
    spare_page: int | None = None  # a bucket's padded rows are those that write to it

    def layout(self, card: Card, spec: KvSpec | None = None) -> Layout:
        return self.layouts[card, spec or self.main]

    def real_rows(self, card: Card) -> torch.Tensor | None:
        if self.spare_page is None:
            return None
        return (self.layout(card).device.row_pages != self.spare_page)[:, None]
