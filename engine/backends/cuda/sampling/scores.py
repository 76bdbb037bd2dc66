"""Log-probabilities of many rows at once."""

import torch


def score(logits: torch.Tensor, tokens: torch.Tensor, alternatives: int) -> tuple[torch.Tensor, torch.Tensor]:
    """For each row, the log-probabilities of its token and then of the likeliest tokens, and which those are."""
    peaks = logits.amax(1, keepdim=True)
    log_totals = (logits - peaks).exp_().sum(1, keepdim=True, dtype=torch.float64).log()
    best = _best_tokens(logits, alternatives)
    return logits.gather(1, torch.cat([tokens[:, None], best], 1)).double() - peaks - log_totals, best


def _best_tokens(logits: torch.Tensor, count: int) -> torch.Tensor:
    """Best first. Among equals the lower id comes first, which `topk` does not promise, so the id is in the key."""
    if count == 0:
        return torch.empty(len(logits), 0, dtype=torch.int64, device=logits.device)
    bits = logits.view(torch.int32)
    keys = bits.where(bits >= 0, -(bits & 0x7FFFFFFF)).long().mul_(2**32)  # these order as the floats do
    return keys.sub_(torch.arange(logits.shape[1], device=logits.device)).topk(min(count, logits.shape[1])).indices
