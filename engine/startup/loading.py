"""Loads the model and proves it with one step, so that whatever is wrong shows before a user's first request."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine.backends.interface import Backend, Chunk
from engine.experts.client import ExpertWorkers
from engine.model import Model
from engine.placement.capacity import Capacity, page_size_for
from engine.placement.memory_claims import MemoryClaim
from engine.placement.mtp_agreement import MtpAgreement
from engine.placement.plan import roomy_pool_tokens
from engine.placement.preflight import open_for_daemon, resolve_settings
from engine.placement.routing_counts import RoutingCounts
from engine.startup.backend import load_backend
from ktcore import notify
from ktcore.errors import UserError
from ktcore.files.identity import model_id
from ktcore.files.locate import ModelFiles
from ktcore.messages import Profile
from ktcore.settings import Settings

_FEWEST_OUTPUTS = 32  # so that scoring a prompt reads the output matrix once per many tokens


@dataclass(frozen=True)
class LoadedModel:
    """Everything that a running engine holds. It is valid within `loading`."""

    settings: Settings  # resolved
    model: Model
    backend: Backend[Any]
    workers: ExpertWorkers | None
    routing_counts: RoutingCounts

    def record(self, profile: Profile) -> None:
        self.routing_counts.add(profile.expert_load)


@contextlib.contextmanager
def loading(settings: Settings, files: ModelFiles) -> Iterator[LoadedModel]:
    notify.status("opening the model")
    with contextlib.ExitStack() as cleanup:
        model = open_for_daemon(settings, files, cleanup.enter_context(MtpAgreement(settings, settings.engine_socket)))
        settings = resolve_settings(settings, model)
        capacity = _capacity(settings, model)
        counts = RoutingCounts(model.description, _routing_counts_path(settings, model, files))
        cleanup.callback(counts.save)
        workers = ExpertWorkers(settings, model, capacity.tokens) if settings.expert_workers else None
        if workers:
            cleanup.callback(workers.close)
        backend = load_backend(settings, model, capacity, workers, counts)
        if workers:
            cleanup.callback(MemoryClaim(settings.engine_socket).close)
            workers.connect()
        notify.status("running a first step")
        _warm_up(backend)
        yield LoadedModel(settings, model, backend, workers, counts)


def _routing_counts_path(settings: Settings, model: Model, files: ModelFiles) -> Path | None:
    """On cuda the counts decide which experts the card holds, so there they are saved even without the flag."""
    if settings.routing_counts is None and settings.backend == "cuda" and model.description.expert_layers:
        return settings.cache_dir / "routing" / f"{model_id(files)}.json"
    return settings.routing_counts


def _capacity(settings: Settings, model: Model) -> Capacity:
    """On cuda with no --cache-lens, the pages are only a target: the pool gets the VRAM that a full step leaves."""
    assert settings.chunk_size and settings.max_batch_size  # resolved
    outputs = min(settings.chunk_size, max(settings.max_batch_size, _FEWEST_OUTPUTS))
    pool_tokens = settings.cache_lens or roomy_pool_tokens(model.description)
    pages = math.ceil(pool_tokens / page_size_for(model.description.cache_groups))
    return Capacity(pages, settings.chunk_size, outputs, settings.max_batch_size)


def _warm_up(backend: Backend[Any]) -> None:
    if not backend.sampler.is_finite(next(backend.run([Chunk([0], 0, [[0]] * len(backend.pools))], [0]))):
        raise UserError("the model's first step gave NaN or infinite logits; its weights may be damaged")
    if backend.predictor:
        backend.predictor.predict([0], [0])
