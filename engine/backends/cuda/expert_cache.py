"""A card's expert cache: fixed slots, refilled in place behind the graphs while the workers take the misses."""

import bisect
import logging
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from engine.backends.cuda.driver import Event
from engine.backends.cuda.expert_layer import NOT_HELD, ExpertLayer, ExpertTables
from engine.backends.cuda.feed import Feed, Transfer
from engine.placement.cache_policy import CachePolicy, Integers
from engine.placement.vram_arena import Slot
from ktcore.messages import Profile

logger = logging.getLogger(__name__)


class _Reading(NamedTuple):
    """`load` on its way to the host, and which experts were held in the steps that it adds."""

    load: torch.Tensor
    was_held: np.ndarray
    arrived: Event


class _Refill(NamedTuple):
    layer: ExpertLayer
    slots: list[int]
    transfer: Transfer


class ExpertCache:
    """Owns the slots in a card's arena, the refills in flight, and the host's reading of `load`.

    A slot leaves `places` by a copy on the main stream, and is overwritten only after an event that follows that copy.
    So every step that could read it is done by then. It enters `places` again only once its bytes are all there.
    """

    def __init__(
        self,
        tables: ExpertTables,
        served: Mapping[int, Integers],
        arena: torch.Tensor,
        slots: Sequence[Slot],
        feed: Feed | None,
    ) -> None:
        """`served` has the earlier counts of each layer that is the workers'. The card's other layers are whole."""
        self._tables, self._arena, self._slots, self._feed = tables, arena, slots, feed
        self._layers = list(tables.layers.items())  # by row
        self._served_rows = [row for row, (index, _) in enumerate(self._layers) if index in served]
        self._offsets = np.array([slot.offset for slot in slots], np.int64)
        self._closing_pages = [-slot.first_page for slot in slots]  # negated, so that they ascend
        sizes, counts = np.zeros_like(tables.host_places), np.zeros_like(tables.host_places)
        for row in self._served_rows:
            index, layer = self._layers[row]
            sizes[row, : layer.count], counts[row, : layer.count] = layer.slot_bytes, served[index]
        self.policy = CachePolicy([slot.nbytes for slot in slots], sizes, counts)
        self._refills: deque[_Refill] = deque()
        self._reading: _Reading | None = None
        self._load_read = tables.load.cpu().numpy().copy()  # the card's counts only grow
        self._load = np.zeros_like(self._load_read)  # since the last profile, as are the next two
        self._hits = self._copied_bytes = 0
        self._is_adapting = False

    def fill(self, pool_pages: int, most_per_layer: int | None) -> Iterator[int]:
        """Loads the starting set, from the workers or else from the model's files. It yields each layer's bytes."""
        self._attach_layers(pool_pages)
        self.policy.fill(most_per_layer)
        for row, slots in self._by_row(range(len(self._slots))).items():
            _, layer = self._layers[row]
            if self._feed:
                self._fetch(row, slots, self._tables.card.record_event(), is_urgent=True)
                self._finish_refills()
            else:
                for slot, expert in zip(slots, self._experts_in(slots), strict=True):
                    layer.upload(expert, self._bytes_of(slot))
            yield len(slots) * layer.slot_bytes
        self._publish()

    def start_adapting(self) -> None:
        """Until this is called the set is fixed. A cache with no slot, or no expert to put in one, stays so."""
        self._is_adapting = bool(self._slots) and not all(layer.is_whole for _, layer in self._layers)

    def overlap(self) -> None:
        """Follows a step's launch. While the card works, it learns from the step before and starts refills."""
        if not self._is_adapting:
            return
        self._read_load()
        has_landed, slots = self._land_refills(), self.policy.choose()
        if has_landed or slots:
            self._publish()
        if slots:
            unread = self._tables.card.record_event()
            for row, some in self._by_row(slots).items():
                self._fetch(row, some, unread)

    def reserve_pages(self, num_pages: int) -> None:
        """Leaves the pool this many pages, and takes the slots above them. Any thread may then write to those pages."""
        if self._count_open(num_pages) == self.policy.num_open:
            return
        self._read_load()
        self._finish_refills()
        for source, target in self.policy.resize(self._count_open(num_pages)):
            self._bytes_of(target).copy_(self._bytes_of(source))
        self._publish()
        self._tables.card.synchronize()

    def take_profile(self) -> Profile:
        self._read_load()
        self._add_reading()
        profile = Profile(
            expert_load=[
                (index, self._load[row, : layer.count].tolist()) for row, (index, layer) in enumerate(self._layers)
            ],
            expert_cache_hits=self._hits,
            expert_cache_lookups=int(self._load[self._served_rows].sum()),
            expert_cache_copied_bytes=self._copied_bytes,
        )
        self._load[:], self._hits, self._copied_bytes = 0, 0, 0
        return profile

    def _attach_layers(self, pool_pages: int) -> None:
        """Where every expert of some size has a dedicated slot, none is ever evicted, and their layers are whole."""
        layers = [self._layers[row][1] for row in self._served_rows]
        sizes = {slot.nbytes for slot in self._slots}
        spare_slots = Counter(slot.nbytes for slot in self._slots if slot.first_page == pool_pages)
        for layer in layers:
            spare_slots[layer.slot_bytes] -= layer.count
        for layer in layers:
            arena = self._arena if layer.slot_bytes in sizes else None
            layer.use_arena(arena, is_whole=spare_slots[layer.slot_bytes] >= 0)

    def _read_load(self) -> None:
        """Starts a new reading. The last one was queued before the step in flight, so the wait for it is short."""
        self._add_reading()
        load = self._tables.load.to("cpu", non_blocking=True, copy=True)  # torch makes the copy in pinned memory
        self._reading = _Reading(load, self._tables.host_places >= 0, self._tables.card.record_event())

    def _add_reading(self) -> None:
        reading, self._reading = self._reading, None
        if reading is None:
            return
        reading.arrived.synchronize()
        load = reading.load.numpy()
        counts, self._load_read = load - self._load_read, load
        self._load += counts
        self._hits += int((counts * reading.was_held)[self._served_rows].sum())
        if self._is_adapting:
            self.policy.observe(counts)

    def _fetch(self, row: int, slots: list[int], after: Event, *, is_urgent: bool = False) -> None:
        assert self._feed
        (index, layer), offsets = self._layers[row], self._offsets[slots].tolist()
        experts = self._experts_in(slots)
        transfer = self._feed.fetch(layer.card, index, experts, self._arena, offsets, after, is_urgent=is_urgent)
        self._refills.append(_Refill(layer, slots, transfer))
        self._copied_bytes += len(slots) * layer.slot_bytes

    def _land_refills(self) -> bool:
        """Takes in those whose copies are done, and says whether there was one. Copies finish in order."""
        before = len(self._refills)
        while self._refills and self._refills[0].transfer.is_done:
            layer, slots, _ = self._refills.popleft()
            for slot in slots:
                layer.rearrange(self._bytes_of(slot))
            self.policy.finish(slots)
        return len(self._refills) < before

    def _finish_refills(self) -> None:
        if self._feed and self._refills:
            self._feed.wait_until(lambda: all(refill.transfer.is_done for refill in self._refills))
            self._land_refills()

    def _publish(self) -> None:
        slots, places = self.policy.ready_slots, self._tables.host_places
        places[self._served_rows] = NOT_HELD
        places.put(self.policy.owners[slots], self._offsets[slots])
        self._tables.publish()

    def _count_open(self, num_pages: int) -> int:
        return bisect.bisect_right(self._closing_pages, -num_pages)

    def _bytes_of(self, slot: int) -> torch.Tensor:
        offset, nbytes, _ = self._slots[slot]
        return self._arena[offset : offset + nbytes]

    def _by_row(self, slots: Iterable[int]) -> dict[int, list[int]]:
        """The slots, by their owner's row of the tables."""
        rows: dict[int, list[int]] = {}
        for slot in slots:
            rows.setdefault(int(self.policy.owners[slot]) // self._load.shape[1], []).append(slot)
        return rows

    def _experts_in(self, slots: list[int]) -> list[int]:
        experts: list[int] = (self.policy.owners[slots] % self._load.shape[1]).tolist()
        return experts


def check_refills(feed: Feed, layers: Mapping[int, ExpertLayer]) -> bool:
    """Whether a refill gives the same bytes as the model's files do, on each card and for each mix of formats."""
    kinds = {(layer.card, *(tensor.format for tensor in layer.weights)): index for index, layer in layers.items()}
    for index in kinds.values():
        layer = layers[index]
        refilled, expected = torch.zeros(2, layer.slot_bytes, dtype=torch.uint8, device=layer.card.device)
        feed.fetch(layer.card, index, [layer.count - 1], refilled, [0], layer.card.record_event(), is_urgent=True)
        feed.drain()
        layer.rearrange(refilled)
        layer.upload(layer.count - 1, expected)
        if not all(map(torch.equal, layer.matrices_in(refilled), layer.matrices_in(expected))):
            logger.warning(
                "the experts on the cards stay fixed, since a refill of layer %d differs from the model's files; "
                "please report this",
                index,
            )
            return False
    return True
