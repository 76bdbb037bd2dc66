"""Builds a library's kernels. Importing an optional one may fail, so that is part of its check."""

from typing import Literal

import torch

from engine.backends.cuda.attention import Attention, Heads, LayerCache, TorchAttention
from engine.backends.cuda.attention.flashinfer_jit import prepare_jit
from engine.backends.cuda.attention.mla import Prefill
from engine.backends.cuda.choice import KernelSelector, Library
from engine.backends.cuda.fused import Fused
from engine.backends.cuda.matmul.interface import Matmul
from engine.backends.cuda.matmul.torch_matmul import TorchMatmul
from engine.backends.cuda.recurrence import Recurrence, TorchRecurrence
from engine.backends.cuda.recurrence.chunked import ChunkedRecurrence
from engine.backends.cuda.rowwise.interface import Rowwise
from engine.backends.cuda.rowwise.torch_rowwise import TorchRowwise
from engine.backends.cuda.sampling import Picker, TorchPicker
from engine.backends.cuda.sparse import Sparse, TorchSparse


class Libraries:
    def __init__(self, selector: KernelSelector, device: torch.device) -> None:
        self._selector = selector
        self._device = device

    def attention(self, library: Library, heads: Heads) -> Attention:
        if library == "torch":
            return TorchAttention(heads)
        if library == "Triton":
            from engine.backends.cuda.attention.triton_attention import TritonAttention

            card, is_int8 = self._selector.card, self._selector.kv_dtype == "int8"
            return TritonAttention(heads, card.shared_memory, card.processors, is_int8=is_int8)

        prepare_jit()
        from engine.backends.cuda.attention.flashinfer_attention import FlashInferAttention

        if "triton" not in self._selector.packages:
            return FlashInferAttention(heads, self._device, LayerCache.store, _flashinfer_backend(library))

        from engine.backends.cuda.attention.triton_attention import store

        return FlashInferAttention(heads, self._device, store, _flashinfer_backend(library))

    def prefill(self, library: Library) -> Prefill | None:
        """For MLA's expanded form. The absorbed form needs none."""
        if library == "absorbed":
            return None
        if library == "Triton":
            from engine.backends.cuda.attention.triton_prefill import TritonPrefill

            return TritonPrefill(self._selector.card.shared_memory)

        prepare_jit()
        from engine.backends.cuda.attention.flashinfer_attention import FlashInferPrefill

        return FlashInferPrefill(_flashinfer_backend(library))

    def sparse(self, library: Library) -> Sparse:
        if library == "torch":
            return TorchSparse()

        from engine.backends.cuda.sparse.triton_sparse import TritonSparse

        return TritonSparse(self._selector.card.shared_memory, self._selector.card.processors)

    def recurrence(self, library: Library) -> Recurrence:
        if library == "torch":
            return TorchRecurrence()

        from engine.backends.cuda.recurrence.triton_recurrence import TritonRecurrence

        if library == "Triton":
            return TritonRecurrence()

        from fla.ops.gated_delta_rule import chunk_gated_delta_rule
        from fla.ops.kda import chunk_kda

        return ChunkedRecurrence(TritonRecurrence(), chunk_gated_delta_rule, chunk_kda)

    def matmul(self, library: Library) -> Matmul:
        if library == "torch":
            return TorchMatmul()

        from engine.backends.cuda.matmul.cublas import CublasMatmul
        from engine.backends.cuda.matmul.matvec import MatvecMatmul
        from engine.backends.cuda.matmul.triton_matmul import TritonMatmul

        kinds = {"cuBLAS": CublasMatmul, "Triton": MatvecMatmul, "general Triton": TritonMatmul}
        return kinds[library](self._selector.card.dtype)

    def fused(self, library: Library) -> Fused | None:
        """torch has none, and leaves the work to the separate operations."""
        if library == "torch":
            return None

        from engine.backends.cuda.fused.triton_fused import TritonFused

        return TritonFused()

    def picker(self, library: Library) -> Picker:
        if library == "torch":
            return TorchPicker()

        from engine.backends.cuda.sampling.triton_picker import TritonPicker

        return TritonPicker()

    def rowwise(self, library: Library) -> Rowwise:
        if library == "torch":
            return TorchRowwise()

        from engine.backends.cuda.rowwise.triton_rowwise import TritonRowwise

        return TritonRowwise()


def _flashinfer_backend(library: Library) -> Literal["fa2", "fa3"]:
    return "fa3" if library == "FlashInfer fa3" else "fa2"
