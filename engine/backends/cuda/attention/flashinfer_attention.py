"""Paged attention through FlashInfer 0.7. `choice.py` knows which cards and shapes it can serve."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple
from weakref import WeakKeyDictionary

import flashinfer
import numpy as np
import torch

from engine.backends.cuda.attention.cache import LayerCache, saturate
from engine.backends.cuda.attention.interface import Heads
from engine.backends.cuda.attention.metadata import AttentionMetadata, Integers
from engine.placement.capacity import PAGE_SIZE

Store = Callable[[LayerCache, AttentionMetadata, torch.Tensor, torch.Tensor], None]
Wrapper = Any
# Its "auto" backend may change kernels with the batch, to ones that the self-check never saw. These two are compiled on
# this machine, and are the only ones whose MLA can be planned again under a CUDA graph.
Backend = Literal["fa2", "fa3"]

_DTYPE = torch.float16
_DTYPES = {"q_data_type": _DTYPE, "kv_data_type": _DTYPE}
_GQA_WORKSPACE_BYTES = 128 << 20
_MLA_WORKSPACE_BYTES = 64 << 20  # it needs about 128 KiB for each SM
# The MLA planner refuses more than 16,384 tiles of 64 heads or more, splits included. This is half of that.
_MOST_MLA_HEADS = 8192 * 64


class _Piece(NamedTuple):
    """Some rows of a step, and the wrapper planned for them. Only a long MLA step has more than one piece."""

    rows: slice
    wrapper: Wrapper


class _HostTables(NamedTuple):
    """On the host, where the MLA planner reads them. FlashInfer copies them to the device itself."""

    row_starts: Integers
    page_starts: Integers
    pages: Integers
    lengths: Integers


class FlashInferAttention:
    """Owns FlashInfer's workspace and wrappers for one shape of heads.

    Each bucket has its own wrapper, because its CUDA graph holds the addresses of that wrapper's buffers. Eager steps
    share wrappers, so planning one undoes the plan of the one before.
    """

    suits_graphs = True

    def __init__(
        self, heads: Heads, device: torch.device, store: Store = LayerCache.store, backend: Backend = "fa2"
    ) -> None:
        self._heads = heads
        self._store = store
        self._backend = backend
        self._window_left = heads.cache.window - 1 if heads.cache.window else -1  # it leaves out the query's own token
        nbytes = _MLA_WORKSPACE_BYTES if heads.cache.latent else _GQA_WORKSPACE_BYTES
        self._workspace = torch.zeros(nbytes, dtype=torch.uint8, device=device)
        self._shared_wrappers: dict[tuple[bool, int], Wrapper] = {}  # by whether it decodes, and its piece of the step
        self._pieces: WeakKeyDictionary[AttentionMetadata, list[_Piece]] = WeakKeyDictionary()

    def plan(self, *parts: AttentionMetadata) -> None:
        if any(not metadata.is_bucket and metadata not in self._pieces for metadata in parts):
            self._take_shared_wrappers(parts)
        for metadata in parts:
            if metadata not in self._pieces:
                self._pieces[metadata] = [_Piece(slice(0, metadata.rows), self._bucket_wrapper(metadata))]
            for rows, wrapper in self._pieces[metadata]:
                if self._heads.cache.latent:
                    self._plan_mla(wrapper, _host_tables(metadata, rows))
                else:
                    self._plan_gqa(wrapper, metadata)

    def store(self, metadata: AttentionMetadata, cache: LayerCache, keys: torch.Tensor, values: torch.Tensor) -> None:
        self._store(cache, metadata, keys, values)

    def attend(
        self,
        metadata: AttentionMetadata,
        cache: LayerCache,
        queries: torch.Tensor,
        sinks: torch.Tensor | None = None,
        ahead: torch.Tensor | None = None,
    ) -> torch.Tensor:
        assert ahead is None
        heads = saturate(queries, _DTYPE).contiguous().view(metadata.rows, self._heads.count, -1)
        out = heads.new_empty(metadata.rows, self._heads.count, cache.shape.value_size)
        extras = () if sinks is None else (sinks, self._heads.scale)
        for rows, wrapper in self._pieces[metadata]:
            if cache.shape.latent:
                wrapper.run(query=heads[rows], kv_cache=cache.keys[:, :, 0], out=out[rows])
            else:
                wrapper.run(heads[rows], (cache.keys, cache.values), *extras, out=out[rows])
        return out.flatten(1).to(queries.dtype)

    def _take_shared_wrappers(self, parts: Sequence[AttentionMetadata]) -> None:
        for earlier in [earlier for earlier in self._pieces if not earlier.is_bucket]:
            del self._pieces[earlier]  # its plan is about to be overwritten
        is_latent, numbers = self._heads.cache.latent, itertools.count()
        for metadata in parts:
            most_rows = _MOST_MLA_HEADS // self._heads.count if is_latent else metadata.rows
            self._pieces[metadata] = []
            for first in range(0, metadata.rows, most_rows):
                key = metadata.is_decode and not is_latent, next(numbers)
                if key not in self._shared_wrappers:
                    self._shared_wrappers[key] = self._mla_wrapper() if is_latent else self._gqa_wrapper(metadata)
                rows = slice(first, min(first + most_rows, metadata.rows))
                self._pieces[metadata].append(_Piece(rows, self._shared_wrappers[key]))

    def _bucket_wrapper(self, metadata: AttentionMetadata) -> Wrapper:
        ours = metadata.device
        row_starts, page_starts, lengths, pages = map(
            torch.zeros_like, (ours.row_starts, ours.page_starts, ours.lengths, ours.pages)
        )
        if self._heads.cache.latent:
            buffers = {"qo_indptr": row_starts, "kv_indptr": page_starts, "kv_indices": pages, "kv_len_arr": lengths}
            return self._mla_wrapper(use_cuda_graph=True, **buffers)
        return self._gqa_wrapper(
            metadata,
            use_cuda_graph=True,
            paged_kv_indptr_buffer=page_starts,
            paged_kv_indices_buffer=pages,
            paged_kv_last_page_len_buffer=lengths,
        )

    def _mla_wrapper(self, **options: Any) -> Wrapper:
        return flashinfer.mla.BatchMLAPagedAttentionWrapper(self._workspace, backend=self._backend, **options)

    def _gqa_wrapper(self, metadata: AttentionMetadata, **options: Any) -> Wrapper:
        """A decode takes fa2 on every card, because fa3's GQA kernel does not split a long context among the SMs."""
        options |= {"kv_layout": "NHD", "backend": "fa2" if metadata.is_decode else self._backend}
        if self._heads.has_sinks:  # they take a variant of the kernel, which is compiled as its wrapper is made
            size = self._heads.cache.key_size
            options |= {"head_dim_qk": size, "head_dim_vo": size, "window_left": self._window_left, **_DTYPES}
            if metadata.is_decode:
                return flashinfer.BatchDecodeWithAttentionSinkWrapper(self._workspace, **options)
            return flashinfer.BatchAttentionWithAttentionSinkWrapper(self._workspace, **options)
        if metadata.is_decode:  # with tensor cores it takes any GQA group size, and reuses the prefill's module
            return flashinfer.BatchDecodeWithPagedKVCacheWrapper(self._workspace, use_tensor_cores=True, **options)
        return flashinfer.BatchPrefillWithPagedKVCacheWrapper(self._workspace, **options)

    def _plan_mla(self, wrapper: Wrapper, tables: _HostTables) -> None:
        shape = self._heads.cache
        wrapper.plan(
            metadata=flashinfer.mla.MLAPlanMetadata.csr(*map(self._staged, tables)),
            num_heads=self._heads.count,
            head_dim_ckv=shape.value_size,
            head_dim_kpe=shape.key_size - shape.value_size,
            page_size=PAGE_SIZE,
            causal=True,
            sm_scale=self._heads.scale,
            **_DTYPES,
        )

    def _plan_gqa(self, wrapper: Wrapper, metadata: AttentionMetadata) -> None:
        """The pages are the device's, because a bucket's wrapper would copy the host's with a wait for the stream."""
        heads, host = self._heads, metadata.host
        pages, last_lengths = metadata.device.pages[: host.page_starts[-1]], (host.lengths - 1) % PAGE_SIZE + 1
        page_table = self._staged(host.page_starts), pages, self._staged(last_lengths)
        sizes = heads.count, heads.cache.heads, heads.cache.key_size, PAGE_SIZE
        options = {"sm_scale": heads.scale, "window_left": self._window_left, **_DTYPES}
        if metadata.is_decode:
            wrapper.plan(*page_table, *sizes, **options)
        else:
            wrapper.plan(self._staged(host.row_starts), *page_table, *sizes, causal=True, **options)

    def _staged(self, table: Integers) -> torch.Tensor:
        """A pinned copy, which FlashInfer can upload with no wait. torch keeps its memory until that has been read."""
        copy = torch.from_numpy(table.astype(np.int32))
        return copy.pin_memory() if self._workspace.is_cuda else copy


