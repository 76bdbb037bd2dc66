"""The backend's pools as kvpool sees them: groups for the manager to number, and bytes for the tiers to keep."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from engine.backends.interface import Backend, Pages
from engine.placement.capacity import PAGE_SIZE, page_size_for
from engine.weights.formats import Bytes
from ktcore.description import KvSpec
from ktcore.messages import CacheGroup, ScheduledChunk
from kvpool.table import needed_pages

Places = Sequence[tuple[Pages, int]]  # pools, and a page of each


def describe_groups(backend: Backend[Any]) -> list[CacheGroup]:
    return [
        CacheGroup(
            spec.kind,
            backend.capacity.pool_size(spec),
            page_size_for(backend.pools) if spec.kind == "paged" else PAGE_SIZE,
            (spec.window or 0) if isinstance(spec, KvSpec) else 0,
        )
        for spec in backend.pools
    ]


class PagedMemory:
    """Reads and writes a page as the tiers keep it: the page of that number in every paged group, end to end."""

    def __init__(self, backend: Backend[Any]) -> None:
        self._pools = [pool for spec, pool in backend.pools.items() if spec.kind == "paged"]
        self._groups = [group for group, spec in enumerate(backend.pools) if spec.kind == "paged"]
        self._page_size = page_size_for(backend.pools)
        self.page_bytes = sum(pool.nbytes for pool in self._pools)

    def read(self, page: int) -> memoryview:
        return _read([(pool, page) for pool in self._pools], np.empty(self.page_bytes, np.uint8))

    def write(self, page: int, contents: memoryview) -> None:
        _write([(pool, page) for pool in self._pools], contents)

    def move(self, source: int, target: int) -> None:
        for pool in self._pools:
            pool.move(source, target)

    def written_pages(self, chunk: ScheduledChunk) -> list[int]:
        """A first chunk's new pages begin with those of its prefix hit, which are only read."""
        count = (chunk.count + chunk.num_lookahead_slots) // self._page_size + 1
        return chunk.new_pages[self._groups[0]][-count:] if self._groups else []


class SnapshotMemory:
    """Takes and restores snapshots: what is needed of each window and state at a position, padded to one size."""

    def __init__(self, backend: Backend[Any]) -> None:
        groups = enumerate(zip(describe_groups(backend), backend.pools.values(), strict=True))
        self._groups = [(index, group, pool) for index, (group, pool) in groups if group.kind != "paged"]
        far = PAGE_SIZE * max((group.window for _, group, _ in self._groups), default=0)  # past every window
        self.nbytes = sum(pool.nbytes * len(needed_pages(group, far, far)) for _, group, pool in self._groups)

    def read(self, tables: Sequence[Sequence[int]], position: int) -> memoryview:
        return _read(self._places(tables, position), np.zeros(self.nbytes, np.uint8))

    def write(self, tables: Sequence[Sequence[int]], position: int, contents: memoryview) -> None:
        _write(self._places(tables, position), contents)

    def _places(self, tables: Sequence[Sequence[int]], position: int) -> Places:
        return [
            (pool, tables[index][entry])
            for index, group, pool in self._groups
            for entry in needed_pages(group, position, position)
        ]


def _read(places: Places, contents: Bytes) -> memoryview:
    for pool, page, part in _parts(places, contents):
        pool.read(page, part)
    return contents.data


def _write(places: Places, contents: memoryview) -> None:
    for pool, page, part in _parts(places, np.frombuffer(contents, np.uint8)):
        pool.write(page, part)


def _parts(places: Places, contents: Bytes) -> Iterator[tuple[Pages, int, Bytes]]:
    for pool, page in places:
        yield pool, page, contents[: pool.nbytes]
        contents = contents[pool.nbytes :]
