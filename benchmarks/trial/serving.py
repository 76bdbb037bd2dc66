"""Starts real expert workers and an engine as `ktserve run` does, and steps one request through them."""

import contextlib
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.peer import chunk_of
from benchmarks.trial.context import Trial
from engine.backends.cuda.backend import CudaBackend
from engine.placement.capacity import page_size_for
from engine.placement.preflight import preflight
from engine.startup.loading import LoadedModel, loading
from ktcore.description import ModelDescription
from ktcore.files.locate import locate_model
from ktcore.messages import Profile
from ktcore.settings import Settings


@contextlib.contextmanager
def workers_for(trial: Trial, model: Path, **flags: Any) -> Iterator[Settings]:
    """Yields the settings with which any number of engines may use the workers, one after another."""
    trial.card.activate()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        asked = Settings(model=str(model), backend="cuda", runtime_dir=folder, cache_dir=folder, **flags)
        settings = preflight(asked, locate_model(asked))
        is_over = threading.Event()
        for index in range(settings.expert_workers):
            variables = {**os.environ, **settings.to_variables(), "KT_WORKER_INDEX": str(index)}
            command = [sys.executable, "-m", "engine.experts.daemon"]
            worker = stack.enter_context(subprocess.Popen(command, env=variables))
            stack.callback(worker.kill)
            threading.Thread(target=_watch, args=(trial, worker, is_over), daemon=True).start()
        stack.callback(is_over.set)
        yield settings


def _watch(trial: Trial, worker: "subprocess.Popen[bytes]", is_over: threading.Event) -> None:
    """An engine would wait for a dead worker to come back, until the stage's time is up."""
    status = worker.wait()
    if not is_over.is_set():
        trial.fail(f"an expert worker exited with status {status}")
        os._exit(1)


@contextlib.contextmanager
def engine_for(trial: Trial, settings: Settings, **flags: Any) -> Iterator["Request"]:
    settings, allowed, started = settings.model_copy(update=flags), os.sched_getaffinity(0), time.perf_counter()
    try:
        with loading(settings, locate_model(settings)) as loaded:
            trial.record("seconds to start", time.perf_counter() - started)
            request = Request(loaded)
            trial.record("mechanisms", request.mechanisms())
            try:
                yield request
            finally:
                del request.loaded  # the next engine needs its VRAM
    finally:
        os.sched_setaffinity(0, allowed)  # an engine pins its thread, and the next plan would see only that core


class Steps(NamedTuple):
    seconds: list[float]  # of each
    logits: torch.Tensor  # on the host, for the last rows of each
    profile: Profile


class Request:
    """One sequence, whose tokens are given and not sampled, so that two engines can be compared on it."""

    def __init__(self, loaded: LoadedModel) -> None:
        self.loaded = loaded
        self.tokens: list[int] = []

    @property
    def backend(self) -> CudaBackend:
        assert isinstance(self.loaded.backend, CudaBackend)
        return self.loaded.backend

    @property
    def description(self) -> ModelDescription:
        return self.loaded.model.description

    def mechanisms(self) -> dict[str, object]:
        """What start-up settled on. Its warnings say why, where that is not its first choice."""
        backend, experts = self.backend, self.backend.runner.experts
        return {
            "hand-off": experts.hand_off and ("signals" if experts.hand_off.uses_signals else "host functions"),
            "graphs": [graph.rows for graph in backend.graphs],
            "streams from tokens": experts.stream_from if experts.streamer else None,
            "experts held": sum(len(layer.held) for layer in experts.layers.values()),
        }

    def run(self, steps: Sequence[Sequence[int]], outputs: int = 1) -> Steps:
        backend, seconds, logits = self.backend, [], []
        backend.take_profile()
        for tokens in steps:
            start, count = len(self.tokens), len(tokens)
            self.tokens += tokens
            chunk = chunk_of(backend, self.tokens, start, count, slots=(0, 0))
            started = time.perf_counter()
            backend.reserve_pages(-(-len(self.tokens) // page_size_for(backend.pools)))
            logits += [row.logits.to("cpu", copy=True) for row in backend.run([chunk], range(count - outputs, count))]
            seconds.append(time.perf_counter() - started)
        stacked = torch.stack(logits).float()
        if not stacked.isfinite().all():
            raise RuntimeError("the logits are not finite")
        return Steps(seconds, stacked, backend.take_profile())
