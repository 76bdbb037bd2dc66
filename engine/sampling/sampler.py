"""Picks and scores tokens. A pick depends only on the logits and a `Draw`."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from engine.weights.formats import Floats
from ktcore.messages import Sampling, TokenScore

Tokens = NDArray[np.intp]
Row = TypeVar("Row", contravariant=True)

_FIRST_NUCLEUS_GUESS = 64


class Offsets(NamedTuple):
    tokens: Tokens  # distinct
    amounts: Floats


@dataclass(slots=True)
class Draw:
    """One pick. Its optional parts apply in this order, and then the temperature, top-k, top-p and min-p."""

    sampling: Sampling
    uniform: float  # in [0, 1)
    repeated: Tokens | None = None  # distinct; these take the repetition penalty
    offsets: Offsets | None = None  # added to the logits: the bias, and the presence and frequency penalties
    allowed: NDArray[np.uint8] | None = None  # a bit for each token, lowest first; at least one is set


class RowQuery(NamedTuple):
    """What a step wants of one row of logits, besides whether they are finite."""

    draw: Draw | None = None  # if a token is to be picked
    token: int = 0  # the one to score, if none is picked
    alternatives: int | None = None  # None scores nothing


class Sampled(NamedTuple):
    """The answer to a `RowQuery`. The rest means nothing if the logits were not finite."""

    is_finite: bool
    token: int
    score: TokenScore | None = None


class Sampler(Protocol[Row]):
    """No method changes the row."""

    def is_finite(self, logits: Row) -> bool: ...

    def pick(self, logits: Row, draw: Draw) -> int: ...

    def score(self, logits: Row, token: int, alternatives: int) -> TokenScore: ...


class HostSampler:
    def is_finite(self, logits: Floats) -> bool:
        return bool(np.isfinite(logits).all())

    def pick(self, logits: Floats, draw: Draw) -> int:
        logits = _adjust(logits, draw)
        if draw.sampling.temperature == 0:
            best = int(logits.argmax())
            if draw.allowed is None or draw.allowed[best // 8] >> best % 8 & 1:
                return best
        if draw.allowed is None:
            return self._pick_among(logits, draw)
        allowed = np.flatnonzero(np.unpackbits(draw.allowed, count=len(logits), bitorder="little").view(bool))
        return int(allowed[self._pick_among(logits[allowed], draw)])

    def _pick_among(self, logits: Floats, draw: Draw) -> int:
        sampling = draw.sampling
        if sampling.temperature == 0:
            return int(logits.argmax())
        with np.errstate(over="ignore"):  # a tiny temperature sends all but the best to minus infinity
            weights = np.exp((logits - logits.max()) / min(max(sampling.temperature, 1e-30), 1e30))

        candidates = None
        if 0 < sampling.top_k < len(logits):
            candidates = best_tokens(logits, sampling.top_k)
        if sampling.top_p < 1:
            candidates = _nucleus(logits, weights, sampling.top_p, candidates)
        if candidates is not None:
            weights = weights[candidates]
        if sampling.min_p:
            weights = weights * (weights >= sampling.min_p)  # the best token's weight is 1
        cumulative = np.cumsum(weights, dtype=np.float64)
        pick = int(np.searchsorted(cumulative, draw.uniform * cumulative[-1], side="right"))
        return pick if candidates is None else int(candidates[pick])

    def score(self, logits: Floats, token: int, alternatives: int) -> TokenScore:
        peak = logits.max()
        with np.errstate(over="ignore"):
            log_total = float(np.log(np.exp(logits - peak).sum(dtype=np.float64)))
        best = best_tokens(logits, alternatives).tolist()
        logprob, *best_logprobs = (logits[[token, *best]].astype(np.float64) - peak - log_total).tolist()
        return TokenScore(logprob, best, best_logprobs)


def best_tokens(logits: Floats, count: int) -> Tokens:
    """Best first. Among equals the lower id comes first, as it does for a greedy pick."""
    count = min(count, len(logits))
    if count == 0:
        return np.empty(0, np.intp)
    contenders = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
    return contenders[np.argsort(-logits[contenders], kind="stable")[:count]]


def _nucleus(logits: Floats, weights: Floats, top_p: float, candidates: Tokens | None) -> Tokens:
    """The fewest best candidates that hold `top_p` of their weight. The whole vocabulary is rarely sorted."""
    wanted = top_p * (weights if candidates is None else weights[candidates]).sum(dtype=np.float64)
    if candidates is None:
        candidates = best_tokens(logits, _FIRST_NUCLEUS_GUESS)
        while len(candidates) < len(logits) and weights[candidates].sum(dtype=np.float64) < wanted:
            candidates = best_tokens(logits, 16 * len(candidates))
    return candidates[: int(np.searchsorted(np.cumsum(weights[candidates], dtype=np.float64), wanted)) + 1]


def _adjust(logits: Floats, draw: Draw) -> Floats:
    if draw.repeated is None and draw.offsets is None:
        return logits
    logits = logits.copy()
    if draw.repeated is not None:
        values, penalty = logits[draw.repeated].astype(np.float64), draw.sampling.repetition_penalty
        limit = np.finfo(np.float32).max / 2
        with np.errstate(over="ignore"):
            logits[draw.repeated] = np.where(values > 0, values / penalty, values * penalty).clip(-limit, limit)
    if draw.offsets is not None:
        logits[draw.offsets.tokens] += draw.offsets.amounts
    return logits
