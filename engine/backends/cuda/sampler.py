"""The sampler for logits on a device. They stay there: only picks and scores reach the host."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from engine.backends.cuda.sampling import NOT_FINITE, Picker
from engine.backends.cuda.sampling.adjustments import adjust
from engine.backends.cuda.sampling.interface import settings_table
from engine.backends.cuda.sampling.scores import score
from engine.backends.cuda.transfers import download, upload
from engine.sampling.sampler import Draw, RowQuery, Sampled
from ktcore.messages import TokenScore

MOST_ROWS = 64  # in one pass, since each takes several times its logits in scratch


class DeviceRow(NamedTuple):
    logits: torch.Tensor


class QueuedRows(NamedTuple):
    """Some rows' results, on their way to the host."""

    queries: Sequence[RowQuery]
    tokens: torch.Tensor
    scores: tuple[torch.Tensor, torch.Tensor] | None  # of the rows that asked, as `score` gives them

    def read(self) -> list[Sampled]:
        """Call it only once the card has done the work that was queued."""
        tokens = self.tokens.tolist()
        if self.scores is None:
            return [Sampled(token != NOT_FINITE, token) for token in tokens]
        scores, rows = zip(*(part.tolist() for part in self.scores), strict=True), []
        for token, (_, _, count) in zip(tokens, self.queries, strict=True):
            if count is None:
                rows.append(Sampled(token != NOT_FINITE, token))
            else:
                (logprob, *logprobs), best = next(scores)
                rows.append(Sampled(token != NOT_FINITE, token, TokenScore(logprob, best[:count], logprobs[:count])))
        return rows


class DeviceSampler:
    """`queue` is for a step's rows. The methods of `Sampler` take one row and wait for it, for callers of `run`."""

    def __init__(self, picker: Picker) -> None:
        self._picker = picker

    def queue(self, logits: torch.Tensor, queries: Sequence[RowQuery]) -> QueuedRows:
        """Queues one pass over [rows, vocabulary] logits, on the current card. It never waits for the card."""
        logits, draws, device = logits.float().contiguous(), [query.draw for query in queries], logits.device
        settings = upload(settings_table(draws, logits.shape[1]), device)
        tokens = self._picker.pick(logits, adjust(logits, draws), settings)
        scored = [(row, query) for row, query in enumerate(queries) if query.alternatives is not None]
        if not scored:
            return QueuedRows(queries, download(tokens), None)
        rows, known = upload(np.array([(row, -1 if query.draw else query.token) for row, query in scored]), device).T
        most = max(query.alternatives or 0 for _, query in scored)
        logprobs, best = score(logits[rows], known.where(known >= 0, tokens[rows].clamp(min=0)), most)
        return QueuedRows(queries, download(tokens), (download(logprobs), download(best)))

    def is_finite(self, logits: DeviceRow) -> bool:
        return bool(logits.logits.isfinite().all())

    def pick(self, logits: DeviceRow, draw: Draw) -> int:
        return self._answer(logits, RowQuery(draw)).token

    def score(self, logits: DeviceRow, token: int, alternatives: int) -> TokenScore:
        result = self._answer(logits, RowQuery(None, token, alternatives)).score
        assert result
        return result

    def _answer(self, row: DeviceRow, query: RowQuery) -> Sampled:
        queued = self.queue(row.logits[None], [query])
        row.logits[0].item()  # which waits for the card
        return queued.read()[0]
