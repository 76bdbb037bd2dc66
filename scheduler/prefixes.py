"""Sees that no page is computed twice: not when a tier has it, and not when another request is computing it."""

from kvpool.manager import CacheManager
from scheduler.request import Request


def find_prefixes(caches: CacheManager, running: list[Request]) -> list[Request]:
    """Until its first chunk is sent, a request takes what is cached, or waits for an older one to bring more.

    Returns the requests for which it has started a fetch.
    """
    fetching = []
    coming_pages: set[bytes | None] = set()
    coming_snapshots: set[bytes] = set()
    for age, request in enumerate(running):
        cache, table = request.cache, request.cache.table
        if not request.is_admitted and not request.num_in_flight:
            if coming_snapshots and _lacking_snapshot(request, caches.pool.page_size) in coming_snapshots:
                request.release_cache()  # to look again once the older request has taken that snapshot
            caches.reuse_pages(cache, request.num_reusable)
            wanted = table.first_missing_key(request.num_reusable)
            lacks_page = wanted is not None and wanted in coming_pages
            lacks_snapshot = table.num_published > 0 and table.key(table.num_published - 1) in coming_snapshots
            request.is_held = (lacks_page or lacks_snapshot) and not cache.num_matched_pages
            if not request.is_held and caches.lacks_search_slot(cache, request.num_reusable):
                request.is_held = any(_frees_slot_soon(older, request) for older in running[:age])
            if not request.is_held and caches.look_up(cache, request.num_reusable):
                request.is_held, request.num_in_flight = True, 1
                fetching.append(request)
            request.skip_cached()
        # The page of its newest token is not counted as coming, because that token may have to wait for a grammar.
        coming_pages.add(table.first_missing_key(len(request.tokens) - 1, cache.num_matched_pages))
        if cache.num_matched_pages and (key := _lacking_snapshot(request, caches.pool.page_size)):
            coming_snapshots.add(key)
    return fetching


def _frees_slot_soon(older: Request, request: Request) -> bool:
    """Whether `older` holds a snapshot slot that it will let go of before `request` could compute its whole prompt."""
    if older.is_admitted:
        return bool(older.cache.ordered) and older.num_computed < older.cache.prompt_length
    return bool(older.cache.start_slots) and older.num_pending <= len(request.tokens)


def _lacking_snapshot(request: Request, page_size: int) -> bytes | None:
    """A request that found no snapshot at its last cached page computes its way there, and takes one under this key."""
    num_pages = request.cache.num_matched_pages
    return request.cache.table.key(num_pages - 1) if request.num_computed < num_pages * page_size else None
