"""An engine that keeps the real one's contract and stores tokens in real pages.

Each sample is a hash of what is read back through the page table, so a wrong, stale or overwritten
page changes the reply.
"""

import random
import zlib
from collections import deque
from dataclasses import dataclass, field, replace
from itertools import takewhile

from ktcore.messages import (
    Admission,
    CacheGroup,
    ChunkResult,
    EngineReady,
    Fetched,
    ImageSpan,
    Sampling,
    StepResult,
    Submit,
    TokenScore,
)
from kvpool.table import count_window_pages

VOCAB_SIZE = 50
GARBAGE = -1
ROW_BYTES = 4


def engine_ready(
    num_pages=32,
    page_size=4,
    chunk_size=16,
    max_batch_size=4,
    context_length=10_000,
    *,
    windows=(),
    states=0,
    **features,
):
    """It has a paged group, a group for each of `windows`, and a state group if `states` counts any spare slots."""
    groups = [CacheGroup("paged", num_pages, page_size)]
    for window in windows:
        count = count_window_pages(window, page_size, max_batch_size, chunk_size, features.get("max_draft", 0))
        groups.append(CacheGroup("window", count, page_size, window))
    if states:
        groups.append(CacheGroup("state", max_batch_size + states, page_size))
    features = {
        "num_snapshots": 100,
        "groups": groups,
        "image_row_bytes": ROW_BYTES,
        "has_disk": features.get("has_tiers", False),
    } | features
    return EngineReady(num_pages, page_size, context_length, VOCAB_SIZE, chunk_size, max_batch_size, **features)


def submission(
    request_id,
    prompt,
    max_tokens,
    stop_tokens=(),
    score_prompt=False,
    salt="",
    client="",
    priority=0,
    images=(),
    **sampling,
):
    """`client` is the client's path, such as "key/user/call"."""
    submit = Submit(request_id, list(prompt), Sampling(**sampling), max_tokens, list(stop_tokens), score_prompt, salt)
    return replace(submit, client_path=client.split("/") if client else [], priority=priority, images=list(images))


def image(start, length, name="cat", first_row=0):
    return ImageSpan(start, length, name.encode(), first_row, (1, length))


def image_rows(spans):
    """By position. Each row of each image is unlike any other."""
    return {
        span.start + index: digest([span.digest, span.first_row + index]).to_bytes(ROW_BYTES)
        for span in spans
        for index in range(span.length)
    }


def digest(values):
    return zlib.crc32(repr(values).encode())


def sample(context, sampling):
    return digest([context, sampling.seed]) % VOCAB_SIZE


def score(context, token):
    return TokenScore(-float(digest([context, token])), [], [])


@dataclass(frozen=True)
class Streaming:
    """A step of `min_tokens` or more copies every expert through the card, and so costs much the same at any length."""

    min_tokens: int
    seconds: float
    token: float


@dataclass(frozen=True)
class Costs:
    """Seconds. On the CPU a step reads each expert that any of its tokens chose, so its first tokens cost the most."""

    dense: float
    all_experts: float
    active_share: float
    token: float
    position: float
    streamed: Streaming | None = None

    def of(self, spans):
        tokens = sum(count for _, count in spans)
        positions = sum(count * (start + count / 2) for start, count in spans)
        if self.streamed and tokens >= self.streamed.min_tokens:
            experts = self.streamed.seconds + self.streamed.token * tokens
        else:
            experts = self.all_experts * (1 - (1 - self.active_share) ** tokens) + self.token * tokens
        return self.dense + experts + self.position * positions


@dataclass
class Reply:
    tokens: list[int] = field(default_factory=list)
    scores: list[TokenScore] = field(default_factory=list)
    prompt_scores: list[TokenScore] = field(default_factory=list)
    finish_reason: str | None = None
    error: str | None = None
    num_cached_tokens: int = field(default=0, compare=False)
    start: object = field(default=None, compare=False)

    def add(self, update):
        assert self.finish_reason is None, "an update came after the last"
        assert not (self.tokens and update.prompt_scores), "prompt scores belong in the first update"
        self.tokens += update.tokens
        self.scores += update.scores
        self.prompt_scores += update.prompt_scores
        self.finish_reason, self.error = update.finish_reason, update.error
        self.num_cached_tokens = update.num_cached_tokens
        self.start = self.start or update.start


def solo_reply(submit):
    """The right answer, worked out with no pages and no scheduler."""
    prompt, rows = submit.prompt, image_rows(submit.images)
    inputs = [rows.get(position, token) for position, token in enumerate(prompt)]
    reply = Reply(finish_reason="length")
    if submit.score_prompt:
        reply.prompt_scores = [score(inputs[:index], prompt[index]) for index in range(1, len(prompt))]
    while len(reply.tokens) < submit.max_tokens and reply.finish_reason != "stop":
        context = inputs + reply.tokens
        reply.tokens.append(sample(context, submit.sampling))
        if submit.sampling.num_logprobs is not None:
            reply.scores.append(score(context, reply.tokens[-1]))
        if reply.tokens[-1] in submit.stop_tokens:
            reply.finish_reason = "stop"
    return reply


