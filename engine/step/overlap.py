"""Runs steps on a device that works by itself, with as much as possible of the host's work done meanwhile."""

import contextlib
import threading
from collections.abc import Iterator
from concurrent.futures import Future, wait
from typing import Any, cast

from engine.backends.interface import AsyncBackend, Chunk
from engine.sampling.guide import Mask, MaskDeadline
from engine.sampling.sampler import RowQuery
from engine.speculation.drafters import NgramDrafter
from engine.step.runner import NOT_FINITE, Batch, StepRunner
from engine.step.sequence import Sequence
from ktcore.messages import ChunkResult, Step, StepResult

_SECONDS_BETWEEN_LOOKS = 0.0002  # at the device, while a grammar mask is awaited


class OverlappedRunner(StepRunner):
    """The step runner for an `AsyncBackend`. A step is `launch`, `overlap`, perhaps `look_ahead`, and `finish`.

    The device idles during `finish` and `launch`, so nothing in those may take longer for a longer context.
    """

    _batch: Batch
    _queries: list[RowQuery]

    @property
    def _device(self) -> AsyncBackend:
        return cast(AsyncBackend, self._backend)

    def run(self, step: Step) -> StepResult:
        self.launch(step)
        self.overlap()
        return self.finish()

    @contextlib.contextmanager
    def abandoning(self) -> Iterator[None]:
        """If the block raises, the step in flight ends before the engine frees the memory that it uses."""
        try:
            yield
        except BaseException:
            self._device.abandon()
            raise

    def launch(self, step: Step) -> None:
        self._batch = batch = self._begin(step)
        if batch.chunks:
            self._device.launch(list(batch.chunks.values()), batch.outputs)

    def overlap(self) -> None:
        """Queues the step's sampling, and then does what would otherwise be done once its tokens are known."""
        batch, self._queries = self._batch, []
        if not batch.chunks:
            return
        drafts = {
            sequence: chunk.tokens[len(sequence.tokens) - chunk.start :]
            for sequence, chunk in batch.chunks.items()
            if chunk.start + len(chunk.tokens) >= len(sequence.tokens)
        }
        masks = self._gather_masks(drafts)
        for sequence, positions in zip(batch.chunks, batch.wanted, strict=True):
            self._queries += sequence.queries(positions, drafts.get(sequence, []), masks.get(sequence, []))
        self._device.sample(self._queries)
        self._device.overlap()
        for sequence, tokens in drafts.items():
            for drafter in sequence.drafters:
                if isinstance(drafter, NgramDrafter) and not self._device.is_done():
                    drafter.anticipate(tokens)

    def is_done(self) -> bool:
        return not self._batch.chunks or self._device.is_done()

    def can_look_ahead(self, step: Step) -> bool:
        """Whether this step, which follows the one in flight, only decodes requests that are under way."""
        is_decoding = bool(step.chunks) and not step.admitted and all(each.count == 1 for each in step.chunks)
        # A chunk of one token may also be a prompt's, and one of an image is prepared from its row.
        if not is_decoding or step.rows or any(self._sequences[each.request_id].image_rows for each in step.chunks):
            return False
        return bool(self._batch.chunks) and self._device.can_prepare(len(step.chunks))

    def look_ahead(self, step: Step) -> None:
        """Prepares the step that follows the one in flight.

        Where that step starts depends on the drafts in flight. Most often the first is rejected, and the next step has
        none; or all are accepted, and it has as many again.
        """
        plain, drafting = [], []
        for each in step.chunks:
            sequence = self._sequences[each.request_id]
            sequence.add_pages(each)
            running = self._batch.chunks.get(sequence)
            end = running.start + len(running.tokens) if running else sequence.num_computed
            num_drafts = sequence.count_drafts(running) if running else 0
            chunk = Chunk([0], end - num_drafts, sequence.tables, images=sequence.images)
            plain.append(self._rollback.keep_states(chunk, 0, ()) if self._rollback else chunk)
            drafting.append(chunk._replace(tokens=[0] * (1 + min(num_drafts, each.num_lookahead_slots)), start=end))
        # With a recurrent state, the slots of a step with drafts are known only once this one has ended.
        self._device.prepare([plain, drafting] if self._batch.num_drafted and not self._rollback else [plain])

    def finish(self) -> StepResult:
        answers = self._device.wait() if self._batch.chunks else []
        return self._end(self._batch, zip(self._queries, answers, strict=True))

    def _gather_masks(self, drafts: dict[Sequence, list[int]]) -> dict[Sequence, list[Mask | None]]:
        """For each sequence that samples, its rows' masks, as far as they are ready in time."""
        masks: dict[Sequence, list[Mask | None]] = {}
        later, unwanted = {}, threading.Event()
        for sequence, tokens in drafts.items():
            if sequence.guide is None:
                masks[sequence] = [None] * (1 + len(tokens))
            elif self._wait_for(sequence.guide.mask):
                masks[sequence] = sequence.next_mask()
                if tokens and masks[sequence] and (future := sequence.guide.masks_along(tokens, unwanted)):
                    later[sequence] = future
        for sequence, future in later.items():
            if self._wait_for(future):
                masks[sequence] += future.result()
        unwanted.set()
        return masks

    def _wait_for(self, mask: Future[Any]) -> bool:
        """Waiting costs nothing while the device is busy, so the step's deadline runs only after that."""
        while not mask.done() and not self._device.is_done():
            wait([mask], _SECONDS_BETWEEN_LOOKS)
        return self._batch.deadline.wait_for(mask)

    def _sample(
        self, sequence: Sequence, chunk: Chunk, positions: list[int], rows: Iterator[Any], deadline: MaskDeadline
    ) -> ChunkResult:
        result, num_known = ChunkResult(sequence.id, []), len(sequence.tokens)
        for position in positions:
            query, answer = next(rows)
            if sequence.error or (position >= num_known and not sequence.has_accepted(chunk, position)):
                continue
            if not answer.is_finite:
                sequence.error = NOT_FINITE
            elif position + 1 < num_known:
                result.prompt_scores.append(answer.score)
            elif query.draw:
                sequence.append(answer.token, answer.score, result)
        if sequence.guide and result.tokens:
            sequence.guide.advance(*result.tokens)
        return result
