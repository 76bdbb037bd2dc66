"""Applies the rows' penalties, biases and grammar masks, each kind in one pass over all the rows that have it."""

from collections.abc import Sequence

import numpy as np
import torch

from engine.backends.cuda.transfers import upload
from engine.sampling.sampler import Draw

_LIMIT = torch.finfo(torch.float32).max / 2


def adjust(logits: torch.Tensor, draws: Sequence[Draw | None]) -> torch.Tensor:
    """`logits` is contiguous and is never changed. It is the result too, if no draw has anything to apply."""
    size, device = logits.shape[1], logits.device
    rows = [(row, draw) for row, draw in enumerate(draws) if draw]
    repeated = [(row * size + d.repeated, d.sampling.repetition_penalty) for row, d in rows if d.repeated is not None]
    offsets = [(row * size + d.offsets.tokens, d.offsets.amounts) for row, d in rows if d.offsets is not None]
    masks = {row: draw.allowed for row, draw in rows if draw.allowed is not None}
    if not (repeated or offsets or masks):
        return logits

    adjusted = logits.flatten().clone()
    if repeated:
        places = upload(np.concatenate([places for places, _ in repeated]), device)
        penalties = upload(np.concatenate([np.full(len(each), penalty, float) for each, penalty in repeated]), device)
        values = adjusted[places].double()
        adjusted[places] = (values / penalties).where(values > 0, values * penalties).clamp_(-_LIMIT, _LIMIT).float()
    if offsets:
        places, amounts = (upload(np.concatenate(parts), device) for parts in zip(*offsets, strict=True))
        adjusted.index_add_(0, places, amounts)  # no place is named twice, so the order of the sums does not matter
    adjusted = adjusted.view_as(logits)
    if masks:
        packed = np.full((len(logits), -(-size // 8)), 0xFF, np.uint8)
        for row, mask in masks.items():
            packed[row] = mask[: packed.shape[1]]
        bits = upload(packed, device)[..., None] >> torch.arange(8, dtype=torch.uint8, device=device) & 1
        adjusted.masked_fill_(bits.flatten(1)[:, :size] == 0, -torch.inf)
    return adjusted
