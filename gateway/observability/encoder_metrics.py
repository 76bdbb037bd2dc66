"""Prometheus metrics of kt-encoder's work. A server that has no encoder has none of them."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.core import Metric

from ktcore.encoder_messages import EncoderKind

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160)
_TASKS = {"tower": ("describe", "encode"), "embedder": ("embed",), "reranker": ("rerank",)}
_OUTCOMES = ("done", "cached", "refused", "abort", "error")


class EncoderMetrics:
    def __init__(self, models: Mapping[str, EncoderKind], is_healthy: Callable[[], bool]) -> None:
        registry = self._registry = CollectorRegistry()
        counter, gauge = partial(Counter, registry=registry), partial(Gauge, registry=registry)
        model, task = ["model_name"], ["model_name", "task"]
        healthy = gauge("ktserve:encoder_healthy", "1 while kt-encoder serves this model.", model)
        self._restarts = counter("ktserve:encoder_restarts", "Times that kt-encoder was lost and came back.", model)
        self._calls = counter("ktserve:encoder_calls", "Calls ended.", [*task, "outcome"])
        self._rows = counter("ktserve:encoder_tokens", "Tokens of the images and texts that were encoded.", model)
        self._seconds = Histogram(
            "ktserve:encoder_call_seconds", "From a call to its answer.", task, registry=registry, buckets=_SECONDS
        )
        self.open_calls = gauge("ktserve:encoder_open_calls", "Calls that wait or run.", model)
        meaning = "Prompt tokens, cached ones included, by the name of the API key."  # as for a chat model
        self._key_tokens = counter("ktserve:key_prompt_tokens", meaning, ["model_name", "engine", "key_name"])
        self._names = list(models)
        self._text_encoders = [name for name, kind in models.items() if kind != "tower"]
        for name, kind in models.items():  # every series exists from the start, or Prometheus misses its first increase
            healthy.labels(name).set_function(is_healthy)
            for family in (self._restarts, self._rows, self.open_calls):
                family.labels(name)
            for each in _TASKS[kind]:
                self._seconds.labels(name, each)
                for outcome in _OUTCOMES:
                    self._calls.labels(name, each, outcome)

    def record_restart(self) -> None:
        for name in self._names:
            self._restarts.labels(name).inc()

    def record_call(self, model: str, task: str, outcome: str, seconds: float = 0.0, num_tokens: int = 0) -> None:
        self._calls.labels(model, task, outcome).inc()
        if outcome == "done":
            self._seconds.labels(model, task).observe(seconds)
            self._rows.labels(model).inc(num_tokens)

    def record_usage(self, model: str, key_name: str, num_tokens: int) -> None:
        self._key_tokens.labels(model, "0", key_name).inc(num_tokens)

    def expect_keys(self, names: Iterable[str]) -> None:
        for key_name, model in itertools.product(names, self._text_encoders):
            self.record_usage(model, key_name, 0)

    def collect(self) -> Iterable[Metric]:
        return self._registry.collect()
