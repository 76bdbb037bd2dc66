"""What the engine knows of one request. All of it can be sent again, so losing it loses nothing."""

from typing import Any

from engine.backends.interface import Chunk
from engine.sampling.guide import GrammarError, Guide, MaskDeadline
from engine.sampling.sampler import Sampler
from engine.sampling.state import SamplingState
from engine.speculation.drafters import Drafter
from ktcore.messages import Admission, ChunkResult


class Sequence:
    """Owns the engine's copy of a request's tokens, its page table in each cache group, and its sampling state.

    `tokens` never has a draft that was not accepted. The guide, drafter and sampling state have seen exactly those.
    """

    def __init__(self, admission: Admission, guide: Guide | None, drafter: Drafter | None) -> None:
        self.id = admission.request_id
        self.tokens = list(admission.tokens)
        self.tables: list[list[int]] = []  # its first chunk sets this and `num_computed`
        self.num_computed = 0
        self.snapshot = admission.snapshot
        self.checkpoints: dict[int, int] = {}  # by position, the slots for the snapshots that it has yet to take
        self.num_scored_tokens = admission.num_scored_tokens
        self.error: str | None = None
        self.guide = guide
        self.drafter = drafter
        self._alternatives = admission.sampling.num_logprobs
        self._sampling_state = SamplingState(
            admission.sampling, self.tokens, len(self.tokens) - admission.num_output_tokens
        )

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
            if not deadline.wait_for(self.guide):
                return
            try:
                draw.allowed = self.guide.mask.result()
            except GrammarError as error:
                self.error = f"the reply's format could not be enforced: {error}"
                return
        token = sampler.pick(logits, draw)
        self.tokens.append(token)
        result.tokens.append(token)
        if self._alternatives is not None:
            result.scores.append(sampler.score(logits, token, self._alternatives))
        if self.guide:
            self.guide.advance(token)
        if self.drafter:
            self.drafter.note(token)
