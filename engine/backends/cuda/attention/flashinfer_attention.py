"""Paged attention through FlashInfer 0.7. `choice.py` knows which cards and shapes it can serve."""

from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import flashinfer
import numpy as np
import torch

from engine.backends.cuda.attention.cache import LayerCache, saturate
from engine.backends.cuda.attention.interface import Heads
from engine.backends.cuda.attention.metadata import AttentionMetadata
from engine.placement.capacity import PAGE_SIZE

Store = Callable[[LayerCache, AttentionMetadata, torch.Tensor, torch.Tensor], None]
Wrapper = Any

# FlashInfer's "auto" backend may change kernels with the batch, to ones that the self-check never saw or that cannot be
# planned again under a CUDA graph.
_BACKEND = "fa2"
_DTYPE = torch.float16
_GQA_WORKSPACE_BYTES = 128 << 20
_MLA_WORKSPACE_BYTES = 64 << 20  # it needs about 128 KiB for each SM
# The MLA planner refuses more than 16,384 tiles of 64 heads or more, splits included. This is half of that.
_MOST_MLA_HEADS = 8192 * 64


class _Piece(NamedTuple):
    """Some rows of a step, and the wrapper planned for them. Only a long MLA step has more than one piece."""

    rows: slice
    wrapper: Wrapper


class _HostTables(NamedTuple):
    """On the host, where the planners read them. FlashInfer copies them to the device itself."""

    row_starts: torch.Tensor
    page_starts: torch.Tensor
    pages: torch.Tensor
    lengths: torch.Tensor


class FlashInferAttention:
    """Owns FlashInfer's workspace and wrappers for one shape of heads.

    Each bucket has its own wrapper, because its CUDA graph holds the addresses of that wrapper's buffers. Eager steps
    share wrappers, so planning one undoes the plan of the one before.
    """

    suits_graphs = True

    def __init__(self, heads: Heads, device: torch.device, store: Store = LayerCache.store) -> None:
        self._heads = heads
        self._store = store
        nbytes = _MLA_WORKSPACE_BYTES if heads.cache.latent else _GQA_WORKSPACE_BYTES
        self._workspace = torch.zeros(nbytes, dtype=torch.uint8, device=device)
        self._shared_wrappers: dict[tuple[bool, int], Wrapper] = {}  # by whether it decodes, and its piece
        self._pieces: WeakKeyDictionary[AttentionMetadata, list[_Piece]] = WeakKeyDictionary()

    def plan(self, metadata: AttentionMetadata) -> None:
        if metadata not in self._pieces:
            if metadata.is_bucket:
                self._pieces[metadata] = [_Piece(slice(0, metadata.rows), self._bucket_wrapper(metadata))]
            else:
                self._take_shared_wrappers(metadata)
        for rows, wrapper in self._pieces[metadata]:
            if self._heads.cache.latent:
                self._plan_mla(wrapper, _host_tables(metadata, rows))
            else:
                self._plan_gqa(wrapper, _host_tables(metadata, rows), metadata.is_decode)

    def store(self, metadata: AttentionMetadata, cache: LayerCache, keys: torch.Tensor, values: torch.Tensor) -> None:
        self._store(cache, metadata, keys, values)

    def attend(
        self, metadata: AttentionMetadata, cache: LayerCache, queries: torch.Tensor, sinks: torch.Tensor | None = None
    ) -> torch.Tensor:
        assert sinks is None and not cache.shape.window
        heads = saturate(queries, _DTYPE).contiguous().view(metadata.rows, self._heads.count, -1)
        out = heads.new_empty(metadata.rows, self._heads.count, cache.shape.value_size)
        for rows, wrapper in self._pieces[metadata]:
            if cache.shape.latent:
                wrapper.run(query=heads[rows], kv_cache=cache.keys[:, :, 0], out=out[rows])
            else:
                wrapper.run(heads[rows], (cache.keys, cache.values), out=out[rows])
        return out.flatten(1).to(queries.dtype)

    def _take_shared_wrappers(self, metadata: AttentionMetadata) -> None:
        for earlier in [earlier for earlier in self._pieces if not earlier.is_bucket]:
            del self._pieces[earlier]  # its plan is about to be overwritten
        most_rows = _MOST_MLA_HEADS // self._heads.count if self._heads.cache.latent else metadata.rows
        self._pieces[metadata] = []
        for first in range(0, metadata.rows, most_rows):
            key = metadata.is_decode and not self._heads.cache.latent, first
            if key not in self._shared_wrappers:
                self._shared_wrappers[key] = self._step_wrapper(metadata)
            rows = slice(first, min(first + most_rows, metadata.rows))
            self._pieces[metadata].append(_Piece(rows, self._shared_wrappers[key]))

    def _step_wrapper(self, metadata: AttentionMetadata) -> Wrapper:
        if self._heads.cache.latent:
            return flashinfer.mla.BatchMLAPagedAttentionWrapper(self._workspace, backend=_BACKEND)
        if metadata.is_decode:
            return self._decode_wrapper()
        return flashinfer.BatchPrefillWithPagedKVCacheWrapper(self._workspace, kv_layout="NHD", backend=_BACKEND)

    def _bucket_wrapper(self, metadata: AttentionMetadata) -> Wrapper:
        tables = metadata.device
        page_starts, pages, lengths = map(torch.zeros_like, (tables.page_starts, tables.pages, tables.lengths))
        if self._heads.cache.latent:
            return flashinfer.mla.BatchMLAPagedAttentionWrapper(
                self._workspace,
                use_cuda_graph=True,
                qo_indptr=torch.zeros_like(tables.row_starts),
                kv_indptr=page_starts,
                kv_indices=pages,
                kv_len_arr=lengths,
                backend=_BACKEND,
            )
        return self._decode_wrapper(
            use_cuda_graph=True,
            paged_kv_indptr_buffer=page_starts,
            paged_kv_indices_buffer=pages,
            paged_kv_last_page_len_buffer=lengths,
        )

    def _decode_wrapper(self, **graph_options: Any) -> Wrapper:
        """With tensor cores, the decode wrapper takes any GQA group size and reuses the prefill wrapper's module."""
        return flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            self._workspace, kv_layout="NHD", use_tensor_cores=True, backend=_BACKEND, **graph_options
        )

    def _plan_mla(self, wrapper: Wrapper, tables: _HostTables) -> None:
        shape = self._heads.cache
        wrapper.plan(
            metadata=flashinfer.mla.MLAPlanMetadata.csr(*tables),
            num_heads=self._heads.count,
            head_dim_ckv=shape.value_size,
            head_dim_kpe=shape.key_size - shape.value_size,
            page_size=PAGE_SIZE,
            causal=True,
            sm_scale=self._heads.scale,
            q_data_type=_DTYPE,
            kv_data_type=_DTYPE,
        )

    def _plan_gqa(self, wrapper: Wrapper, tables: _HostTables, is_decode: bool) -> None:
        heads = self._heads
        page_table = tables.page_starts, tables.pages, (tables.lengths - 1) % PAGE_SIZE + 1
        sizes = heads.count, heads.cache.heads, heads.cache.key_size, PAGE_SIZE
        options = {"sm_scale": heads.scale, "q_data_type": _DTYPE, "kv_data_type": _DTYPE}
        if is_decode:
            wrapper.plan(*page_table, *sizes, **options)
        else:
            wrapper.plan(tables.row_starts, *page_table, *sizes, causal=True, **options)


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
    tables = row_starts - rows.start, page_starts, pages, lengths
    return _HostTables(*(torch.from_numpy(table.astype(np.int32)) for table in tables))
