"""Measures the step length from which streaming a layer's experts beats leaving them to the workers."""

import logging
import math
import time
from collections.abc import Callable

import torch

from engine.backends.cuda.model_runner import ModelRunner
from ktcore.sizes import describe_size

logger = logging.getLogger(__name__)

_TRIALS = 2  # the first compiles kernels and, with --mmap, reads the layer into the page cache; the last is timed


def measure_break_even(runner: ModelRunner, index: int, tokens: int) -> int:
    """Runs a layer both ways, on a full step of random tokens. The workers' time grows with the tokens, and streaming's
    hardly does.

    Both read the workers' memory, so the result holds while the engine runs. With --mmap both wait alike for the disk.
    """
    streamer, hand_off, layer = runner.experts.streamer, runner.experts.hand_off, runner.experts.layers[index]
    assert streamer and hand_off
    matmul, device = runner.cards.use(layer.card).matmul, layer.card.device
    x = torch.randn(tokens, runner.description.hidden_size, device=device)
    active = runner.description.expert_layers[index].routing.active
    topk_weights, ids = torch.rand(tokens, layer.count, device=device).topk(active)

    def seconds_for(work: Callable[[], object]) -> float:
        for _ in range(_TRIALS):
            started = time.perf_counter()
            work()
            layer.card.synchronize()
            hand_off.check()
        return time.perf_counter() - started

    # First the most that one matmul can be given, every token on the same experts, so that its scratch is measured.
    streamer.run(matmul, index, x, ids[:1].expand_as(ids).int(), topk_weights)
    nbytes = streamer.nbytes
    stream_seconds = seconds_for(lambda: streamer.run(matmul, index, x, ids.int(), topk_weights))
    cpu_seconds = seconds_for(lambda: hand_off.submit(layer.card, index, x, ids.int(), topk_weights)())
    rate = describe_size((streamer.nbytes - nbytes) / _TRIALS / stream_seconds)
    cpu_rate = tokens / cpu_seconds / len(runner.description.expert_layers)
    logger.info("experts stream to the card at %s/s; the workers compute them for %.0f prompt tokens/s", rate, cpu_rate)
    return math.ceil(tokens * stream_seconds / cpu_seconds)