class FlashInferPrefill:
    """For MLA's expanded form. This is the ragged prefill's kernel for one sequence, which needs no plan."""

    def __init__(self, backend: Backend = "fa2") -> None:
        self._backend = backend

    def __call__(
        self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float, is_causal: bool
    ) -> tuple[torch.Tensor, torch.Tensor]:
        out, lse = flashinfer.single_prefill_with_kv_cache(
            queries, keys, values, causal=is_causal, sm_scale=scale, backend=self._backend, return_lse=True
        )
        return out, lse


def _host_tables(metadata: AttentionMetadata, rows: slice) -> _HostTables:
    """As if the step had only these rows. Only the last of their chunks can end sooner than it really does."""
    host = metadata.host
    first, end = (
        int(host.row_starts.searchsorted(rows.start, "right")) - 1,
        int(host.row_starts.searchsorted(rows.stop)),
    )
    row_starts = host.row_starts[first : end + 1].clip(rows.start, rows.stop)
    lengths = host.positions[row_starts[1:] - 1] + 1
    page_starts = np.append(0, np.cumsum(-(-lengths // PAGE_SIZE)))
    pages = host.pages[host.page_starts[first] :][: page_starts[-1]]
    return _HostTables(row_starts - rows.start, page_starts, pages, lengths)
