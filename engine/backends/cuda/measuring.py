"""What the backend measures at start-up: a step's working space."""

from engine.backends.cuda.backend import CudaBackend
from engine.backends.cuda.model_runner import ModelRunner
from engine.backends.interface import Chunk
from engine.placement.capacity import PAGE_SIZE, Capacity


def profile_run(runner: ModelRunner, capacity: Capacity) -> None:
    """Runs the largest step on dummy tokens, so that the caller can read its peak memory.

    The KV cache has one page meanwhile, since the real one is sized from what this step leaves free.
    """
    runner.allocate_pool(1)
    tokens = [index % runner.description.vocab_size for index in range(capacity.tokens)]
    pages = [0] * -(-len(tokens) // PAGE_SIZE)
    chunk = Chunk(tokens, 0, [[0] if spec.kind == "state" else pages for spec in runner.pools.groups])
    runner.experts.is_profile_run = True
    backend = CudaBackend(runner, [], capacity)
    next(backend.run([chunk], range(len(tokens))))
    if backend.predictor:
        backend.predict(tokens, range(capacity.outputs))
    runner.experts.is_profile_run = False
