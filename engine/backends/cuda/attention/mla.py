"""Multi-head latent attention (MLA) in its two forms, and the choice between them for each chunk of a step.

The absorbed form applies `attn_k_b` to queries and `attn_v_b` to results, and attends to the cached latents themselves.
The expanded form makes each head's keys and values from the latents first. For DeepSeek that is 3.4 times less
arithmetic for each pair of tokens, but every step must expand the whole context again.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol
from weakref import WeakKeyDictionary

import numpy as np
import torch

from engine.backends.cuda.attention.cache import LayerCache, saturate
from engine.backends.cuda.attention.interface import Attention, Heads
from engine.backends.cuda.attention.metadata import AttentionMetadata
from engine.backends.cuda.matmul.interface import Matmul
from engine.backends.cuda.matmul.weights import DeviceMatrices
from engine.backends.interface import Chunk
from engine.placement.capacity import PAGE_SIZE

_DTYPE = torch.float16
_WORKSPACE_VALUES = 64 << 20  # of expanded keys and values at a time
_MOST_QUERIES = 1 << 16  # tokens times heads in one launch: enough to fill a card, and a bound on its temporaries


class MlaShape(NamedTuple):
    """A layer's heads in the absorbed form, and the sizes of a head in the expanded form."""

    heads: Heads
    content_size: int  # of a key, less its rotated part
    value_size: int

    @property
    def key_size(self) -> int:
        return self.content_size + self.heads.cache.key_size - self.heads.cache.value_size

    @property
    def break_even(self) -> float:
        """The length of chunk from which expanding a cached token costs less arithmetic than it saves."""
        latent, expanded = self.heads.cache.value_size, self.content_size + self.value_size
        saved_by_each_query = 2 * latent - expanded
        return latent * expanded / saved_by_each_query if saved_by_each_query > 0 else math.inf


