"""Says where a loaded model has ended up, for the live view."""

from collections import Counter, defaultdict
from typing import TYPE_CHECKING, Any, cast

from engine.backends.interface import Backend, page_size_for
from engine.model import Model
from engine.placement.devices import CPU, Placement, place
from engine.placement.modules import owner_of
from ktcore.messages import Layout, TierFill
from ktcore.settings import Settings

if TYPE_CHECKING:  # it imports torch
    from engine.backends.cuda.backend import CudaBackend


def describe_layout(settings: Settings, model: Model, backend: Backend[Any], tiers: list[TierFill]) -> Layout:
    stepper = cast("CudaBackend", backend).stepper if settings.backend == "cuda" else None
    placement = stepper.placement if stepper else place(model, [])
    weights = _weights_by_device(model, placement)
    for index, layer in stepper.experts.layers.items() if stepper else ():
        if layer.held and placement.experts(index) == CPU:
            share = sum(tensor.nbytes for tensor in layer.weights) * len(layer.held) // layer.count
            weights[layer.card.name]["copies of busy experts"] += share
    return Layout(
        backend=settings.backend or "",
        threads=settings.cpu_infer or 0,
        expert_workers=settings.expert_workers,
        mmap=settings.mmap or "none",
        pool_tokens=backend.capacity.pages * page_size_for(backend.pools),
        weights={device: dict(roles) for device, roles in weights.items()},
        tiers=tiers,
    )


def _weights_by_device(model: Model, placement: Placement) -> dict[str, Counter[str]]:
    weights: dict[str, Counter[str]] = defaultdict(Counter)
    counted = set()
    for name, tensor in model.tensors.items():
        device = placement.tensors[name]
        if (tensor, device) not in counted:  # tied embeddings
            counted.add((tensor, device))
            weights[device][owner_of(model, name).role] += tensor.nbytes
    return weights
