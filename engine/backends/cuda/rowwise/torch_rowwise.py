"""The row operations in plain torch, for any card."""

from typing import Literal

import torch
from torch.nn import functional

from ktcore.description import Rope, RoutingRule

LOWEST_RANK = -1e30  # stands for NaN, and still beats an expert that is excluded


class TorchRowwise:
    def rms_norm(
        self, x: torch.Tensor, weight: torch.Tensor, epsilon: float, head_size: int | None = None
    ) -> torch.Tensor:
        heads, size = _heads(x, head_size or x.shape[1]), weight.numel()
        normal = functional.rms_norm(heads[..., :size], (size,), weight.flatten(), epsilon)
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
        angles = positions[:, None, None] * frequencies
        cosines, sines = angles.cos() * rope.magnitude, angles.sin() * rope.magnitude
        heads = _heads(x, head_size)
        before, turning, after = heads.tensor_split((offset, offset + rope.size), -1)
        a, b = (turning[..., 0::2], turning[..., 1::2]) if rope.interleaved else turning.chunk(2, -1)
        turned = torch.stack([a * cosines - b * sines, b * cosines + a * sines], -1 if rope.interleaved else -2)
        return torch.cat([before, turned.flatten(-2), after], -1).flatten(1)

    def route(
        self, logits: torch.Tensor, rule: RoutingRule, bias: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        scores = logits.float().sigmoid() if rule.scoring == "sigmoid" else logits.float().softmax(-1)
        ranks = (scores if bias is None else scores + bias.flatten()).nan_to_num(LOWEST_RANK)
        if rule.active_groups < rule.groups:
            grouped = _heads(ranks, ranks.shape[1] // rule.groups)
            best = grouped.topk(rule.group_voters).values.sum(-1).topk(rule.active_groups).indices
            is_weak = grouped.new_ones(grouped.shape[:2], dtype=torch.bool).scatter_(1, best, False)
            ranks = grouped.masked_fill(is_weak[..., None], -torch.inf).flatten(1)
        experts = ranks.topk(rule.active).indices
        topk_weights = scores.gather(1, experts)
        if rule.normalise:
            topk_weights = topk_weights / (topk_weights.sum(-1, keepdim=True) + 1e-20)
        return experts.int(), topk_weights * rule.scale

    def gate(self, x: torch.Tensor, gates: torch.Tensor, function: Literal["sigmoid", "silu"]) -> torch.Tensor:
        return x * (gates.float().sigmoid() if function == "sigmoid" else functional.silu(gates.float()))

    def add(self, x: torch.Tensor, y: torch.Tensor, scale: float) -> torch.Tensor:
        return torch.add(x.float(), y, alpha=scale)


def _heads(x: torch.Tensor, size: int) -> torch.Tensor:
    return torch.unflatten(x.float(), 1, (x.shape[1] // size, size))
