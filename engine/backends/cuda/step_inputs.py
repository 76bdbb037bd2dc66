"""What a step's operations read besides the weights and each other's results."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from engine.backends.cuda.attention import AttentionMetadata
from engine.backends.cuda.driver import Card
from engine.backends.cuda.recurrence import StateMetadata
from engine.backends.cuda.sparse import SparseMetadata
from engine.model.lookups import Lookup
from ktcore.description import KvSpec


@dataclass(frozen=True)
class StepInputs:
    """For a graph's bucket, every tensor keeps its address, and the rows beyond the step's tokens are padding."""

    attention_metadata: dict[tuple[Card, KvSpec | None], AttentionMetadata] = field(default_factory=dict)
    main: KvSpec | None = None  # the first dense paged group. Every card has its metadata, for tokens and positions.
    state_metadata: dict[Card, StateMetadata] = field(default_factory=dict)
    embedded: torch.Tensor | None = None  # the tokens' rows, if the embedding is in RAM
    outputs: Sequence[int] | None = None  # a bucket selects every row
    spare_page: int | None = None  # a bucket's padded rows are those that write to it
    sparse_metadata: dict[tuple[Card, KvSpec], SparseMetadata] = field(default_factory=dict)
    looked_up: dict[tuple[Card, Lookup], torch.Tensor] = field(default_factory=dict)  # the host fills them in
    has_images: bool = False  # only an eager step can have image tokens

    def metadata(self, card: Card, spec: KvSpec | None = None) -> AttentionMetadata:
        return self.attention_metadata[card, spec or self.main]

    def real_rows(self, card: Card) -> torch.Tensor | None:
        if self.spare_page is None:
            return None
        return (self.metadata(card).device.row_pages != self.spare_page)[:, None]
