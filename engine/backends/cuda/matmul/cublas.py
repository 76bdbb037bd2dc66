"""Long matmuls by cuBLAS: a tile of weights is dequantised to float16, and torch multiplies by it into float32."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import torch
from triton import cdiv

from engine.backends.cuda.matmul import kernels
from engine.backends.cuda.matmul.triton_fields import format_constants
from engine.backends.cuda.matmul.triton_matmul import Glu, Inputs, Pairs, TritonMatmul, dequantise_rows, epilogue
from engine.backends.cuda.matmul.weights import NO_EXTRAS, DeviceMatrices, ExpertExtras

_TILE_ROWS = 64  # a tile is a multiple of this, so that cuBLAS and our own passes see aligned rows
_FINISH_TOKENS, _FINISH_WIDTH = 8, 256


class CublasMatmul(TritonMatmul):
    """Takes every single matrix to cuBLAS, however few the tokens. Stacks and float32 matrices stay with Triton."""

    def __init__(self, dtype: torch.dtype, tile_bytes: int = 64 << 20) -> None:
        super().__init__(dtype)
        self._tile_bytes = tile_bytes  # the most that a tile's weights take, and its products again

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
        if loads is None:
            return super().experts(x, gate, up, down, ids, topk_weights, extras)
        order, total = ids.flatten().argsort(stable=True), x.new_zeros(len(x), down.rows, dtype=torch.float32)
        tokens, shares = order // ids.shape[1], topk_weights.flatten()[order, None]
        edges = itertools.accumulate(loads, initial=len(order) - sum(loads))  # the ids of -1 come first
        for expert, (start, stop) in enumerate(itertools.pairwise(edges)):
            if start < stop:
                outputs = self._expert(x[tokens[start:stop]], (gate, up, down), extras, expert)
                total.index_add_(0, tokens[start:stop], outputs.mul_(shares[start:stop]))
        return total

    def _expert(
        self, x: torch.Tensor, stacks: Sequence[DeviceMatrices], extras: ExpertExtras, expert: int
    ) -> torch.Tensor:
        gate, up, down = (replace(stack, places=stack.places[expert : expert + 1]) for stack in stacks)
        gate_bias, up_bias, down_bias = (None if bias is None else bias[expert] for bias in extras[:3])
        own = extras._replace(gate_bias=gate_bias, up_bias=up_bias)
        return self.linear(self._inner(Inputs(x, gate.columns), gate, up, Pairs(len(x)), own), down, down_bias)

    def _matmul(
        self,
        out: torch.Tensor,
        inputs: Inputs,
        matrices: DeviceMatrices,
        pairs: Pairs,
        bias: torch.Tensor | None = None,
        activation: Glu | None = None,
        first_row: int = 0,
    ) -> None:
        if pairs.is_routed or matrices.count > 1 or matrices.format == "F32":
            super()._matmul(out, inputs, matrices, pairs, bias, activation, first_row)
            return
        (x, scales), tokens, rows, columns = inputs.narrowed, pairs.tokens, matrices.rows, matrices.columns
        step = max(1, self._tile_bytes // max(2 * columns, 4 * tokens) // _TILE_ROWS) * _TILE_ROWS
        source, after = (matrices.arena, matrices.places, rows, columns), epilogue(scales, bias, activation)
        constants = format_constants(matrices.format)[1], _FINISH_TOKENS, _FINISH_WIDTH
        for row in range(0, rows, step):
            span = range(row, min(row + step, rows))
            products = _multiply(x, dequantise_rows(matrices, span, torch.float16, is_row_scaled=False)[0])
            kernels.finish[cdiv(tokens, _FINISH_TOKENS), cdiv(len(span), _FINISH_WIDTH)](
                out, out.stride(0), products, tokens, len(span), scales, *source, row, *after, *constants
            )
            del products  # before the next tile's are made


def _multiply(x: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Float16 operands, with float32 sums and results, which cannot overflow. torch has that only for cards."""
    if x.is_cuda:
        return torch.mm(x, weights.T, out_dtype=torch.float32)
    return x.float() @ weights.float().T
