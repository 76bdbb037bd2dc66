"""GET /status: all that the live view shows."""

import time
from dataclasses import asdict

import numpy as np
from fastapi import APIRouter, Request, Response

from gateway.generation.model_table import EncoderEntry, ModelEntry, ModelTable
from gateway.json_encoding import Json, to_json
from gateway.link.scheduler_client import SchedulerClient
from gateway.observability.activity import Activity
from gateway.observability.metrics import Metrics
from ktcore.messages import PlacementReport


def status_routes(models: ModelTable) -> APIRouter:
    router = APIRouter()

    @router.get("/status", include_in_schema=False)
    async def status(request: Request) -> Response:
        entry = models.find_any(request.query_params.get("model"))
        answer = _readiness(entry)
        if isinstance(entry, ModelEntry):  # a server may have only embedders and rerankers
            metrics, names = entry.metrics, [each.name for each in models]
            answer |= {"model": entry.name, "models": names, "reads_images": entry.reads_images}
            answer |= _state(entry.scheduler, metrics.activity) | _work(metrics)
            if "experts" in request.query_params:  # many times the size of the rest
                answer["experts"] = _expert_use(metrics.activity)
        return Response(to_json(answer), media_type="application/json", headers={"Cache-Control": "no-store"})

    return router


def _readiness(entry: ModelEntry | EncoderEntry) -> Json:
    """Of the same daemons as /health asks about."""
    outage, reports = None, []
    if isinstance(entry, ModelEntry):
        outage, reports = entry.scheduler.outage, [report for _, report in sorted(entry.scheduler.loading.items())]
    if entry.encoder and (isinstance(entry, EncoderEntry) or entry.reads_images):
        outage = outage or entry.encoder.outage_of(entry.name)
        reports += [entry.encoder.loading] if entry.encoder.loading else []
    return {"outage": outage, "loading": [asdict(report) for report in reports]}


def _state(scheduler: SchedulerClient, activity: Activity) -> Json:
    layout = scheduler.serving.layout if scheduler.serving else None
    return {
        "context_length": scheduler.serving.context_length if scheduler.serving else None,
        "layout": asdict(layout) if layout else None,
        "running": activity.num_running,
        "waiting": scheduler.num_waiting,
        "kv_usage": activity.kv_usage,
        "tiers": _tiers(activity, layout) if layout else [],
    }


def _tiers(activity: Activity, layout: PlacementReport) -> list[Json]:
    """How full they are comes with the engine's profiles, so it is not known before the first step."""
    return [asdict(tier) for tier in activity.tiers] or [asdict(tier) | {"used_bytes": None} for tier in layout.tiers]


def _work(metrics: Metrics) -> Json:
    activity = metrics.activity
    return {
        "clock": time.monotonic(),
        "totals": metrics.token_totals(),
        "last_reply": asdict(activity.last_reply) if activity.last_reply else None,
        "step_seconds": activity.mean_step(),
        "expert_bytes_per_second": activity.expert_bytes_per_second(),
        "expert_cache_hit_rate": activity.expert_cache_hit_rate(),
    }


def _expert_use(activity: Activity) -> list[Json]:
    """In percent of an even share."""
    return [
        {"layer": layer, "use": np.rint(100 * load / load.mean()).astype(int).tolist()}
        for layer, load in sorted(activity.expert_load.items())
    ]
