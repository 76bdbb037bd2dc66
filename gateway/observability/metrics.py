"""Prometheus metrics. Those that vLLM has too bear its names, labels and buckets, so that its dashboards work."""

from collections.abc import Iterable, Iterator, Sequence
from importlib.metadata import version
from typing import Literal, get_args

import numpy as np
import prometheus_client
from numpy.typing import NDArray
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gateway.events import Usage
from gateway.observability.activity import Activity, step_parts
from gateway.observability.stats import ChoiceStats
from ktcore.messages import Profile, Progress

Outcome = Literal["stop", "length", "abort", "error"]

_REQUEST_SECONDS = (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680)
_FIRST_TOKEN_SECONDS = (
    *(0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75),
    *(1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640, 2560),
)
_TOKEN_GAP_SECONDS = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80)
_TOKEN_COUNTS = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))


class Metrics(Collector):
    def __init__(self, model_name: str) -> None:
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        self._labels = {"model_name": model_name, "engine": "0"}
        self._registry = CollectorRegistry()
        self.activity = Activity()
        self._registry.register(_ExpertLoad(self._labels, self.activity.expert_load))
        ProcessCollector(registry=self._registry)
        self._add_version()
        self._add_state()
        self._add_token_counts()
        self._add_key_counts()
        self._add_latencies()
        self._add_engine_work()
        self._add_expert_cache()

    def _add_version(self) -> None:
        labels = self._labels | {"version": version("ktserve")}
        meaning = "Always 1. Its label has the version of ktserve."
        Gauge("ktserve:build_info", meaning, list(labels), registry=self._registry).labels(**labels).set(1)

    def _add_state(self) -> None:
        self._running = self._gauge("vllm:num_requests_running", "Requests in the batch.")
        self.waiting = self._gauge("vllm:num_requests_waiting", "Requests queued for the batch.")
        self._kv_usage = self._gauge("vllm:kv_cache_usage_perc", "Share of the KV pool that requests hold, 0 to 1.")
        self._preemptions = self._counter("vllm:num_preemptions", "Requests that gave up their pages for a while.")
        self._outcomes = self._counters("vllm:request_success", "Choices ended.", "finished_reason", get_args(Outcome))
        self.healthy = self._gauge("ktserve:healthy", "1 while a request for this model would succeed.")
        self.open_generations = self._gauge("ktserve:open_generations", "What counts towards --max-queue.")
        self.rejections = Counter(
            "vllm:admission_rejections", "Requests given a 429.", ["model_name", "reason"], registry=self._registry
        ).labels(self._labels["model_name"], "max_num_queued_reqs")
        self.pauses = self._counter("ktserve:stream_pauses", "Generations paused because their client lagged.")
        self.restarts = self._counters("ktserve:restarts", "Daemons lost and back.", "daemon", ("engine", "scheduler"))

    def _add_token_counts(self) -> None:
        self._prompt_tokens = self._counter("vllm:prompt_tokens", "Prompt tokens read, cached ones included.")
        self.generation_tokens = self._counter("vllm:generation_tokens", "Tokens generated.")
        self._cache_queries = self._counter("vllm:prefix_cache_queries", "Prompt tokens looked up in the cache.")
        self._cache_hits = self._counter("vllm:prefix_cache_hits", "Prompt tokens found in any tier of the cache.")
        self._tier_hits = self._counters(
            "vllm:prompt_tokens_cached_by_source", "Prompt tokens found, by tier.", "source", ("device", "host", "disk")
        )
        self._prompt_size = self._histogram("vllm:request_prompt_tokens", "Length of prompts.", _TOKEN_COUNTS)
        self._reply_size = self._histogram("vllm:request_generation_tokens", "Length of replies.", _TOKEN_COUNTS)

    def _add_key_counts(self) -> None:
        """Families of their own, since one more label would split the series that vLLM's dashboards read."""

        def counter(tokens: str, meaning: str) -> Counter:
            name, labels = f"ktserve:key_{tokens}_tokens", [*self._labels, "key_name"]
            return Counter(name, f"{meaning}, by the name of the API key.", labels, registry=self._registry)

        self._key_counts = (
            counter("prompt", "Prompt tokens, cached ones included"),
            counter("cached", "Prompt tokens found in the cache"),
            counter("generation", "Tokens generated"),
        )

    def _add_latencies(self) -> None:
        def seconds(name: str, meaning: str, buckets: Sequence[float] = _REQUEST_SECONDS) -> Histogram:
            return self._histogram(f"vllm:{name}_seconds", meaning, buckets)

        self._first_token = seconds("time_to_first_token", "From arrival to the first token.", _FIRST_TOKEN_SECONDS)
        self.inter_token_latency = seconds("inter_token_latency", "Between a reply's steps.", _TOKEN_GAP_SECONDS)
        self._per_token = seconds("request_time_per_output_token", "A reply's mean gap.", _TOKEN_GAP_SECONDS)
        self._end_to_end = seconds("e2e_request_latency", "From arrival to the last token.")
        self._queue_time = seconds("request_queue_time", "In the scheduler's queue, until the first step.")
        self._prefill_time = seconds("request_prefill_time", "From the first step to the first token.")
        self._decode_time = seconds("request_decode_time", "From the first token to the last.")
        self._inference_time = seconds("request_inference_time", "From the first step to the last token.")

    def _add_engine_work(self) -> None:
        parts = ("attention", "experts", "hand_off", "other")
        self._steps = self._counter("ktserve:steps", "Steps that the engine ran.")
        self._step_seconds = self._counters("ktserve:step_seconds", "Time spent in steps.", "part", parts)
        self._expert_bytes = self._counter("ktserve:expert_read_bytes", "Bytes of routed experts' weights read.")
        self._drafted = self._counter("vllm:spec_decode_num_draft_tokens", "Tokens drafted.")
        self._accepted = self._counter("vllm:spec_decode_num_accepted_tokens", "Drafted tokens that were right.")

    def _add_expert_cache(self) -> None:
        self._expert_lookups = self._counter("ktserve:expert_cache_lookups", "Tokens' choices of a routed expert.")
        self._expert_hits = self._counter("ktserve:expert_cache_hits", "Choices of an expert that a card held.")
        self._expert_copies = self._counter("ktserve:expert_cache_copied_bytes", "Bytes copied to refill the cache.")

    def record_load(self, progress: Progress) -> None:
        self.activity.record_load(progress)
        self._running.set(progress.num_running)
        self._kv_usage.set(progress.kv_usage)
        if progress.num_preemptions:
            self._preemptions.inc(progress.num_preemptions)

    def record_start(self, choice: ChoiceStats) -> None:
        start = choice.start
        assert start is not None
        self._prompt_tokens.inc(len(choice.submit.prompt))
        self._cache_queries.inc(len(choice.submit.prompt))
        self._cache_hits.inc(choice.num_cached_tokens)
        self._tier_hits["device"].inc(max(0, choice.num_cached_tokens - start.num_host_tokens - start.num_disk_tokens))
        self._tier_hits["host"].inc(start.num_host_tokens)
        self._tier_hits["disk"].inc(start.num_disk_tokens)
        self._queue_time.observe(start.queue_seconds)
        self._prefill_time.observe(max(0.0, choice.first_token_at - choice.admitted_at))
        self._first_token.observe(choice.first_token_at - choice.arrived_at)

    def record_end(self, choice: ChoiceStats, outcome: Outcome) -> None:
        self._outcomes[outcome].inc()
        if outcome in ("abort", "error"):
            return
        self.activity.record_reply(choice)
        decode_seconds = choice.last_token_at - choice.first_token_at
        self._prompt_size.observe(len(choice.submit.prompt))
        self._reply_size.observe(len(choice.output))
        self._end_to_end.observe(choice.last_token_at - choice.arrived_at)
        self._inference_time.observe(max(0.0, choice.last_token_at - choice.admitted_at))
        self._decode_time.observe(decode_seconds)
        if len(choice.output) > 1:
            self._per_token.observe(decode_seconds / (len(choice.output) - 1))

    def record_usage(self, key_name: str, usage: Usage) -> None:
        counts = (usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens)
        for family, count in zip(self._key_counts, counts, strict=True):
            family.labels(*self._labels.values(), key_name).inc(count)

    def expect_keys(self, names: Iterable[str]) -> None:
        """Starts their series at zero, or Prometheus would miss each name's first request."""
        for name in names:
            self.record_usage(name, Usage(0, 0, 0))

    def record_profile(self, profile: Profile) -> None:
        self.activity.record_profile(profile)
        for part, seconds in step_parts(profile).items():
            self._step_seconds[part].inc(seconds)
        self._steps.inc(profile.num_steps)
        self._expert_bytes.inc(profile.expert_bytes)
        self._expert_lookups.inc(profile.expert_cache_lookups)
        self._expert_hits.inc(profile.expert_cache_hits)
        self._expert_copies.inc(profile.expert_cache_copied_bytes)
        self._drafted.inc(profile.num_drafted)
        self._accepted.inc(profile.num_accepted)

    def token_totals(self) -> dict[str, float]:
        counters = {"prompt": self._prompt_tokens, "cached": self._cache_hits, "generated": self.generation_tokens}
        return {name: next(iter(counter.collect())).samples[0].value for name, counter in counters.items()}

    def exposition(self) -> bytes:
        return joint_exposition([self])

    def collect(self) -> Iterable[Metric]:
        return self._registry.collect()

    def _gauge(self, name: str, meaning: str) -> Gauge:
        return Gauge(name, meaning, self._labels, registry=self._registry).labels(**self._labels)

    def _counter(self, name: str, meaning: str) -> Counter:
        return Counter(name, meaning, self._labels, registry=self._registry).labels(**self._labels)

    def _counters(self, name: str, meaning: str, label: str, values: Sequence[str]) -> dict[str, Counter]:
        """Every series exists from the start, or Prometheus would miss its first increase."""
        family = Counter(name, meaning, [*self._labels, label], registry=self._registry)
        return {value: family.labels(*self._labels.values(), value) for value in values}

    def _histogram(self, name: str, meaning: str, buckets: Sequence[float]) -> Histogram:
        return Histogram(name, meaning, self._labels, registry=self._registry, buckets=buckets).labels(**self._labels)


