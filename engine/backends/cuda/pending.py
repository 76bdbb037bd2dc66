"""Sums that are queued only when something reads them.

A sublayer ends in several additions, and the next begins with a norm. By waiting, all of those become one kernel.
"""

import torch

from engine.backends.cuda.cards import Cards, Rows
from engine.backends.cuda.driver import Card
from engine.backends.cuda.fused import Norm, Sum


class PendingRows(Rows):
    """Rows that hold either a `Sum` or, once that has been queued, its values."""

    def __init__(self, total: Sum, card: Card, cards: Cards) -> None:
        self.card, self._cards = card, cards
        self._total: Sum | None = total

    @property
    def values(self) -> torch.Tensor:
        if self._total is not None:
            self._values, self._total = self._add_up(self._total), None
        return self._values

    def as_sum(self) -> Sum:
        """Nothing else may read rows that were still pending, since the workers' sums can be collected only once."""
        total, self._total = self._total, None
        return super().as_sum() if total is None else total

    def fuse_norm(self, norm: Norm) -> torch.Tensor | None:
        fused = self._cards.use(self.card).fused
        if self._total is None or fused is None or len(norm.weight) < self._total.example.shape[1]:
            return None
        (self._values, normed), self._total = fused.add_and_norm(self._total, norm), None
        return normed

    def _add_up(self, total: Sum) -> torch.Tensor:
        kernels = self._cards.use(self.card)
        if kernels.fused and (total.job or total.terms[1:]):
            return kernels.fused.add_and_norm(total)[0]
        (values, _), *others = total.terms
        for rows, factor in others:
            values = kernels.rowwise.add(values, rows, factor)
        return values
