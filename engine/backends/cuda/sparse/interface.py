"""What the backend asks of the kernels that work on sparse caches."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch

from engine.backends.cuda.attention import LayerCache
from engine.backends.cuda.sparse.metadata import SparseMetadata
from ktcore.description import Compressor, Indexer

NO_ENTRY = -1


class CacheView(NamedTuple):
    """One of a layer's sparse caches, as a step's rows see it."""

    metadata: SparseMetadata
    cache: LayerCache
    selection: torch.Tensor | None = None  # from `select`; without one, a row reads every entry that it can see

    @property
    def most_read(self) -> int:
        """A bound on the entries that one row reads."""
        visible = self.metadata.most_visible()
        return visible if self.selection is None else min(visible, self.selection.shape[2])


class Sparse(Protocol):
    """As `Operations` defines them, on float32 rows. None waits for the device, and none has an unbounded scratch."""

    @property
    def suits_graphs(self) -> bool:
        """Whether a CUDA graph is worth having. If not, a captured step would always score the longest context."""

    def write_cache(self, view: CacheView, keys: torch.Tensor, values: torch.Tensor) -> None: ...

    def compress(self, view: CacheView, compressor: Compressor, position_bias: torch.Tensor | None) -> torch.Tensor:
        """The bias is flat."""

    def select(
        self, view: CacheView, indexer: Indexer, queries: torch.Tensor, head_weights: torch.Tensor | None
    ) -> torch.Tensor:
        """An int32 [row, list, entry]. Even if the scores are NaN, a list names only entries that its row can see."""

    def attend_sparse(
        self, views: Sequence[CacheView], queries: torch.Tensor, scale: float, sinks: torch.Tensor | None
    ) -> torch.Tensor:
        """The queries may be float16 too, and the result then is."""


def keys_per_score(indexer: Indexer) -> int:
    return 1 if indexer.local_blocks is None else indexer.span


def picks_to_entries(indexer: Indexer, picks: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """Spells out the span of each pick, and then the tail. Each row's picks rise, and are padded with `NO_ENTRY`."""
    span, positions = indexer.span, positions[:, None, None]
    if span == 1:
        return picks
    if indexer.selects_tail:  # it is one more pick, of the span that is still open
        count = (picks != NO_ENTRY).sum(2, keepdim=True)
        picks = torch.nn.functional.pad(picks, (0, 1), value=NO_ENTRY)
        picks.scatter_(2, count, ((positions + 1) // span).expand_as(count))
    entries = picks[..., None] * span + torch.arange(span, dtype=picks.dtype, device=picks.device)
    entries = entries.flatten(2)[..., : indexer.list_size]
    return torch.where((entries >= 0) & (entries <= positions), entries, NO_ENTRY)
