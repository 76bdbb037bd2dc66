"""Adds drafts to a step's chunks, and runs the MTP layer that makes some of them."""

import time
from collections.abc import Mapping
from typing import cast

from engine.backends.interface import Chunk, MtpPredictor
from engine.speculation.drafters import Drafter, MtpDrafter, NgramDrafter
from engine.speculation.policy import DraftPolicy
from engine.step.rollback import StateRollback
from engine.step.sequence import Sequence
from ktcore.messages import ScheduledChunk

Chunks = Mapping[Sequence, Chunk]
Scheduled = Mapping[Sequence, ScheduledChunk]


class Drafting:
    """Owns the draft policy, and knows which of the MTP layer's last outputs is whose.

    The layer's cache entry at position p is made of the model's hidden state there and of token p + 1. `predict` writes
    it for each row of a step, and may give a sequence's first draft. Deeper drafts wait for the next step, since their
    entries go into its lookahead slots. That step's `predict` overwrites them, so no computed position keeps one.
    """

    def __init__(self, speculate: str, predictor: MtpPredictor | None, rollback: StateRollback | None) -> None:
        self._uses_ngrams = speculate not in ("off", "mtp")
        self._uses_mtp = speculate not in ("off", "ngram") and predictor is not None
        self._predictor = predictor
        self._rollback = rollback
        self._policy = DraftPolicy()
        self._typical_chances = list(MtpDrafter.FIRST_CHANCES)
        self._outputs: dict[Sequence, int] = {}
        self._pass_seconds: list[float] = []  # in this step, of the MTP layer's passes that gave drafts
        self._fill_seconds = 0.0  # and of one that only filled its cache

    def new_drafters(self, tokens: list[int]) -> list[Drafter]:
        drafters: list[Drafter] = [NgramDrafter(tokens)] if self._uses_ngrams else []
        return [*drafters, MtpDrafter(self._typical_chances)] if self._uses_mtp else drafters

    def add_drafts(self, chunks: Chunks, scheduled: Scheduled) -> int:
        """Appends to the chunks' tokens, and returns how many in all."""
        offers = [
            (
                [each for each in sequence.drafters if sequence in self._outputs or not isinstance(each, MtpDrafter)],
                scheduled[sequence].num_lookahead_slots if chunk.start + 1 == len(sequence.tokens) else 0,
            )
            for sequence, chunk in chunks.items()
        ]
        chosen = dict(zip(chunks, self._policy.choose(offers, self._count_spare_states()), strict=True))
        depths = {sequence: len(drafts) for sequence, drafts in chosen.items() if None in drafts}
        if depths:
            self._chain(depths, chunks)
        for sequence, drafts in chosen.items():
            chunks[sequence].tokens.extend(_mtp(sequence).drafts if sequence in depths else cast(list[int], drafts))
        return sum(map(len, chosen.values()))

    def predict(self, chunks: Chunks, scheduled: Scheduled) -> None:
        """Call it after sampling, and before any snapshot or rollback, since those cover the MTP layer's caches too."""
        if self._predictor is None:
            return
        next_tokens: list[int] = []
        rows: dict[Sequence, int] = {}  # of the position before each sequence's newest token
        for sequence, chunk in chunks.items():
            following = sequence.tokens[chunk.start + 1 : chunk.start + 1 + len(chunk.tokens)]
            if self._uses_mtp and following and chunk.start + 1 + len(following) == len(sequence.tokens):
                rows[sequence] = len(next_tokens) + len(following) - 1
                _mtp(sequence).restart()
            next_tokens += following + [0] * (len(chunk.tokens) - len(following))  # those rows will be computed again
        # The next step most likely has as many lookahead slots as this one.
        offers = [(sequence.drafters, scheduled[sequence].num_lookahead_slots) for sequence in rows]
        if not (rows and self._policy.wants_mtp(offers)):
            rows = {}
        started = time.perf_counter()
        self._take(list(rows), self._predictor.predict(next_tokens, list(rows.values())), started)

    def record(self, num_requests: int, num_drafted: int, seconds: float, *, is_decoding: bool) -> None:
        """Call it as each step ends."""
        if is_decoding:
            seconds -= sum(self._pass_seconds) + self._fill_seconds
            self._policy.record(num_requests, num_requests + num_drafted, seconds, self._pass_seconds)
        self._pass_seconds, self._fill_seconds = [], 0.0

    def _count_spare_states(self) -> int | None:
        return len(self._rollback.spare) if self._rollback else None

    def _chain(self, depths: Mapping[Sequence, int], chunks: Chunks) -> None:
        """Feeds the layer its own drafts, in one pass over all the sequences for each further depth."""
        assert self._predictor
        tables = {sequence: chunks[sequence].tables for sequence in depths}
        for depth in range(1, max(depths.values())):
            links = {}
            for index, sequence in enumerate(depths):
                if depth < depths[sequence]:
                    start = chunks[sequence].start + depth - 1
                    link = Chunk(_mtp(sequence).drafts[-1:], start, tables[sequence], images=sequence.images)
                    if self._rollback:
                        link = self._rollback.divert_state(link, index)
                        tables[sequence] = self._rollback.tables_at(link, link.start + 1)
                    links[sequence] = link
            started, sources = time.perf_counter(), [self._outputs[sequence] for sequence in links]
            self._take(list(links), self._predictor.chain(list(links.values()), sources), started)

    def _take(self, sequences: list[Sequence], drafts: list[int], started: float) -> None:
        seconds = time.perf_counter() - started
        if sequences:
            self._pass_seconds.append(seconds)
        else:
            self._fill_seconds = seconds
        self._outputs = {sequence: index for index, sequence in enumerate(sequences)}
        for sequence, token in zip(sequences, drafts, strict=True):
            _mtp(sequence).drafts.append(token)


def _mtp(sequence: Sequence) -> MtpDrafter:
    drafter = sequence.drafters[-1]
    assert isinstance(drafter, MtpDrafter)
    return drafter
