"""Runs a fused kernel at one shape, and raises unless it agrees with the reference's separate operations."""

from types import SimpleNamespace

import torch

from engine.backends.cuda.attention import LayerCache
from engine.backends.cuda.fused import Fused, Norm, RopeRows, Sum
from engine.backends.cuda.self_check.checks import rope_inputs
from engine.backends.cuda.self_check.comparison import Disagreement, compare, random_rows
from engine.backends.cuda.self_check.shapes import Division, FusedShape, RopeAndCache, Rotation
from engine.backends.reference.operations import ReferenceOperations
from engine.weights.tensor import from_array

_ROWS = 3
_DIVIDED_ROWS = 19  # more than one tile
_EPSILON = 1e-6
_PAGES, _SLOTS = [1, 0, 1], [5, 2, 0]


def check_fused(fused: Fused | None, shape: FusedShape, device: torch.device) -> None:
    if fused is None:  # the separate operations have their own checks
        return
    match shape:
        case RopeAndCache():
            _check_rope_and_cache(fused, shape, device)
        case Division():
            _check_division(fused, shape, device)
        case width:
            _check_sum(fused, width, device)


def _check_rope_and_cache(fused: Fused, shape: RopeAndCache, device: torch.device) -> None:
    queries, expected_queries = _random_heads(shape.queries, shape.norm_sizes[0], 0, device)
    keys, expected_keys = _random_heads(shape.keys, shape.norm_sizes[1], 2, device)
    values = None if shape.spec.latent else random_rows(_ROWS, keys.values.shape[1], 4).to(device)
    pages, slots = (torch.tensor(each, dtype=torch.int32, device=device) for each in (_PAGES, _SLOTS))
    metadata = SimpleNamespace(device=SimpleNamespace(row_pages=pages, row_slots=slots))
    rope, cache = shape.keys.rope, LayerCache(shape.spec, 2, device)
    _, positions, frequencies = rope_inputs(rope, _ROWS, device)
    compare(
        fused.rope_and_cache(queries, keys, values, rope, frequencies, positions, metadata, cache), expected_queries
    )
    compare(cache.keys[pages, slots].flatten(1), expected_keys)
    if values is not None:
        compare(cache.values[pages, slots].flatten(1), values.cpu())


def _random_heads(shape: Rotation, norm_size: int, seed: int, device: torch.device) -> tuple[RopeRows, torch.Tensor]:
    """With what the reference makes of them."""
    x = expected = 3 * random_rows(_ROWS, shape.heads * shape.head_size, seed)
    reference, norm = rope_inputs(shape.rope, _ROWS, device)[0], None
    if norm_size:
        weight = random_rows(1, norm_size, seed + 1)
        norm = Norm(weight[0].to(device), _EPSILON)
        expected = reference.rms_norm(expected, from_array(weight.numpy()), _EPSILON, shape.head_size)
    if shape.rope.size:
        expected = reference.rope(expected, shape.rope, shape.head_size, shape.offset)
    return RopeRows(x.to(device), shape.head_size, shape.offset, norm), expected


def _check_sum(fused: Fused, width: int, device: torch.device) -> None:
    x, y, z = (random_rows(_ROWS, width, seed) for seed in range(3))
    weight = random_rows(1, width, 3)
    inner = Sum.of(y.to(device), z.to(device))
    compare(fused.add_and_norm(inner)[0], y + z)
    total, normed = fused.add_and_norm(Sum.of(x.to(device)).plus(inner, 0.5), Norm(weight[0].to(device), _EPSILON))
    compare(total, x + 0.5 * (y + z))
    compare(normed, ReferenceOperations().rms_norm(x + 0.5 * (y + z), from_array(weight.numpy()), _EPSILON))


def _check_division(fused: Fused, shape: Division, device: torch.device) -> None:
    ids = random_rows(_DIVIDED_ROWS, shape.experts).topk(shape.choices).indices
    is_real = (torch.arange(_DIVIDED_ROWS) % 5 != 1)[:, None]
    places = torch.where(torch.arange(shape.experts) % 3 == 0, 2**32, -1)
    load = torch.ones(shape.experts, dtype=torch.int64, device=device)
    on_card = fused.divide(ids.int().to(device), is_real.to(device), places.to(device), load)
    if not torch.equal(on_card.cpu().long(), torch.where(is_real & (ids % 3 == 0), ids, -1)):
        raise Disagreement("it gives the card other experts than the card holds")
    if not torch.equal(load.cpu(), 1 + ids[is_real[:, 0]].flatten().bincount(minlength=shape.experts)):
        raise Disagreement("it miscounts the experts' tokens")
