"""For each matmul and row operation: runs a kernel at one shape, and raises unless it agrees with the reference."""

from collections.abc import Sequence

import torch

from engine.backends.cuda.matmul.interface import Matmul
from engine.backends.cuda.matmul.tiling import WARM_UP_TOKENS
from engine.backends.cuda.matmul.weights import upload, upload_extras
from engine.backends.cuda.rowwise.interface import Rowwise, rope_vector
from engine.backends.cuda.self_check.comparison import compare, random_rows
from engine.backends.cuda.self_check.random_weights import RandomWeights, RandomWeightsReference
from engine.backends.cuda.self_check.shapes import (
    Gate,
    Linear,
    Merge,
    Mlp,
    Norm,
    Rotation,
    Routing,
    Spread,
    Stack,
    StreamWeights,
)
from engine.backends.interface import Chunk
from engine.backends.reference import streams
from engine.backends.reference.operations import ReferenceOperations
from engine.model.image_lookups import MropePositionsLookup
from engine.model.operations import Projection
from engine.weights.gated import GatedBiases, GatedWeights
from engine.weights.tensor import from_array
from ktcore.description import Rope
from ktcore.messages import ImageSpan

_ROWS = 3
_MOST_EXPERTS = 12  # all of a large layer's would not fit a small card
_EPSILON = 1e-6
_POSITION = 4000
_IMAGE = ImageSpan(1000, 4500, b"", 0, (50, 90))  # around that position, so that M-RoPE's three all differ there
_BIAS_SIZE = 4


def _token_counts(device: torch.device, *, is_routed: bool = False) -> list[int]:
    """One for each variant of a matmul, and none that fills its tiles. The interpreter is too slow for them all."""
    one, two, few, many_dense, many_routed = WARM_UP_TOKENS
    if device.type != "cuda":
        return [one, few]
    return [one, two + 1, few, (many_routed if is_routed else many_dense) + 3]


