"""What runs in the next step. No sockets, clocks or tensors: messages in, messages out."""

from collections import deque

from ktcore.messages import (
    EngineReady,
    Fetched,
    ImageRows,
    ProtocolError,
    RequestUpdate,
    RowsWanted,
    Serving,
    Step,
    StepResult,
)
from kvpool.manager import CacheManager
from scheduler.batch import Batch
from scheduler.budget import divide_budget
from scheduler.image_rows import RowSupply
from scheduler.pacing import Pacer
from scheduler.prefixes import find_prefixes
from scheduler.request import Request, error_update
from scheduler.validation import find_fault, find_image_fault
from scheduler.whole_spans import WholeSpans

MAX_STEPS_IN_FLIGHT = 2  # one runs, and the next waits at the engine
CRASHES_TO_SUSPECT = 2  # a request that was in this many crashes is run alone, and fails if it is in another


class Scheduler:
    """Owns the open requests, the KV cache manager and the steps in flight, for as long as one engine lives.

    `Batch` decides which requests run, and `divide_budget` and the `Pacer` how many tokens each gets. Only requests
    that are suspected of crashing an engine start out of turn, to be tried alone.
    """

    def __init__(self, engine: EngineReady, stream_gap_seconds: float = 0) -> None:
        context_length = min(engine.context_length, engine.num_pages * engine.page_size)
        self.limits = Serving(context_length, engine.vocab_size, engine.model_id, engine.layout)
        self.num_preemptions = 0
        self._engine = engine
        self._caches = CacheManager(engine)
        self._pool = self._caches.pool
        self._pacer = Pacer(stream_gap_seconds, engine.min_streamed_tokens) if stream_gap_seconds else None
        self._rows = RowSupply(engine)
        self._whole_spans = WholeSpans(engine.chunk_size) if engine.needs_whole_spans else None
        self._open: dict[str, Request] = {}  # in order of arrival
        self._batch = Batch(engine, self._caches, self._preempt)
        self._running = self._batch.running
        self._suspects: deque[Request] = deque()  # while there are any, only the first may run
        self._in_flight: deque[tuple[Step, dict[Request, int]]] = deque()
        self._fetching: deque[Request] = deque()
        self._released: list[str] = []  # for the next step to tell the engine
        self._next_step_id = 0

    @property
    def num_running(self) -> int:
        return len(self._running)

    @property
    def num_waiting(self) -> int:
        return self._batch.num_waiting

    @property
    def kv_usage(self) -> float:
        return self._pool.usage

    def submit(self, request: Request) -> RequestUpdate | None:
        """Queue a request, new or from a lost engine, or return the update that refuses it."""
        if request.id in self._open:
            return error_update(request.id, "the request id is already in use")
        if fault := find_fault(request, self.limits) or find_image_fault(request.submit, self._engine):
            return error_update(request.id, fault)
        request.bind(self._caches)
        self._open[request.id] = request
        self._batch.add(request, self._next_step_id)
        if request.num_crashes >= CRASHES_TO_SUSPECT:
            self._suspects.append(request)
        return None

    def cancel(self, request_id: str) -> None:
        if request := self._open.get(request_id):
            self._close(request)

    def abandon(self) -> list[Request]:
        """The engine is lost. Returns the open requests, oldest first, for the next engine's scheduler."""
        for request in {request for _, counts in self._in_flight for request in counts}:
            request.note_crash()
        return list(self._open.values())

    def next_step(self, now: float = 0.0) -> Step | None:
        """The step to send now, if there is one. Call it until there is none, after anything else happens."""
        if len(self._in_flight) == MAX_STEPS_IN_FLIGHT or self._is_in_long_step:
            return None
        if self._suspects and self._try_suspects():
            counts = self._choose_counts() if self._suspects[0].num_crashes else {}
        else:
            counts = self._choose_counts() if self._batch.fill(self._next_step_id, self._open.values()) else {}
            while not counts and self._awaits_only_rows and self._batch.hand_over_idle_place(self._next_step_id):
                counts = self._choose_counts()
        has_news = self._released or self._caches.has_transfers
        return self._build_step(counts, now) if counts or has_news else None

    def complete(self, outcome: StepResult) -> list[RequestUpdate]:
        """Take in the result of the oldest step in flight."""
        if not self._in_flight or not _answers(outcome, self._in_flight[0][0]):
            raise ProtocolError(f"the engine's result for step {outcome.step_id} is not the one that was due")
        step, counts = self._in_flight.popleft()
        if self._pacer and not outcome.num_drafted:  # the pacer predicts steps with prompts, which have no drafts
            is_paced = any(count == 1 and request.submit.is_paced for request, count in counts.items())
            self._pacer.record(step.chunks, outcome.seconds, is_paced=is_paced)
        updates, page_size = [], self._engine.page_size
        for request, chunk, result in zip(counts, step.chunks, outcome.results, strict=True):
            update = request.complete(chunk, result)
            if request.num_computed // page_size > request.cache.table.num_published:
                self._caches.publish(request.cache, request.num_computed)
                self._batch.has_changed |= chunk.count > 1  # a waiting request may share these pages
            if update:
                updates.append(update)
                if update.finish_reason:
                    self._close(request)
            elif not request.is_open and not request.num_in_flight:
                request.release_cache()
                self._batch.has_changed = True
        return updates

    def complete_fetch(self, fetched: Fetched) -> None:
        if not self._fetching:
            raise ProtocolError("the engine fetched pages that were not asked for")
        request = self._fetching.popleft()
        request.complete_fetch(fetched)
        if not request.is_open:
            request.release_cache()

    def ask_for_rows(self) -> list[RowsWanted]:
        """What to send to the requests' gateways. Call it once `next_step` has no more steps."""
        return self._rows.flush()

    def receive_rows(self, rows: ImageRows) -> list[RequestUpdate]:
        """Returns the request's end, if they are unfit."""
        request = self._open.get(rows.request_id)
        if request and request.rows and (fault := self._rows.receive(request.rows, rows)):
            self._close(request)
            return [error_update(request.id, fault)]
        return []

    def audit(self) -> None:
        """Raise unless the pages held in every pool are exactly those of the requests running or in flight."""
        stepping = (request for _, counts in self._in_flight for request in counts)
        self._caches.audit({request.cache for request in (*self._running, *stepping, *self._fetching)})
        if not self._rows.buffers.keys() <= {request.rows for request in self._running}:
            raise RuntimeError("a request that is not running holds image rows")

    @property
    def _is_engine_busy(self) -> bool:
        return bool(self._in_flight or self._fetching)

    @property
    def _awaits_only_rows(self) -> bool:
        """Whether that is why no request has anything to compute."""
        return not self._is_engine_busy and bool(self._rows.buffers)

    @property
    def _is_in_long_step(self) -> bool:
        """A step queued behind a long one would save a millisecond, and delay arrivals and cancels by seconds."""
        if not self._in_flight:
            return False
        step, counts = self._in_flight[-1]
        num_tokens = sum(counts.values())
        if num_tokens == len(counts):
            return False
        is_streamed = num_tokens >= (self._engine.min_streamed_tokens or num_tokens + 1)
        return is_streamed or (self._pacer is not None and self._pacer.is_long(step.chunks))

    def _try_suspects(self) -> bool:
        """Each runs alone until it is past the place of its crashes. False once all have been tried."""
        while self._suspects and not self._is_engine_busy:
            suspect = self._suspects[0]
            if suspect.num_crashes:
                if not self._running:
                    self._batch.start(suspect, self._next_step_id)
                break
            self._batch.stop(self._suspects.popleft(), self._next_step_id)
            self._withdraw(suspect)
        return bool(self._suspects)

    def _choose_counts(self) -> dict[Request, int]:
        """Each request's number of tokens in the next step, after preempting as many as it takes for them to fit."""
        for request in self._running:  # this runs at every step, and a plain loop takes half the time of `any`
            if not request.is_in_engine:
                self._fetching += find_prefixes(self._caches, self._running)
                self._start_fetching_rows()
                break
        counts = self._divide_step()
        while not self._pages_suffice(counts, 0):
            if self._is_engine_busy:
                return {}  # a victim's pages could not be freed yet, and what is in flight may free others
            self._batch.free_pages()
            counts = self._divide_step()
        return counts

    def _start_fetching_rows(self) -> None:
        """A blocked request's prefix hit is about to grow, so it asks for nothing yet."""
        for request in self._running:
            if request.rows and not request.is_in_engine and not request.is_blocked:
                self._rows.start(request.rows, request.num_scheduled)

    def _divide_step(self) -> dict[Request, int]:
        chunk_size = self._engine.chunk_size
        counts = divide_budget(self._running, chunk_size)
        if self._pacer and sum(counts.values()) > len(counts):  # some request is reading its prompt
            counts = divide_budget(self._running, self._pacer.budget(self._running, chunk_size))
        return self._whole_spans.align(counts) if self._whole_spans else counts

    def _pages_suffice(self, counts: dict[Request, int], num_slots: int) -> bool:
        num_available = self._pool.num_available
        if num_available >= self._engine.chunk_size:  # no step takes more pages than tokens
            return True
        return num_available >= sum(
            request.cache.table.count_missing_pages(request.num_scheduled + count + num_slots)
            for request, count in counts.items()
        )

    def _count_lookahead_slots(self, counts: dict[Request, int]) -> int:
        """The slots for each request's drafts. There are none beside a prompt, or if the pool is short of pages."""
        if not self._engine.max_draft or not counts:
            return 0
        for request in counts:
            if request.num_scheduled + 1 < len(request.tokens):
                return 0
        num_slots = min(self._engine.max_draft, self._engine.chunk_size // len(counts) - 1)
        return num_slots if self._pages_suffice(counts, num_slots) else 0

    def _build_step(self, counts: dict[Request, int], now: float) -> Step:
        if self._caches.has_windows:
            for request in self._running:
                # `num_scheduled` counts drafts that may be rejected, so a window moves only up to the newest token.
                self._caches.slide_windows(request.cache, min(request.num_scheduled, len(request.tokens) - 1))
        num_slots = self._count_lookahead_slots(counts)
        step = Step(self._next_step_id, self._released, [], [])
        for request, count in counts.items():
            if not request.is_in_engine:
                step.admitted.append(request.admit(now))
            request.served_at = step.step_id
            step.chunks.append(request.schedule(count, num_slots))
            if request.rows:
                step.rows.extend(self._rows.take(request.rows, request.num_scheduled))
        if self._whole_spans and counts:
            self._whole_spans.commit(counts)
        step = self._caches.finish_step(step)
        self._next_step_id += 1
        self._released = []
        self._in_flight.append((step, counts))
        return step

    def _preempt(self, request: Request) -> None:
        """No step or fetch of the request may be in flight."""
        self._batch.stop(request, self._next_step_id)
        self._withdraw(request)
        self.num_preemptions += 1

    def _close(self, request: Request) -> None:
        request.is_open = False
        del self._open[request.id]
        if request in self._suspects:
            self._suspects.remove(request)
        if request.is_running:
            self._withdraw(request)
        self._batch.remove(request)

    def _withdraw(self, request: Request) -> None:
        """Have the engine forget a request. While the engine still has its pages, they are freed on their return."""
        if request.rows:
            self._rows.stop(request.rows)
        if request.is_in_engine:
            request.is_in_engine = False
            self._caches.release_windows_and_states(request.cache)
            self._released.append(request.id)
        if not request.num_in_flight:
            request.release_cache()


def _answers(outcome: StepResult, step: Step) -> bool:
    return outcome.step_id == step.step_id and len(outcome.results) == len(step.chunks)
