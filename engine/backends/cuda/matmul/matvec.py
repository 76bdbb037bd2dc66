"""A short step's matmuls by the matvec kernels, in as few launches as can be. Longer steps take the general kernels."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from triton import cdiv

from engine.backends.cuda.matmul import matvec_kernels
from engine.backends.cuda.matmul.interface import Projection
from engine.backends.cuda.matmul.tiling import GEMV_TOKENS, ROUTED_GEMV_TOKENS, matvec_tiling
from engine.backends.cuda.matmul.triton_fields import format_constants
from engine.backends.cuda.matmul.triton_matmul import Glu, TritonMatmul
from engine.backends.cuda.matmul.weights import NO_EXTRAS, DeviceMatrices, ExpertExtras


class MatvecMatmul(TritonMatmul):
    def linear(
        self,
        x: torch.Tensor,
        matrices: DeviceMatrices,
        bias: torch.Tensor | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> torch.Tensor:
        if len(x) > GEMV_TOKENS:
            return super().linear(x, matrices, bias, dtype)
        return project(x, [(matrices, bias)], dtype)[0]

    def linears(self, x: torch.Tensor, projections: Sequence[Projection]) -> list[torch.Tensor]:
        if len(x) > GEMV_TOKENS:
            return super().linears(x, projections)
        launches, outs = defaultdict(list), dict[int, torch.Tensor]()
        for index, (matrices, _) in enumerate(projections):
            is_single = matrices.count == 1 and matrices.columns == x.shape[1]
            launches[matrices.format if is_single else index].append(index)
        for indices in launches.values():
            outs.update(zip(indices, project(x, [projections[i] for i in indices], torch.float32), strict=True))
        return [outs[index] for index in range(len(projections))]

    def feed_forward(
        self,
        x: torch.Tensor,
        gate: DeviceMatrices,
        up: DeviceMatrices,
        down: DeviceMatrices,
        extras: ExpertExtras = NO_EXTRAS,
    ) -> torch.Tensor:
        if len(x) > GEMV_TOKENS:
            return super().feed_forward(x, gate, up, down, extras)
        return self.linear(gate_up(x, gate, up, extras), down)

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
        if len(x) > ROUTED_GEMV_TOKENS:
            return super().experts(x, gate, up, down, ids, topk_weights, extras)
        ids, topk_weights = ids.int().contiguous(), topk_weights.float().contiguous()
        return routed_down(gate_up(x, gate, up, extras, ids), down, extras.down_bias, ids, topk_weights)


def project(x: torch.Tensor, projections: Sequence[Projection], dtype: torch.dtype) -> list[torch.Tensor]:
    """The projections are one stack, or single matrices of one format and width."""
    stacks, biases = zip(*projections, strict=True)
    first, row_counts = stacks[0], tuple(stack.rows for stack in stacks)
    tokens, heads, columns = len(x), first.count, first.columns
    passed = x.shape[1] // heads - columns
    outs = tuple(x.new_empty(tokens, heads * (rows + passed), dtype=dtype) for rows in row_counts)
    tiling = matvec_tiling([first.format], heads * sum(row_counts), columns, tokens)
    weights = tuple(stack.arena for stack in stacks), biases, row_counts, first.stride, first.table
    grid = cdiv(tokens, tiling.tokens) * sum(cdiv(rows, tiling.height) for rows in row_counts), heads
    constants = format_constants(first.format, is_wide=True)
    matvec_kernels.project[grid](
        outs, *weights, x.contiguous(), tokens, columns, passed, *constants, **tiling.arguments
    )
    return list(outs)


def gate_up(
    x: torch.Tensor, gate: DeviceMatrices, up: DeviceMatrices, extras: ExpertExtras, ids: torch.Tensor | None = None
) -> torch.Tensor:
    """The GLU for each token or, given `ids`, for each of their pairs that has an expert."""
    choices = 1 if ids is None else ids.shape[1]
    items = len(x) * choices
    out = x.new_empty(items, gate.rows, dtype=torch.float32)
    tiling = matvec_tiling([gate.format, up.format], gate.rows, gate.columns, len(x) if ids is None else 1)
    weights = *_source(gate, extras.gate_bias), *_source(up, extras.up_bias), gate.rows, gate.columns
    constants = *format_constants(gate.format, is_wide=True), *format_constants(up.format, is_wide=True)
    matvec_kernels.gate_up[(cdiv(items, tiling.tokens) * cdiv(gate.rows, tiling.height),)](
        out, *weights, x.contiguous(), ids, choices, items, *Glu.of(extras), *constants, **tiling.arguments
    )
    return out


def routed_down(
    inner: torch.Tensor, down: DeviceMatrices, bias: torch.Tensor | None, ids: torch.Tensor, topk_weights: torch.Tensor
) -> torch.Tensor:
    tokens, choices = ids.shape
    out, tiling = inner.new_empty(tokens, down.rows), matvec_tiling([down.format], down.rows, down.columns, 1)
    weights, constants = (*_source(down, bias), down.rows, down.columns), format_constants(down.format, is_wide=True)
    matvec_kernels.routed_down[(tokens * cdiv(down.rows, tiling.height),)](
        out, *weights, inner, ids, topk_weights, choices, tokens, *constants, **tiling.arguments
    )
    return out


def _source(matrices: DeviceMatrices, bias: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
    return matrices.arena, matrices.places, matrices.table, bias
