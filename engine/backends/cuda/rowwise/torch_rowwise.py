"""The row operations in plain torch, for any card."""

from collections.abc import Callable
from typing import Literal

import torch
from torch.nn import functional

from engine.backends.reference import streams
from ktcore.description import Rope, RoutingRule

LOWEST_RANK = -1e30  # stands for NaN, and still beats an expert that is excluded
FUNCTIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "identity": lambda x: x,
    "sigmoid": torch.sigmoid,
    "silu": functional.silu,
    "tanh": torch.tanh,
    "softmax": lambda x: x.softmax(-1),
    "sqrt_softplus": lambda x: functional.softplus(x).sqrt(),
}


class TorchRowwise:
    merge_streams = staticmethod(streams.merge_streams)
    spread = staticmethod(streams.spread)
    stream_weights = staticmethod(streams.stream_weights)

    def rms_norm(
        self, x: torch.Tensor, weight: torch.Tensor, epsilon: float, head_size: int | None = None
    ) -> torch.Tensor:
        heads, size = _heads(x, head_size or x.shape[1]), weight.shape[-1]
        normal = functional.rms_norm(heads[..., :size], (size,), eps=epsilon) * weight
        if size < heads.shape[2]:
            normal = torch.cat([normal, heads[..., size:]], -1)
        return normal.flatten(1)

    def rope(
        self,
        x: torch.Tensor,
        positions: torch.Tensor,
        frequencies: torch.Tensor,
        rope: Rope,
        head_size: int,
        offset: int,
    ) -> torch.Tensor:
        if rope.axes:
            frequencies, axes = frequencies.chunk(2)
            angles = positions.index_select(1, axes.int())[:, None] * frequencies
        else:
            angles = (positions[:, None, None] - rope.lag) * frequencies
        cosines, sines = angles.cos() * rope.magnitude, angles.sin() * rope.magnitude
        heads = _heads(x, head_size)
        before, turning, after = heads.tensor_split((offset, offset + rope.size), -1)
        a, b = (turning[..., 0::2], turning[..., 1::2]) if rope.interleaved else turning.chunk(2, -1)
        turned = torch.stack([a * cosines - b * sines, b * cosines + a * sines], -1 if rope.interleaved else -2)
        return torch.cat([before, turned.flatten(-2), after], -1).flatten(1)

    def route(
        self,
        logits: torch.Tensor,
        rule: RoutingRule,
        bias: torch.Tensor | None,
        expert_scales: torch.Tensor | None = None,
        hashed: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        scores = FUNCTIONS[rule.scoring](logits.float())
        ranks = (scores if bias is None else scores + bias.flatten()).nan_to_num(LOWEST_RANK)
        if rule.active_groups < rule.groups:
            grouped = _heads(ranks, ranks.shape[1] // rule.groups)
            best = grouped.topk(rule.group_voters).values.sum(-1).topk(rule.active_groups).indices
            is_weak = grouped.new_ones(grouped.shape[:2], dtype=torch.bool).scatter_(1, best, False)
            ranks = grouped.masked_fill(is_weak[..., None], -torch.inf).flatten(1)
        experts = ranks.topk(rule.active).indices if hashed is None else hashed.long()
        topk_weights = scores.gather(1, experts)
        if rule.normalise:
            topk_weights = topk_weights / (topk_weights.sum(-1, keepdim=True) + 1e-20)
        if expert_scales is not None:
            topk_weights = topk_weights * expert_scales[experts]
        return experts.int(), topk_weights * rule.scale

    def gate(self, x: torch.Tensor, gates: torch.Tensor, function: Literal["sigmoid", "silu"]) -> torch.Tensor:
        return x * FUNCTIONS[function](gates.float())

    def add(self, x: torch.Tensor, y: torch.Tensor, scale: float) -> torch.Tensor:
        return torch.add(x.float(), y, alpha=scale)


def _heads(x: torch.Tensor, size: int) -> torch.Tensor:
    return torch.unflatten(x.float(), 1, (x.shape[1] // size, size))
