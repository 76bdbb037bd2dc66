"""Hands a layer's tokens to the expert workers from a card's stream, with no Python between the two."""

import logging
from collections.abc import Callable, Mapping

import torch
from torch.nn import functional

import cpp_ext
from engine.backends.cuda.cards import Cards
from engine.backends.cuda.driver import Card
from engine.backends.cuda.expert_layer import ExpertLayer
from engine.backends.cuda.fused import Job, MappedChannel, Sum
from engine.backends.cuda.self_check.comparison import compare, random_rows

logger = logging.getLogger(__name__)

_TRIAL_ROWS = 3
_TRIAL_POLLS = 2_000_000  # each is a read over PCIe, so this is a few seconds


class HandOff:
    """Keeps the channel's shared memory pinned and mapped, so that a card reaches it directly.

    There are two ways to use it. With signals, kernels write the job and poll for its end. Otherwise the copy engines
    move the rows, between two host functions. The channel holds one job, so each must be waited for before the next.
    """

    def __init__(self, channel: cpp_ext.Channel, card: Card) -> None:
        self.channel = channel
        self.uses_signals = False  # until they have passed `try_signals`
        card.pin(channel.memory, self)
        parts = channel.inputs, channel.experts, channel.weights, channel.sums, *channel.flags()
        self._mapped = MappedChannel(*map(torch.from_numpy, parts))

    def submit(
        self, card: Card, layer: int, x: torch.Tensor, ids: torch.Tensor, topk_weights: torch.Tensor
    ) -> Callable[[], torch.Tensor]:
        """Through host functions. The function that this returns queues the wait, and earlier work overlaps the job."""
        (rows, width), mapped = x.shape, self._mapped
        parts = (mapped.inputs, x, 0), (mapped.ids, ids, -1), (mapped.topk_weights, topk_weights, 0)
        for shared, values, padding in parts:
            # torch would make a strided copy through a temporary buffer, so rows are padded to the channel's stride.
            missing = shared.shape[1] - values.shape[1]
            whole = functional.pad(values, (0, missing), value=padding) if missing else values
            shared[:rows].copy_(whole, non_blocking=True)
        call = self.channel.call(layer, rows)
        card.call_on_host(cpp_ext.SUBMIT_FUNCTION, call)

        def wait() -> torch.Tensor:
            card.call_on_host(cpp_ext.WAIT_FUNCTION, call)
            sums = torch.empty(len(mapped.sums), rows, mapped.sums.shape[2], device=card.device)
            for ours, shared in zip(sums, mapped.sums, strict=True):
                ours.copy_(shared[:rows], non_blocking=True)
            return sums[..., :width].sum(0)

        return wait

    def signal(
        self,
        cards: Cards,
        index: int,
        layer: ExpertLayer,
        x: torch.Tensor,
        ids: torch.Tensor,
        topk_weights: torch.Tensor,
        is_real: torch.Tensor | None,
    ) -> tuple[torch.Tensor, Job]:
        """Submits the choices that the card does not hold. Returns the others, and the job for a `Sum` to wait for."""
        fused = cards.use(layer.card).fused
        assert fused
        cards.call_before_launch(self._wake_workers)
        return fused.submit(ids, is_real, layer.places, layer.load, self._mapped, index, x, topk_weights)

    def _wake_workers(self) -> None:
        self.channel.expect_jobs()

    def try_signals(self, cards: Cards, layers: Mapping[int, ExpertLayer]) -> None:
        """Turns signals on if they give what host functions do, on every card. The layers must hold no experts yet."""
        trials = {layer.card: (index, layer) for index, layer in layers.items()}
        if not all(cards.kernels[card].fused for card in trials):
            logger.info("the expert hand-off uses host functions, since signals need the fused kernels")
            return
        try:
            for index, layer in trials.values():
                self._compare_both_ways(cards, index, layer)
        except Exception as error:
            self._finish_job(cards)
            logger.warning("the expert hand-off uses host functions, since signals failed their check: %s", error)
        else:
            self.uses_signals = True

    def _compare_both_ways(self, cards: Cards, index: int, layer: ExpertLayer) -> None:
        """Twice with different rows, so that a card that caches the host's memory shows it."""
        card, fused = layer.card, cards.use(layer.card).fused
        assert fused
        for seed in range(2):
            x = random_rows(_TRIAL_ROWS, layer.weights.gate.columns, seed).to(card.device)
            choices = random_rows(_TRIAL_ROWS, layer.count, seed).topk(min(layer.count, self._mapped.ids.shape[1]))
            routing = choices.indices.int().to(card.device), choices.values.to(card.device)
            expected = self.submit(card, index, x, *routing)().cpu()
            for shared in (self._mapped.inputs, self._mapped.topk_weights, *self._mapped.sums):
                shared[:_TRIAL_ROWS] = torch.nan
            job = self.signal(cards, index, layer, x, *routing, None)[1]
            compare(fused.add_and_norm(Sum((), job._replace(most_polls=_TRIAL_POLLS)))[0], expected)

    def _finish_job(self, cards: Cards) -> None:
        """A trial that gave up may have left the workers with a job. If one died instead, that is the error."""
        cards.use(card := cards.last_used)
        card.call_on_host(cpp_ext.WAIT_FUNCTION, self.channel.call(0, 1))
        cards.synchronize()
        self.check()

    def check(self) -> None:
        """Raises if the finished step lost a worker. A wait on the stream cannot fail, so it just returned."""
        if failure := self.channel.failure:
            raise cpp_ext.WorkerLost(failure)
