"""What the engine knows of one request. All of it can be sent again, so losing it loses nothing."""

from typing import Any

import numpy as np

from engine.backends.interface import Chunk
from engine.sampling.guide import GrammarError, Guide, Mask, MaskDeadline
from engine.sampling.sampler import RowQuery, Sampler
from engine.sampling.state import SamplingState
from engine.speculation.drafters import Drafter
from engine.weights.formats import Floats
from ktcore.messages import Admission, ChunkResult, ImageRows, ScheduledChunk, TokenScore


class Sequence:
    """Owns the engine's copy of a request's tokens, its page table in each cache group, and its sampling state.

    `tokens` never has a draft that was not accepted. The guide, drafters and sampling state have seen exactly those.
    """

    def __init__(self, admission: Admission, guide: Guide | None, drafters: list[Drafter]) -> None:
        self.id = admission.request_id
        self.tokens = list(admission.tokens)
        self.tables: list[list[int]] = []  # its first chunk sets this and `num_computed`
        self.num_computed = 0
        self.images = admission.images
        self.image_rows: dict[int, Floats] = {}  # slices by their first position, each until it has been computed
        self.snapshot = admission.snapshot
        self.checkpoints: dict[int, int] = {}  # by position, the slots for the snapshots that it has yet to take
        self.num_scored_tokens = admission.num_scored_tokens
        self.error: str | None = None
        self.guide = guide
        self.drafters = drafters
        self._last_to_add: ScheduledChunk | None = None
        self._alternatives = admission.sampling.num_logprobs
        self._sampling_state = SamplingState(
            admission.sampling, self.tokens, len(self.tokens) - admission.num_output_tokens
        )

    def add_pages(self, scheduled: ScheduledChunk) -> None:
        """It may be called twice for a chunk: ahead of its step, and as that starts."""
        if scheduled.new_pages and scheduled is not self._last_to_add:
            self._last_to_add = scheduled
            for table, pages in zip(self.tables, scheduled.new_pages, strict=True):
                table += pages

    def add_rows(self, rows: ImageRows) -> None:
        self.image_rows[rows.start] = np.frombuffer(rows.values, np.float32).reshape(rows.count, -1)

    def drop_computed_rows(self) -> None:
        slices = self.image_rows.items()
        self.image_rows = {start: rows for start, rows in slices if start + len(rows) > self.num_computed}

    def has_accepted(self, chunk: Chunk, position: int) -> bool:
        """Whether the draft at this position, and so each one before it, turned out to be the reply's token."""
        return position == len(self.tokens) - 1 and self.tokens[position] == chunk.tokens[position - chunk.start]

    def count_drafts(self, chunk: Chunk) -> int:
        """The chunk's tokens beyond the sequence's own. Call it before sampling, which appends the accepted ones."""
        return max(chunk.start + len(chunk.tokens) - len(self.tokens), 0)

    def checkpoints_reached(self, end: int) -> list[int]:
        return [position for position in self.checkpoints if position <= end]

    def positions_needing_logits(self, chunk: Chunk) -> list[int]:
        """Those whose next token is to be scored, and those whose next is to be sampled."""
        end = chunk.start + len(chunk.tokens)
        return [*range(chunk.start, min(end, self.num_scored_tokens - 1)), *range(len(self.tokens) - 1, end)]

    def score(self, sampler: Sampler[Any], logits: Any, position: int, result: ChunkResult) -> None:
        result.prompt_scores.append(sampler.score(logits, self.tokens[position + 1], self._alternatives or 0))

    def extend(self, sampler: Sampler[Any], logits: Any, deadline: MaskDeadline, result: ChunkResult) -> None:
        """Samples the next token, unless its grammar mask is late."""
        draw = self._sampling_state.next()
        if self.guide:
            if not deadline.wait_for(self.guide.mask) or not (masks := self.next_mask()):
                return
            draw.allowed = masks[0]
        token = sampler.pick(logits, draw)
        score = None if self._alternatives is None else sampler.score(logits, token, self._alternatives)
        self.append(token, score, result)
        if self.guide:
            self.guide.advance(token)

    def next_mask(self) -> list[Mask | None]:
        """The guide's finished mask, alone in a list. The list is empty if the grammar failed, and `error` is set."""
        assert self.guide
        try:
            return [self.guide.mask.result()]
        except GrammarError as error:
            self.error = f"the reply's format could not be enforced: {error}"
            return []

    def append(self, token: int, score: TokenScore | None, result: ChunkResult) -> None:
        """Takes a sampled token. The caller tells the guide."""
        self.tokens.append(token)
        result.tokens.append(token)
        if score:
            result.scores.append(score)
        for drafter in self.drafters:
            drafter.note(token)

    def queries(self, positions: list[int], drafts: list[int], masks: list[Mask | None]) -> list[RowQuery]:
        """What to do with the logits of each position, worked out before any of them is sampled.

        A draft's row matters only if the drafts up to it are accepted, so its draw assumes that. There is a draw for
        each of `masks`, and the rows after those sample nothing.
        """
        scored = [position for position in positions if position + 1 < len(self.tokens)]
        queries = [RowQuery(None, self.tokens[position + 1], self._alternatives or 0) for position in scored]
        for mask, draw in zip(masks, self._sampling_state.draws_along(drafts), strict=False):
            draw.allowed = mask
            queries.append(RowQuery(draw, 0, self._alternatives))
        return queries + [RowQuery()] * (len(positions) - len(queries))
