"""Short steps as CUDA graphs. A step is padded to the next bucket's number of rows."""

import contextlib
import logging
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from engine.backends.cuda.cards import Recording, Rows
from engine.backends.cuda.driver import Card
from engine.backends.cuda.model_runner import Drafts, ForwardResult, ModelRunner
from engine.backends.cuda.step_inputs import StepInputs
from engine.backends.interface import Chunk
from engine.placement.capacity import PAGE_SIZE
from ktcore import notify

logger = logging.getLogger(__name__)

_CHECKED_CONTEXT = 2048  # long enough for attention kernels to split it
# How far a replay may be from an eager step, as a fraction of the largest logit. The kernels are the same, so only the
# order of their atomic sums may differ.
_TOLERANCE = 2.0**-7


@dataclass(frozen=True)
class Graph:
    """One bucket's captured step. It keeps alive the inputs and results whose addresses the CUDA graphs hold."""

    rows: int
    step: StepInputs
    recording: Recording
    result: ForwardResult  # where a replay leaves the logits
    drafting: tuple[Recording, Drafts] | None  # the same for the MTP layer

    def replay(self, runner: ModelRunner, chunks: Sequence[Chunk]) -> ForwardResult:
        runner.refill(self.step, chunks)
        return self.launch()

    def launch(self) -> ForwardResult:
        """Replays the step with the inputs that it has."""
        for piece in self.recording:
            piece()
        return self.result

    def replay_drafts(self) -> Drafts:
        """After `replay`, and with the step's tokens replaced."""
        assert self.drafting
        recording, drafts = self.drafting
        for piece in recording:
            piece()
        return drafts


def capture_graphs(runner: ModelRunner, sizes: Sequence[int]) -> list[Graph]:
    """Captures each size, and returns those that agree with an eager step, smallest first.

    The checks leave garbage in the KV cache. They give the expert cache no turn to move, since an expert that the card
    computes for one side of a comparison and the workers for the other would be rounded differently.
    """
    if sizes and not runner.suits_graphs:
        logger.info("no CUDA graphs: this attention kernel would read the longest context in every step")
        return []
    _forget_step(runner)
    graphs = []
    for rows in sorted(sizes, reverse=True):  # so that the rest fit in the scratch of the first
        notify.status(f"capturing a CUDA graph of {rows} tokens")
        notify.alive()
        with _without_streaming(runner):
            if graph := _checked_graph(runner, rows):
                graphs.append(graph)
    if graphs:
        logger.info("CUDA graphs for steps of %s tokens", ", ".join(str(graph.rows) for graph in reversed(graphs)))
    return graphs[::-1]


def measure_graphs(runner: ModelRunner, sizes: Sequence[int], context: int) -> dict[Card, int]:
    """The VRAM that the graphs take on each card, found by capturing them all and freeing them again."""
    free, captured = {card: card.free_bytes() for card in runner.cards}, []
    for rows in sorted(sizes, reverse=True) if runner.suits_graphs else ():
        notify.alive()
        with _without_streaming(runner):
            step = _warm_bucket(runner, rows, context)
        with contextlib.suppress(RuntimeError):  # `capture_graphs` will report it
            captured.append(_capture(runner, step, rows))
    taken = {card: max(0, free[card] - card.free_bytes()) for card in runner.cards}
    _forget_step(runner)
    return taken


def _forget_step(runner: ModelRunner) -> None:
    """The last step's tensors would keep part of the graphs' memory."""
    runner.operations.begin(StepInputs())
    runner.decoder.final_rows = runner.decoder.draft_rows = None


@contextlib.contextmanager
def _without_streaming(runner: ModelRunner) -> Iterator[None]:
    """A graph never streams experts, so the eager steps that warm it up and check it must not either.

    They would launch other kernels, and would not round their inputs to int8 as the workers do.
    """
    stream_from, runner.experts.stream_from = runner.experts.stream_from, sys.maxsize
    try:
        yield
    finally:
        runner.experts.stream_from = stream_from


def _warm_bucket(runner: ModelRunner, rows: int, context: int) -> StepInputs:
    """Runs it once as all padding, since kernels are compiled, and vectors loaded, on first use."""
    step = runner.bucket_step(rows, context)
    runner.refill(step, [])
    result = runner.logits(step)
    if result.final_rows is not None:
        runner.drafts(step, result.final_rows)
    runner.finish()
    return step


def _checked_graph(runner: ModelRunner, rows: int) -> Graph | None:
    context = min(runner.description.context_length, runner.pools.pages * runner.pools.page_size)
    step = _warm_bucket(runner, rows, context)
    try:
        graph = _capture(runner, step, rows)
    except RuntimeError as error:
        logger.warning("no CUDA graph for %d tokens, as its capture failed: %s", rows, error)
        return None
    if not all(_agrees(runner, graph, chunk) for chunk in _trial_chunks(runner, rows, context)):
        logger.warning("no CUDA graph for %d tokens, as it disagrees with an eager step; please report this", rows)
        return None
    return graph


def _capture(runner: ModelRunner, step: StepInputs, rows: int) -> Graph:
    with runner.cards.capturing() as recording:
        result = runner.logits(step)
    if result.final_rows is None:
        return Graph(rows, step, recording, result, None)
    with runner.cards.capturing() as draft_recording:
        drafts = runner.drafts(step, result.final_rows)
    return Graph(rows, step, recording, result, (draft_recording, drafts))


def _trial_chunks(runner: ModelRunner, rows: int, context: int) -> list[Chunk]:
    """Two chunks that differ from the captured step and from each other.

    A graph that baked in a token, a length or a page will disagree on them. Neither overwrites the recurrent state that
    it starts from, since each is run twice.
    """
    random, pools = np.random.default_rng(rows), runner.pools
    end = min(context, _CHECKED_CONTEXT, pools.reserved_pages * pools.page_size)  # higher pages hold experts
    vocab_size, pages = runner.description.vocab_size, range(-(-end // PAGE_SIZE))

    def tables(slot: int) -> list[list[int]]:
        return [
            [slot] if spec.kind == "state" else [page % pools.size(spec) for page in pages] for spec in pools.groups
        ]

    full, padded = (random.integers(vocab_size, size=min(size, end)).tolist() for size in (rows, (rows + 1) // 2))
    return [Chunk(full, 0, tables(0), [(len(full), 1)]), Chunk(padded, end - len(padded), tables(1))]


def _agrees(runner: ModelRunner, graph: Graph, chunk: Chunk) -> bool:
    """Compares a replay with an eager step. The replay is first, so it cannot pass by reading what that step wrote."""
    replayed = graph.replay(runner, [chunk])
    runner.finish()
    if not _are_close(runner, replayed.rows, runner.logits(graph.step).rows, len(chunk.tokens)):
        return False
    if graph.drafting is None:
        return True
    runner.replace_tokens(graph.step, chunk.tokens[::-1])
    drafts = graph.replay_drafts()
    runner.finish()
    return _are_close(runner, drafts.hidden, runner.drafts(graph.step, replayed.final_rows).hidden, len(chunk.tokens))


def _are_close(runner: ModelRunner, replayed_rows: Rows, eager_rows: Rows, count: int) -> bool:
    runner.finish()
    return are_close(replayed_rows.values[:count], eager_rows.values[:count])


def are_close(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    return bool((actual - expected).abs().max() <= _TOLERANCE * expected.abs().max())