def joint_exposition(models: Sequence[Collector]) -> bytes:
    return prometheus_client.generate_latest(_Joined(models))


class _Joined(Collector):
    """The text format allows each family once. One that no model labels, such as the process's, is the first's."""

    def __init__(self, models: Sequence[Collector]) -> None:
        self._models = models

    def collect(self) -> Iterable[Metric]:
        families = {family.name: family for family in self._models[0].collect()}
        for metrics in self._models[1:]:
            for family in metrics.collect():
                labelled = [sample for sample in family.samples if "model_name" in sample.labels]
                families.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                families[family.name].samples += labelled
        return families.values()


class _ExpertLoad(Collector):
    """Two figures for each layer. A series for each expert would make some 15,000 of them for DeepSeek-V3."""

    def __init__(self, labels: dict[str, str], recent: dict[int, NDArray[np.float64]]) -> None:
        self._labels = labels
        self._recent = recent

    def collect(self) -> Iterator[GaugeMetricFamily]:
        names = [*self._labels, "layer"]
        imbalance = GaugeMetricFamily(
            "ktserve:expert_load_imbalance", "The busiest expert's recent tokens over the mean.", labels=names
        )
        hot_share = GaugeMetricFamily(
            "ktserve:expert_load_hot_share",
            "Share of recent work that the busiest eighth of experts did.",
            labels=names,
        )
        for layer, load in self._recent.items():
            values = [*self._labels.values(), str(layer)]
            imbalance.add_metric(values, float(load.max() / load.mean()))
            hot_share.add_metric(values, float(np.sort(load)[-max(1, len(load) // 8) :].sum() / load.sum()))
        yield imbalance
        yield hot_share
