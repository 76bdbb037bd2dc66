"""Runs cuBLAS at each shape that it would be given. The path is the same for any number of tokens, so a few will do."""

import torch

from engine.backends.cuda.choice import CardProperties
from engine.backends.cuda.matmul.by_length import suits_experts
from engine.backends.cuda.matmul.interface import Matmul
from engine.backends.cuda.matmul.weights import upload, upload_extras
from engine.backends.cuda.self_check import checks
from engine.backends.cuda.self_check.comparison import compare, random_rows
from engine.backends.cuda.self_check.shapes import Linear, Mlp
from engine.backends.cuda.self_check.tracing import Shapes

_TOKENS = 131
_EXPERTS = 3


def cublas_shapes(shapes: Shapes, card: CardProperties) -> list[Linear | Mlp]:
    experts = [mlp for mlp in shapes.experts if mlp.gate.count > 1 and suits_experts(card.capability)]
    return [*shapes.linear, *shapes.feed_forward, *experts]


def check_cublas(cublas: Matmul | None, shape: Linear | Mlp, device: torch.device) -> None:
    """None stands for the kernels that serve shorter steps, which have had their own check."""
    if cublas is None:
        return
    if isinstance(shape, Linear):
        checks.linear(cublas, shape, device, [_TOKENS])
    elif shape.gate.count == 1:
        checks.feed_forward(cublas, shape, device, [_TOKENS])
    else:
        _check_experts(cublas, shape, device)


def _check_experts(cublas: Matmul, mlp: Mlp, device: torch.device) -> None:
    reference, weights = checks.random_mlp(mlp._replace(choices=1), _EXPERTS)
    gate, up, down = (upload(tensor, device) for tensor in weights)
    x, shares = random_rows(_TOKENS, gate.columns), random_rows(_TOKENS, 1, 1).sigmoid()
    ids = torch.arange(_TOKENS)[:, None] % gate.count
    routing, extras = (ids.int().to(device), shares.to(device)), upload_extras(weights, device, range(gate.count))
    actual = cublas.experts(x.to(device), gate, up, down, *routing, extras, ids.flatten().bincount().tolist())
    compare(actual, reference.feed_forward(x, weights, (ids, shares)))
