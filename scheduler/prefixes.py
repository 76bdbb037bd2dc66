"""Finds prefix hits, so that no page is computed that a tier has or that another request is already computing."""

from kvpool.manager import CacheManager
from scheduler.request import Request


def find_prefixes(caches: CacheManager, running: list[Request]) -> list[Request]:
    """Until its first chunk is sent, a request takes what is cached, or waits for an older one to bring more.

    Nobody waits for a younger request, so the oldest always advances. Returns those for which a fetch has started.
    """
    fetching = []
    # The keys of the next page and of the next snapshot that each older request will publish.
    coming_pages: set[bytes | None] = set()
    coming_snapshots: set[bytes] = set()
    for age, request in enumerate(running):
        cache, table = request.cache, request.cache.table
        if not request.is_in_engine and not request.num_in_flight:
            if _missing_snapshot(request) in coming_snapshots:
                request.release_cache()  # to look again once the older request has taken that snapshot
            caches.reuse_pages(cache, request.max_hit_length)
            wanted = table.first_missing_key(request.max_hit_length)
            awaits_page = wanted is not None and wanted in coming_pages
            awaits_snapshot = table.capacity > 0 and table.key_at(table.capacity) in coming_snapshots
            request.is_blocked = (awaits_page or awaits_snapshot) and not cache.num_uncut_tokens
            if not request.is_blocked and caches.lacks_search_slot(cache, request.max_hit_length):
                request.is_blocked = any(_frees_slot_soon(older, request) for older in running[:age])
            if not request.is_blocked and caches.look_up(cache, request.max_hit_length):
                request.is_blocked, request.num_in_flight = True, 1
                fetching.append(request)
            request.skip_cached()
        # The page of its newest token is not counted as coming, because that token may have to wait for a grammar.
        coming_pages.add(table.first_missing_key(len(request.tokens) - 1, cache.num_uncut_tokens))
        if key := _missing_snapshot(request):
            coming_snapshots.add(key)
    return fetching


def _missing_snapshot(request: Request) -> bytes | None:
    """A request that found no snapshot at its last cached page computes its way there, and takes one under this key."""
    cache = request.cache
    return cache.table.key_at(cache.num_uncut_tokens) if request.num_computed < cache.num_uncut_tokens else None


def _frees_slot_soon(older: Request, request: Request) -> bool:
    """Whether `older` holds a snapshot slot that it will free before `request` could compute its whole prompt."""
    if older.is_in_engine:
        return bool(older.cache.pending_snapshots) and older.num_computed < older.cache.prompt_length
    return bool(older.cache.start_slots) and not older.lacks_rows and older.num_pending <= len(request.tokens)
