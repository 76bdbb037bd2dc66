"""Finds the shapes at which a model uses each operation, by running its decoder on widths instead of rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from engine.backends.cuda.attention import Heads
from engine.backends.cuda.attention.mla import MlaShape
from engine.backends.cuda.self_check.shapes import (
    Compression,
    Convolution,
    Division,
    FusedShape,
    Gate,
    Linear,
    Merge,
    Mlp,
    Norm,
    RopeAndCache,
    Rotation,
    Routing,
    Selection,
    SparseAttention,
    SparseShape,
    Spread,
    Stack,
    StreamWeights,
)
from engine.model import Model
from engine.model.decoder import Decoder
from engine.model.lookups import Lookup
from engine.model.operations import DeltaWeights, Function, LatentWeights, Operations, Projection, RopeInput, Source
from engine.weights.gated import GatedWeights
from engine.weights.tensor import Tensor
from ktcore.description import (
    Compressor,
    GatedDeltaNet,
    HyperConnections,
    Indexer,
    KvSpec,
    Rope,
    RoutingRule,
    StateSpec,
)


@dataclass
class Shapes:
    """Each field is named for its operation. Lists may repeat themselves."""

    attention: list[Heads] = field(default_factory=list)
    expanded_mla: list[MlaShape] = field(default_factory=list)
    sparse_attention: list[SparseShape] = field(default_factory=list)
    delta_net: list[GatedDeltaNet | Convolution] = field(default_factory=list)
    embed: list[Stack] = field(default_factory=list)
    linear: list[Linear] = field(default_factory=list)
    feed_forward: list[Mlp] = field(default_factory=list)
    experts: list[Mlp] = field(default_factory=list)
    rms_norm: list[Norm] = field(default_factory=list)
    rope: list[Rotation] = field(default_factory=list)
    route: list[Routing] = field(default_factory=list)
    gate: list[Gate] = field(default_factory=list)
    add: list[int] = field(default_factory=list)
    merge_streams: list[Merge] = field(default_factory=list)
    spread: list[Spread] = field(default_factory=list)
    stream_weights: list[StreamWeights] = field(default_factory=list)
    sampling: list[int] = field(default_factory=list)
    fused: list[FusedShape] = field(default_factory=list)

    @classmethod
    def of(cls, model: Model) -> "Shapes":
        return trace(model).shapes


def trace(model: Model) -> "Tracer":
    tracer = Tracer(model)
    decoder = Decoder(model, tracer)
    decoder.logits()
    if model.description.prediction_layer:
        decoder.draft_hidden()
    return tracer


class Tracer(Operations[int]):
    """`Operations` whose rows are only a width. It notes each call's shapes, and which tensors matmuls read."""

    def __init__(self, model: Model) -> None:
        self.shapes = Shapes(sampling=[model.description.vocab_size])
        self.matrices: set[Tensor] = set()  # apart from the routed experts'
        self._description = model.description
        self._groups = tuple(model.description.cache_groups)
        self._indexer: Indexer | None = None  # of the last selection

    def embed(self, table: Tensor, scale: float) -> int:
        self.matrices.add(table)
        self.shapes.embed.append(_stack(table))
        return table.columns

    def look_up(self, lookup: Lookup) -> int:
        return lookup.width

    def rms_norm(self, x: int, weight: Tensor, epsilon: float, head_size: int | None = None) -> int:
        self.shapes.rms_norm.append(Norm(x // (head_size or x), head_size or x, weight.columns, weight.rows))
        return x

    def layer_norm(self, x: int, weight: Tensor, bias: Tensor, epsilon: float) -> int:
        return x

    def linear(self, x: int, *projections: Projection) -> list[int]:
        self.matrices.update(weight for weight, _ in projections)
        shapes = [Linear(_stack(each), x // each.count - each.columns, bias is not None) for each, bias in projections]
        self.shapes.linear.append(shapes[0]._replace(beside=tuple(shapes[1:])))
        return [shape.stack.count * (shape.stack.rows + shape.passed) for shape in shapes]

    def rope(self, x: int, rope: Rope, head_size: int, offset: int) -> int:
        self.shapes.rope += [Rotation(x // head_size, head_size, offset, rope)] if rope.size else []
        return x

    def write_cache(self, layer: int, spec: KvSpec, keys: int, values: int) -> None:
        """It is checked with whatever reads the cache."""

    def rope_and_cache(
        self,
        layer: int,
        spec: KvSpec,
        rope: Rope,
        epsilon: float,
        queries: RopeInput[int],
        keys: RopeInput[int],
        values: int | None = None,
    ) -> int:
        of_queries, of_keys = (Rotation(width // size, size, start, rope) for width, size, start, _ in (queries, keys))
        norm_sizes = queries.norm.columns if queries.norm else 0, keys.norm.columns if keys.norm else 0
        self.shapes.fused.append(RopeAndCache(spec, of_queries, of_keys, norm_sizes))
        return super().rope_and_cache(layer, spec, rope, epsilon, queries, keys, values)

    def attend(
        self, layer: int, spec: KvSpec, queries: int, scale: float, sinks: Tensor | None = None, ends: int | None = None
    ) -> int:
        heads = Heads(spec, queries // spec.key_size, scale, sinks is not None)
        self.shapes.attention += [heads] if ends is None else [heads, replace(heads, looks_ahead=True)]
        return queries // spec.key_size * spec.value_size

    def attend_latent(self, layer: int, spec: KvSpec, queries: int, scale: float, weights: LatentWeights) -> int:
        k_b, v_b = weights
        self.shapes.expanded_mla.append(MlaShape(Heads(spec, k_b.count, scale), k_b.columns, v_b.rows))
        return super().attend_latent(layer, spec, queries, scale, weights)

    def compress(self, layer: int, spec: KvSpec, compressor: Compressor, position_bias: Tensor | None) -> int:
        self.shapes.sparse_attention.append(Compression(self._groups, spec, compressor))
        return compressor.size

    def select(self, layer: int, indexer: Indexer, queries: int, head_weights: int | None) -> int:
        self.shapes.sparse_attention.append(Selection(self._groups, indexer))
        self._indexer = indexer
        return indexer.lists * indexer.list_size

    def attend_sparse(
        self, layer: int, sources: Sequence[Source], queries: int, scale: float, sinks: Tensor | None = None
    ) -> int:
        reads = tuple((spec, None if selection is None else self._indexer) for spec, selection in sources)
        heads = queries // sources[0].spec.key_size
        self.shapes.sparse_attention.append(SparseAttention(self._groups, reads, heads, scale, sinks is not None))
        return heads * sources[0].spec.value_size

    def convolve(self, layer: int, spec: StateSpec, weights: Tensor, x: int) -> int:
        if spec not in self._description.all_layers[layer].mixer.caches:  # a delta net's is checked with its rule
            self.shapes.delta_net.append(Convolution(x, weights.columns))
        return x

    def delta_rule(self, layer: int, net: GatedDeltaNet, weights: DeltaWeights, mixed: int, dt: int, beta: int) -> int:
        self.shapes.delta_net.append(net)
        return net.value_heads * net.value_size

    def gate(self, x: int, gates: int, function: Literal["sigmoid", "silu"]) -> int:
        self.shapes.gate.append(Gate(x, function))
        return x

    def activate(self, x: int, function: Function, inner: float = 1.0, outer: float = 1.0) -> int:
        return x

    def concatenate(self, *parts: int) -> int:
        return sum(parts)

    def merge_streams(self, streams: int, count: int, weights: int | None) -> int:
        self.shapes.merge_streams.append(Merge(count, streams // count, weights is not None))
        return streams // count

    def spread(
        self, x: int, count: int, weights: int | None, streams: int | None = None, mixing: int | None = None
    ) -> int:
        self.shapes.spread.append(Spread(count, x, weights is not None, streams is not None, mixing is not None))
        return count * x

    def stream_weights(self, logits: int, rule: HyperConnections, scales: Tensor, biases: Tensor) -> list[int]:
        self.shapes.stream_weights.append(StreamWeights(rule, logits, scales.size))
        return [rule.streams, rule.streams, rule.streams**2][: scales.size]

    def match_streams(self, keys: int, queries: int, count: int) -> int:
        return count

    def route(
        self,
        logits: int,
        rule: RoutingRule,
        bias: Tensor | None,
        expert_scales: Tensor | None = None,
        hashed: int | None = None,
    ) -> tuple[int, int]:
        self.shapes.route.append(Routing(logits, rule))
        return rule.active, rule.active

    def feed_forward(self, x: int, weights: GatedWeights, routing: tuple[int, int] | None = None) -> int:
        self.matrices.update(weights)
        self.shapes.feed_forward.append(_mlp(weights, 1))
        return x

    def start_experts(self, layer: int, x: int, weights: GatedWeights, routing: tuple[int, int]) -> Callable[[], int]:
        self.shapes.experts.append(_mlp(weights, routing[0]))
        self.shapes.fused += [Division(weights.gate.count, routing[0]), x]
        return lambda: x

    def add(self, x: int, y: int, scale: float) -> int:
        self.shapes.add.append(x)
        self.shapes.fused.append(x)
        return x

    def select_outputs(self, x: int) -> int:
        return x


def _stack(tensor: Tensor) -> Stack:
    return Stack(tensor.format, *tensor.shape)


def _mlp(weights: GatedWeights, choices: int) -> Mlp:
    gate, up, down = map(_stack, weights)
    return Mlp(gate, up, down, choices, weights.biases is not None, weights.clamp, weights.activation)
