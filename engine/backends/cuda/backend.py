"""Runs a step: by replaying a CUDA graph if one has enough rows, and otherwise eagerly.

A step with image tokens is always eager. So the graphs hold nothing for them, and a vision tower adds no node to one.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from engine.backends.cuda.cards import Rows
from engine.backends.cuda.driver import Event
from engine.backends.cuda.graphs import Graph
from engine.backends.cuda.model_runner import Drafts, ForwardResult, ModelRunner
from engine.backends.cuda.sampler import MOST_ROWS, DeviceRow, DeviceSampler, QueuedRows
from engine.backends.cuda.step_inputs import StepInputs
from engine.backends.cuda.transfers import download, upload
from engine.backends.interface import Chunk
from engine.backends.mtp import check_next_tokens
from engine.model.image_lookups import has_image_tokens
from engine.placement.capacity import Capacity
from engine.sampling.sampler import RowQuery, Sampled
from ktcore.messages import Profile


class _LastStep(NamedTuple):
    chunk_lengths: list[int]
    outputs: Sequence[int]
    step: StepInputs
    graph: Graph | None
    result: ForwardResult
    is_finite: torch.Tensor  # on its way to the host


class _Prepared(NamedTuple):
    layout: list[object]
    tables: list[Sequence[int]]  # kept alive, so that no other list can take one's `id`


class CudaBackend:
    """The engine's `Backend` and `AsyncBackend` on cards. It owns the model runner, the CUDA graphs and the sampler.

    It keeps the last step's inputs and results until the next launch, for `finite_chunks` and the MTP layer.

    `prepare` queues a bucket's uploads behind the step in flight, which may be using that very bucket. On the card the
    stream keeps the two apart. On the host, the pinned tables are written only once that step's own uploads are done.
    """

    def __init__(self, runner: ModelRunner, graphs: Sequence[Graph], capacity: Capacity) -> None:
        self.runner = runner
        self.graphs = graphs  # smallest first
        self.capacity = capacity
        self.sampler = DeviceSampler(runner.cards.kernels[runner.output_card].picker)
        self.weight_bytes = runner.count_weight_bytes()
        self.pools = runner.pools.as_bytes()
        self.prepares = self.predictor is None  # the MTP layer runs after a step, on the inputs that step had
        self._last: _LastStep | None = None
        self._drafted: tuple[Rows, Sequence[int]] | None = None  # the MTP layer's last rows, and each draft's
        self._queued: list[QueuedRows] = []
        self._prepared: dict[int, _Prepared] = {}  # by the bucket's rows
        self._uploaded: list[Event] = []  # on each card, just before the step in flight
        self._done: list[Event] = []  # and just after it

    @property
    def predictor(self) -> "CudaBackend | None":
        return self if self.runner.description.prediction_layer else None

    def run(self, chunks: Sequence[Chunk], outputs: Sequence[int]) -> Iterator[DeviceRow]:
        self.launch(chunks, outputs)
        self.overlap()
        self.wait()
        return (DeviceRow(row) for logits in self._logits() for row in logits.values)

    def launch(self, chunks: Sequence[Chunk], outputs: Sequence[int]) -> None:
        runner, lengths = self.runner, [len(chunk.tokens) for chunk in chunks]
        graph = None if has_image_tokens(chunks) else self._graph_for(sum(lengths))
        self._last, self._drafted, self._queued = None, None, []  # which frees their rows for this step
        with self._abandoning():
            step = self._fill(graph, chunks) if graph else runner.eager_step(chunks, outputs)
            self._uploaded = self._record_events()
            result = graph.launch() if graph else runner.hidden(step)
        self._prepared = {}
        self._last = _LastStep(lengths, outputs, step, graph, result, download(result.is_finite))
        self._done = self._record_events()

    def sample(self, queries: Sequence[RowQuery]) -> None:
        groups = self._logits()
        while queries:
            logits = next(groups)
            self.runner.cards.use(logits.card)
            some, queries = queries[: len(logits.values)], queries[len(logits.values) :]
            self._queued.append(self.sampler.queue(logits.values, some))
        self._done = self._record_events()

    def overlap(self) -> None:
        self.runner.experts.overlap()

    def can_prepare(self, num_tokens: int) -> bool:
        return self.prepares and self._graph_for(num_tokens) is not None

    def prepare(self, guesses: Sequence[Sequence[Chunk]]) -> None:
        for event in self._uploaded:
            event.synchronize()
        for chunks in guesses:
            graph = self._graph_for(sum(len(chunk.tokens) for chunk in chunks))
            if graph and graph.rows not in self._prepared:
                self.runner.place(graph.step, chunks)
                tables = [table for chunk in chunks for table in chunk.tables]
                self._prepared[graph.rows] = _Prepared(_layout(chunks), tables)

    def is_done(self) -> bool:
        return all(event.query() for event in self._done)  # type: ignore[no-untyped-call]

    def wait(self) -> list[Sampled]:
        self.runner.finish(self._done)
        self.runner.count_step()
        return [row for rows in self._queued for row in rows.read()]

    def abandon(self) -> None:
        with contextlib.suppress(Exception):  # whatever stopped the engine is the error to report
            self.runner.cards.synchronize()  # queued work must not outlive the channel

    def predict(self, next_tokens: Sequence[int], outputs: Sequence[int]) -> list[int]:
        assert self._last
        lengths, _, step, graph, result, _ = self._last
        check_next_tokens(sum(lengths), next_tokens)
        with self._abandoning():
            self.runner.replace_tokens(step, next_tokens)
            if graph:
                return self._read_drafts(graph.replay_drafts(), outputs)
            drafts = self.runner.drafts(replace(step, outputs=outputs), result.final_rows)
            return self._read_drafts(drafts, range(len(outputs)))

    def chain(self, chunks: Sequence[Chunk], sources: Sequence[int]) -> list[int]:
        assert self._drafted
        runner, graph, outputs = self.runner, self._graph_for(len(chunks)), range(len(chunks))
        last, rows = self._drafted
        with self._abandoning():
            runner.cards.use(last.card)
            hidden = Rows(_take_rows(last.values, [rows[source] for source in sources]), last.card)
            if graph is None:
                return self._read_drafts(runner.drafts(runner.eager_step(chunks, outputs), hidden), outputs)
            runner.refill(graph.step, chunks)
            captured = graph.result.final_rows
            assert captured is not None
            captured.values[: len(chunks)] = runner.cards.to_card(hidden, captured.card)
            return self._read_drafts(graph.replay_drafts(), outputs)

    def reserve_pages(self, num_pages: int) -> None:
        self.runner.experts.reserve_pages(num_pages)

    def finite_chunks(self) -> list[bool]:
        assert self._last
        is_finite = self._last.is_finite.tolist()
        edges = itertools.accumulate(self._last.chunk_lengths, initial=0)
        return [all(is_finite[start:stop]) for start, stop in itertools.pairwise(edges)]

    def take_profile(self) -> Profile:
        attention_seconds = self.runner.mixer_timer.take_seconds()
        return replace(self.runner.experts.take_profile(), attention_seconds=attention_seconds)

    @contextlib.contextmanager
    def _abandoning(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.abandon()
            raise

    def _read_drafts(self, drafts: Drafts, rows: Sequence[int]) -> list[int]:
        self.runner.finish()
        self._drafted, tokens = (drafts.hidden, rows), drafts.tokens.tolist()
        return [tokens[row] for row in rows]

    def _graph_for(self, tokens: int) -> Graph | None:
        for graph in self.graphs:
            if graph.rows >= tokens:
                return graph
        return None

    def _fill(self, graph: Graph, chunks: Sequence[Chunk]) -> StepInputs:
        prepared = self._prepared.get(graph.rows)
        if prepared and prepared.layout == _layout(chunks):
            self.runner.set_tokens(graph.step, chunks)
            return graph.step
        if self._prepared:
            self.runner.cards.synchronize()  # a wrong guess's uploads may still be reading pinned memory
        self.runner.refill(graph.step, chunks)
        return graph.step

    def _record_events(self) -> list[Event]:
        return [card.record_event() for card in self.runner.cards]

    def _logits(self) -> Iterator[Rows]:
        """Those of the last step's outputs, a few rows at a time, since all of a prompt's would take too much VRAM."""
        assert self._last
        outputs, rows = self._last.outputs, self._last.result.rows
        size = MOST_ROWS if self._last.graph else min(self.capacity.outputs, MOST_ROWS)
        for first in range(0, len(outputs), size):
            if self._last.graph:
                yield Rows(_take_rows(rows.values, list(outputs[first : first + size])), rows.card)
            else:
                yield self.runner.decoder.head(Rows(rows.values[first : first + size], rows.card))


def _layout(chunks: Sequence[Chunk]) -> list[object]:
    """All of a step but its tokens. It takes no longer to make or to compare for a longer context."""
    return [
        (chunk.start, len(chunk.tokens), list(chunk.kept_states), [(id(table), len(table)) for table in chunk.tables])
        for chunk in chunks
    ]


def _take_rows(values: torch.Tensor, rows: list[int]) -> torch.Tensor:
    if rows == list(range(rows[0], rows[0] + len(rows))):
        return values[rows[0] : rows[0] + len(rows)]
    return values[upload(np.array(rows), values.device)]
