"""The KV cache manager: it allocates, keys, checkpoints and evicts every cache group.

It runs in the scheduler's process and handles only numbers of pages and slots. The bytes are in the engine, and each
step tells the engine which of them to copy.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from ktcore.messages import (
    CacheGroup,
    EngineReady,
    Fetch,
    Fetched,
    ScheduledCheckpoint,
    SnapshotSave,
    SnapshotSearch,
    Step,
    Transfer,
)
from kvpool import checkpoints
from kvpool.elastic import ElasticPool
from kvpool.keys import Content
from kvpool.pool import PagePool
from kvpool.table import PageTable, PrivateTable

# Moving a page takes two small copies for each layer. A step that computes makes few, so that no stream feels them.
_MOVES_BESIDE_CHUNKS, _MOVES_ALONE = 1, 32


@dataclass(slots=True, eq=False)
class SequenceCache:
    """What one request holds in every cache group. Only the manager changes it.

    Each page and slot named here counts as held in its pool, until `CacheManager.release`.
    """

    request_id: str
    tokens: Sequence[int]  # the request's own list
    prompt_length: int
    table: PageTable  # for all the paged groups
    images_end: int = 0  # the position after its last image
    private_tables: dict[CacheGroup, PrivateTable] = field(default_factory=dict)  # while the engine knows the request
    allocated_until: int = 0  # a chunk that ends here or earlier skips `allocate`, as most decode steps do
    num_sent_pages: int = 0  # how many of `table`'s pages the engine has been told of
    has_fetched: bool = False  # it has asked the tiers since it was last released
    # The rest is for a model with windows or states.
    num_uncut_tokens: int = 0  # the prefix hit before it was cut back to a snapshot; 0 until that cut
    last_hit_length: int | None = None  # in tokens; kept across a release, to estimate the next hit
    snapshot: int | None = None  # the slot of the best snapshot found so far, held until the sequence starts from it
    search_slot: int | None = None  # held while its fetch looks on disk for a later snapshot
    checkpoint_positions: list[int] = field(default_factory=list)  # those in the prompt
    num_checkpointed: int = 0  # the checkpoints up to this position have been scheduled or skipped
    pending_snapshots: dict[int, int] = field(default_factory=dict)  # by position, slots that the engine is to fill
    reply_key: bytes | None = None  # of the latest snapshot in its reply

    @property
    def start_slots(self) -> list[int]:
        """The snapshot slots that it holds between its prefix lookup and its first chunk."""
        return [slot for slot in (self.snapshot, self.search_slot) if slot is not None]


class CacheManager:
    """Owns the allocator of every pool, and the copies that the next step is to carry, for as long as one engine lives.

    The paged groups grow, hit and are evicted together, so they share one pool of page numbers, which is the only pool
    that can run out. Each window and state has a pool that is large enough for a full batch. A prefix hit is the
    longest position from which every group can resume: within the cached pages, and at a snapshot if any is needed.
    Pages and snapshots are published to the prefix cache only once the step that made them has succeeded.

    A sequence goes through `open`, `reuse_pages`, `look_up` and `admit`, then `allocate` and `publish` as it grows,
    and then `release_windows_and_states` and `release`. After a preemption it starts again at `reuse_pages`.
    """

    def __init__(self, engine: EngineReady) -> None:
        self._elastic: ElasticPool | None = None  # the pool, if some of its pages displace experts
        if engine.num_reserved_pages is not None and engine.num_reserved_pages < engine.num_pages:
            self._elastic = ElasticPool(engine.num_pages, engine.page_size, engine.num_reserved_pages)
        self.pool = self._elastic or PagePool(engine.num_pages, engine.page_size)
        self._groups = engine.groups
        self._private_pools = {
            group: PagePool(group.num_pages, group.page_size) for group in engine.groups if group.kind != "paged"
        }
        self._states = next((pool for group, pool in self._private_pools.items() if group.kind == "state"), None)
        self.has_windows = any(group.kind == "window" for group in engine.groups)
        self._smallest_page = min(group.page_size for group in (self.pool, *self._private_pools.values()))
        self._snapshots = checkpoints.SnapshotPool(engine.num_snapshots, engine.snapshot_keys)
        self._reply_period = -(-checkpoints.REPLY_PERIOD // engine.page_size) * engine.page_size
        self._has_tiers, self._has_disk = engine.has_tiers, engine.has_disk
        # `finish_step` empties these into the next step.
        self._chunk_ends: dict[SequenceCache, int] = {}  # of the chunks that may reach a checkpoint
        self._saves: list[Transfer] = []
        self._snapshot_saves: list[SnapshotSave] = []
        self._fetches: list[Fetch] = []

    @property
    def has_transfers(self) -> bool:
        """Whether a step is needed even if there is nothing to compute."""
        return bool(
            self._saves or self._snapshot_saves or self._fetches or (self._elastic and self._elastic.can_compact)
        )

    def open(
        self, request_id: str, tokens: Sequence[int], prompt_length: int, salt: str, contents: Sequence[Content] = ()
    ) -> SequenceCache:
        table = PageTable(self.pool, tokens, salt, contents)
        images_end = max((content.start + content.length for content in contents), default=0)
        return SequenceCache(request_id, tokens, prompt_length, table, images_end)

    def reuse_pages(self, cache: SequenceCache, limit: int) -> None:
        """Takes the pool's pages within the first `limit` tokens, unless the hit has been cut back to a snapshot."""
        if not cache.num_uncut_tokens:
            cache.table.reuse_prefix(limit)

    def lacks_search_slot(self, cache: SequenceCache, limit: int) -> bool:
        """Whether `look_up` may have to skip the disk's snapshots now. It needs one slot to hold and one to fill."""
        if not self._has_disk or not self._private_pools or cache.has_fetched or cache.num_uncut_tokens:
            return False
        return limit >= self.pool.page_size and self._snapshots.num_available < 2

    def look_up(self, cache: SequenceCache, limit: int) -> bool:
        """Looks for the rest of the prefix hit in the tiers and snapshots. True if that has started a fetch."""
        if cache.num_uncut_tokens:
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
        """Sets up the sequence's windows, states and checkpoints. Returns the slot of the snapshot to start from."""
        if not self._private_pools:
            return None
        start, slot = cache.table.capacity, cache.snapshot
        cache.private_tables = {group: PrivateTable(pool, group) for group, pool in self._private_pools.items()}
        cache.num_checkpointed = start
        prompt = cache.tokens[: cache.prompt_length]
        cache.checkpoint_positions = checkpoints.choose_checkpoint_positions(
            prompt, stop_tokens, cache.num_uncut_tokens, self.pool.page_size, cache.images_end
        )
        if slot is not None:
            self._save_snapshot(cache.table.key_at(start), to_disk=True)  # which renews it in the disk's LRU order
            # A conversation resumes from its latest snapshot, so LRU would soon evict the earlier ones. Those are
            # pinned, for an edit far back or another conversation with the same system message.
            for position in reversed(cache.checkpoint_positions):
                if position < start:
                    self._snapshots.pin(cache.table.key_at(position))
            self._release_start_slots(cache)  # the engine restores it before this step can write to any slot
        return slot

    def allocate(self, cache: SequenceCache, start: int, end: int) -> list[list[int]]:
        """Makes room for a chunk, for which the pool must have the pages. Returns what is new in each group's table."""
        cache.table.grow(end)
        pages, cache.num_sent_pages = cache.table.pages[cache.num_sent_pages :], len(cache.table.pages)
        if not self._private_pools:
            cache.allocated_until = cache.table.capacity
            return [pages] * len(self._groups)
        # Checkpoints are at the ends of pages, and only a chunk that calls this method is checked for them. Stopping
        # one token short of a page's end makes the chunk that fills the page call it.
        cache.allocated_until = -(-end // self._smallest_page) * self._smallest_page - 1
        self._chunk_ends[cache] = end
        added = {group: table.grow(start, end) for group, table in cache.private_tables.items()}
        return [added.get(group, pages) for group in self._groups]

    def slide_windows(self, cache: SequenceCache, position: int) -> None:
        """Frees the pages behind each window. The steps already sent must take the sequence at least to `position`."""
        for table in cache.private_tables.values():
            table.slide(position)

    def finish_step(self, step: Step) -> Step:
        """Completes a step whose chunks have all been allocated, with its checkpoints, copies and use of the pool."""
        if self._states:
            step.spare_states.extend(self._states.blank_pages)
        num_states_left = len(step.spare_states)
        for cache, end in self._chunk_ends.items():
            for position in self._take_checkpoints(cache, end):
                # A chunk leaves only its final state in the request's slot. To snapshot one from the middle of a
                # prompt's chunk, the engine needs a spare slot to keep it in.
                needs_spare = self._states is not None and position < min(end, len(cache.tokens))
                if self._snapshots.num_available and num_states_left >= needs_spare:
                    num_states_left -= needs_spare
                    slot = cache.pending_snapshots[position] = self._snapshots.allocate()
                    step.checkpoints.append(ScheduledCheckpoint(cache.request_id, position, slot))
        step.saves.extend(self._saves)
        step.snapshot_saves.extend(self._snapshot_saves)
        step.fetches.extend(self._fetches)
        self._chunk_ends, self._saves, self._snapshot_saves, self._fetches = {}, [], [], []
        return _shrink(self._elastic, step) if self._elastic else step

    def publish(self, cache: SequenceCache, num_computed: int) -> None:
        """Caches the pages that the sequence's steps have filled, and the snapshots that they have taken."""
        table, first = cache.table, cache.table.num_published
        table.publish(num_computed)
        if self._has_tiers:
            self._saves.append(table.transfer(first, table.num_published))
        for position in sorted(cache.pending_snapshots) if cache.pending_snapshots else ():
            if position <= num_computed:
                self._publish_snapshot(cache, position)

    def release_windows_and_states(self, cache: SequenceCache) -> None:
        """Frees the windows and states of a sequence that gets no more chunks, even if some are in flight."""
        while cache.private_tables:
            cache.private_tables.popitem()[1].release()

    def release(self, cache: SequenceCache) -> None:
        """Frees the sequence's pages and snapshot slots. No step or fetch that names them may be in flight."""
        # Saving the whole sequence again fills any gaps, and makes the tiers evict in the order that the pool will.
        if self._has_tiers and cache.table.num_published:
            self._saves.append(cache.table.transfer(0, cache.table.num_published))
        if self._elastic and cache.table.num_published:
            self._elastic.lease(cache.table.keys(cache.table.num_published))
        cache.table.release()
        self._release_start_slots(cache)
        while cache.pending_snapshots:
            self._snapshots.release(cache.pending_snapshots.popitem()[1])
        if cache.reply_key:
            self._save_snapshot(cache.reply_key, to_disk=True)
        cache.allocated_until = cache.num_sent_pages = cache.num_uncut_tokens = 0
        cache.has_fetched, cache.reply_key = False, None

    def audit(self, caches: Collection[SequenceCache]) -> None:
        """Raise unless what is held in every pool is exactly what these sequences hold."""
        self.pool.audit(cache.table.pages for cache in caches)
        for group, pool in self._private_pools.items():
            pool.audit(cache.private_tables[group].pages for cache in caches if cache.private_tables)
        slots = [[*cache.start_slots, *cache.pending_snapshots.values()] for cache in caches]
        self._snapshots.audit([*slots, self._snapshots.pinned.values()])

    def _plan_search(self, cache: SequenceCache, keys: list[bytes]) -> SnapshotSearch | None:
        """Holds the last snapshot in RAM among these pages, and a slot for a later one if the disk could have one."""
        num_pages, cache.snapshot = self._snapshots.acquire_last(keys)
        if not self._has_disk or num_pages == len(keys) or not self._snapshots.num_available:
            return None
        cache.search_slot = self._snapshots.allocate()
        return SnapshotSearch(cache.search_slot, [None if key in self._snapshots else key for key in keys])

    def _cut_to_snapshot(self, cache: SequenceCache) -> None:
        """Shortens the prefix hit to its last snapshot. The rest is computed again, into unpublished pages."""
        self._release_start_slots(cache)
        if self._private_pools and cache.table.num_published:
            num_pages, cache.snapshot = self._snapshots.acquire_last(cache.table.keys(cache.table.num_published))
            cache.num_uncut_tokens = cache.table.capacity
            cache.table.truncate(num_pages)
            cache.last_hit_length = cache.table.capacity

    def _take_checkpoints(self, cache: SequenceCache, end: int) -> list[int]:
        """The positions that a chunk is the first to reach. The last comes first, since slots may run out."""
        after, cache.num_checkpointed = cache.num_checkpointed, max(cache.num_checkpointed, end)
        periodic = end // self._reply_period * self._reply_period
        in_reply = [periodic] if periodic >= cache.prompt_length else []
        return [position for position in reversed(cache.checkpoint_positions + in_reply) if after < position <= end]

    def _publish_snapshot(self, cache: SequenceCache, position: int) -> None:
        key, slot = cache.table.key_at(position), cache.pending_snapshots.pop(position)
        self._snapshots.publish(slot, key)
        self._snapshots.release(slot)
        # Each snapshot in a reply replaces the one before, so only the last is worth the disk: `release` saves it.
        self._save_snapshot(key, to_disk=position < cache.prompt_length)
        if position >= cache.prompt_length:
            if cache.reply_key:
                self._snapshots.discard(cache.reply_key)
            cache.reply_key = key

    def _save_snapshot(self, key: bytes, *, to_disk: bool) -> None:
        """If the snapshot is still in RAM, makes it the most recently used, and passes it to any tiers."""
        if (slot := self._snapshots.acquire(key)) is not None:
            self._snapshots.release(slot)
            if self._has_tiers:
                self._snapshot_saves.append(SnapshotSave(slot, key, to_disk))

    def _release_start_slots(self, cache: SequenceCache) -> None:
        for slot in cache.start_slots:
            self._snapshots.release(slot)
        cache.snapshot = cache.search_slot = None


def _shrink(pool: ElasticPool, step: Step) -> Step:
    """A page that this step saves or moves may be blank in the pool already, but the engine has yet to read it."""
    pool.count_step()
    moves = pool.compact(_MOVES_BESIDE_CHUNKS if step.chunks else _MOVES_ALONE)
    read = [move.source for move in moves] + [page for save in step.saves for page in save.pages]
    return replace(step, moves=moves, num_used_pages=max(pool.num_used_pages, max(read, default=-1) + 1))
