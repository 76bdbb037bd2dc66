"""One request: its tokens, how far they are computed, and what its client has been told."""

from ktcore.messages import (
    Admission,
    ChunkResult,
    Fetched,
    FinishReason,
    RequestUpdate,
    ScheduledChunk,
    Start,
    Submit,
    TokenScore,
)
from kvpool.keys import image_content
from kvpool.manager import CacheManager
from scheduler.image_rows import RowBuffer
from scheduler.shares import Share


def error_update(request_id: str, error: str) -> RequestUpdate:
    return RequestUpdate(request_id, tokens=[], num_cached_tokens=0, finish_reason="error", error=error)


class Request:
    """Owns a request's tokens, from which any engine can resume it. Each engine's scheduler calls `bind` first.

    There is no prefill or decode phase, only positions. Those below `num_computed` are in the KV cache, and those
    from there to `num_scheduled` are in the steps in flight.
    """

    def __init__(self, submit: Submit, arrived: float = 0.0) -> None:
        self.id = submit.request_id
        self.submit = submit
        self.tokens = submit.prompt + submit.output
        self.max_tokens = submit.max_tokens
        self.priority = submit.priority
        self.shares: list[Share] = []  # its path in the `ShareTree`, from its client to its own leaf
        self.tickets: list[int] = []  # when each of those got in line for the turn that started it
        self.is_open = True  # its client still waits for updates
        self.num_crashes = 0  # of engines that were computing it, since it last got further than ever before
        self.num_host_tokens = self.num_disk_tokens = 0
        self._arrived = arrived
        self._stop_tokens = frozenset(submit.stop_tokens)
        self._furthest_at_crash = 0
        self._num_cached_tokens = 0
        self._start: Start | None = None
        self._has_reported = False
        self._scores_prompt = submit.score_prompt and not submit.output  # they came with the first of the output
        self._prompt_scores: list[TokenScore] = []  # entry i comes from position i and scores token i + 1

    def bind(self, caches: CacheManager) -> None:
        self._caches = caches
        contents = [image_content(span) for span in self.submit.images]
        self.cache = caches.open(self.id, self.tokens, len(self.submit.prompt), self.submit.cache_salt, contents)
        self.rows = RowBuffer(self.id, self.submit.images) if contents else None
        self.num_saved_tokens = 0  # towards a span that must be computed in one chunk
        self.num_scheduled = self.num_computed = 0
        self.num_in_flight = 0  # steps and fetches that name its pages and have not returned
        self.is_in_engine = False  # the engine knows it
        self.is_blocked = False  # it waits for a fetch, or for an older request's page, snapshot or snapshot slot
        # The last token of a reply is sampled but never fed back. A request for no tokens still reads
        # its whole prompt, and the sample that follows is dropped.
        self.num_positions = len(self.submit.prompt) + max(self.max_tokens - 1, 0)
        self._max_length = len(self.submit.prompt) + self.max_tokens
        # These count steps, which are the policy's only time.
        self.waiting_since = 0  # its arrival, or the end of the last run in which it gained a token
        self.started_at: int | None = None  # its latest start
        self.served_at = 0  # that, or its latest chunk
        self.length_at_start = 0
        self.num_fruitless_runs = 0  # preemptions in a row before which it had gained no token

    @property
    def arrival(self) -> int:
        """Its number in the order of arrival."""
        return self.shares[-1].ticket

    @property
    def is_running(self) -> bool:
        return self.shares[-1].num_running > 0

    @property
    def http_request(self) -> Share:
        return self.shares[-2]

    @property
    def num_pending(self) -> int:
        """How many positions the next step could compute."""
        if self.is_blocked or self.num_scheduled == self.num_positions:
            return 0
        # Past the tokens known here lies the one that the engine is sampling now.
        num_known = len(self.tokens) - self.num_scheduled
        if num_known <= 0:
            return 1
        return num_known if self.rows is None else max(min(num_known, self.rows.ready_until - self.num_scheduled), 0)

    @property
    def lacks_rows(self) -> bool:
        """Whether its next position is an image's, whose rows have yet to come. A fetch may yet take it past that."""
        if self.rows is None or self.is_blocked:
            return False
        return self.rows.ready_until <= self.num_scheduled == self.rows.next_image_position(self.num_scheduled)

    @property
    def has_only_drafts_left(self) -> bool:
        """Whether drafts in flight have its last positions. If they are rejected, it decodes again."""
        num_positions_in_flight = self.num_scheduled - self.num_computed
        is_decoding = self.num_computed + 1 >= len(self.tokens)
        return is_decoding and self.num_scheduled == self.num_positions and num_positions_in_flight > self.num_in_flight

    @property
    def max_hit_length(self) -> int:
        """How many leading positions may come from the cache: those whose logits nobody needs."""
        return len(self._prompt_scores) if self._lacks_prompt_scores else len(self.tokens) - 1

    @property
    def estimated_hit_length(self) -> int:
        """An estimate of its prefix hit. With windows or states that ends at a snapshot, as its last one did."""
        return self.max_hit_length if self.cache.last_hit_length is None else self.cache.last_hit_length

    @property
    def _lacks_prompt_scores(self) -> bool:
        return self._scores_prompt and len(self._prompt_scores) < len(self.submit.prompt) - 1

    def skip_cached(self) -> None:
        """Makes its first chunk start at the end of its prefix hit."""
        self.num_scheduled = self.num_computed = self.cache.table.num_published * self._caches.pool.page_size

    def admit(self, now: float) -> Admission:
        """What the engine must know before its first chunk, and again after each preemption."""
        self.is_in_engine = True
        num_prompt_tokens = len(self.submit.prompt)
        if self._start is None:
            self._num_cached_tokens = min(self.num_scheduled, num_prompt_tokens)
            from_disk = min(self.num_disk_tokens, self._num_cached_tokens)
            from_host = min(self.num_host_tokens, self._num_cached_tokens - from_disk)
            self._start = Start(now - self._arrived, from_host, from_disk)
        num_scored_tokens = num_prompt_tokens if self._lacks_prompt_scores else 0
        num_output_tokens = len(self.tokens) - num_prompt_tokens
        snapshot = self._caches.admit(self.cache, self._stop_tokens)
        sampling, images = self.submit.sampling, self.submit.images
        return Admission(self.id, list(self.tokens), sampling, num_scored_tokens, num_output_tokens, snapshot, images)

    def schedule(self, count: int, num_lookahead_slots: int) -> ScheduledChunk:
        """Claim the next `count` positions, and up to this many more. The pool must have the pages for them."""
        start = self.num_scheduled
        end = start + count + num_lookahead_slots
        if end > self.num_positions:
            end = self.num_positions
        self.num_scheduled = end
        self.num_in_flight += 1
        new_pages = self._caches.allocate(self.cache, start, end) if end > self.cache.allocated_until else []
        return ScheduledChunk(self.id, start, count, new_pages, end - start - count)

    def complete_fetch(self, fetched: Fetched) -> None:
        self.is_blocked, self.num_in_flight = False, 0
        self.num_host_tokens += fetched.num_host_pages * self._caches.pool.page_size
        self.num_disk_tokens += fetched.num_disk_pages * self._caches.pool.page_size
        self._caches.complete_fetch(self.cache, fetched)
        self.skip_cached()

    def release_cache(self) -> None:
        self._caches.release(self.cache)
        self.num_scheduled = self.num_computed = 0
        self.is_blocked = False

    def note_crash(self) -> None:
        self.num_crashes += 1
        self._furthest_at_crash = max(self._furthest_at_crash, self.num_scheduled)

    def complete(self, chunk: ScheduledChunk, result: ChunkResult) -> RequestUpdate | None:
        """Take in what a step did, and return what the client should hear of it."""
        self.num_in_flight -= 1
        if result.error is not None:
            return error_update(self.id, result.error) if self.is_open else None
        if result.prompt_scores:
            # A request resumes at a page boundary, so after a preemption it may repeat some scores.
            start = self.num_computed
            self._prompt_scores[start : start + len(result.prompt_scores)] = result.prompt_scores
        self.num_scheduled -= result.num_unused
        self.num_computed += chunk.count + chunk.num_lookahead_slots - result.num_unused
        if self.num_crashes and self.num_computed >= self._furthest_at_crash:
            self.num_crashes = 0
        # Even a closed request keeps its samples: they name the pages that its last steps fill.
        self.tokens += result.tokens
        return self._report(result.tokens, result.scores) if self.is_open and result.tokens else None

    def _report(self, tokens: list[int], scores: list[TokenScore]) -> RequestUpdate:
        update = RequestUpdate(self.id, tokens, self._num_cached_tokens, scores, [])
        if not self._has_reported:
            self._has_reported = True
            update.start, update.prompt_scores = self._start, self._prompt_scores
        num_surplus = len(self.tokens) - self._max_length
        if num_surplus >= 0:
            _cut(update, len(tokens) - num_surplus, "length")
        if not self._stop_tokens.isdisjoint(update.tokens):
            _cut(update, 1 + next(i for i, token in enumerate(tokens) if token in self._stop_tokens), "stop")
        return update


def _cut(update: RequestUpdate, length: int, reason: FinishReason) -> None:
    update.tokens, update.scores, update.finish_reason = update.tokens[:length], update.scores[:length], reason
