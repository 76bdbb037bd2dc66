"""Picks tokens with a kernel in each way that it has, and raises unless the host's sampler agrees."""

from dataclasses import replace

import numpy as np
import torch

from engine.backends.cuda.sampler import DeviceSampler
from engine.backends.cuda.sampling import Picker
from engine.backends.cuda.self_check.comparison import Disagreement, random_rows
from engine.sampling.sampler import Draw, HostSampler, RowQuery
from ktcore.messages import Sampling

_SAMPLINGS = (
    Sampling(),
    Sampling(temperature=1.0, min_p=0.001),
    Sampling(temperature=2.0, top_p=0.8),
    Sampling(temperature=3.0, top_k=40, top_p=0.7, min_p=0.01),
)
_ROUNDING = 1e-5  # of the uniform number: how far a device's weights may move the edge between two tokens
_MOST_INTERPRETED_TOKENS = 5000


def check_picker(picker: Picker, vocab_size: int, device: torch.device) -> None:
    size = vocab_size if device.type == "cuda" else min(vocab_size, _MOST_INTERPRETED_TOKENS)
    random, host = np.random.default_rng(0), HostSampler()
    masks = [np.packbits(np.arange(size) % 3 == 0, bitorder="little"), None][: 1 + (device.type == "cuda")]
    draws = [Draw(sampling, random.uniform(0.8, 0.99), allowed=mask) for mask in masks for sampling in _SAMPLINGS]
    logits = (12 * random_rows(len(draws) + 1, size)).round() / 4  # with many ties
    logits[-1, -1] = torch.nan
    queued = DeviceSampler(picker).queue(logits.to(device), [*map(RowQuery, draws), RowQuery(draws[-1])])
    torch.ones(1, device=device).item()  # which waits for the card
    *answers, spoilt = queued.read()
    if spoilt.is_finite:
        raise Disagreement("it took a row with a NaN for finite")
    for row, draw, answer in zip(logits.numpy(), draws, answers, strict=False):
        nearby = (replace(draw, uniform=draw.uniform + shift) for shift in (0, -_ROUNDING, _ROUNDING))
        if not any(host.pick(row, each) == answer.token for each in nearby):
            raise Disagreement(f"it picked token {answer.token}, and the host {host.pick(row, draw)}")
