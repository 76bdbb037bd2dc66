"""Runs the kernels of sparse caches through each kind of step, on scattered pages whose unused slots hold NaN."""

from collections.abc import Iterator, Sequence

import torch

from engine.backends.cuda.attention import KvDtype, LayerCache
from engine.backends.cuda.self_check.comparison import Disagreement, compare, random_rows
from engine.backends.cuda.self_check.shapes import Compression, Selection, SparseAttention, SparseShape
from engine.backends.cuda.sparse import CacheView, Sparse, SparseGroup, SparseMetadata
from engine.backends.cuda.sparse.interface import NO_ENTRY
from engine.backends.interface import Chunk
from engine.backends.reference.operations import ReferenceOperations
from engine.backends.reference.sparse import visible_entries
from engine.model.operations import Source
from engine.placement.capacity import PAGE_SIZE, page_size_for
from engine.weights.tensor import from_array
from ktcore.description import CacheSpec, Indexer, KvSpec

Results = Iterator[tuple[torch.Tensor, torch.Tensor]]  # for each step, the kernel's and the reference's

_BUCKET_ROWS = 4
_BEYOND_BUDGET = 150  # tokens
_SCORE_SPREAD = 2.0  # so that a few keys matter, and losing one of them shows


class SparseTrial:
    """Two requests in caches on the device and in the reference's: a fresh one, and one with a history.

    Keys and values are small integers, which float16 holds exactly. So an indexer's scores are exact, and often tie.
    Those of an int8 cache are any numbers, so that its scales differ.
    """

    def __init__(
        self,
        kernel: Sparse,
        groups: Sequence[CacheSpec],
        specs: Sequence[KvSpec],
        history: int,
        device: torch.device,
        kv_dtype: KvDtype = "f16",
    ) -> None:
        self._kernel, self._device = kernel, device
        self.random = torch.Generator().manual_seed(0)
        page_size = page_size_for(groups)
        self._history = -(-history // page_size) * page_size - 4  # so that a page and its entries end in a bucket
        self._context = self._history + 2 * page_size
        width = -(-self._context // PAGE_SIZE)
        orders = [torch.randperm(2 * width, generator=self.random).view(2, width) for _ in groups]
        self._tables: list[list[list[int]]] = torch.stack(orders, 1).tolist()
        self._lengths = [0, 0]
        self.reference = ReferenceOperations(dict.fromkeys(groups, 2 * width), kv_dtype)
        self._groups = [SparseGroup.of(spec, groups, 2 * width) for spec in specs]
        self._caches = [
            LayerCache(each.spec, 2 * width, device, entries=each.entries_per_page, kv_dtype=kv_dtype)
            for each in self._groups
        ]
        for cache in self._caches:
            cache.data.fill_(torch.nan)

    def integers(self, rows: int, width: int) -> torch.Tensor:
        return torch.randint(-2, 3, (rows, width), generator=self.random).float()

    def steps(self, fresh_tokens: int = 5) -> Iterator[tuple[list[CacheView], list[int]]]:
        """Writes a step to all the caches, and yields their views and the positions of its real rows."""
        self._write((0, self._history), None)
        yield self._write((fresh_tokens, 3), None)
        buckets = [SparseMetadata.for_bucket(each, _BUCKET_ROWS, self._context, self._device) for each in self._groups]
        for counts in ((1, 2), (0, 1)):
            yield self._write(counts, buckets)

    def _write(
        self, counts: Sequence[int], buckets: Sequence[SparseMetadata] | None
    ) -> tuple[list[CacheView], list[int]]:
        requests = zip(counts, self._lengths, self._tables, strict=True)
        chunks = [Chunk([0] * count, start, tables) for count, start, tables in requests if count]
        self._lengths = [length + count for length, count in zip(self._lengths, counts, strict=True)]
        self.reference.begin_step(chunks, [])
        for bucket in buckets or ():
            bucket.fill(chunks)
        steps = buckets or [SparseMetadata.for_step(group, chunks, self._device) for group in self._groups]
        views = [CacheView(*pair) for pair in zip(steps, self._caches, strict=True)]
        for view in views:
            spec, rows = view.cache.shape, view.metadata.rows
            keys, values = (self.integers(rows, spec.heads * size) for size in (spec.key_size, spec.value_size))
            if view.cache.is_int8:
                keys, values = (part + torch.rand(part.shape, generator=self.random) - 0.5 for part in (keys, values))
            self._kernel.write_cache(view, keys.to(self._device), values.to(self._device))
            self.reference.write_cache(0, spec, keys[: sum(counts)], values[: sum(counts)])
            for chunk in chunks if spec.window else ():
                behind = max(0, chunk.start + 1 - (spec.window or 0)) // PAGE_SIZE
                view.cache.data[chunk.tables[view.metadata.group.table][:behind]] = torch.nan
        return views, [chunk.start + index for chunk in chunks for index in range(len(chunk.tokens))]


def compression_results(kernel: Sparse, shape: Compression, device: torch.device) -> Results:
    compressor = shape.compressor
    trial = SparseTrial(kernel, shape.groups, [shape.spec], 3 * compressor.ratio, device)
    bias = random_rows(compressor.ratio, compressor.width) if compressor.is_gated else None
    for (view,), positions in trial.steps(fresh_tokens=compressor.ratio + 1):
        actual = kernel.compress(view, compressor, None if bias is None else bias.flatten().to(device))
        expected = trial.reference.compress(
            0, shape.spec, compressor, None if bias is None else from_array(bias.numpy())
        )
        yield actual[: len(positions)], expected


def selection_results(kernel: Sparse, shape: Selection, device: torch.device) -> Results:
    indexer = shape.indexer
    budget = indexer.top_k * max(indexer.span, indexer.cache.tokens_per_entry)
    trial = SparseTrial(kernel, shape.groups, [indexer.cache], 2 * budget + _BEYOND_BUDGET, device)
    for (view,), positions in trial.steps():
        queries = trial.integers(view.metadata.rows, indexer.heads * indexer.head_size)
        weights = trial.integers(view.metadata.rows, indexer.heads) if indexer.weighs_heads else None
        actual = kernel.select(view, indexer, queries.to(device), None if weights is None else weights.to(device))
        yield actual[: len(positions)], trial.reference.select(0, indexer, queries, weights)


def attention_results(
    kernel: Sparse, shape: SparseAttention, device: torch.device, kv_dtype: KvDtype = "f16"
) -> Results:
    specs = [spec for spec, _ in shape.sources]
    reach = max(spec.tokens_per_entry * (each.list_size if each else spec.window or 1) for spec, each in shape.sources)
    trial = SparseTrial(kernel, shape.groups, specs, reach + _BEYOND_BUDGET, device, kv_dtype)
    sinks = _SCORE_SPREAD * (2 + random_rows(1, shape.heads)[0]) if shape.has_sinks else None
    gain = _SCORE_SPREAD / (shape.scale * (2 * specs[0].key_size) ** 0.5)
    for views, positions in trial.steps():
        rows, real = views[0].metadata.rows, len(positions)
        queries = gain * random_rows(rows, shape.heads * specs[0].key_size, positions[-1])
        sources = [
            Source(spec, _random_selection(spec, indexer, positions, rows, trial.random) if indexer else None)
            for spec, indexer in shape.sources
        ]
        views = [
            view if source.selection is None else view._replace(selection=source.selection.int().to(device))
            for view, source in zip(views, sources, strict=True)
        ]
        actual = kernel.attend_sparse(
            views, queries.to(device), shape.scale, None if sinks is None else sinks.to(device)
        )
        scores = None if sinks is None else from_array(sinks.numpy())
        yield actual[:real], trial.reference.attend_sparse(0, sources, queries[:real], shape.scale, scores)


def _random_selection(
    spec: KvSpec, indexer: Indexer, positions: Sequence[int], rows: int, random: torch.Generator
) -> torch.Tensor:
    selection = torch.full((rows, indexer.lists, indexer.list_size), NO_ENTRY)
    for lists, position in zip(selection, positions, strict=False):
        for entries in lists:
            chosen = torch.randperm(len(visible_entries(spec, position)), generator=random)[: indexer.list_size]
            entries[: len(chosen)] = chosen.sort().values
    return selection


def check_sparse(kernel: Sparse, shape: SparseShape, device: torch.device, kv_dtype: KvDtype = "f16") -> None:
    match shape:
        case Selection():
            for actual, expected in selection_results(kernel, shape, device):
                if not torch.equal(actual.cpu().long(), expected):
                    raise Disagreement("its indexer picked other entries")
        case Compression():
            for actual, expected in compression_results(kernel, shape, device):
                compare(actual + 1, expected + 1)  # a step that ends no group is all zeros, which have no typical size
        case SparseAttention():
            for actual, expected in attention_results(kernel, shape, device, kv_dtype):
                compare(actual, expected)
