"""What the backend measures at start-up: a step's working space, and the step length from which streaming pays."""

import logging
import time
from collections.abc import Sequence

import torch

from engine.backends.cuda.backend import CudaBackend
from engine.backends.cuda.model_runner import ModelRunner
from engine.backends.cuda.streaming import BreakEven, expert_bytes
from engine.backends.interface import Chunk
from engine.placement.capacity import PAGE_SIZE, Capacity
from ktcore.sizes import describe_size

logger = logging.getLogger(__name__)

_TRIALS = 2  # the first compiles kernels and touches memory, and the last is timed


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


def measure_break_even(runner: ModelRunner, layers: Sequence[int], tokens: int) -> BreakEven:
    """Runs a layer both ways, on a full step of random tokens.

    Each trial takes another layer, whose bytes the one before has not brought into the page cache.
    """
    experts = runner.experts
    assert experts.streamer and experts.hand_off
    for trial in range(_TRIALS):
        index = layers[trial * len(layers) // _TRIALS]
        layer, active = experts.layers[index], runner.description.expert_layers[index].routing.active
        matmul, device = runner.cards.use(layer.card).matmul, layer.card.device
        x = torch.randn(tokens, runner.description.hidden_size, device=device)
        topk_weights, ids = torch.rand(tokens, layer.count, device=device).topk(active)
        experts.streamer.run(layer.card, matmul, index, layer.weights, x, ids.int(), topk_weights)

        started = time.perf_counter()
        experts.hand_off.submit(layer.card, index, x, ids.int(), topk_weights)()
        layer.card.synchronize()
        cpu_seconds = time.perf_counter() - started
        experts.hand_off.check()

    seconds_per_byte = experts.streamer.seconds_per_byte
    rates = describe_size(1 / seconds_per_byte), tokens / cpu_seconds / len(layers)
    logger.info("experts stream to the card at %s/s; the workers compute them for %.0f prompt tokens/s", *rates)
    return BreakEven(cpu_seconds / tokens, seconds_per_byte, layer.count * expert_bytes(layer.weights))