def embed(matmul: Matmul, stack: Stack, device: torch.device) -> None:
    table, tokens = RandomWeights(stack), torch.tensor([stack.rows - 1, 0, stack.rows // 2], dtype=torch.int32)
    actual = matmul.embed(upload(table.tensor, device), tokens.to(device))
    compare(actual, table.distinct_rows[table.picks[0, tokens]])


def linear(matmul: Matmul, shape: Linear, device: torch.device, token_counts: Sequence[int] = ()) -> None:
    shapes, stack = (shape, *shape.beside), shape.stack
    parts = [RandomWeights(each.stack, seed) for seed, each in enumerate(shapes)]
    reference, theirs, ours = RandomWeightsReference(parts), [], []
    for seed, (each, part) in enumerate(zip(shapes, parts, strict=True)):
        bias = random_rows(each.stack.count, each.stack.rows, seed) if each.has_bias else None
        theirs.append(Projection(part.tensor, None if bias is None else from_array(bias.numpy())))
        ours.append((upload(part.tensor, device), None if bias is None else bias.flatten().to(device)))
    for tokens in token_counts or _token_counts(device):
        x = random_rows(tokens, stack.count * (stack.columns + shape.passed), tokens)
        expected = reference.linear(x, *theirs)
        for pair in zip(matmul.linears(x.to(device), ours), expected, strict=True):
            compare(*pair)
        if stack.count > 1:  # MLA's stacks write attention's float16 queries, and read its float16 results
            compare(matmul.linear(x.to(device), *ours[0], torch.float16), expected[0])
            compare(matmul.linear(x.half().to(device), *ours[0]), expected[0])
    if stack.count > 1:
        whole = matmul.dequantise(ours[0][0], torch.float16)
        compare(whole.flatten(0, 1), parts[0].distinct_rows[parts[0].picks.flatten()])


def feed_forward(matmul: Matmul, mlp: Mlp, device: torch.device, token_counts: Sequence[int] = ()) -> None:
    reference, weights = random_mlp(mlp)
    gate, up, down = (upload(tensor, device) for tensor in weights)
    extras = upload_extras(weights, device, [0])
    for tokens in token_counts or _token_counts(device):
        x = random_rows(tokens, gate.columns, tokens)
        compare(matmul.feed_forward(x.to(device), gate, up, down, extras), reference.feed_forward(x, weights))


def experts(matmul: Matmul, mlp: Mlp, device: torch.device) -> None:
    reference, weights = random_mlp(mlp)
    # The experts lie in reverse order, and one in four is absent, as in a cache.
    gate, up, down = (upload(tensor, device, range(tensor.count)[::-1]) for tensor in weights)
    is_held = torch.arange(gate.count) % 4 != 3
    for matrices in (gate, up, down):
        matrices.places.copy_(matrices.places.cpu().flip(0).where(is_held, -1))
    extras = upload_extras(weights, device, range(gate.count))
    for tokens in _token_counts(device, is_routed=True):
        x = random_rows(tokens, gate.columns, tokens)
        scores = random_rows(tokens, gate.count, tokens + 1).sigmoid()
        scores[0, 0] = 1  # so that even one token has a held expert
        topk_weights, ids = scores.topk(mlp.choices)
        is_here = (torch.arange(ids.numel()) % 4 != 3).view_as(ids)
        routing = ids.where(is_here, -1).int().to(device), topk_weights.to(device)
        expected = reference.feed_forward(x, weights, (ids, topk_weights * (is_here & is_held[ids])))
        compare(matmul.experts(x.to(device), gate, up, down, *routing, extras), expected)


def random_mlp(mlp: Mlp, most_experts: int = _MOST_EXPERTS) -> tuple[ReferenceOperations, GatedWeights]:
    count = min(mlp.gate.count, max(most_experts, mlp.choices))
    parts = [RandomWeights(stack._replace(count=count), seed) for seed, stack in enumerate(mlp[:3])]
    gate, up, down = (part.tensor for part in parts)
    biases = None
    if mlp.has_biases:  # large, so that some values reach the clamp's limit
        rows = (_BIAS_SIZE * random_rows(count, part.rows, seed) for seed, part in enumerate((gate, up, down)))
        biases = GatedBiases(*(from_array(bias.numpy()) for bias in rows))
    return RandomWeightsReference(parts), GatedWeights(gate, up, down, biases, mlp.clamp, mlp.activation)


def rms_norm(rowwise: Rowwise, norm: Norm, device: torch.device) -> None:
    x, weight = 3 * random_rows(_ROWS, norm.heads * norm.head_size), random_rows(norm.weight_rows, norm.size, 1)
    expected = ReferenceOperations().rms_norm(x, from_array(weight.numpy()), _EPSILON, norm.head_size)
    compare(rowwise.rms_norm(x.to(device), weight.to(device), _EPSILON, norm.head_size), expected)


def rope_inputs(rope: Rope, rows: int, device: torch.device) -> tuple[ReferenceOperations, torch.Tensor, torch.Tensor]:
    """The reference in a step of this many rows, and the positions and frequencies that a kernel takes for them."""
    reference, positions = ReferenceOperations(), torch.arange(_POSITION, _POSITION + rows, dtype=torch.int32)
    reference.begin_step([Chunk([0] * rows, _POSITION, [], images=[_IMAGE])], [])
    if rope.axes:
        positions = reference.look_up(MropePositionsLookup(rope.lag))
    return reference, positions.to(device), torch.tensor(rope_vector(rope), device=device)


def rope(rowwise: Rowwise, rotation: Rotation, device: torch.device) -> None:
    x = random_rows(_ROWS, rotation.heads * rotation.head_size)
    reference, positions, frequencies = rope_inputs(rotation.rope, _ROWS, device)
    where = rotation.rope, rotation.head_size, rotation.offset
    compare(rowwise.rope(x.to(device), positions, frequencies, *where), reference.rope(x, *where))


def route(rowwise: Rowwise, routing: Routing, device: torch.device) -> None:
    def by_expert(ids: torch.Tensor, topk_weights: torch.Tensor) -> torch.Tensor:
        """The order of a token's experts does not matter."""
        return torch.zeros_like(logits).scatter_add(1, ids.cpu().long(), topk_weights.cpu())

    logits, bias = random_rows(_ROWS, routing.experts), random_rows(1, routing.experts, 1)[0] / 10
    rule, scales = routing.rule, random_rows(1, routing.experts, 2)[0].exp()
    vectors = bias if rule.has_bias else None, scales if rule.has_expert_scales else None
    hashed = random_rows(_ROWS, routing.experts, 3).topk(rule.active).indices.float() if rule.is_hashed else None
    its_bias, its_scales = (None if vector is None else from_array(vector.numpy()) for vector in vectors)
    expected = ReferenceOperations().route(logits, rule, its_bias, its_scales, hashed)
    actual = rowwise.route(logits.to(device), rule, *(_moved(each, device) for each in (*vectors, hashed)))
    compare(by_expert(*actual), by_expert(*expected))


def gate(rowwise: Rowwise, shape: Gate, device: torch.device) -> None:
    x, gates = random_rows(_ROWS, shape.width), 3 * random_rows(_ROWS, shape.width, 1)
    expected = ReferenceOperations().gate(x, gates, shape.function)
    compare(rowwise.gate(x.to(device), gates.to(device), shape.function), expected)


def add(rowwise: Rowwise, width: int, device: torch.device) -> None:
    x, y = random_rows(_ROWS, width), random_rows(_ROWS, width, 1)
    compare(rowwise.add(x.to(device), y.to(device), 0.5), ReferenceOperations().add(x, y, 0.5))


def merge_streams(rowwise: Rowwise, shape: Merge, device: torch.device) -> None:
    count = shape.streams
    x, weights = random_rows(_ROWS, count * shape.width), random_rows(_ROWS, count, 1) if shape.has_weights else None
    actual = rowwise.merge_streams(x.to(device), count, _moved(weights, device))
    compare(actual, streams.merge_streams(x, count, weights))


def spread(rowwise: Rowwise, shape: Spread, device: torch.device) -> None:
    count, x = shape.streams, random_rows(_ROWS, shape.width)
    widths = count * shape.has_weights, count * shape.width * shape.has_streams, count * count * shape.has_mixing
    others = [random_rows(_ROWS, width, seed) if width else None for seed, width in enumerate(widths, 1)]
    actual = rowwise.spread(x.to(device), count, *(_moved(rows, device) for rows in others))
    compare(actual, streams.spread(x, count, *others))


def stream_weights(rowwise: Rowwise, shape: StreamWeights, device: torch.device) -> None:
    logits = 2 * random_rows(_ROWS, shape.logits)
    scales, biases = random_rows(1, shape.scales, 1)[0].exp(), random_rows(1, shape.logits, 2)[0]
    actual = rowwise.stream_weights(logits.to(device), shape.rule, scales.to(device), biases.to(device))
    compare(torch.cat(actual, 1), torch.cat(streams.stream_weights(logits, shape.rule, scales, biases), 1))


def _moved(values: torch.Tensor | None, device: torch.device) -> torch.Tensor | None:
    return None if values is None else values.to(device)
