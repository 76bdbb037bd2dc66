"""Hands a layer's tokens to the expert workers from a card's stream, with no Python between the two."""

from collections.abc import Callable

import torch
from torch.nn import functional

import cpp_ext
from engine.backends.cuda.driver import Card


class HandOff:
    """Keeps the channel's shared memory pinned, so that a card copies straight to and from it.

    Rows are padded to the channel's stride, because torch would make a strided copy through a temporary buffer. The
    channel holds one job, so each `submit` must be waited for before the next.
    """

    def __init__(self, channel: cpp_ext.Channel, card: Card) -> None:
        self.channel = channel
        card.pin(channel.memory, self)
        self._inputs, self._ids, self._topk_weights, self._sums = map(
            torch.from_numpy, (channel.inputs, channel.experts, channel.weights, channel.sums)
        )

    def submit(
        self, card: Card, layer: int, x: torch.Tensor, ids: torch.Tensor, topk_weights: torch.Tensor
    ) -> Callable[[], torch.Tensor]:
        """The function that this returns queues the wait. Work queued in between overlaps with the workers'."""
        rows, width = x.shape
        for shared, values, padding in (
            (self._inputs, x, 0),
            (self._ids, ids, -1),
            (self._topk_weights, topk_weights, 0),
        ):
            missing = shared.shape[1] - values.shape[1]
            whole = functional.pad(values, (0, missing), value=padding) if missing else values
            shared[:rows].copy_(whole, non_blocking=True)
        call = self.channel.call(layer, rows)
        card.call_on_host(cpp_ext.SUBMIT_FUNCTION, call)

        def wait() -> torch.Tensor:
            card.call_on_host(cpp_ext.WAIT_FUNCTION, call)
            sums = torch.empty(len(self._sums), rows, self._sums.shape[2], device=card.device)
            for ours, shared in zip(sums, self._sums, strict=True):
                ours.copy_(shared[:rows], non_blocking=True)
            return sums[..., :width].sum(0)

        return wait

    def check(self) -> None:
        """Raises if the finished step lost a worker. A host function cannot fail, so its wait just returned."""
        if failure := self.channel.failure:
            raise cpp_ext.WorkerLost(failure)
