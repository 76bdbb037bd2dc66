"""Runs an attention kernel through each kind of step, on scattered pages whose unused slots hold NaN."""

from collections.abc import Sequence

import torch

from engine.backends.cuda.attention import Attention, AttentionMetadata, Heads, KvDtype, LayerCache
from engine.backends.cuda.self_check.comparison import compare, random_rows
from engine.backends.interface import Chunk
from engine.backends.reference.operations import ReferenceOperations
from engine.model.image_lookups import ImageEndsLookup
from engine.placement.capacity import PAGE_SIZE
from engine.weights.tensor import from_array
from ktcore.messages import ImageSpan

_HISTORIES = (0, 45, 2 * PAGE_SIZE - 1)  # of three requests
_LONGEST_HISTORY = 300  # of a fourth, unless that would not outgrow the window
_ADDED_TOKENS = 20  # at most, to that one
_BUCKET_ROWS = 4
SCORE_SPREAD = 2.0  # so that a few keys matter, and losing one of them shows


class AttentionTrial:
    """The same requests in a cache on the device and in the reference's."""

    def __init__(
        self,
        heads: Heads,
        device: torch.device,
        histories: Sequence[int],
        context: int,
        cache_dtype: torch.dtype = torch.float16,
        kv_dtype: KvDtype = "f16",
    ) -> None:
        self._heads = heads
        self._device = device
        width = -(-context // PAGE_SIZE)
        self.pages = len(histories) * width
        order = torch.randperm(self.pages, generator=torch.Generator().manual_seed(0))
        self._tables: list[list[int]] = order.view(-1, width).tolist()
        self._lengths = [0] * len(histories)
        self.reference = ReferenceOperations({heads.cache: self.pages}, kv_dtype)
        self._sinks = SCORE_SPREAD * (2 + random_rows(1, heads.count)[0]) if heads.has_sinks else None
        self.cache = LayerCache(heads.cache, self.pages, device, cache_dtype, kv_dtype=kv_dtype)
        self.cache.data.fill_(torch.nan)
        if chunks := self.advance(histories):
            self._write_history(chunks)

    def advance(self, counts: Sequence[int]) -> list[Chunk]:
        """The next step, with this many tokens of each request."""
        requests = zip(counts, self._lengths, self._tables, strict=True)
        chunks = [Chunk([0] * count, start, [pages]) for count, start, pages in requests]
        self._lengths = [chunk.start + len(chunk.tokens) for chunk in chunks]
        return [_with_image(chunk) if self._heads.looks_ahead else chunk for chunk in chunks if chunk.tokens]

    def metadata(self, chunks: Sequence[Chunk]) -> AttentionMetadata:
        return AttentionMetadata.for_step(chunks, self._device, self._heads.cache.window)

    def bucket(self, rows: int) -> AttentionMetadata:
        context = PAGE_SIZE * len(self._tables[0])
        return AttentionMetadata.for_bucket(rows, context, self.pages, self._device, self._heads.cache.window)

    def step(
        self,
        attention: Attention,
        chunks: Sequence[Chunk],
        metadata: AttentionMetadata,
        dtype: torch.dtype = torch.float32,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The kernel's result and the reference's, less any padded rows."""
        real = sum(len(chunk.tokens) for chunk in chunks)
        inputs = [rows.to(dtype) for rows in self._inputs(metadata.rows, self._heads.count)]
        queries, keys, values = (rows.to(self._device) for rows in inputs)
        sinks = None if self._sinks is None else self._sinks.to(self._device)
        self._spoil_behind_window(chunks)
        attention.plan(metadata)
        attention.store(metadata, self.cache, keys, values)
        ahead = [_count_ahead(chunks).to(self._device)] if self._heads.looks_ahead else []
        actual = attention.attend(metadata, self.cache, queries, sinks, *ahead)
        return actual[:real], self._expect(chunks, self._sinks, *(rows[:real].float() for rows in inputs))

    def _spoil_behind_window(self, chunks: Sequence[Chunk]) -> None:
        if window := self._heads.cache.window:
            behind = [
                page for chunk in chunks for page in chunk.tables[0][: max(0, chunk.start + 1 - window) // PAGE_SIZE]
            ]
            self.cache.data[behind] = torch.nan

    def _write_history(self, chunks: Sequence[Chunk]) -> None:
        metadata = self.metadata(chunks)
        queries, keys, values = self._inputs(metadata.rows, self._heads.cache.heads)  # the fewest queries, for speed
        self.cache.store(metadata, keys.to(self._device), values.to(self._device))
        self._expect(chunks, None, queries, keys, values)

    def _inputs(self, rows: int, query_heads: int) -> list[torch.Tensor]:
        shape, seed = self._heads.cache, 3 * sum(self._lengths)
        gain = SCORE_SPREAD / (self._heads.scale * shape.key_size**0.5)
        queries = random_rows(rows, query_heads * shape.key_size, seed) * gain
        keys = random_rows(rows, shape.heads * shape.key_size, seed + 1)
        return [queries, keys, keys if shape.latent else random_rows(rows, shape.heads * shape.value_size, seed + 2)]

    def _expect(self, chunks: Sequence[Chunk], sinks: torch.Tensor | None, *inputs: torch.Tensor) -> torch.Tensor:
        queries, keys, values = inputs
        self.reference.begin_step(chunks, [])
        scores = None if sinks is None else from_array(sinks.numpy())
        self.reference.write_cache(0, self._heads.cache, keys, values)
        ends = self.reference.look_up(ImageEndsLookup()) if self._heads.looks_ahead else None
        return self.reference.attend(0, self._heads.cache, queries, self._heads.scale, scores, ends)


def _with_image(chunk: Chunk) -> Chunk:
    """A long chunk keeps some text on both sides of it."""
    margin = len(chunk.tokens) // 8
    length = len(chunk.tokens) - 2 * margin
    return chunk._replace(images=[ImageSpan(chunk.start + margin, length, b"", 0, (1, length))])


def _count_ahead(chunks: Sequence[Chunk]) -> torch.Tensor:
    causal_ends = torch.cat([torch.arange(len(chunk.tokens)) + chunk.start + 1 for chunk in chunks])
    return (torch.from_numpy(ImageEndsLookup().rows(chunks))[:, 0] - causal_ends).int()


def check_attention(attention: Attention, heads: Heads, device: torch.device, kv_dtype: KvDtype = "f16") -> None:
    longest = max(_LONGEST_HISTORY, (heads.cache.window or 0) + 3 * PAGE_SIZE // 2)
    trial = AttentionTrial(heads, device, (*_HISTORIES, longest), longest + _ADDED_TOKENS, kv_dtype=kv_dtype)
    # Of the queries. `attn_k_b` writes float16, and so does the fused RoPE kernel, which an int8 cache does without.
    eager_dtype = torch.float16 if heads.cache.latent or kv_dtype == "f16" else torch.float32
    # Prompts beside decodes, a few tokens on a long context, and decodes alone.
    for counts in ((21, 18, 1, 1), (0, 0, 0, 3), (0, 0, 1, 1)):
        chunks = trial.advance(counts)
        compare(*trial.step(attention, chunks, trial.metadata(chunks), eager_dtype))
    if heads.looks_ahead:  # a step with image tokens is never a bucket's
        return
    bucket = trial.bucket(_BUCKET_ROWS)
    for counts in ((1, 0, 0, 2), (0, 1, 0, 0)):
        chunks = trial.advance(counts)
        bucket.fill(chunks)
        compare(*trial.step(attention, chunks, bucket, torch.float16))
