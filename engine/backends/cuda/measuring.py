"""The trial steps of start-up: the profile run that sizes the pool, and the rehearsal that proves the result."""

import logging
from collections.abc import Sequence

import numpy as np
import torch

from engine.backends.cuda.backend import CudaBackend
from engine.backends.cuda.graphs import are_close
from engine.backends.cuda.model_runner import ModelRunner
from engine.backends.cuda.sampler import MOST_ROWS
from engine.backends.interface import Chunk
from engine.placement.capacity import PAGE_SIZE, Capacity
from engine.sampling.sampler import Draw, Offsets, RowQuery
from ktcore.messages import ImageSpan, Sampling

logger = logging.getLogger(__name__)

# A whole chunk at the end of a long context could take minutes. So it sits this deep, and a few tokens go to the end.
_CHUNK_DEPTH = 8192
_TOKENS_AT_THE_END = 16
_SAMPLING = Sampling(temperature=1.0, top_p=0.9, top_k=40, repetition_penalty=1.1)
_ALTERNATIVES = 20


def profile_run(runner: ModelRunner, capacity: Capacity) -> None:
    """Runs the largest step on dummy tokens, so that the caller can read its peak memory.

    The KV cache has one page meanwhile, since the real one is sized from what this step leaves free.
    """
    runner.allocate_pool(1)
    context = min(runner.description.context_length, capacity.pages * runner.pools.page_size)
    _run_full_step(CudaBackend(runner, [], capacity), context)


def rehearse(backend: CudaBackend) -> None:
    """With all the VRAM given out, runs a prepared step, the longest step and the largest graph."""
    runner = backend.runner
    if backend.can_prepare(1) and not are_close(
        _two_steps(backend, prepares=True), _two_steps(backend, prepares=False)
    ):
        logger.warning("steps are not prepared ahead of time, as that changed a result; please report this")
        backend.prepares = False
    _run_full_step(backend, min(runner.description.context_length, runner.pools.pages * runner.pools.page_size))
    if runner.description.images:  # a short step has other kernels, which a request should not wait to have compiled
        _run(backend, [_ending_in_an_image(runner, _dummy_chunk(runner, 1, 1))], [0])
    for graph in backend.graphs[-1:]:
        _run(backend, [_dummy_chunk(runner, 1, 1)] * graph.rows, range(graph.rows))


def _two_steps(backend: CudaBackend, *, prepares: bool) -> torch.Tensor:
    """The logits of a request's first two tokens. The second step may be prepared while the first is in flight."""
    tables, logits = [[0] for _ in backend.pools], []
    for position in range(2):
        backend.launch([Chunk([1 + position], position, tables, [(1, 0)])], [0])
        logits.append(backend.graphs[0].result.rows.values[0].clone())
        if prepares and position == 0:
            backend.prepare([[Chunk([0], 1, tables, [(1, 0)])]])
        backend.wait()
    return torch.stack(logits)


def _run_full_step(backend: CudaBackend, context: int) -> None:
    runner, tokens = backend.runner, backend.capacity.tokens
    deepest = min(_TOKENS_AT_THE_END, tokens // 2) if context > _CHUNK_DEPTH + tokens else 0
    chunks = [_dummy_chunk(runner, tokens - deepest, max(tokens, min(context, _CHUNK_DEPTH + tokens)))]
    if runner.description.images:  # an image token makes the step hold a row for every token
        chunks[0] = _ending_in_an_image(runner, chunks[0])
    runner.experts.is_profile_run = True
    try:
        _run(backend, [*chunks, _dummy_chunk(runner, deepest, context)] if deepest else chunks, range(tokens))
    finally:
        runner.experts.is_profile_run = False


def _run(backend: CudaBackend, chunks: list[Chunk], outputs: Sequence[int]) -> None:
    """As if a prompt were scored, with the draws that need most memory. The expert cache is given no turn to move."""
    vocab_size, some = backend.runner.description.vocab_size, np.arange(1)
    allowed = np.full(-(-vocab_size // 8), 0xFF, np.uint8)
    query = RowQuery(Draw(_SAMPLING, 0.5, some, Offsets(some, np.ones(1, np.float32)), allowed), 0, _ALTERNATIVES)
    try:
        backend.launch(chunks, outputs)
        backend.sample([query] * min(len(outputs), MOST_ROWS))
        backend.wait()
        if backend.predictor:
            backend.predict([token for chunk in chunks for token in chunk.tokens], outputs[: backend.capacity.outputs])
    except BaseException:
        backend.abandon()
        raise


def _ending_in_an_image(runner: ModelRunner, chunk: Chunk) -> Chunk:
    last, row = chunk.start + len(chunk.tokens) - 1, np.ones((1, runner.description.image_row_size), np.float32)
    return chunk._replace(images=[ImageSpan(last, 1, b"", 0, (1, 1))], image_rows={last: row})


def _dummy_chunk(runner: ModelRunner, count: int, end: int) -> Chunk:
    """All its pages are page 0, which is never one that holds cached experts."""
    tokens, pages = [index % runner.description.vocab_size for index in range(count)], [0] * -(-end // PAGE_SIZE)
    return Chunk(tokens, end - count, [[0] if spec.kind == "state" else pages for spec in runner.pools.groups])
