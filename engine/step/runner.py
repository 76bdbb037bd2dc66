"""Runs the scheduler's steps."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from engine.backends.interface import Backend, Chunk
from engine.model.lookups import MAX_PRECEDING
from engine.sampling.guide import Guides, MaskDeadline
from engine.step.drafting import Drafting
from engine.step.pools import SnapshotMemory, describe_groups
from engine.step.rollback import StateRollback
from engine.step.sequence import Sequence
from ktcore.messages import Admission, ChunkResult, ScheduledChunk, Step, StepResult
from kvpool.snapshot_store import SnapshotStore

NOT_FINITE = "the model produced NaN or infinite values; its weights may be damaged"

# Grammar masks are computed on other threads. If one is later than this, its request samples in the next step instead.
_MASK_WAIT_SECONDS = 0.002
_LONE_MASK_WAIT_SECONDS = 0.05


@dataclass(slots=True)
class Batch:
    """A step from its start to its result."""

    step_id: int
    started: float
    deadline: MaskDeadline
    scheduled: dict[Sequence, ScheduledChunk]
    chunks: dict[Sequence, Chunk]  # of the sequences that do not sit the step out
    wanted: list[list[int]]  # for each chunk, the positions that need logits
    outputs: list[int]  # the same, as rows of the step
    num_drafted: int
    is_decoding: bool


class StepRunner:
    """Owns the sequences that one scheduler has admitted, and turns each of its steps into one call to the backend.

    It allocates nothing: every page and slot that it touches is named by a step. After a step, each sequence's caches
    hold exactly its first `num_computed` tokens, whatever was drafted, unless the sequence has failed.
    """

    def __init__(
        self,
        backend: Backend[Any],
        guides: Guides | None = None,
        speculate: str = "off",
        snapshots: SnapshotStore | None = None,
    ) -> None:
        groups = describe_groups(backend)
        self._rollback = StateRollback(groups) if any(group.kind == "state" for group in groups) else None
        self._snapshots = snapshots
        self._snapshot_memory = SnapshotMemory(backend)
        self._backend = backend
        self._guides = guides
        self._drafting = Drafting(speculate, backend.predictor, self._rollback)
        self._sequences: dict[str, Sequence] = {}

    def run(self, step: Step) -> StepResult:
        batch = self._begin(step)
        chunks = list(batch.chunks.values())
        return self._end(batch, self._backend.run(chunks, batch.outputs) if chunks else iter(()))

    def _begin(self, step: Step) -> Batch:
        started = time.perf_counter()
        self._update_sequences(step)
        deadline = MaskDeadline(_MASK_WAIT_SECONDS if step.chunks[1:] else _LONE_MASK_WAIT_SECONDS)
        scheduled = {self._sequences[each.request_id]: each for each in step.chunks}
        chunks = {
            sequence: chunk
            for sequence, each in scheduled.items()
            if (chunk := self._prepare(sequence, each, deadline))
        }
        is_decoding = all(len(chunk.tokens) == 1 for chunk in chunks.values())
        may_draft = any(each.num_lookahead_slots for each in step.chunks)
        num_drafted = self._drafting.add_drafts(chunks, scheduled) if may_draft else 0
        wanted, outputs = self._choose_outputs(chunks)
        return Batch(step.step_id, started, deadline, scheduled, chunks, wanted, outputs, num_drafted, is_decoding)

    def _end(self, batch: Batch, rows: Iterator[Any]) -> StepResult:
        """`rows` has what `_sample` takes, for each of the batch's outputs."""
        computed = self._collect(batch, rows) if batch.chunks else {}
        results = [computed.get(sequence) or _unused(sequence, each) for sequence, each in batch.scheduled.items()]
        seconds = time.perf_counter() - batch.started
        if batch.chunks:
            self._drafting.record(len(batch.chunks), batch.num_drafted, seconds, is_decoding=batch.is_decoding)
        return StepResult(batch.step_id, results, seconds, batch.num_drafted)

    def _update_sequences(self, step: Step) -> None:
        for request_id in step.released:
            self._sequences.pop(request_id, None)
        for admission in step.admitted:
            self._sequences[admission.request_id] = self._admit(admission)
        for rows in step.rows:
            self._sequences[rows.request_id].add_rows(rows)
        for checkpoint in step.checkpoints:
            self._sequences[checkpoint.request_id].checkpoints[checkpoint.position] = checkpoint.slot
        if self._rollback:
            self._rollback.spare = list(step.spare_states)

    def _admit(self, admission: Admission) -> Sequence:
        reply = admission.tokens[len(admission.tokens) - admission.num_output_tokens :]
        guide = self._guides.start(admission.sampling, reply) if self._guides else None
        return Sequence(admission, guide, self._drafting.new_drafters(admission.tokens))

    def _prepare(self, sequence: Sequence, scheduled: ScheduledChunk, deadline: MaskDeadline) -> Chunk | None:
        """The chunk without its drafts, or None if the sequence sits this step out."""
        if not sequence.tables:
            self._start(sequence, scheduled)
        else:
            sequence.add_pages(scheduled)
        start = sequence.num_computed
        tokens = sequence.tokens[start : start + scheduled.count]
        # After a late grammar mask the last token is computed again. A recurrent state cannot take a token twice, so
        # with one, that token is left out until its mask is ready.
        is_to_sample = start + scheduled.count >= len(sequence.tokens)
        if self._rollback and is_to_sample and sequence.guide and not deadline.wait_for(sequence.guide.mask):
            tokens.pop()
        preceding = sequence.tokens[max(start - MAX_PRECEDING, 0) : start]
        if not tokens or sequence.error:
            return None
        return Chunk(tokens, start, sequence.tables, (), preceding, sequence.images, sequence.image_rows)

    def _start(self, sequence: Sequence, first: ScheduledChunk) -> None:
        sequence.tables, sequence.num_computed = [list(pages) for pages in first.new_pages], first.start
        if self._rollback:
            self._rollback.place(sequence.tables)
        if sequence.snapshot is not None:
            assert self._snapshots
            self._snapshot_memory.write(sequence.tables, first.start, self._snapshots.get(sequence.snapshot))

    def _choose_outputs(self, chunks: dict[Sequence, Chunk]) -> tuple[list[list[int]], list[int]]:
        """Also has each chunk keep the states that its sequence may need."""
        outputs, wanted, first_row = [], [], 0
        for sequence, chunk in chunks.items():
            if self._rollback:
                positions = sequence.checkpoints_reached(chunk.start + len(chunk.tokens))
                chunks[sequence] = self._rollback.keep_states(chunk, sequence.count_drafts(chunk), positions)
            wanted.append(sequence.positions_needing_logits(chunk))
            outputs += [first_row + position - chunk.start for position in wanted[-1]]
            first_row += len(chunk.tokens)
        return wanted, outputs

    def _collect(self, batch: Batch, rows: Iterator[Any]) -> dict[Sequence, ChunkResult]:
        results, are_finite = {}, self._backend.finite_chunks()
        for (sequence, chunk), positions, is_finite in zip(batch.chunks.items(), batch.wanted, are_finite, strict=True):
            # A NaN that comes from a rejected draft spoils nothing, and one from a kept position shows in its logits.
            if not is_finite and not sequence.count_drafts(chunk):
                sequence.error = NOT_FINITE
            result = self._sample(sequence, chunk, positions, rows, batch.deadline)
            # An error can follow accepted drafts. Those may end the reply, so the error is left for the next chunk.
            if result.tokens or sequence.error is None:
                results[sequence] = result
        self._drafting.predict(batch.chunks, batch.scheduled)
        for sequence, result in results.items():
            chunk, each = batch.chunks[sequence], batch.scheduled[sequence]
            self._advance(sequence, chunk)
            result.num_unused = each.count + each.num_lookahead_slots - (sequence.num_computed - chunk.start)
        return results

    def _sample(
        self, sequence: Sequence, chunk: Chunk, positions: list[int], rows: Iterator[Any], deadline: MaskDeadline
    ) -> ChunkResult:
        result, sampler, num_known = ChunkResult(sequence.id, []), self._backend.sampler, len(sequence.tokens)
        for position in positions:
            row = next(rows)
            if sequence.error or (position >= num_known and not sequence.has_accepted(chunk, position)):
                continue
            if not sampler.is_finite(row):
                sequence.error = NOT_FINITE
            elif position + 1 < num_known:
                sequence.score(sampler, row, position, result)
            else:
                sequence.extend(sampler, row, deadline, result)
        return result

    def _advance(self, sequence: Sequence, chunk: Chunk) -> None:
        """Keeps the positions whose next token is now known, and takes the snapshots among them."""
        sequence.num_computed = min(chunk.start + len(chunk.tokens), len(sequence.tokens) - 1)
        if sequence.image_rows:
            sequence.drop_computed_rows()
        for position in sequence.checkpoints_reached(sequence.num_computed) if sequence.checkpoints else ():
            assert self._snapshots
            tables = self._rollback.tables_at(chunk, position) if self._rollback else chunk.tables
            self._snapshots.put(sequence.checkpoints.pop(position), self._snapshot_memory.read(tables, position))
        if self._rollback:
            self._rollback.accept(sequence.tables, chunk, sequence.num_computed)


def _unused(sequence: Sequence, scheduled: ScheduledChunk) -> ChunkResult:
    return ChunkResult(
        sequence.id, [], error=sequence.error, num_unused=scheduled.count + scheduled.num_lookahead_slots
    )
