"""Gives each matmul to the kernels that are faster for its number of tokens."""

from collections.abc import Sequence

import torch

from engine.backends.cuda.matmul.interface import Matmul, Projection
from engine.backends.cuda.matmul.tiling import cublas_tokens, operand_type
from engine.backends.cuda.matmul.weights import NO_EXTRAS, DeviceMatrices, ExpertExtras

# cuBLAS takes an expert in about fifteen launches, or half a millisecond of Python. Without tensor cores a V100 needs
# that long for this many multiplications in each of the expert's three matrices.
_MULTIPLICATIONS_TO_REPAY_LAUNCHES = 1 << 30


def suits_experts(capability: tuple[int, int]) -> bool:
    """Whether cuBLAS may be given routed experts. Where Triton has tensor cores, its one grouped GEMM is kept."""
    return operand_type(capability) == torch.float32


class MatmulByLength:
    def __init__(self, short: Matmul, cublas: Matmul, capability: tuple[int, int]) -> None:
        tokens = cublas_tokens(capability)
        assert tokens is not None
        self._short, self._cublas, self._tokens, self._has_experts = short, cublas, tokens, suits_experts(capability)
        self.embed, self.dequantise = short.embed, short.dequantise

    def linear(
        self,
        x: torch.Tensor,
        matrices: DeviceMatrices,
        bias: torch.Tensor | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> torch.Tensor:
        return self._for(x).linear(x, matrices, bias, dtype)

    def linears(self, x: torch.Tensor, projections: Sequence[Projection]) -> list[torch.Tensor]:
        return self._for(x).linears(x, projections)

    def feed_forward(
        self,
        x: torch.Tensor,
        gate: DeviceMatrices,
        up: DeviceMatrices,
        down: DeviceMatrices,
        extras: ExpertExtras = NO_EXTRAS,
    ) -> torch.Tensor:
        return self._for(x).feed_forward(x, gate, up, down, extras)

    def experts(
        self,
        x: torch.Tensor,
        gate: DeviceMatrices,
        up: DeviceMatrices,
        down: DeviceMatrices,
        ids: torch.Tensor,
        topk_weights: torch.Tensor,
        extras: ExpertExtras = NO_EXTRAS,
        loads: Sequence[int] | None = None,
    ) -> torch.Tensor:
        mean_load = sum(loads) / len(loads) if loads and self._has_experts else 0
        if mean_load * gate.rows * gate.columns >= _MULTIPLICATIONS_TO_REPAY_LAUNCHES:
            return self._cublas.experts(x, gate, up, down, ids, topk_weights, extras, loads)
        return self._short.experts(x, gate, up, down, ids, topk_weights, extras)

    def _for(self, x: torch.Tensor) -> Matmul:
        return self._cublas if len(x) >= self._tokens else self._short
