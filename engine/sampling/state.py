"""Works out each `Draw` of a reply from the request's tokens, so that a resumed request draws what it would have."""

import copy
import hashlib
import struct
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from engine.sampling.sampler import Draw, Offsets, Tokens
from ktcore.messages import Sampling


class SamplingState:
    """Owns what one request's penalties need: which tokens it has seen, and how often the reply has used each.

    `tokens` is the sequence's own list, which the sequence appends to. Each token is counted once.
    """

    def __init__(self, sampling: Sampling, tokens: list[int], num_prompt_tokens: int) -> None:
        self._sampling = sampling
        self._tokens = tokens
        self._seen: set[int] = set()
        self._repeated: Tokens = np.empty(0, np.intp)
        self._num_seen = 0
        self._counts: Counter[int] = Counter()
        self._num_counted = num_prompt_tokens
        self._amounts = dict(sampling.logit_bias)
        self._offsets = _as_offsets(self._amounts)

    def next(self) -> Draw:
        sampling = self._sampling
        if sampling.repetition_penalty != 1:
            self._note_repeats()
        if sampling.presence_penalty or sampling.frequency_penalty:
            self._count_reply()
        uniform = _uniform(sampling.seed, len(self._tokens)) if sampling.temperature else 0.0
        return Draw(sampling, uniform, self._repeated if len(self._repeated) else None, self._offsets)

    def draws_along(self, drafts: Sequence[int]) -> Iterator[Draw]:
        """The next draw, and then the one that would follow each draft. The drafts leave no trace here."""
        yield self.next()
        if drafts:
            fork = copy.copy(self)
            fork._tokens, fork._seen = self._tokens.copy(), self._seen.copy()
            fork._counts, fork._amounts = self._counts.copy(), self._amounts.copy()
            for token in drafts:
                fork._tokens.append(token)
                yield fork.next()

    def _note_repeats(self) -> None:
        if fresh := set(self._tokens[self._num_seen :]) - self._seen:
            self._seen |= fresh
            self._repeated = np.append(self._repeated, list(fresh))
        self._num_seen = len(self._tokens)

    def _count_reply(self) -> None:
        for token in self._tokens[self._num_counted :]:
            penalty = self._sampling.frequency_penalty + (0 if self._counts[token] else self._sampling.presence_penalty)
            self._counts[token] += 1
            self._amounts[token] = self._amounts.get(token, 0) - penalty
        self._num_counted = len(self._tokens)
        self._offsets = _as_offsets(self._amounts)


def _as_offsets(amounts: dict[int, float]) -> Offsets | None:
    if not amounts:
        return None
    return Offsets(np.fromiter(amounts, np.intp, len(amounts)), np.fromiter(amounts.values(), np.float32, len(amounts)))


def _uniform(seed: int, position: int) -> float:
    """In [0, 1). It is a hash and keeps no state, so a request can resume anywhere with the same draws."""
    digest = hashlib.blake2b(struct.pack("<QQ", seed, position), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / 2**53
