"""Starts DeepSeek-R1, with few experts, at default settings on a card of 24 GB, and gives it full chunks."""

import random
import statistics

import torch

from benchmarks.trial import models
from benchmarks.trial.context import Trial
from benchmarks.trial.serving import Request, engine_for, workers_for
from engine.placement.capacity import page_size_for
from ktcore import hardware

_DECODE_STEPS = 8
_TINY = {"chunk_size": 32, "max_batch_size": 1, "cache_lens": 128, "speculate": "off"}


def run(trial: Trial) -> None:
    card, path = trial.card, models.model_file(trial, models.R1_WHOLE)
    # A card of that size would hold this process's CUDA context too.
    excess = min(hardware.gpu_memory("total")[0] - models.CARD_BYTES, card.free_bytes() - models.CARD_BYTES * 15 // 16)
    ballast = torch.empty(max(0, excess), dtype=torch.uint8, device=card.device)
    trial.record("GB free before the start", card.free_bytes() / 2**30)
    flags = _TINY if trial.is_rehearsal else {}
    with workers_for(trial, path, **flags) as settings, engine_for(trial, settings) as request:
        _record_choices(trial, request)
        _step(trial, request)
        trial.record("GB free at the end", card.free_bytes() / 2**30)
    del ballast


def _record_choices(trial: Trial, request: Request) -> None:
    loaded = request.loaded
    capacity, page_size = loaded.backend.capacity, page_size_for(loaded.backend.pools)
    trial.record("layers", len(loaded.model.description.layers))
    trial.record("chunk size", capacity.tokens)
    trial.record("batch size", capacity.requests)
    trial.record("tokens in the KV pool", capacity.pages * page_size)
    for device, roles in loaded.backend.weight_bytes.items():
        trial.record(f"GB of weights on {device}", {role: nbytes / 2**30 for role, nbytes in roles.items()})


def _step(trial: Trial, request: Request) -> None:
    """The second chunk attends to the first, and takes pages that held experts."""
    backend = request.backend
    draw, vocabulary = random.Random(0), range(request.description.vocab_size)
    size, room = backend.capacity.tokens, backend.capacity.pages * page_size_for(backend.pools) - _DECODE_STEPS
    for name in ("first", "second"):
        if count := min(size, room - len(request.tokens)):
            steps = request.run([draw.choices(vocabulary, k=count)])
            trial.record(f"{name} chunk", {"tokens": count, "seconds": steps.seconds[0]})
    reply = request.run([[token] for token in draw.choices(vocabulary, k=_DECODE_STEPS)])
    trial.record("ms a decode step", 1e3 * statistics.median(reply.seconds))
