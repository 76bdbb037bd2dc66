"""Starts the backend that the settings name."""

from typing import Any

from engine.backends.interface import Backend
from engine.experts.client import ExpertWorkers
from engine.model import Model
from engine.placement.capacity import Capacity
from engine.placement.routing_counts import RoutingCounts
from ktcore.settings import Settings


def load_backend(
    settings: Settings,
    model: Model,
    capacity: Capacity,
    workers: ExpertWorkers | None,
    counts: RoutingCounts | None = None,
) -> Backend[Any]:
    # Imported on demand: torch takes seconds to load, and the cpu backend does without it.
    if settings.backend == "reference":
        from engine.backends.reference.backend import ReferenceBackend

        return ReferenceBackend(model, capacity, settings.cpu_infer or 1, settings.kv_dtype)

    if settings.backend == "cuda":
        from engine.backends.cuda import driver
        from engine.backends.cuda.startup import start_backend

        counts = counts or RoutingCounts(model.description)
        return start_backend(driver.find_cards(), model, capacity, settings, workers, counts)

    from engine.backends.cpu.backend import CpuBackend

    return CpuBackend(model, capacity, settings, workers)