class Prefill(Protocol):
    def __call__(
        self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float, is_causal: bool
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Multi-head attention for one sequence, on contiguous float16 [token, head, value]. It needs no plan.

        It also gives the base-2 log-sum-exp (LSE) of each query's scores. A causal mask is aligned with the last key.
        """


class MlaLayer(NamedTuple):
    """One layer's cache and weights, and the kernels of their card."""

    cache: LayerCache
    k_b: DeviceMatrices
    v_b: DeviceMatrices
    attention: Attention
    matmul: Matmul

    def absorbed(self, metadata: AttentionMetadata, queries: torch.Tensor) -> torch.Tensor:
        latent_queries = self.matmul.linear(queries, self.k_b, dtype=_DTYPE)
        return self.matmul.linear(self.attention.attend(metadata, self.cache, latent_queries), self.v_b)


class _LongChunk(NamedTuple):
    rows: slice
    pages: torch.Tensor
    length: int  # of its context, its own rows included


class _ShortChunks(NamedTuple):
    rows: torch.Tensor  # of the step
    metadata: AttentionMetadata  # as if the step had no others


class _Split(NamedTuple):
    expanded: list[_LongChunk]
    absorbed: list[_ShortChunks]


class ExpandedMla:
    """Expands a step's long chunks, and leaves the others absorbed. It keeps a step's split while its metadata lives.

    Both go a bounded amount at a time. So the scratch depends on neither the context nor the mix of chunks, and the
    profile run shows it.
    """

    def __init__(
        self,
        shape: MlaShape,
        prefill: Prefill,
        shortest: float | None = None,
        workspace_values: int = _WORKSPACE_VALUES,
        most_queries: int = _MOST_QUERIES,
    ) -> None:
        self._shape, self._prefill = shape, prefill
        self._shortest = shortest or shape.break_even
        self._workspace_values, self._most_queries = workspace_values, most_queries
        self._splits: WeakKeyDictionary[AttentionMetadata, _Split] = WeakKeyDictionary()

    def split(self, metadata: AttentionMetadata) -> list[AttentionMetadata]:
        """Chooses each chunk's form. Returns the parts of the step that the absorbed kernel must be planned for."""
        if metadata.is_bucket:
            return [metadata]
        counts = np.diff(metadata.host.row_starts).tolist()
        long = [_long_chunk(metadata, chunk) for chunk, count in enumerate(counts) if count >= self._shortest]
        batches = list(self._batches(counts))
        if not long and len(batches) == 1:
            return [metadata]
        self._splits[metadata] = _Split(long, [_short_chunks(metadata, batch) for batch in batches])
        return [part.metadata for part in self._splits[metadata].absorbed]

    def _batches(self, counts: Sequence[int]) -> Iterator[list[int]]:
        """The short chunks, in batches of a bounded number of rows."""
        batch: list[int] = []
        rows = 0
        for chunk, count in enumerate(counts):
            if count >= self._shortest:
                continue
            if batch and (rows + count) * self._shape.heads.count > self._most_queries:
                yield batch
                batch, rows = [], 0
            batch.append(chunk)
            rows += count
        if batch:
            yield batch

    def attend(self, layer: MlaLayer, metadata: AttentionMetadata, queries: torch.Tensor) -> torch.Tensor:
        """`Operations.attend_latent` for the metadata's rows, in float32. It never waits for the device."""
        if metadata not in self._splits:
            return layer.absorbed(metadata, queries)
        split, heads = self._splits[metadata], self._shape.heads.count
        out = queries.new_empty(metadata.rows, heads * self._shape.value_size, dtype=torch.float32)
        for rows, part in split.absorbed:
            out[rows] = layer.absorbed(part, queries[rows])
        if split.expanded:
            k_b, v_b = (layer.matmul.dequantise(matrices, _DTYPE) for matrices in (layer.k_b, layer.v_b))
            for chunk in split.expanded:
                by_head = (torch.unflatten(rows[chunk.rows], 1, (heads, -1)) for rows in (queries, out))
                self._attend_expanded(chunk, layer.cache, k_b, v_b, *by_head)
        return out

    def _attend_expanded(
        self,
        chunk: _LongChunk,
        cache: LayerCache,
        k_b: torch.Tensor,
        v_b: torch.Tensor,
        queries: torch.Tensor,
        out: torch.Tensor,
    ) -> None:
        """Takes a piece of the context and a group of heads at a time, and merges the pieces by their LSE.

        The newest piece holds the whole chunk, so it alone needs a mask, and every query sees some key of every piece.
        """
        shape, tokens = self._shape, len(queries)
        groups = _even_slices(shape.heads.count, max(1, self._most_queries // tokens))
        values_per_token = groups[0].stop * (shape.key_size + shape.value_size)
        piece = max(tokens, self._workspace_values // values_per_token)
        workspace = k_b.new_empty(piece * values_per_token)  # whole even for a short context, as the profile run's is
        lse = out.new_empty(out.shape[:2])
        for end in range(chunk.length, 0, -piece):
            latents, is_newest = _read_latents(cache, chunk.pages, max(0, end - piece), end), end == chunk.length
            for heads in groups:
                keys, values = self._expand(latents, k_b[heads], v_b[heads], workspace)
                narrowed = saturate(queries[:, heads], _DTYPE).contiguous()
                part, part_lse = self._prefill(narrowed, keys, values, shape.heads.scale, is_newest)
                if is_newest:
                    out[:, heads], lse[:, heads] = part, part_lse
                else:
                    lse[:, heads] = torch.logaddexp2(lse[:, heads], part_lse)
                    out[:, heads].lerp_(part.float(), (part_lse - lse[:, heads]).exp2_()[..., None])

    def _expand(
        self, latents: torch.Tensor, k_b: torch.Tensor, v_b: torch.Tensor, workspace: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Keys and values as [token, head, value]. cuBLAS writes them straight into place."""
        shape, tokens, (heads, latent_size, _) = self._shape, len(latents), k_b.shape
        sizes = [tokens * heads * size for size in (shape.key_size, shape.value_size)]
        keys, values = (part.view(tokens, heads, -1) for part in torch.split(workspace[: sum(sizes)], sizes))
        for_each_head = latents[:, :latent_size].expand(heads, -1, -1)
        torch.bmm(for_each_head, k_b, out=keys[..., : shape.content_size].transpose(0, 1))
        torch.bmm(for_each_head, v_b.mT, out=values.transpose(0, 1))
        keys[..., shape.content_size :] = latents[:, None, latent_size:]
        return keys, values


def _even_slices(count: int, most: int) -> list[slice]:
    size = math.ceil(count / math.ceil(count / most))
    return [slice(first, first + size) for first in range(0, count, size)]


def _read_latents(cache: LayerCache, pages: torch.Tensor, start: int, end: int) -> torch.Tensor:
    """A request's cached keys at these positions, as [token, value]."""
    keys, _ = cache.read((pages[start // PAGE_SIZE : -(-end // PAGE_SIZE)],), _DTYPE)
    return keys.flatten(0, 2)[start % PAGE_SIZE :][: end - start]


def _long_chunk(metadata: AttentionMetadata, chunk: int) -> _LongChunk:
    host = metadata.host
    rows, pages = (slice(*starts[chunk : chunk + 2].tolist()) for starts in (host.row_starts, host.page_starts))
    return _LongChunk(rows, metadata.device.pages[pages], int(host.lengths[chunk]))


def _short_chunks(metadata: AttentionMetadata, which: Sequence[int]) -> _ShortChunks:
    host, device = metadata.host, metadata.device.pages.device
    rows, chunks = [], []
    for chunk in which:
        own = range(*host.row_starts[chunk : chunk + 2])
        pages = host.pages[slice(*host.page_starts[chunk : chunk + 2])].tolist()
        chunks.append(Chunk([0] * len(own), int(host.lengths[chunk]) - len(own), [pages]))
        rows += list(own)
    return _ShortChunks(torch.tensor(rows).to(device, non_blocking=True), AttentionMetadata.for_step(chunks, device))
