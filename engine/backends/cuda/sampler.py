"""`engine.sampling.sampler.Sampler` for logits on a device. They stay there: only picks and scores reach the host.

A step waits for the device once for all its rows, and once more for each score and each pick that is not plain greedy.
"""

from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray

from engine.sampling.sampler import Draw
from ktcore.messages import Sampling, TokenScore

# Weights are summed as integers. A device's float sums vary from run to run, and need not be flat where a weight is
# zero, which could pick a barred token. This leaves room for two million tokens.
_UNITS_PER_WEIGHT = 2.0**42


class DeviceRow(NamedTuple):
    logits: torch.Tensor
    is_finite: bool
    best: int


class DeviceSampler:
    def rows(self, logits: torch.Tensor) -> list[DeviceRow]:
        """The rows of [tokens, vocabulary] logits, as the other methods take them."""
        logits = logits.float()
        finite, best = torch.stack([logits.isfinite().all(1), logits.argmax(1)]).tolist()
        return [DeviceRow(row, bool(finite[index]), best[index]) for index, row in enumerate(logits)]

    def is_finite(self, logits: DeviceRow) -> bool:
        return logits.is_finite

    def pick(self, logits: DeviceRow, draw: Draw) -> int:
        adjusted, sampling = _adjust(logits.logits, draw), draw.sampling
        if sampling.temperature == 0:
            return logits.best if adjusted is logits.logits else int(adjusted.argmax())

        has_top_k, tokens = 0 < sampling.top_k < len(adjusted), None
        if has_top_k or sampling.top_p < 1:
            adjusted, tokens = _best(adjusted, sampling.top_k if has_top_k else len(adjusted))
        cumulative = _weigh(adjusted, sampling).cumsum(0)
        total = cumulative[-1:]
        target = torch.minimum((total.double() * draw.uniform).long(), total - 1)
        pick = torch.searchsorted(cumulative, target, right=True)
        return int(pick if tokens is None else tokens[pick])

    def score(self, logits: DeviceRow, token: int, alternatives: int) -> TokenScore:
        row = logits.logits
        peak = row[logits.best]
        log_total = (row - peak).exp().sum(dtype=torch.float64).log()
        best_logits, best = _best(row, alternatives)
        logprobs = torch.cat([row[token : token + 1], best_logits]).double() - peak - log_total
        logprob, *rest = torch.cat([logprobs, best.double()]).tolist()
        return TokenScore(logprob, [int(token) for token in rest[len(best) :]], rest[: len(best)])


def _best(logits: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Logits and tokens, best first. Among equals the lower id comes first, which `topk` does not promise."""
    values, tokens = (logits if count else logits[:0]).sort(descending=True, stable=True)
    return values[:count], tokens[:count]


def _weigh(logits: torch.Tensor, sampling: Sampling) -> torch.Tensor:
    """Zero for a token that top-p or min-p drops. With top-p the logits are sorted."""
    weights = ((logits - logits.max()) / min(max(sampling.temperature, 1e-30), 1e30)).exp()
    units = (weights * _UNITS_PER_WEIGHT).ceil().long()
    if sampling.top_p < 1:
        cumulative = units.cumsum(0)
        units[1:] *= cumulative[:-1].double() < cumulative[-1].double() * sampling.top_p
    if sampling.min_p:
        units *= weights >= sampling.min_p  # the best token's weight is 1
    return units


def _adjust(logits: torch.Tensor, draw: Draw) -> torch.Tensor:
    def upload(array: NDArray[Any]) -> torch.Tensor:
        return torch.tensor(array).to(logits.device, non_blocking=True)

    if draw.repeated is not None:
        tokens, penalty = upload(draw.repeated), draw.sampling.repetition_penalty
        values, limit = logits[tokens].double(), torch.finfo(torch.float32).max / 2
        penalised = torch.where(values > 0, values / penalty, values * penalty).clamp(-limit, limit)
        logits = logits.scatter(0, tokens, penalised.float())
    if draw.offsets is not None:
        logits = logits.index_add(0, upload(draw.offsets.tokens), upload(draw.offsets.amounts))
    if draw.allowed is not None:
        bits = upload(draw.allowed)[:, None] >> torch.arange(8, dtype=torch.uint8, device=logits.device) & 1
        logits = logits.masked_fill(bits.flatten()[: len(logits)] == 0, -torch.inf)
    return logits