@dataclass
class Sequence:
    admission: Admission
    tokens: list[int]
    tables: list[list[int]]
    checkpoints: dict[int, int] = field(default_factory=dict)
    num_computed: int | None = None
    has_failed: bool = False
    rows: dict[int, bytes] = field(default_factory=dict)  # by position, all that it has been sent

    def input_at(self, position):
        is_image = any(span.start <= position < span.end for span in self.admission.images)
        return self.rows[position] if is_image else self.tokens[position]

    def history(self, length):
        """What a window, state or snapshot holds after this many tokens."""
        return self.tokens[:length], [span for span in self.admission.images if span.start < length]

    @property
    def pages(self):
        return self.tables[0]


class ModelEngine:
    """With lookahead slots it accepts a random number of drafts, and scribbles on the rest.

    An entry of a window, a state and a snapshot each hold all the tokens so far, which are checked at every use.
    """

    def __init__(self, ready, tiers=None, late_masks=0.0):
        self.ready = ready
        self.sequences = {}
        self.tiers = {} if tiers is None else tiers  # pages by their keys, and snapshots by ("snapshot", key)
        self.fetches = deque()
        self.snapshots = {}  # by slot
        self._private = {}  # by group, page and offset
        self._slots = [GARBAGE] * (ready.num_pages * ready.page_size)
        self.num_used_pages = ready.num_pages
        self._late_masks = late_masks
        self._random = random.Random(0)

    def run(self, step):
        for request_id in step.released:
            del self.sequences[request_id]
        for admission in step.admitted:
            assert admission.request_id not in self.sequences
            tables = [[] for _ in self.ready.groups]
            self.sequences[admission.request_id] = Sequence(admission, list(admission.tokens), tables)
        for rows in step.rows:
            held = self.sequences[rows.request_id].rows
            for index in range(rows.count):
                assert rows.start + index not in held, "a row came twice"
                held[rows.start + index] = rows.values[index * ROW_BYTES : (index + 1) * ROW_BYTES]
        self.start_transfers(step)
        self.fetches += step.fetches
        assert sum(chunk.count + chunk.num_lookahead_slots for chunk in step.chunks) <= self.ready.chunk_size
        assert len({chunk.request_id for chunk in step.chunks}) == len(step.chunks) <= self.ready.max_batch_size
        for checkpoint in step.checkpoints:
            assert 0 <= checkpoint.slot < self.ready.num_snapshots
            self.sequences[checkpoint.request_id].checkpoints[checkpoint.position] = checkpoint.slot
        for chunk in step.chunks:
            self._take_tables(self.sequences[chunk.request_id], chunk)
        self._check_named_pages(step)
        self._spare_states = list(step.spare_states)
        for index, group in enumerate(self.ready.groups):
            for slot in step.spare_states if group.kind == "state" else ():
                self._private[index, slot, 0] = GARBAGE
        return StepResult(step.step_id, [self._compute(chunk) for chunk in step.chunks])

    def reserve_pages(self, num_pages):
        """Experts take the other pages at once, so a reply changes if one of them held anything."""
        assert 0 <= num_pages <= self.ready.num_pages
        self.num_used_pages = num_pages
        first = max(num_pages, self.ready.num_reserved_pages or 0) * self.ready.page_size
        self._slots[first:] = [GARBAGE] * (len(self._slots) - first)

    def _check_named_pages(self, step):
        held = [page for sequence in self.sequences.values() for page in sequence.pages]
        held += [page for fetch in self.fetches for page in fetch.transfer.pages]
        moved = [page for move in step.moves for page in (move.source, move.target)]
        saved = [page for save in step.saves for page in save.pages]
        assert all(page < self.num_used_pages for page in held + moved + saved), "a page is the experts'"
        assert set(moved).isdisjoint(held), "a page in a table was moved, or moved into"

    def start_transfers(self, step):
        if step.num_used_pages is not None:
            self.reserve_pages(step.num_used_pages)
        for save in step.saves:
            for page, key in zip(save.pages, save.keys, strict=True):
                assert self.tiers.setdefault(key, self._slots[self._span(page)]) == self._slots[self._span(page)]
        for save in step.snapshot_saves:
            if save.to_disk and self.ready.has_disk:
                contents = self.snapshots[save.slot]
                assert self.tiers.setdefault(("snapshot", save.key), contents) == contents
        for fetch in step.fetches:
            if fetch.search:
                self.snapshots.pop(fetch.search.slot, None)  # it may be overwritten from now on
        for move in step.moves:
            self._slots[self._span(move.target)] = self._slots[self._span(move.source)]

    def fetch(self):
        fetch = self.fetches.popleft()
        fetched = self.fetch_pages(fetch.transfer)
        num_pages = fetch.transfer.first + fetched.num_host_pages + fetched.num_disk_pages
        for key in takewhile(bool, reversed(fetch.search.keys[:num_pages])) if fetch.search else ():
            if ("snapshot", key) in self.tiers:
                self.snapshots[fetch.search.slot] = self.tiers["snapshot", key]
                return replace(fetched, snapshot_key=key)
        return fetched

    def _take_tables(self, sequence, chunk):
        for table, pages in zip(sequence.tables, chunk.new_pages, strict=bool(chunk.new_pages)):
            table += pages
        if sequence.num_computed is None and chunk.start and self.ready.groups[1:]:
            assert self.snapshots[sequence.admission.snapshot] == sequence.history(chunk.start)
            for place, length in self._needs(sequence, chunk.start):
                self._private[place] = sequence.history(length)

    def _places(self, sequence, position):
        """Where each window and state keeps the token at this position."""
        for index, (group, table) in enumerate(zip(self.ready.groups, sequence.tables, strict=True)):
            if group.kind != "paged":
                entry, offset = divmod(position, group.page_size) if group.window else (0, 0)
                yield group, (index, table[entry], offset)

    def _needs(self, sequence, position):
        """What computing this position reads of the windows and states, and how many tokens each place must hold."""
        widest = max(group.window for group in self.ready.groups)
        for earlier in range(max(position - widest - 1, 0), position):
            for group, place in self._places(sequence, earlier):
                if position - earlier < (group.window or 2):
                    assert 0 <= place[1] < group.num_pages
                    yield place, earlier + 1

    def _advance_private(self, sequence, position, end):
        assert all(
            self._private[place] == sequence.history(length) for place, length in self._needs(sequence, position)
        )
        written = [place for _, place in self._places(sequence, position)]
        assert len(written) == len(self.ready.groups) - 1
        self._private |= dict.fromkeys(written, sequence.history(position + 1))
        if position + 1 in sequence.checkpoints:
            if self.ready.groups[-1].kind == "state" and position + 1 < end:
                self._spare_states.pop()
            self.snapshots[sequence.checkpoints.pop(position + 1)] = sequence.history(position + 1)

    def fetch_pages(self, transfer):
        count = 0
        for page, key in zip(transfer.pages, transfer.keys, strict=True):
            if key not in self.tiers:
                break
            self._slots[self._span(page)] = self.tiers[key]
            count += 1
        return Fetched(count // 2, count - count // 2)

    def _span(self, page):
        return slice(page * self.ready.page_size, (page + 1) * self.ready.page_size)

    def _compute(self, chunk):
        sequence = self.sequences[chunk.request_id]
        start = chunk.start if sequence.num_computed is None else sequence.num_computed
        slots = self._find_slots(sequence, chunk, start)
        for slot in slots[start:]:
            self._slots[slot] = GARBAGE
        if sequence.has_failed:
            return ChunkResult(chunk.request_id, [], error="NaN logits")
        for position in range(start, start + chunk.count + chunk.num_lookahead_slots):
            self._private |= {place: GARBAGE for group, place in self._places(sequence, position) if group.window}
        result, admission = ChunkResult(chunk.request_id, [], [], []), sequence.admission
        if self.ready.needs_whole_spans:
            assert not any(span.start < start + chunk.count < span.end for span in admission.images), "a span is split"
        end = start + chunk.count + self._random.randint(0, chunk.num_lookahead_slots)
        for position in range(start, end):
            self._slots[slots[position]] = sequence.input_at(position)
            context = [self._slots[slot] for slot in slots[: position + 1]]
            if position + 1 < admission.num_scored_tokens:
                result.prompt_scores.append(score(context, sequence.tokens[position + 1]))
            if position + 1 == len(sequence.tokens):
                if self._random.random() < self._late_masks:
                    end = position
                    break
                sequence.tokens.append(sample(context, admission.sampling))
                result.tokens.append(sequence.tokens[-1])
                if admission.sampling.num_logprobs is not None:
                    result.scores.append(score(context, sequence.tokens[-1]))
            self._advance_private(sequence, position, start + chunk.count)
        sequence.num_computed = end
        result.num_unused = chunk.count + chunk.num_lookahead_slots - (end - start)
        return result

    def _find_slots(self, sequence, chunk, start):
        size, end = self.ready.page_size, chunk.start + chunk.count + chunk.num_lookahead_slots
        assert chunk.count > 0 and start <= chunk.start and end <= self.ready.context_length
        if not (self.ready.max_draft or self._late_masks or sequence.has_failed):
            assert start == chunk.start, "a gap or an overlap"
            assert len(sequence.pages) == -(-end // size), "pages come as tokens do, and no sooner"
        written = set(sequence.pages[start // size :])
        others = (other for other in self.sequences.values() if other is not sequence)
        assert all(written.isdisjoint(other.pages) for other in others), "a writable page is shared"
        assert all(written.isdisjoint(fetch.transfer.pages) for fetch in self.fetches), "a fetch would overwrite a page"
        return [sequence.pages[position // size] * size + position % size for position in range(end)]
