"""Start-up's part in sharing VRAM: allocates each card's arena, and puts the KV pool and the expert cache in it."""

import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence

import torch

from engine.backends.cuda.driver import Card
from engine.backends.cuda.expert_cache import ExpertCache, check_refills
from engine.backends.cuda.expert_layer import ExpertLayer, ExpertTables
from engine.backends.cuda.model_runner import ModelRunner
from engine.backends.cuda.pools import PoolPlace
from engine.placement.routing_counts import RoutingCounts
from engine.placement.vram_arena import Arena, LayerExperts, VramBudget, count_useful_pages, divide_memory, wanted_bytes
from engine.weights.progress import LoadProgress
from ktcore import notify
from ktcore.settings import Settings
from ktcore.sizes import describe_size

logger = logging.getLogger(__name__)


class Arenas:
    """Builds the pool and the caches, which the runner then owns. If a refill fails its check, the set is fixed."""

    def __init__(
        self,
        runner: ModelRunner,
        tables: Mapping[Card, ExpertTables],
        served: Mapping[int, ExpertLayer],
        settings: Settings,
    ) -> None:
        """`served` has the layers whose experts are the workers', who must be connected."""
        self._runner, self._tables, self._served = runner, tables, served
        self._per_layer = None if settings.gpu_experts == "auto" else int(settings.gpu_experts)
        feed = runner.experts.feed
        self._feed = feed if feed and self._per_layer != 0 and check_refills(feed, served) else None
        self._settings = settings if self._feed else settings.model_copy(update={"expert_cache": "fixed"})

    def budget(self, card: Card, spare: int) -> VramBudget:
        experts = {index: LayerExperts(layer.count, layer.slot_bytes) for index, layer in self._on(card).items()}
        return VramBudget(card.name, spare, self._runner.pools.page_bytes(card), experts)

    def asked_bytes(self, card: Card, wanted_pages: int) -> int:
        return wanted_bytes(self.budget(card, 0), self._settings, wanted_pages)

    @contextlib.contextmanager
    def holding_one_expert(self) -> Iterator[None]:
        """Each layer holds an expert of zeros meanwhile, so that a profile run counts the scratch of their kernels."""
        for card, tables in self._tables.items():
            if self._per_layer != 0 and (layers := self._on(card).values()):
                _hold_zeros(list(layers))
                tables.publish()
        yield
        self._drop_experts()

    def allocate(self, budgets: Sequence[VramBudget], wanted_pages: int, counts: RoutingCounts) -> None:
        """Takes a budget for each of the runner's cards. It may be called again, once no graph is left."""
        runner, pools = self._runner, self._runner.pools
        self._drop_experts()
        pools.allocate_paged(1)
        context, page_size = runner.description.context_length, pools.page_size
        useful_pages = count_useful_pages(context, self._settings.max_batch_size or 1, page_size)
        pages, reserved_pages, arenas = divide_memory(budgets, self._settings, wanted_pages, useful_pages, page_size)
        layouts = dict(zip(runner.cards, arenas, strict=True))
        memory = {card: _allocate(card, layout) for card, layout in layouts.items()}
        pools.place_paged(pages, reserved_pages, memory)
        logger.info("a context of %d tokens, in a pool of %d", min(context, pages * page_size), pages * page_size)
        for card, tables in self._tables.items():
            served = {index: counts.layers[index] for index in self._on(card)}
            cache = ExpertCache(tables, served, memory[card].arena, layouts[card].slots, self._feed)
            runner.experts.caches.append(cache)
        self._fill(arenas)
        runner.experts.start_timing(len(runner.description.layers))
        runner.cards.synchronize()

    def start_adapting(self) -> None:
        """Call it after start-up's own steps, whose routing means nothing."""
        if self._settings.expert_cache == "adaptive":
            for cache in self._runner.experts.caches:
                cache.start_adapting()

    def _fill(self, arenas: Sequence[Arena]) -> None:
        pools, slots = self._runner.pools, sum(len(arena.slots) for arena in arenas)
        largest, least = (sum(arena.expert_bytes(used) for arena in arenas) for used in (0, pools.pages))
        if not slots:
            return
        with LoadProgress(f"loading {slots} experts", largest) as progress:
            for cache in self._runner.experts.caches:
                for nbytes in cache.fill(pools.pages, self._per_layer):
                    progress.advance(nbytes)
                    notify.alive()
        if least < largest:
            sizes = describe_size(largest), pools.reserved_pages * pools.page_size, describe_size(least)
            logger.info("the expert cache has %s with up to %d tokens in the pool, and %s with a full pool", *sizes)

    def _drop_experts(self) -> None:
        if feed := self._runner.experts.feed:
            feed.drain()  # a transfer keeps its arena alive
        self._runner.experts.caches = []
        for layer in self._served.values():
            layer.use_arena(None)
        for tables in self._tables.values():
            tables.publish()

    def _on(self, card: Card) -> dict[int, ExpertLayer]:
        return {index: layer for index, layer in self._served.items() if layer.card is card}


def _hold_zeros(layers: Sequence[ExpertLayer]) -> None:
    slot = torch.zeros(max(layer.slot_bytes for layer in layers), dtype=torch.uint8, device=layers[0].card.device)
    for layer in layers:
        layer.use_arena(slot)
        layer.host_places[0] = 0


def _allocate(card: Card, layout: Arena) -> PoolPlace:
    card.free_bytes()  # which gives torch's cached blocks back to the driver, since the arena is one piece
    return PoolPlace(torch.zeros(layout.nbytes, dtype=torch.uint8, device=card.device), layout.pool_offsets)
