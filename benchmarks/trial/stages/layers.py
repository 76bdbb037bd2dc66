"""A few layers at real shapes, with real workers: the hand-off, the expert cache and streaming.

Each way of computing the routed experts gets an engine of its own and the same tokens, so their logits must agree.
"""

import random
import statistics
import time
from typing import NamedTuple

import torch

from benchmarks.trial import models
from benchmarks.trial.context import Trial
from benchmarks.trial.serving import Request, Steps, engine_for, workers_for
from engine.placement.stream_sizes import slot_bytes
from ktcore.description import ModelDescription
from ktcore.settings import Settings

_COMPARED_ROWS = 8  # of the prompt
_REFILLED_EXPERTS = 16
_TOPICS = 4
_TOKENS_PER_TOPIC = 2  # few, so that a quarter of the experts can serve a good part of their choices
# Of a typical row's length. The workers round their inputs to int8, which costs about a hundredth.
_TOLERANCE = 0.05


class Sizes(NamedTuple):
    prompt: int = 256
    chunk: int = 4096
    steps_per_topic: int = 64


def run(trial: Trial) -> None:
    sizes = Sizes(prompt=16, chunk=32, steps_per_topic=2) if trial.is_rehearsal else Sizes()
    flags = {"chunk_size": sizes.chunk, "max_batch_size": 1, "cache_lens": 4 * sizes.chunk, "speculate": "off"}
    for name in models.layer_models(trial):
        with trial.part(name), workers_for(trial, path := models.model_file(trial, name), **flags) as settings:
            _Layers(trial, settings, sizes).run(models.open_file(path).description)


class _Layers:
    """Owns the logits of the first engine that worked, to which the others are compared."""

    def __init__(self, trial: Trial, settings: Settings, sizes: Sizes) -> None:
        self._trial, self._settings, self._sizes = trial, settings, sizes
        self._expected: dict[str, torch.Tensor] = {}

    def run(self, description: ModelDescription) -> None:
        trial, settings = self._trial, self._settings
        experts = min(layer.count for layer in description.expert_layers.values())
        trial.record("size", {"layers": len(description.layers), "experts": experts, "threads": settings.cpu_infer})
        # A start rehearses a full chunk, which would take the workers many seconds.
        only_workers = {"gpu_experts": "0", "stream_experts": "off", "chunk_size": self._sizes.prompt}
        for hand_off in ("host-functions", "signals"):
            with trial.part(hand_off), engine_for(trial, settings, hand_off=hand_off, **only_workers) as request:
                self._prompt_and_reply(request)
        cached = {"gpu_experts": str(experts // 4), "stream_experts": str(self._sizes.prompt)}
        with trial.part("a quarter cached"), engine_for(trial, settings, **cached) as request:
            self._record_cache(self._prompt_and_reply(request))
            self._stream_chunks(request)
            self._time_refills(request)

    def _prompt_and_reply(self, request: Request) -> Steps:
        draw, vocabulary = random.Random(0), range(request.description.vocab_size)
        tokens = draw.choices(vocabulary, k=self._sizes.prompt)
        request.run([tokens])  # compiles whatever start-up has not
        request.tokens.clear()
        prompt = request.run([tokens], _COMPARED_ROWS)
        self._record_prefill(request, prompt, len(tokens))

        topics = [draw.sample(vocabulary, _TOKENS_PER_TOPIC) for _ in range(_TOPICS)]
        reply = request.run([[draw.choice(topic)] for topic in topics for _ in range(self._sizes.steps_per_topic)])
        scale, profile = 1e6 / len(request.description.layers), reply.profile
        microseconds = {
            "median": scale * statistics.median(reply.seconds),
            "slowest": scale * max(reply.seconds),
            "experts": scale * profile.expert_seconds / len(reply.seconds),
            # The two hand-offs differ only in this, which is free of the noise in the workers' time.
            "all else": scale * (sum(reply.seconds) - profile.expert_seconds) / len(reply.seconds),
        }
        self._trial.record("decode, µs a layer", microseconds)
        self._compare("prefill", prompt.logits)
        self._compare("decode", reply.logits)
        return reply

    def _record_cache(self, reply: Steps) -> None:
        profile = reply.profile
        figures = {
            "hit rate on made-up text": profile.expert_cache_hits / max(1, profile.expert_cache_lookups),
            "MB refilled": profile.expert_cache_copied_bytes / 1e6,
            "GB/s refilled, over the whole reply": profile.expert_cache_copied_bytes / sum(reply.seconds) / 1e9,
        }
        self._trial.record("cache", figures)

    def _stream_chunks(self, request: Request) -> None:
        draw, vocabulary = random.Random(1), range(request.description.vocab_size)
        for _ in range(2):  # the second's figures replace the first's
            request.tokens.clear()
            steps = request.run([draw.choices(vocabulary, k=self._sizes.chunk)])
            self._record_prefill(request, steps, self._sizes.chunk)

    def _time_refills(self, request: Request) -> None:
        """From the workers' memory to the card, while the workers have nothing else to do."""
        card, experts = self._trial.card, request.backend.runner.experts
        feed, (index, layer) = experts.feed, next(iter(experts.layers.items()))
        assert feed
        size, most = slot_bytes(layer.weights), min(layer.count, _REFILLED_EXPERTS)
        slots = torch.empty(most * size, dtype=torch.uint8, device=card.device)
        feed.drain()
        for count in (1, most):
            started = time.perf_counter()
            feed.fetch(card, index, range(count), slots, range(0, count * size, size), card.record_event())
            feed.drain()
            seconds = time.perf_counter() - started
            self._trial.record(f"refill of {count}", {"ms": 1e3 * seconds, "GB/s": count * size / seconds / 1e9})

    def _record_prefill(self, request: Request, steps: Steps, tokens: int) -> None:
        layers, profile = len(request.description.layers), steps.profile
        figures = {
            "ms a layer": 1e3 * steps.seconds[0] / layers,
            "of which experts": 1e3 * profile.expert_seconds / layers,
        }
        figures["GB/s of experts, over the whole step"] = profile.expert_bytes / steps.seconds[0] / 1e9
        self._trial.record(f"prefill of {tokens} tokens", figures)

    def _compare(self, phase: str, logits: torch.Tensor) -> None:
        """By the median row, since rounding can tip a router's near tie, and so change a few rows a lot."""
        expected = self._expected.setdefault(phase, logits)
        if expected is logits:
            return
        errors = (logits - expected).norm(dim=1) / expected.norm(dim=1)
        median, largest = float(errors.median()), float(errors.max())
        self._trial.record(f"{phase} logits, distance from the first engine's", {"median": median, "largest": largest})
        if not median < _TOLERANCE:
            self._trial.fail(f"the {phase} logits are {median:.0%} away from the first engine's")
