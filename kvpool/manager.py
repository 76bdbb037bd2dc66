"""The cache manager: it allocates, keys, checkpoints and evicts every cache group.

It only keeps the books, in the scheduler's process. The bytes are the engine's, and each step says what to copy.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from ktcore.messages import (
    CacheGroup,
    Checkpoint,
    EngineReady,
    Fetch,
    Fetched,
    SnapshotSave,
    SnapshotSearch,
    Step,
    Transfer,
)
from kvpool import checkpoints
from kvpool.keys import Content
from kvpool.pool import PagePool
from kvpool.table import PageTable, PrivateTable


@dataclass(slots=True, eq=False)
class SequenceCache:
    """What one request holds in every group. Only the manager changes it."""

    request_id: str
    tokens: Sequence[int]  # the request's own list
    prompt_length: int
    table: PageTable  # for all the paged groups
    private_tables: dict[CacheGroup, PrivateTable] = field(default_factory=dict)  # while the engine knows the request
    capacity: int = 0  # a chunk that ends here or earlier needs nothing from the manager
    num_sent_pages: int = 0  # of `table`, that the engine has been told of
    has_fetched: bool = False  # since it last had no pages
    # The rest is for a model with windows or states.
    num_matched_pages: int = 0  # that were cached, of which it kept only those before its snapshot
    num_resumable: int | None = None  # positions before the snapshot that it last found
    snapshot: int | None = None  # the slot of the best snapshot found so far, held until the sequence starts from it
    search_slot: int | None = None  # held while its fetch looks on disk for a later snapshot
    checkpoint_positions: list[int] = field(default_factory=list)  # in the prompt
    num_checkpointed: int = 0  # the checkpoints up to this position have been ordered or skipped
    ordered: dict[int, int] = field(default_factory=dict)  # by position, the slots of snapshots that are yet to come
    reply_key: bytes | None = None  # of its reply's snapshot

    @property
    def start_slots(self) -> list[int]:
        """The snapshot slots that it holds between its prefix lookup and its first chunk."""
        return [slot for slot in (self.snapshot, self.search_slot) if slot is not None]


class CacheManager:
    """Owns the books of every pool for as long as one engine lives.

    The paged groups grow, hit and are evicted together, so they share one pool of page numbers, which is the only pool
    that can run out. Each window and state has a pool that is large enough for a full batch. A prefix hit is the
    longest position from which every group can resume: within the cached pages, and at a snapshot if any is needed.
    Pages and snapshots are published only once the step that made them has succeeded.
    """

    def __init__(self, engine: EngineReady) -> None:
        self.pool = PagePool(engine.num_pages, engine.page_size)
        self._groups = engine.groups
        self._private_pools = {
            group: PagePool(group.num_pages, group.page_size) for group in engine.groups if group.kind != "paged"
        }
        self._states = next((pool for group, pool in self._private_pools.items() if group.kind == "state"), None)
        self.has_windows = any(group.kind == "window" for group in engine.groups)
        self._smallest_page = min(group.page_size for group in (self.pool, *self._private_pools.values()))
        self._snapshots = checkpoints.SnapshotPool(engine.num_snapshots, engine.snapshot_keys)
        self._reply_period = -(-checkpoints.REPLY_PERIOD // engine.page_size) * engine.page_size
        self._has_tiers = engine.has_tiers
        # For the next step.
        self._due: list[tuple[SequenceCache, int]] = []  # those that may pass a checkpoint, and their chunks' ends
        self._saves: list[Transfer] = []
        self._snapshot_saves: list[SnapshotSave] = []
        self._fetches: list[Fetch] = []

    @property
    def has_transfers(self) -> bool:
        """Whether a step is needed even if there is nothing to compute."""
        return bool(self._saves or self._snapshot_saves or self._fetches)

    def open(
        self, request_id: str, tokens: Sequence[int], prompt_length: int, salt: str, contents: Sequence[Content] = ()
    ) -> SequenceCache:
        return SequenceCache(request_id, tokens, prompt_length, PageTable(self.pool, tokens, salt, contents))

    def reuse_pages(self, cache: SequenceCache, limit: int) -> None:
        """Takes the pool's pages within the first `limit` tokens, unless the hit has been cut back to a snapshot."""
        if not cache.num_matched_pages:
            cache.table.reuse_prefix(limit)

    def lacks_search_slot(self, cache: SequenceCache, limit: int) -> bool:
        """Whether `look_up` may have to skip the disk's snapshots now. It needs one slot to hold and one to fill."""
        if not self._has_tiers or not self._private_pools or cache.has_fetched or cache.num_matched_pages:
            return False
        return limit >= self.pool.page_size and self._snapshots.num_available < 2

    def look_up(self, cache: SequenceCache, limit: int) -> bool:
        """Follows `reuse_pages`, and finds the rest of the hit. True if the sequence must wait for a fetch."""
        if cache.num_matched_pages:
            return False
        if self._has_tiers and not cache.has_fetched:
            table, first = cache.table, cache.table.num_published
            end = min(limit // self.pool.page_size, first + self.pool.num_available)
            search = self._plan_search(cache, table.keys(end)) if self._private_pools else None
            if end > first or search:
                table.grow(end * self.pool.page_size)
                cache.has_fetched = True
                self._fetches.append(Fetch(table.transfer(first, end), search))
                return True
        self._cut_to_snapshot(cache)
        return False

    def complete_fetch(self, cache: SequenceCache, fetched: Fetched) -> None:
        num_pages = cache.table.num_published + fetched.num_host_pages + fetched.num_disk_pages
        cache.table.publish(num_pages * self.pool.page_size)
        cache.table.truncate(num_pages)
        if cache.search_slot is not None and fetched.snapshot_key:
            self._snapshots.publish(cache.search_slot, fetched.snapshot_key)
        self._cut_to_snapshot(cache)

    def admit(self, cache: SequenceCache, stop_tokens: frozenset[int]) -> int | None:
        """Comes before the sequence's first `allocate`. Returns the slot of the snapshot that it starts from."""
        if not self._private_pools:
            return None
        size, start, slot = self.pool.page_size, cache.table.capacity, cache.snapshot
        cache.private_tables = {group: PrivateTable(pool, group) for group, pool in self._private_pools.items()}
        cache.num_checkpointed = start
        cache.checkpoint_positions = checkpoints.choose_checkpoint_positions(
            cache.tokens[: cache.prompt_length], stop_tokens, cache.num_matched_pages * size, size
        )
        if slot is not None:
            self._save_snapshot(self._key_at(cache, start), to_disk=True)  # so that the disk counts the use
            # No turn uses the earlier snapshots until one goes far back, and by then the turns' own would have
            # pushed them out.
            for position in reversed(cache.checkpoint_positions):
                if position < start:
                    self._snapshots.make_landmark(self._key_at(cache, position))
            self._release_start_slots(cache)  # the engine copies it out before this step can write to any slot
        return slot

    def allocate(self, cache: SequenceCache, start: int, end: int) -> list[list[int]]:
        """Makes room for a chunk, for which the pool must have the pages. Returns what is new in each group's table."""
        cache.table.grow(end)
        pages, cache.num_sent_pages = cache.table.pages[cache.num_sent_pages :], len(cache.table.pages)
        if not self._private_pools:
            cache.capacity = cache.table.capacity
            return [pages] * len(self._groups)
        # Checkpoints are at the ends of pages, so the chunk that reaches such an end must come here too.
        cache.capacity = -(-end // self._smallest_page) * self._smallest_page - 1
        self._due.append((cache, end))
        added = {group: table.grow(start, end) for group, table in cache.private_tables.items()}
        return [added.get(group, pages) for group in self._groups]

    def slide_windows(self, cache: SequenceCache, position: int) -> None:
        """The steps that have been sent take the sequence at least to this position."""
        for table in cache.private_tables.values():
            table.slide(position)

    def finish_step(self, step: Step) -> None:
        """Adds the copies that are due to a step whose chunks have all been allocated."""
        if self._states:
            step.spare_states.extend(self._states.blank_pages)
        num_states_left = len(step.spare_states)
        for cache, end in self._due:
            for position in self._take_positions(cache, end):
                # A state cannot be wound back, so one from the middle of a prompt's chunk needs a slot to stay in.
                needs_spare = self._states is not None and position < min(end, len(cache.tokens))
                if self._snapshots.num_available and num_states_left >= needs_spare:
                    num_states_left -= needs_spare
                    cache.ordered[position] = self._snapshots.allocate()
                    step.checkpoints.append(Checkpoint(cache.request_id, position, cache.ordered[position]))
        step.saves.extend(self._saves)
        step.snapshot_saves.extend(self._snapshot_saves)
        step.fetches.extend(self._fetches)
        self._due, self._saves, self._snapshot_saves, self._fetches = [], [], [], []

    def publish(self, cache: SequenceCache, num_computed: int) -> None:
        """Caches the pages that the sequence's steps have filled, and the snapshots that they have taken."""
        table, first = cache.table, cache.table.num_published
        table.publish(num_computed)
        if self._has_tiers:
            self._saves.append(table.transfer(first, table.num_published))
        for position in sorted(cache.ordered) if cache.ordered else ():
            if position <= num_computed:
                self._publish_snapshot(cache, position)

    def withdraw(self, cache: SequenceCache) -> None:
        """The sequence gets no more chunks, though some may be in flight."""
        while cache.private_tables:
            cache.private_tables.popitem()[1].release()

    def release(self, cache: SequenceCache) -> None:
        """Lets go of the rest, once no step or fetch names it. The sequence may then look for a prefix again."""
        # Saving the whole sequence again fills any gaps, and makes the tiers evict in the order that the pool will.
        if self._has_tiers and cache.table.num_published:
            self._saves.append(cache.table.transfer(0, cache.table.num_published))
        cache.table.release()
        self._release_start_slots(cache)
        while cache.ordered:
            self._snapshots.release(cache.ordered.popitem()[1])
        if cache.reply_key:
            self._save_snapshot(cache.reply_key, to_disk=True)
        cache.capacity = cache.num_sent_pages = cache.num_matched_pages = 0
        cache.has_fetched, cache.reply_key = False, None

    def audit(self, caches: Collection[SequenceCache]) -> None:
        """Raise unless what is held in every pool is exactly what these sequences hold."""
        self.pool.audit(cache.table.pages for cache in caches)
        for group, pool in self._private_pools.items():
            pool.audit(cache.private_tables[group].pages for cache in caches if cache.private_tables)
        starts = [slot for cache in caches for slot in cache.start_slots]
        self._snapshots.audit([starts, self._snapshots.landmarks.values(), *(c.ordered.values() for c in caches)])

    def _plan_search(self, cache: SequenceCache, keys: list[bytes]) -> SnapshotSearch | None:
        """Holds the last snapshot in RAM among these pages, and a slot for a later one if the disk could have one."""
        num_pages, cache.snapshot = self._snapshots.acquire_last(keys)
        if num_pages == len(keys) or not self._snapshots.num_available:
            return None
        cache.search_slot = self._snapshots.allocate()
        return SnapshotSearch(cache.search_slot, [None if key in self._snapshots else key for key in keys])

    def _cut_to_snapshot(self, cache: SequenceCache) -> None:
        """Past its snapshot a sequence must compute every layer again, into pages of its own."""
        self._release_start_slots(cache)
        if self._private_pools and cache.table.num_published:
            cache.num_matched_pages = cache.table.num_published
            num_pages, cache.snapshot = self._snapshots.acquire_last(cache.table.keys(cache.num_matched_pages))
            cache.table.truncate(num_pages)
            cache.num_resumable = cache.table.capacity

    def _take_positions(self, cache: SequenceCache, end: int) -> list[int]:
        """The checkpoints that a chunk is the first to reach. The last comes first, since it is the most useful."""
        after, cache.num_checkpointed = cache.num_checkpointed, max(cache.num_checkpointed, end)
        in_reply = end // self._reply_period * self._reply_period
        positions = [*cache.checkpoint_positions, *[in_reply] * (in_reply >= cache.prompt_length)]
        return [position for position in reversed(positions) if after < position <= end]

    def _publish_snapshot(self, cache: SequenceCache, position: int) -> None:
        key, slot, is_in_reply = (
            self._key_at(cache, position),
            cache.ordered.pop(position),
            position >= cache.prompt_length,
        )
        self._snapshots.publish(slot, key)
        self._snapshots.release(slot)
        self._save_snapshot(key, to_disk=not is_in_reply)  # a reply's goes to disk only once it has stopped moving
        if is_in_reply:
            if cache.reply_key:
                self._snapshots.discard(cache.reply_key)
            cache.reply_key = key

    def _save_snapshot(self, key: bytes, *, to_disk: bool) -> None:
        """It counts as a use, with tiers or without."""
        if (slot := self._snapshots.acquire(key)) is not None:
            self._snapshots.release(slot)
            if self._has_tiers:
                self._snapshot_saves.append(SnapshotSave(slot, key, to_disk))

    def _release_start_slots(self, cache: SequenceCache) -> None:
        for slot in cache.start_slots:
            self._snapshots.release(slot)
        cache.snapshot = cache.search_slot = None

    def _key_at(self, cache: SequenceCache, position: int) -> bytes:
        return cache.table.key(position // self.pool.page_size - 1)
