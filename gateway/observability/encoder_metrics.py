"""Prometheus metrics of kt-encoder's work. A server that has no encoder has none of them."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from ktcore.encoder_messages import EncoderKind

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160)
_TASKS = {"tower": ("describe", "encode"), "embedder": ("embed",), "reranker": ("rerank",)}
_ENCODER = "encoder"  # its series stand beside the engine's, so that the same alerts cover both
_OUTCOMES = ("done", "cached", "refused", "abort", "error")


class EncoderMetrics(Collector):
    def __init__(self, models: Mapping[str, EncoderKind], is_healthy: Callable[[str, EncoderKind], bool]) -> None:
        registry = self._registry = CollectorRegistry()
        counter, gauge = partial(Counter, registry=registry), partial(Gauge, registry=registry)
        model, task = ["model_name"], ["model_name", "task"]
        self._healthy = gauge("ktserve:healthy", "1 while a request for this model would succeed.", [*model, "engine"])
        self._restarts = counter("ktserve:restarts", "Daemons lost and back.", [*model, "engine", "daemon"])
        self._calls = counter("ktserve:encoder_calls", "Calls ended.", [*task, "outcome"])
        self._rows = counter("ktserve:encoder_tokens", "Tokens of the images and texts that were encoded.", model)
        self._seconds = Histogram(
            "ktserve:encoder_call_seconds", "From a call to its answer.", task, registry=registry, buckets=_SECONDS
        )
        self.open_calls = gauge("ktserve:encoder_open_calls", "Calls that wait or run.", model)
        meaning = "Prompt tokens, cached ones included, by the name of the API key."  # as for a chat model
        self._key_tokens = counter("ktserve:key_prompt_tokens", meaning, ["model_name", "engine", "key_name"])
        self._is_healthy = is_healthy
        self._kinds: dict[str, EncoderKind] = {}
        for name, kind in models.items():
            self.add_model(name, kind)

    def add_model(self, name: str, kind: EncoderKind) -> None:
        """Every series exists from the start, or Prometheus would miss its first increase."""
        self._kinds[name] = kind
        self._healthy.labels(name, _ENCODER).set_function(partial(self._is_healthy, name, kind))
        self._restarts.labels(name, _ENCODER, _ENCODER)
        for family in (self._rows, self.open_calls):
            family.labels(name)
        for task in _TASKS[kind]:
            self._seconds.labels(name, task)
            for outcome in _OUTCOMES:
                self._calls.labels(name, task, outcome)

    def record_restart(self) -> None:
        for name in self._kinds:
            self._restarts.labels(name, _ENCODER, _ENCODER).inc()

    def record_call(self, model: str, task: str, outcome: str, seconds: float = 0.0, num_tokens: int = 0) -> None:
        self._calls.labels(model, task, outcome).inc()
        if outcome == "done":
            self._seconds.labels(model, task).observe(seconds)
            self._rows.labels(model).inc(num_tokens)

    def record_usage(self, model: str, key_name: str, num_tokens: int) -> None:
        self._key_tokens.labels(model, "0", key_name).inc(num_tokens)

    def expect_keys(self, names: Iterable[str]) -> None:
        text_encoders = [name for name, kind in self._kinds.items() if kind != "tower"]
        for key_name, model in itertools.product(names, text_encoders):
            self.record_usage(model, key_name, 0)

    def collect(self) -> Iterable[Metric]:
        return self._registry.collect()
