"""Matmuls by Triton kernels that read the quantised blocks. They launch on torch's current device and stream."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from triton import cdiv

from engine.backends.cuda.matmul import kernels
from engine.backends.cuda.matmul.interface import Projection
from engine.backends.cuda.matmul.tiling import (
    GEMV_TOKENS,
    ROUTED_GEMV_TOKENS,
    gemm_tiling,
    gemv_tiling,
    group_by_expert,
)
from engine.backends.cuda.matmul.torch_matmul import saturated
from engine.backends.cuda.matmul.triton_fields import format_constants
from engine.backends.cuda.matmul.weights import NO_EXTRAS, DeviceMatrices, ExpertExtras

_EMBED_GROUPS = 128
_DEQUANTISE_ROWS, _DEQUANTISE_GROUPS = 32, 8
_PASS_ROWS, _PASS_WIDTH = 8, 256  # a program of the kernels that only pass over activations


class Glu(NamedTuple):
    """g * sigmoid(sharpness * g + cubic * g^3) * (u + shift), with gate g at most the limit and up u within it."""

    limit: float
    sharpness: float
    cubic: float
    shift: float

    @classmethod
    def of(cls, extras: ExpertExtras) -> "Glu":
        if clamp := extras.clamp:
            return cls(float(clamp.limit), float(clamp.sharpness), 0.0, float(clamp.up_offset))
        return _GELU if extras.activation == "gelu" else _SILU


_SILU = Glu(torch.inf, 1.0, 0.0, 0.0)
# GELU's tanh approximation has this form too, because (1 + tanh(z)) / 2 is sigmoid(2 z).
_GELU = Glu(torch.inf, math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi), 0.0)


class Inputs:
    """A matmul's input rows in float32, and a scaled float16 copy that is made once, when a GEMM first needs it."""

    def __init__(self, rows: torch.Tensor, columns: int, pairs_per_row: int = 1) -> None:
        self.rows = rows.float().contiguous()
        self.pairs_per_row = pairs_per_row
        self._columns = columns

    @classmethod
    def of(cls, x: torch.Tensor, matrices: DeviceMatrices) -> "Inputs":
        """A row for each head of each token."""
        return cls(x.reshape(len(x) * matrices.count, x.shape[1] // matrices.count), matrices.columns)

    @functools.cached_property
    def narrowed(self) -> tuple[torch.Tensor, torch.Tensor]:
        x, count, columns = self.rows, len(self.rows), self._columns
        out, scales = x.new_empty(count, columns, dtype=torch.float16), x.new_empty(count)
        grid = (cdiv(count, _PASS_ROWS),)
        kernels.narrow[grid](out, scales, x, x.stride(0), count, columns, _PASS_ROWS, _PASS_WIDTH)
        return out, scales


class Pairs:
    """Which matrix each row of a matmul's output comes from: its head's, or the one that `ids` names."""

    def __init__(self, tokens: int, heads: int = 1, ids: torch.Tensor | None = None) -> None:
        self.tokens, self.heads, self.ids = tokens, heads, ids
        self.is_routed = ids is not None
        self.items = tokens if ids is None else ids.numel()
        self._groups: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def grouped(self, experts: int, size: int) -> tuple[torch.Tensor, torch.Tensor]:
        assert self.ids is not None
        if size not in self._groups:
            self._groups[size] = group_by_expert(self.ids, experts, size)
        return self._groups[size]


def dequantise_rows(matrices: DeviceMatrices, rows: range, dtype: torch.dtype, *, is_row_scaled: bool) -> torch.Tensor:
    """These rows of each matrix, as [count, rows, columns]."""
    out = matrices.arena.new_empty(matrices.count, len(rows), matrices.columns, dtype=dtype)
    source = (matrices.arena, matrices.places, matrices.table, matrices.rows, matrices.columns)
    grid = (cdiv(len(rows), _DEQUANTISE_ROWS), cdiv(matrices.columns, 16 * _DEQUANTISE_GROUPS), matrices.count)
    constants = (*format_constants(matrices.format), _DEQUANTISE_ROWS, _DEQUANTISE_GROUPS)
    kernels.dequantise[grid](out, *source, rows.start, rows.stop, int(is_row_scaled), *constants)
    return out


def epilogue(stand_in: torch.Tensor, bias: torch.Tensor | None, glu: Glu | None) -> tuple[torch.Tensor | float, ...]:
    """The kernels' arguments for what follows the sums. They are flags at run time, so one variant serves them all."""
    return stand_in if bias is None else bias, int(bias is not None), int(glu is not None), *(glu or _SILU)


class TritonMatmul:
    """The general kernels, which assume nothing of a card. Each matrix is a launch."""

    def __init__(self, dtype: torch.dtype = torch.float32, scratch: int = 1 << 25) -> None:
        """GEMMs round their operands to `dtype`; float16 puts them on tensor cores. GEMVs are always float32."""
        self._dtype = dtype
        self._scratch = scratch  # the most values of the experts' separate outputs that are held at once

    def embed(self, table: DeviceMatrices, tokens: torch.Tensor) -> torch.Tensor:
        out = tokens.new_empty(len(tokens), table.columns, dtype=torch.float32)
        source = (table.arena, table.table, table.rows, table.columns, *format_constants(table.format))
        grid = (len(tokens), cdiv(table.columns, 16 * _EMBED_GROUPS))
        kernels.embed[grid](out, tokens.contiguous(), *source, _EMBED_GROUPS)
        return out

    def dequantise(self, matrices: DeviceMatrices, dtype: torch.dtype) -> torch.Tensor:
        return dequantise_rows(matrices, range(matrices.rows), dtype, is_row_scaled=True)

    def linear(
        self,
        x: torch.Tensor,
        matrices: DeviceMatrices,
        bias: torch.Tensor | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> torch.Tensor:
        return self._linear(Inputs.of(x, matrices), len(x), matrices, bias, dtype)

    def linears(self, x: torch.Tensor, projections: Sequence[Projection]) -> list[torch.Tensor]:
        inputs: dict[tuple[int, int], Inputs] = {}  # shared, so that x is narrowed once
        outs = []
        for matrices, bias in projections:
            if (shape := (matrices.count, matrices.columns)) not in inputs:
                inputs[shape] = Inputs.of(x, matrices)
            outs.append(self._linear(inputs[shape], len(x), matrices, bias, torch.float32))
        return outs

    def feed_forward(
        self,
        x: torch.Tensor,
        gate: DeviceMatrices,
        up: DeviceMatrices,
        down: DeviceMatrices,
        extras: ExpertExtras = NO_EXTRAS,
    ) -> torch.Tensor:
        return self.linear(self._inner(Inputs(x, gate.columns), gate, up, Pairs(len(x)), extras), down)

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
        (tokens, choices), ids, topk_weights = ids.shape, ids.int().contiguous(), topk_weights.float().contiguous()
        pairs = Pairs(tokens, ids=ids)
        inner = Inputs(self._inner(Inputs(x, gate.columns, choices), gate, up, pairs, extras), down.columns)
        out = topk_weights.new_empty(tokens, down.rows)
        step = max(1, self._scratch // max(1, pairs.items) // _PASS_WIDTH) * _PASS_WIDTH
        for row in range(0, down.rows, step):
            outputs = out.new_empty(pairs.items, min(step, down.rows - row))
            self._matmul(outputs, inner, down, pairs, extras.down_bias, first_row=row)
            routing, width = (ids, down.places, topk_weights, tokens, choices), outputs.shape[1]
            kernels.combine[cdiv(tokens, _PASS_ROWS), cdiv(width, _PASS_WIDTH)](
                out[:, row:], down.rows, outputs, *routing, width, _PASS_ROWS, _PASS_WIDTH
            )
        return out

    def _linear(
        self, inputs: Inputs, tokens: int, matrices: DeviceMatrices, bias: torch.Tensor | None, dtype: torch.dtype
    ) -> torch.Tensor:
        heads, rows, passed = matrices.count, matrices.rows, inputs.rows[:, matrices.columns :]
        out = passed.new_empty(tokens * heads, rows + passed.shape[1], dtype=dtype)
        self._matmul(out, inputs, matrices, Pairs(tokens, heads), bias)
        if passed.shape[1]:
            out[:, rows:] = saturated(passed, dtype)
        return out.view(tokens, heads * out.shape[1])

    def _inner(
        self, inputs: Inputs, gate: DeviceMatrices, up: DeviceMatrices, pairs: Pairs, extras: ExpertExtras
    ) -> torch.Tensor:
        inner = inputs.rows.new_empty(pairs.items, gate.rows)
        self._matmul(inner, inputs, gate, pairs, extras.gate_bias)
        self._matmul(inner, inputs, up, pairs, extras.up_bias, Glu.of(extras))
        return inner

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
        format = format_constants(matrices.format)
        weights = (matrices.arena, matrices.places, matrices.table, matrices.rows, matrices.columns, first_row)
        shared = (*weights, *epilogue(inputs.rows, bias, activation), inputs.pairs_per_row, int(pairs.is_routed))
        x, scales, unused = inputs.rows, None, inputs.rows.view(torch.int32)
        own: tuple[torch.Tensor | int | None, ...]
        if pairs.tokens <= (ROUTED_GEMV_TOKENS if pairs.is_routed else GEMV_TOKENS):
            tiling = gemv_tiling(matrices.columns, 1 if pairs.is_routed else pairs.tokens)
            kernel, tiles = kernels.gemv, cdiv(pairs.items, tiling.tokens)
            own = (unused if pairs.ids is None else pairs.ids,)
        else:
            # Float32 weights are never rounded: they are routers, where rounding changes the choice of experts.
            if self._dtype == torch.float16 and matrices.format != "F32":
                x, scales = inputs.narrowed
            tiling = gemm_tiling(x.dtype, pairs.items * pairs.heads // matrices.count, pairs.is_routed)
            order, spans = pairs.grouped(matrices.count, tiling.tokens) if pairs.is_routed else (unused, unused)
            kernel, tiles = kernels.gemm, len(spans) if pairs.is_routed else cdiv(pairs.items, tiling.tokens)
            own = (scales, order, spans, tiles)
        grid = (tiles * cdiv(min(out.shape[1], matrices.rows), tiling.rows), pairs.heads)
        kernel[grid](out, out.stride(0), x, x.stride(0), *shared, *own, pairs.items, *format, **tiling.arguments)
