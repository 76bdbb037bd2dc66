"""Matmuls in plain torch, for any card. Weights are dequantised a tile at a time, and all arithmetic is float32."""

from collections.abc import Sequence

import torch
from torch.nn import functional

from engine.backends.cuda.matmul import decoders
from engine.backends.cuda.matmul.interface import SYNC_FREE_TOKENS, Projection
from engine.backends.cuda.matmul.layout import ALIGNMENT, layout_of
from engine.backends.cuda.matmul.weights import NO_EXTRAS, DeviceMatrices, ExpertExtras

FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_FLOAT_CODES = {"e4m3": decoders.float8_values, "e2m1": decoders.float4_values}


def planes_of(matrices: DeviceMatrices) -> list[torch.Tensor]:
    """Each plane as [place / ALIGNMENT, rows, bytes]: a view of the arena as if a matrix started at every place."""
    widths = layout_of(matrices.format).row_bytes(matrices.columns)
    everywhere = matrices.arena.unfold(0, matrices.rows * sum(widths), ALIGNMENT)
    planes = everywhere.split_with_sizes([matrices.rows * width for width in widths], 1)
    return [plane.view(-1, matrices.rows, width) for plane, width in zip(planes, widths, strict=True) if width]


def dequantise(matrices: DeviceMatrices, planes: Sequence[torch.Tensor]) -> torch.Tensor:
    """The float32 values of some rows, from their bytes in each plane."""
    rows, layout = planes[0], layout_of(matrices.format)
    if matrices.format in FLOAT_TYPES:
        return rows.view(FLOAT_TYPES[matrices.format]).float()
    groups, quads = (torch.arange(count, dtype=torch.int32, device=rows.device) for count in (layout.size // 16, 4))
    decode, end = getattr(decoders, matrices.format.lower()), rows.shape[-1] - layout.row_scale
    block = rows[..., :end].reshape(-1, layout.body), *(plane.reshape(-1, layout.aside) for plane in planes[1:])
    words, scale, offset = decode(block, groups[:, None], quads[None], matrices.table)
    codes = words.contiguous().view(torch.int8)
    if as_floats := _FLOAT_CODES.get(decoders.CODES.get(matrices.format, "")):
        codes = as_floats(codes.int())
    values = torch.addcmul(offset, codes, scale) if isinstance(offset, torch.Tensor) else codes * scale
    values = values.reshape(*rows.shape[:-1], matrices.columns)
    return values.mul_(rows[..., end:].view(torch.float32)) if layout.row_scale else values


def saturated(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return values if dtype == values.dtype else values.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)


def present(ids: torch.Tensor, matrices: DeviceMatrices) -> torch.Tensor:
    """The ids, with -1 for the absent experts too."""
    return torch.where(matrices.places[ids.clamp(min=0)] >= 0, ids, -1)


class TorchMatmul:
    def __init__(self, tile: int = 1 << 24) -> None:
        self._tile = tile  # the most weights that are ever dequantised at once

    def embed(self, table: DeviceMatrices, tokens: torch.Tensor) -> torch.Tensor:
        return dequantise(table, [plane[0].index_select(0, tokens) for plane in planes_of(table)])

    def dequantise(self, matrices: DeviceMatrices, dtype: torch.dtype) -> torch.Tensor:
        starts = matrices.places // ALIGNMENT
        return saturated(dequantise(matrices, [plane[starts] for plane in planes_of(matrices)]), dtype)

    def linear(
        self,
        x: torch.Tensor,
        matrices: DeviceMatrices,
        bias: torch.Tensor | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> torch.Tensor:
        heads = torch.unflatten(x.float(), 1, (matrices.count, x.shape[1] // matrices.count))
        results = self._matmul(heads[..., : matrices.columns].transpose(0, 1), matrices).transpose(0, 1)
        if bias is not None:
            results = results + bias.view(matrices.count, matrices.rows)
        if heads.shape[2] > matrices.columns:
            results = torch.cat([results, heads[..., matrices.columns :]], -1)
        return saturated(results.flatten(1).contiguous(), dtype)

    def linears(self, x: torch.Tensor, projections: Sequence[Projection]) -> list[torch.Tensor]:
        return [self.linear(x, *projection) for projection in projections]

    def feed_forward(
        self,
        x: torch.Tensor,
        gate: DeviceMatrices,
        up: DeviceMatrices,
        down: DeviceMatrices,
        extras: ExpertExtras = NO_EXTRAS,
    ) -> torch.Tensor:
        return self._gated(x.float()[None], gate, up, down, extras)[0]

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
        """Dequantising costs far more than multiplying, so a short step takes the way that reads fewest matrices."""
        x, ids = x.float(), present(ids, gate)
        if len(x) <= SYNC_FREE_TOKENS and ids.numel() < gate.count:
            inputs = x[:, None].expand(-1, ids.shape[1], -1).flatten(0, 1)[:, None]
            outputs = self._gated(inputs, gate, up, down, extras, ids.flatten().clamp(min=0)).view(
                *ids.shape, down.rows
            )
            return torch.where(ids[..., None] >= 0, outputs * topk_weights[..., None], 0).sum(1)
        total = x.new_zeros(len(x), down.rows)
        for expert, which in enumerate(torch.arange(gate.count, device=x.device)[:, None]):
            one = gate, up, down, extras, which
            is_chosen = ids == expert
            is_wanted, share = (
                is_chosen.any(1, keepdim=True),
                torch.where(is_chosen, topk_weights, 0).sum(1, keepdim=True),
            )
            if len(x) <= SYNC_FREE_TOKENS:
                total += torch.where(is_wanted, self._gated(x[None], *one)[0] * share, 0)
            elif len(tokens := is_wanted.nonzero()[:, 0]):
                total.index_add_(0, tokens, self._gated(x[None, tokens], *one)[0] * share[tokens])
        return total

    def _gated(
        self,
        x: torch.Tensor,
        gate: DeviceMatrices,
        up: DeviceMatrices,
        down: DeviceMatrices,
        extras: ExpertExtras,
        which: torch.Tensor | None = None,
    ) -> torch.Tensor:
        def project(inputs: torch.Tensor, matrices: DeviceMatrices, bias: torch.Tensor | None) -> torch.Tensor:
            out = self._matmul(inputs, matrices, which)
            return out if bias is None else out.add_((bias if which is None else bias[which])[:, None])

        gates, ups = project(x, gate, extras.gate_bias), project(x, up, extras.up_bias)
        if clamp := extras.clamp:
            gates.clamp_(max=clamp.limit).mul_((clamp.sharpness * gates).sigmoid_())
            ups.clamp_(-clamp.limit, clamp.limit).add_(clamp.up_offset)
        elif extras.activation == "gelu":
            gates = functional.gelu(gates, approximate="tanh")
        else:
            functional.silu(gates, inplace=True)
        return project(gates.mul_(ups), down, extras.down_bias)

    def _matmul(self, x: torch.Tensor, matrices: DeviceMatrices, which: torch.Tensor | None = None) -> torch.Tensor:
        """[batch, tokens, columns] to [batch, tokens, rows], by the matrices `which`, or else by each in turn."""
        out = x.new_empty(*x.shape[:2], matrices.rows)
        planes, places = planes_of(matrices), matrices.places if which is None else matrices.places[which]
        starts = places.clamp(min=0) // ALIGNMENT  # the caller drops what an absent matrix gives
        rows_at_once = max(1, self._tile // matrices.columns)
        matrices_at_once = max(1, rows_at_once // matrices.rows)
        for first in range(0, len(x), matrices_at_once):
            batch = slice(first, first + matrices_at_once)
            for row in range(0, matrices.rows, rows_at_once):
                rows = slice(row, row + rows_at_once)
                tile = dequantise(matrices, [plane[:, rows][starts[batch]] for plane in planes])
                out[batch, :, rows] = x[batch] @ tile.mT
        return out
