"""Sparse attention in plain torch and float32, for any card. It gathers the entries that a few rows read at a time."""

from collections.abc import Sequence

import numpy as np
import torch
from torch.nn import functional

from engine.backends.cuda.attention.torch_attention import INITIAL_MAX
from engine.backends.cuda.sparse.interface import NO_ENTRY, CacheView, keys_per_score, picks_to_entries
from ktcore.description import Compressor, Indexer

_SCRATCH_VALUES = 1 << 23  # in any one temporary, unless a single row needs more; a few of them are alive at once


class TorchSparse:
    suits_graphs = False

    def __init__(self, scratch_values: int = _SCRATCH_VALUES) -> None:
        self._scratch_values = scratch_values

    def write_cache(self, view: CacheView, keys: torch.Tensor, values: torch.Tensor) -> None:
        view.cache.store(view.metadata, keys, values)

    def compress(self, view: CacheView, compressor: Compressor, position_bias: torch.Tensor | None) -> torch.Tensor:
        metadata, positions = view.metadata, view.metadata.device.positions
        if metadata.is_bucket:  # a graph replays this for other positions
            rows = torch.arange(metadata.rows, device=positions.device)
        else:
            ending = np.flatnonzero((metadata.host.positions + 1) % compressor.ratio == 0)
            rows = torch.from_numpy(ending).to(positions.device, non_blocking=True)
        out = positions.new_zeros(metadata.rows, compressor.size, dtype=torch.float32)
        for block in torch.split(rows, self._how_many(2 * compressor.ratio * compressor.width)):
            out[block] = _pool_groups(view, block, compressor, position_bias)
        return torch.where(((positions + 1) % compressor.ratio == 0)[:, None], out, 0)

    def select(
        self, view: CacheView, indexer: Indexer, queries: torch.Tensor, head_weights: torch.Tensor | None
    ) -> torch.Tensor:
        metadata, positions = view.metadata, view.metadata.device.positions
        picks = positions.new_full((metadata.rows, indexer.lists, indexer.top_k), NO_ENTRY)
        visible = (positions + 1) // indexer.cache.tokens_per_entry
        counts = (-(-visible // keys_per_score(indexer)))[:, None, None]
        # A sort holds about four times its input.
        for rows in metadata.blocks(self._how_many(4 * indexer.lists * metadata.most_visible())):
            scores = self._scores(view, rows, indexer, queries, head_weights)
            numbers = torch.arange(scores.shape[2], device=scores.device)
            if indexer.local_blocks is not None:
                scores.masked_fill_(numbers >= counts[rows] - indexer.local_blocks, torch.inf)
            scores.masked_fill_(numbers >= counts[rows], -torch.inf).add_(0.0)  # -0 must tie with 0 in a radix sort
            best = scores.argsort(dim=2, descending=True, stable=True)[..., : indexer.top_k].sort().values
            picks[rows, :, : best.shape[2]] = torch.where(best < counts[rows], best, NO_ENTRY)
        return picks_to_entries(indexer, picks, positions)

    def _scores(
        self, view: CacheView, rows: slice, indexer: Indexer, queries: torch.Tensor, head_weights: torch.Tensor | None
    ) -> torch.Tensor:
        """[row, list, key or block]. The rows of one chunk share a gather of the keys that its last row can see."""
        metadata, span, count = view.metadata, keys_per_score(indexer), rows.stop - rows.start
        readers = rows if metadata.is_bucket else slice(rows.stop - 1, rows.stop)
        heads = queries[rows].reshape(count, indexer.heads, indexer.head_size)
        visible = (metadata.device.positions[:, None, None] + 1) // indexer.cache.tokens_per_entry
        values_per_key = max(count * indexer.heads, (readers.stop - readers.start) * indexer.head_size)
        end, stride = -(-metadata.most_visible(rows) // span) * span, self._how_many(values_per_key * span) * span
        pieces = []
        for first in range(0, end, stride):
            entries = torch.arange(first, min(first + stride, end), device=queries.device)
            keys, _ = _gather(view, readers, torch.where(entries < visible[readers], entries, NO_ENTRY))
            dots = heads @ keys[:, 0].mT.squeeze(0)
            if indexer.local_blocks is None:
                weighed = dots.relu_() if head_weights is None else dots.relu_().mul_(head_weights[rows, :, None])
                pieces.append(weighed.sum(1, keepdim=True))
            else:
                dots.masked_fill_(entries >= visible[rows], -torch.inf)
                pieces.append(torch.unflatten(dots, 2, (-1, span)).amax(3))
        return torch.cat(pieces, 2)

    def attend_sparse(
        self, views: Sequence[CacheView], queries: torch.Tensor, scale: float, sinks: torch.Tensor | None
    ) -> torch.Tensor:
        metadata, spec = views[0].metadata, views[0].cache.shape
        grouped = torch.unflatten(queries, 1, (spec.heads, -1, spec.key_size))
        out = grouped.new_empty(*grouped.shape[:3], spec.value_size)
        values_per_entry = spec.heads * max(spec.key_size, grouped.shape[2])
        for rows in metadata.blocks(self._how_many(values_per_entry * sum(view.most_read for view in views))):
            entries = [_entries_to_read(view, rows) for view in views]
            gathered = [_gather(view, rows, each) for view, each in zip(views, entries, strict=True)]
            keys, values = (torch.cat(parts, 2) for parts in zip(*gathered, strict=True))
            is_absent = torch.cat([each.expand(-1, spec.heads, -1) for each in entries], 2) == NO_ENTRY
            scores = (grouped[rows].float() @ keys.mT).mul_(scale).masked_fill_(is_absent[:, :, None], INITIAL_MAX)
            if sinks is not None:
                scores = torch.cat([scores, sinks.view(spec.heads, -1, 1).expand(len(scores), -1, -1, -1)], 3)
            out[rows] = scores.softmax(3)[..., : keys.shape[2]] @ values
        return out.flatten(1)

    def _how_many(self, values_each: int) -> int:
        return max(1, self._scratch_values // values_each)


def _entries_to_read(view: CacheView, rows: slice) -> torch.Tensor:
    """[row, KV head or 1, entry]"""
    if view.selection is not None:
        return view.selection[rows, :, : view.most_read]
    return _last_entries(view, rows, view.most_read)


def _last_entries(view: CacheView, rows: slice | torch.Tensor, count: int) -> torch.Tensor:
    """The newest `count` entries that each row can see, as [row, 1, entry]."""
    ends = (view.metadata.device.positions[rows, None, None] + 1) // view.cache.shape.tokens_per_entry
    return (ends + torch.arange(-count, 0, device=ends.device)).clamp_(min=NO_ENTRY)


def _gather(view: CacheView, rows: slice | torch.Tensor, entries: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """From entries as [row, KV head or 1, entry], their keys and values as [row, KV head, entry, value].

    Those of `NO_ENTRY` are zeros, because the slot that is read in their place may hold NaN.
    """
    tables, cache, per_page = view.metadata.device, view.cache, view.metadata.group.entries_per_page
    is_absent = entries == NO_ENTRY
    pages = tables.pages[(tables.table_starts[rows, None, None] + entries // per_page).masked_fill_(is_absent, 0)]
    where = pages, entries % per_page, torch.arange(cache.shape.heads, device=entries.device)[:, None]
    keys, values = cache.read(where)
    return keys.masked_fill_(is_absent[..., None], 0), values.masked_fill_(is_absent[..., None], 0)


def _pool_groups(
    view: CacheView, rows: torch.Tensor, compressor: Compressor, position_bias: torch.Tensor | None
) -> torch.Tensor:
    """Each row's entry, as if the row ended a group."""
    ratio, size, groups = compressor.ratio, compressor.size, 1 + compressor.overlaps
    entries = _last_entries(view, rows, ratio * groups)
    values, gates = (part[:, 0] for part in _gather(view, rows, entries))
    if position_bias is None:
        return values.mean(1)
    gates = (gates + position_bias.view(ratio, -1).repeat(groups, 1)).masked_fill_(entries.mT == NO_ENTRY, INITIAL_MAX)
    if compressor.overlaps:
        values, gates = (torch.cat([part[:, :ratio, :size], part[:, ratio:, size:]], 1) for part in (values, gates))
    return (values * functional.softmax(gates, 1)).sum(1)
