"""What the backend finds out by trying: a step's working space, and from what length streaming pays."""

import logging
import time
from collections.abc import Sequence

import torch

from engine.backends.cuda.backend import CudaBackend
from engine.backends.cuda.stepper import Stepper
from engine.backends.cuda.streaming import BreakEven, expert_bytes
from engine.backends.interface import Chunk
from engine.placement.capacity import PAGE_SIZE, Capacity
from ktcore.sizes import describe_size

logger = logging.getLogger(__name__)

_TRIALS = 2  # the first compiles kernels and touches memory, and the last is timed


def rehearse_largest_step(stepper: Stepper, capacity: Capacity) -> None:
    """In a pool of one page, since the real one is sized from what this leaves."""
    stepper.allocate_pool(1)
    tokens = [index % stepper.description.vocab_size for index in range(capacity.tokens)]
    pages = [0] * -(-len(tokens) // PAGE_SIZE)
    chunk = Chunk(tokens, 0, [[0] if spec.kind == "state" else pages for spec in stepper.pools.groups])
    stepper.experts.is_rehearsing = True
    backend = CudaBackend(stepper, [], capacity)
    next(backend.run([chunk], range(len(tokens))))
    if backend.predictor:
        backend.predict(tokens, range(capacity.outputs))
    stepper.experts.is_rehearsing = False


def measure_break_even(stepper: Stepper, layers: Sequence[int], tokens: int) -> BreakEven:
    """Runs a layer both ways, on a full step of random tokens.

    Each trial takes another layer, whose bytes the one before has not brought into the page cache.
    """
    experts = stepper.experts
    assert experts.streamer and experts.hand_off
    for trial in range(_TRIALS):
        index = layers[trial * len(layers) // _TRIALS]
        layer, active = experts.layers[index], stepper.description.expert_layers[index].routing.active
        matmul, device = stepper.cards.use(layer.card).matmul, layer.card.device
        x = torch.randn(tokens, stepper.description.hidden_size, device=device)
        shares, ids = torch.rand(tokens, layer.count, device=device).topk(active)
        experts.streamer.run(layer.card, matmul, index, layer.weights, x, ids.int(), shares)

        started = time.perf_counter()
        experts.hand_off.submit(layer.card, index, x, ids.int(), shares)()
        layer.card.synchronize()
        cpu_seconds = time.perf_counter() - started
        experts.hand_off.check()

    seconds_per_byte = experts.streamer.seconds_per_byte
    rates = describe_size(1 / seconds_per_byte), tokens / cpu_seconds / len(layers)
    logger.info("experts stream to the card at %s/s; the workers compute them for %.0f prompt tokens/s", *rates)
    return BreakEven(cpu_seconds / tokens, seconds_per_byte, layer.count * expert_bytes(layer.weights))
