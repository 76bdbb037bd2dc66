"""Runs a step: by replaying a CUDA graph if one has enough rows, and otherwise eagerly."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from engine.backends.cuda.cards import Rows
from engine.backends.cuda.graphs import Graph
from engine.backends.cuda.model_runner import ForwardResult, ModelRunner
from engine.backends.cuda.sampler import DeviceRow, DeviceSampler
from engine.backends.cuda.step_inputs import StepInputs
from engine.backends.interface import Chunk
from engine.backends.mtp import check_next_tokens
from engine.placement.capacity import Capacity
from ktcore.messages import Profile


class _LastStep(NamedTuple):
    chunk_lengths: list[int]
    step: StepInputs
    graph: Graph | None
    result: ForwardResult


class CudaBackend:
    """The engine's `Backend` on cards. It owns the model runner, the CUDA graphs (smallest first) and the sampler.

    It keeps the last step's inputs and results until the next step, for `finite_chunks` and the MTP layer.
    """

    def __init__(self, runner: ModelRunner, graphs: Sequence[Graph], capacity: Capacity) -> None:
        self.runner = runner
        self.graphs = graphs
        self.capacity = capacity
        self.sampler = DeviceSampler()
        self.weight_bytes = runner.count_weight_bytes()
        self.pools = runner.pools.as_bytes()
        self._last: _LastStep | None = None

    @property
    def predictor(self) -> "CudaBackend | None":
        return self if self.runner.description.prediction_layer else None

    def run(self, chunks: Sequence[Chunk], outputs: Sequence[int]) -> Iterator[DeviceRow]:
        runner, lengths = self.runner, [len(chunk.tokens) for chunk in chunks]
        tokens, self._last = sum(lengths), None  # which frees its rows for this step
        graph = next((graph for graph in self.graphs if graph.rows >= tokens), None)
        with self._finishing():
            step = graph.step if graph else runner.eager_step(chunks, outputs)
            result = graph.replay(runner, chunks) if graph else runner.hidden(step)
            runner.experts.overlap()
        runner.count_step()
        self._last = _LastStep(lengths, step, graph, result)
        if graph is None:
            return self._project(result.rows, len(outputs))
        logits = self.sampler.rows(result.rows.values[:tokens]) if outputs else []
        return (logits[row] for row in outputs)

    def predict(self, next_tokens: Sequence[int], outputs: Sequence[int]) -> list[int]:
        assert self._last
        lengths, step, graph, result = self._last
        check_next_tokens(sum(lengths), next_tokens)
        with self._finishing():
            self.runner.replace_tokens(step, next_tokens)
            if graph:
                drafts = graph.replay_drafts()
            else:
                drafts = self.runner.drafts(replace(step, outputs=outputs), result.final_rows)
        tokens: list[int] = drafts.tokens.tolist()
        return [tokens[row] for row in outputs] if graph else tokens[: len(outputs)]

    @contextlib.contextmanager
    def _finishing(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.runner.cards.synchronize()  # queued host functions must not outlive the channel
            raise
        self.runner.finish()

    def _project(self, hidden: Rows, count: int) -> Iterator[DeviceRow]:
        """Applies the LM head to a few rows at a time, since all of a prompt's logits would take too much VRAM."""
        for first in range(0, count, self.capacity.outputs):
            some = Rows(hidden.values[first : first + self.capacity.outputs], hidden.card)
            yield from self.sampler.rows(self.runner.decoder.head(some).values)

    def reserve_pages(self, num_pages: int) -> None:
        self.runner.experts.reserve_pages(num_pages)

    def finite_chunks(self) -> list[bool]:
        assert self._last
        is_finite = self._last.result.is_finite.tolist()
        edges = itertools.accumulate(self._last.chunk_lengths, initial=0)
        return [all(is_finite[start:stop]) for start, stop in itertools.pairwise(edges)]

    def take_profile(self) -> Profile:
        attention_seconds = self.runner.mixer_timer.take_seconds()
        return replace(self.runner.experts.take_profile(), attention_seconds=attention_seconds)
