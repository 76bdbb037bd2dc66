"""Picks tokens with torch alone. It sorts the rows together, so it is the fallback."""

import torch

from engine.backends.cuda.sampling.interface import NOT_FINITE, UNITS_PER_WEIGHT

_ROWS_AT_ONCE = 16  # a row takes about 50 bytes of scratch for each token


class TorchPicker:
    def pick(self, logits: torch.Tensor, adjusted: torch.Tensor, settings: torch.Tensor) -> torch.Tensor:
        tokens = torch.cat(list(map(_pick, torch.split(adjusted, _ROWS_AT_ONCE), torch.split(settings, _ROWS_AT_ONCE))))
        return tokens.where(logits.isfinite().all(1), NOT_FINITE)


def _pick(logits: torch.Tensor, settings: torch.Tensor) -> torch.Tensor:
    temperature, top_k, top_p, min_p, uniform = torch.split(settings, 1, 1)
    top_k = top_k * (top_k < (logits > -torch.inf).sum(1, keepdim=True))
    ranks = torch.arange(logits.shape[1], device=logits.device)
    best_first = logits.sort(descending=True, stable=True).indices
    # The host goes through the tokens by id unless it has to rank them, and the same order gives the same pick.
    tokens = best_first.where((top_k > 0) | (top_p < 1), ranks)
    weights = ((logits.gather(1, tokens) - logits.amax(1, keepdim=True)) / temperature.float().clamp(min=1e-30)).exp()
    units = (weights.nan_to_num_(0) * UNITS_PER_WEIGHT).ceil_().long() * ((ranks < top_k) | (top_k == 0))
    cumulative = units.cumsum(1)
    wanted = (cumulative[:, -1:] * top_p).ceil().long().clamp(min=1)
    is_kept = ((cumulative - units < wanted) | (top_p >= 1)) & (weights >= min_p.float())  # the best weight is 1
    cumulative = (units * is_kept).cumsum(1)
    total = cumulative[:, -1:]
    target = torch.minimum((total * uniform).long(), total - 1)
    drawn = tokens.gather(1, torch.searchsorted(cumulative, target, right=True))
    return drawn.where(temperature > 0, best_first[:, :1])[:, 0]
