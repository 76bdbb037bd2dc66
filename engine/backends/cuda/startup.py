"""Brings the backend up: kernels, weights, workers, measurements, the pool and experts, graphs and a rehearsal."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import torch

from engine.backends.cuda import graphs, measuring, streaming
from engine.backends.cuda.arenas import Arenas
from engine.backends.cuda.backend import CudaBackend
from engine.backends.cuda.break_even import measure_break_even
from engine.backends.cuda.cards import Cards
from engine.backends.cuda.driver import Card
from engine.backends.cuda.experts import RoutedExperts
from engine.backends.cuda.feed import Feed
from engine.backends.cuda.hand_off import HandOff
from engine.backends.cuda.model_runner import ModelRunner
from engine.backends.cuda.self_check import Kernels, checked_kernels
from engine.backends.cuda.weights import CardWeights
from engine.experts.client import ExpertWorkers
from engine.model import Model
from engine.placement import stream_sizes
from engine.placement.capacity import WORKERS_CHUNK, Capacity
from engine.placement.plan import place_on_cards
from engine.placement.routing_counts import RoutingCounts
from engine.placement.rules import rules_of
from engine.placement.vram_arena import VramBudget
from engine.placement.working_memory import PROCESS_BYTES, RESERVE_BYTES, bucket_sizes, graph_bytes
from ktcore import notify
from ktcore.errors import UserError
from ktcore.settings import Settings
from ktcore.sizes import describe_size

logger = logging.getLogger(__name__)

_LEAST_LEFT_BYTES = RESERVE_BYTES // 3  # at the rehearsal's peak
_GIVEN_BACK_BYTES = 768 * 2**20  # by each card, after each rehearsal that fails
_RETRIES = 2


def start_backend(
    available: Sequence[Card],
    model: Model,
    capacity: Capacity,
    settings: Settings,
    workers: ExpertWorkers | None,
    counts: RoutingCounts,
) -> CudaBackend:
    torch.set_num_threads(1)  # the cores are the workers'
    try:
        return _Start(available, model, capacity, settings, workers).backend(counts)
    except torch.OutOfMemoryError as error:
        advice = "lower --chunk-size or --max-batch-size, or end whatever else is using the card"
        raise UserError(f"a card ran out of memory while starting; {advice}. {str(error).splitlines()[0]}") from error


class _Start:
    """Holds the backend's parts while they are built. Nothing keeps it once `backend` has returned."""

    def __init__(
        self,
        available: Sequence[Card],
        model: Model,
        capacity: Capacity,
        settings: Settings,
        workers: ExpertWorkers | None,
    ) -> None:
        self._model, self._capacity, self._settings = model, capacity, settings
        self._limits = {card: settings.vram_limit_of(index) for index, card in enumerate(available)}
        sizes = settings.limit_cards([card.free_bytes() for card in available])
        placement = place_on_cards(model, settings, sizes, rules_of(settings))
        names = {*placement.tensors.values(), *placement.caches}
        used = {card.name: card for card in available if card.name in names}
        self._cards = Cards({card: self._check_kernels(card) for card in used.values()})
        self._weights = CardWeights(model, placement, used)
        # The layers whose experts are the workers'.
        self._served = {index: layer for index, layer in self._weights.expert_layers.items() if not layer.is_whole}
        self._experts = RoutedExperts(self._cards, self._weights.expert_layers)
        self._runner = ModelRunner(model, self._cards, self._weights, self._experts, capacity, settings.card_kv_dtype)
        self._buckets = bucket_sizes(settings, capacity.tokens)
        if workers and self._served:
            self._attach(workers)
        self._arenas = Arenas(self._runner, self._weights.expert_tables, self._served, settings)

    def backend(self, counts: RoutingCounts) -> CudaBackend:
        notify.status("measuring the cards")
        budgets = self._measure_budgets()
        for _ in range(_RETRIES):
            if backend := self._try_to_fit(budgets, counts):
                break
            budgets = [budget._replace(spare=budget.spare - _GIVEN_BACK_BYTES) for budget in budgets]
        else:
            backend = self._rehearsed_backend(budgets, counts)
        backend.take_profile()  # discards what start-up's own steps counted
        self._arenas.start_adapting()
        return backend

    def _try_to_fit(self, budgets: Sequence[VramBudget], counts: RoutingCounts) -> CudaBackend | None:
        try:
            backend = self._rehearsed_backend(budgets, counts)
        except torch.OutOfMemoryError:
            problem = "ran out of memory"
        else:
            if all(card.free_bytes() - card.peak_bytes() >= _LEAST_LEFT_BYTES for card in self._cards):
                return backend
            problem = "left almost no memory"
        less = describe_size(_GIVEN_BACK_BYTES)
        logger.warning("a full step %s, so the KV pool and the expert cache get %s less on each card", problem, less)
        return None

    def _rehearsed_backend(self, budgets: Sequence[VramBudget], counts: RoutingCounts) -> CudaBackend:
        self._arenas.allocate(budgets, self._capacity.pages, counts)
        captured, pools = graphs.capture_graphs(self._runner, self._buckets), self._runner.pools
        capacity = replace(self._capacity, pages=pools.pages, reserved_pages=pools.reserved_pages)
        backend = CudaBackend(self._runner, captured, self._with_streaming(capacity, captured))
        notify.status("rehearsing a full step")
        for card in self._cards:
            card.reset_peak()
        measuring.rehearse(backend)
        return backend

    def _with_streaming(self, capacity: Capacity, captured: Sequence[graphs.Graph]) -> Capacity:
        """Tells the scheduler which steps are streamed. If none can be, a chunk that was sized for that is too long."""
        if self._experts.streamer:  # a step that fits a graph is never streamed
            fewest = max([self._experts.stream_from, *(graph.rows + 1 for graph in captured)])
            return replace(capacity, min_streamed_tokens=fewest)
        most = max(WORKERS_CHUNK, self._settings.max_batch_size or 1)
        if self._experts.hand_off and self._settings.stream_experts != "off" and capacity.tokens > most:
            logger.info("without streaming, steps have at most %d tokens; --stream-experts off lifts that limit", most)
            return replace(capacity, scheduled_tokens=most)
        return capacity

    def _check_kernels(self, card: Card) -> Kernels:
        notify.status(f"checking the kernels on {card.name}")
        card.activate()
        settings = self._settings
        return checked_kernels(
            self._model, card.device, no_flash_attn=settings.no_flash_attn, kv_dtype=settings.card_kv_dtype
        )

    def _attach(self, workers: ExpertWorkers) -> None:
        cards = list({layer.card: None for layer in self._served.values()})
        self._experts.hand_off = HandOff(workers.channel, cards[0])
        is_streaming = self._settings.stream_experts != "off"
        if is_streaming or self._settings.gpu_experts != "0":
            weights = {index: layer.weights for index, layer in self._served.items()}
            ring = workers.open_ring(stream_sizes.ring_bytes(weights.values()))
            self._experts.feed = feed = Feed(ring, weights, cards[0])
            self._experts.streamer = streaming.Streamer(feed, self._served) if is_streaming else None
        workers.connect()
        if self._experts.feed and not self._experts.feed.check():
            self._experts.feed = self._experts.streamer = None
        if self._settings.hand_off == "signals":
            self._experts.hand_off.try_signals(self._cards, self._served)

    def _measure_budgets(self) -> list[VramBudget]:
        with self._arenas.holding_one_expert():
            for card in self._cards:
                card.reset_peak()
            measuring.profile_run(self._runner, self._capacity)
            self._choose_streaming()
            working = {card: card.peak_bytes() for card in self._cards}
            context = self._model.description.context_length
            context = min(context, self._settings.cache_lens or context)
            in_graphs = graphs.measure_graphs(self._runner, self._buckets, context)
        return [self._budget(card, working[card], in_graphs[card]) for card in self._cards]

    def _budget(self, card: Card, working: int, in_graphs: int) -> VramBudget:
        free, layers = card.free_bytes(), self._weights.cache_cards.count(card)
        if (limit := self._limits[card]) is not None:  # the rest of the card is another model's
            free = min(free, limit - PROCESS_BYTES - card.held_bytes())
            # Graphs are measured by the card's free memory, which falls too if that model is starting meanwhile.
            in_graphs = min(in_graphs, graph_bytes(self._model.description, self._buckets, has_output=True))
        spare = free - working - in_graphs - RESERVE_BYTES
        if self._experts.streamer:
            spare -= self._experts.streamer.grow(card, spare - self._arenas.asked_bytes(card, self._capacity.pages))
        sizes = map(describe_size, (free, working, in_graphs))
        logger.info("%s has %d layers and %s free; a full step uses %s, and CUDA graphs %s", card.name, layers, *sizes)
        return self._arenas.budget(card, spare)

    def _choose_streaming(self) -> None:
        experts, chunk_size = self._experts, self._capacity.tokens
        if experts.streamer is None:
            return
        break_even = measure_break_even(self._runner, next(iter(self._served)), chunk_size)
        tokens = break_even if self._settings.stream_experts == "auto" else int(self._settings.stream_experts)
        if tokens > chunk_size:
            logger.info("experts are not streamed: that would take a --chunk-size above %d", tokens)
            experts.streamer = None
        else:
            logger.info("experts are streamed for steps of %d tokens or more", tokens)
            experts.stream_from = tokens
