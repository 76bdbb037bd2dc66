"""The row operations, each as one Triton kernel. They launch on torch's current device and stream."""

from typing import Literal

import torch
from triton import cdiv, next_power_of_2

from engine.backends.cuda.rowwise import kernels, stream_kernels
from ktcore.description import HyperConnections, Rope, RoutingRule

VALUES = 2048  # that a program takes, unless one head has more
_STREAM_COLUMNS = 512
_ROUTED_VALUES = 256  # a warp's worth, so that no reduction leaves the warp


class TritonRowwise:
    def rms_norm(
        self, x: torch.Tensor, weight: torch.Tensor, epsilon: float, head_size: int | None = None
    ) -> torch.Tensor:
        out, head_size = _result_like(x), head_size or x.shape[1]
        heads, width = x.numel() // head_size, next_power_of_2(head_size)
        at_once, size = max(1, VALUES // width), weight.shape[-1]
        kernels.rms_norm[(cdiv(heads, at_once),)](
            *(out, x.contiguous(), weight, heads, head_size, size, epsilon, weight.numel() // size, at_once, width),
            num_warps=warps_for(width),
        )
        return out

    def rope(
        self,
        x: torch.Tensor,
        positions: torch.Tensor,
        frequencies: torch.Tensor,
        rope: Rope,
        head_size: int,
        offset: int,
    ) -> torch.Tensor:
        out, heads, width = _result_like(x), x.shape[1] // head_size, next_power_of_2(head_size)
        at_once = min(max(1, VALUES // width), next_power_of_2(heads))
        angles = (positions.contiguous(), rope.lag, frequencies, float(rope.magnitude))
        constants = rope.interleaved, bool(rope.axes), at_once, width
        kernels.rope[len(x), cdiv(heads, at_once)](
            out, x.contiguous(), *angles, heads, head_size, offset, rope.size // 2, *constants
        )
        return out

    def route(
        self,
        logits: torch.Tensor,
        rule: RoutingRule,
        bias: torch.Tensor | None,
        expert_scales: torch.Tensor | None = None,
        hashed: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        tokens, groups = len(logits), rule.groups if rule.active_groups < rule.groups else 1
        members = logits.shape[1] // groups
        ids, topk_weights = (
            logits.new_empty(tokens, rule.active, dtype=dtype) for dtype in (torch.int32, torch.float32)
        )
        padded = [next_power_of_2(size) for size in (groups, members, rule.active)]
        at_once = max(1, _ROUTED_VALUES // (padded[0] * padded[1]))
        counts = (tokens, groups, members, rule.group_voters, rule.active_groups, rule.active)
        scoring = (float(rule.scale), rule.scoring, rule.normalise)
        inputs = (logits.contiguous(), bias, expert_scales, _contiguous(hashed))
        kernels.route[(cdiv(tokens, at_once),)](
            ids, topk_weights, *inputs, *counts, *scoring, at_once, *padded, num_warps=1
        )
        return ids, topk_weights

    def gate(self, x: torch.Tensor, gates: torch.Tensor, function: Literal["sigmoid", "silu"]) -> torch.Tensor:
        out, grid = _result_like(x), (cdiv(x.numel(), VALUES),)
        kernels.gate[grid](out, x.contiguous(), gates.contiguous(), x.numel(), function == "silu", VALUES)
        return out

    def add(self, x: torch.Tensor, y: torch.Tensor, scale: float) -> torch.Tensor:
        out = _result_like(x)
        kernels.add[(cdiv(x.numel(), VALUES),)](out, x.contiguous(), y.contiguous(), float(scale), x.numel(), VALUES)
        return out

    def merge_streams(self, streams: torch.Tensor, count: int, weights: torch.Tensor | None) -> torch.Tensor:
        out = streams.new_empty(len(streams), width := streams.shape[1] // count)
        grid = len(out), cdiv(width, _STREAM_COLUMNS)
        stream_kernels.merge_streams[grid](
            out, streams.contiguous(), _contiguous(weights), width, count, _STREAM_COLUMNS
        )
        return out

    def spread(
        self,
        x: torch.Tensor,
        count: int,
        weights: torch.Tensor | None,
        streams: torch.Tensor | None = None,
        mixing: torch.Tensor | None = None,
    ) -> torch.Tensor:
        out, grid = x.new_empty(len(x), count * x.shape[1]), (len(x), cdiv(x.shape[1], _STREAM_COLUMNS))
        inputs = map(_contiguous, (x, weights, streams, mixing))
        stream_kernels.spread[grid](out, *inputs, x.shape[1], count, next_power_of_2(count), _STREAM_COLUMNS)
        return out

    def stream_weights(
        self, logits: torch.Tensor, rule: HyperConnections, scales: torch.Tensor, biases: torch.Tensor
    ) -> list[torch.Tensor]:
        count = rule.streams
        outs = [logits.new_empty(len(logits), width) for width in (count, count, count * count)[: len(scales)]]
        stream_kernels.stream_weights[(len(logits),)](
            *(*outs, None, None)[:3],
            *(logits.contiguous(), scales, biases, logits.shape[1], float(rule.epsilon), rule.iterations),
            *(count, next_power_of_2(count)),
            num_warps=1,
        )
        return outs


def warps_for(width: int) -> int:
    return 16 if width > 4 * VALUES else 8 if width > VALUES else 4


def _contiguous(rows: torch.Tensor | None) -> torch.Tensor | None:
    return None if rows is None else rows.contiguous()


def _result_like(x: torch.Tensor) -> torch.Tensor:
    return x.new_empty(x.shape, dtype=torch.float32)
