"""The decoder's operations, as a native program that is recorded once."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

import cpp_ext
from engine.backends.cpu.buffers import Buffer, BufferPool, allocate
from engine.backends.cpu.split_k import column_slices
from engine.experts.client import ExpertWorkers
from engine.model.image_lookups import MropePositionsLookup
from engine.model.lookups import Lookup
from engine.model.operations import DeltaWeights, Function, LatentWeights, Operations, Projection, Source
from engine.placement.capacity import Capacity, entries_per_page
from engine.weights.expansion import key_expansion, longest_absorbed_chunk
from engine.weights.formats import Floats
from engine.weights.gated import GatedWeights
from engine.weights.native import NativeWeights
from engine.weights.tensor import Tensor
from ktcore.description import (
    CacheSpec,
    Compressor,
    GatedDeltaNet,
    HyperConnections,
    Indexer,
    KvSpec,
    Rope,
    RoutingRule,
    StateSpec,
)

Routing = tuple[Buffer, Buffer]

_SCORINGS = ("softmax", "sigmoid", "sqrt_softplus")  # as the kernels number them
_CODE_BYTES = {"f16": 0, "int8": 1, "int16": 2}


class Recorder(Operations[Buffer]):
    """Operations that append themselves to `program`. It owns all the memory that the program names."""

    def __init__(
        self,
        device: cpp_ext.Device,
        groups: Iterable[CacheSpec],
        capacity: Capacity,
        weights: NativeWeights,
        mmap: str = "none",
        workers: ExpertWorkers | None = None,
        kv_dtype: str = "f16",
        expands_mla: bool = False,
    ) -> None:
        self.caches: dict[CacheSpec, dict[int, cpp_ext.LayerPages]] = {spec: {} for spec in groups}  # by layer
        self.expert_load: dict[int, NDArray[np.int64]] = {}  # by layer; the program counts into these
        self._code_bytes = _CODE_BYTES[kv_dtype]
        self._expands_mla = expands_mla
        self._device = device
        self._capacity = capacity
        self._weights = weights
        self._mmap = mmap
        self._workers = workers
        self._buffers = BufferPool()
        self._slices_of = functools.cache(column_slices)
        self._selected_from: list[Buffer] = []
        self.begin_program()

    def begin_program(self) -> None:
        """Programs never run at once, so they share every buffer that is not being held."""
        self.program = cpp_ext.Program(self._device, self._capacity.tokens, self._capacity.outputs)
        self.lookups: dict[Lookup, Buffer] = {}  # the caller fills these before each run of the program
        self._angles: dict[Rope, Buffer] = {}

    def new_buffer(self, width: int) -> Buffer:
        return self._buffers.take(self.program.capacity, width)

    def embed(self, table: Tensor, scale: float) -> Buffer:
        out = self.new_buffer(table.columns)
        self.program.embed(self._matrices(table), scale, out.array)
        return out

    def look_up(self, lookup: Lookup) -> Buffer:
        if lookup not in self.lookups:  # not from the pool, whose arrays earlier operations may write
            self.lookups[lookup] = Buffer(allocate(self.program.capacity, lookup.width))
        return self.lookups[lookup]

    def rms_norm(self, x: Buffer, weight: Tensor, epsilon: float, head_size: int | None = None) -> Buffer:
        out = self.new_buffer(x.width)
        self.program.rms_norm(x.array, _listed(weight), epsilon, head_size or x.width, out.array)
        return out

    def layer_norm(self, x: Buffer, weight: Tensor, bias: Tensor, epsilon: float) -> Buffer:
        out = self.new_buffer(x.width)
        self.program.layer_norm(x.array, _listed(weight), _listed(bias), epsilon, out.array)
        return out

    def linear(self, x: Buffer, *projections: Projection) -> list[Buffer]:
        outs = [self.new_buffer(x.width + weight.count * (weight.rows - weight.columns)) for weight, _ in projections]
        whole = []
        for (weight, bias), out in zip(projections, outs, strict=True):
            if x.width == weight.columns and (slices := self._slices_of(weight)):
                (partial_sums,) = self.linear(x, Projection(slices))
                self.program.sum_parts(partial_sums.array, _listed(bias), out.array)
            else:
                whole.append((self._matrices(weight), _listed(bias), out.array))
        if whole:
            self.program.linear(x.array, whole)
        return outs

    def rope(self, x: Buffer, rope: Rope, head_size: int, offset: int) -> Buffer:
        if rope not in self._angles:  # computed once per step, for all layers
            self._angles[rope] = angles = self.new_buffer(rope.size)
            if rope.axes:
                positions = self.look_up(MropePositionsLookup(rope.lag))
                self.program.mrope_angles(positions.array, rope.axes, rope.frequencies, rope.magnitude, angles.array)
            else:
                self.program.rope_angles(rope.frequencies, rope.magnitude, angles.array, rope.lag)
        out = self.new_buffer(x.width)
        self.program.rope(x.array, self._angles[rope].array, head_size, offset, rope.interleaved, out.array)
        return out

    def write_cache(self, layer: int, spec: KvSpec, keys: Buffer, values: Buffer) -> None:
        sizes, window = (spec.heads, spec.key_size, spec.value_size), spec.window or 0
        code_bytes = 0 if spec.name else self._code_bytes
        if spec.is_sparse:
            paging = spec.tokens_per_entry, entries_per_page(spec, self.caches)
            shape = cpp_ext.SparseShape(*sizes, spec.latent, window, *paging)
            self.caches[spec][layer] = entries = cpp_ext.SparseCache(*self._pool_of(spec), shape, code_bytes)
            self.program.write_entries(entries, keys.array, values.array)
        else:
            self.caches[spec][layer] = cache = cpp_ext.KvCache(
                *self._pool_of(spec), *sizes, spec.latent, code_bytes, window
            )
            self.program.write_cache(cache, keys.array, values.array)

    def attend(
        self,
        layer: int,
        spec: KvSpec,
        queries: Buffer,
        scale: float,
        sinks: Tensor | None = None,
        ends: Buffer | None = None,
    ) -> Buffer:
        cache, out = self.caches[spec][layer], self.new_buffer(queries.width // spec.key_size * spec.value_size)
        assert isinstance(cache, cpp_ext.KvCache)
        self.program.attend(cache, queries.array, scale, _listed(sinks), out.array, ends=_array(ends))
        return out

    def attend_latent(self, layer: int, spec: KvSpec, queries: Buffer, scale: float, weights: LatentWeights) -> Buffer:
        if not self._expands_mla:
            return super().attend_latent(layer, spec, queries, scale, weights)
        cache, longest = self.caches[spec][layer], longest_absorbed_chunk(*weights)
        assert isinstance(cache, cpp_ext.KvCache)
        (absorbed,) = self.linear(queries, Projection(weights.k_b))
        mixed = self.new_buffer(weights.v_b.count * spec.value_size)
        self.program.attend(cache, absorbed.array, scale, [], mixed.array, longest)
        (out,) = self.linear(mixed, Projection(weights.v_b))
        expansion = self._matrices(key_expansion(*weights)), self._matrices(weights.v_b)
        self.program.attend_expanded(cache, *expansion, longest, queries.array, scale, out.array)
        return out

    def compress(self, layer: int, spec: KvSpec, compressor: Compressor, position_bias: Tensor | None) -> Buffer:
        out = self.new_buffer(compressor.size)
        self.program.compress(self._sparse_cache(layer, spec), compressor.ratio, _listed(position_bias), out.array)
        return out

    def select(self, layer: int, indexer: Indexer, queries: Buffer, head_weights: Buffer | None) -> Buffer:
        keys = self._sparse_cache(layer, indexer.cache)
        rule = cpp_ext.IndexerRule(
            indexer.heads, indexer.top_k, indexer.span, indexer.selects_tail, indexer.local_blocks
        )
        out = self._buffers.take(self.program.capacity, indexer.lists * indexer.list_size, indexer.lists)
        self.program.select(keys, rule, queries.array, _array(head_weights), out.array.view(np.int32))
        return out

    def attend_sparse(
        self, layer: int, sources: Sequence[Source], queries: Buffer, scale: float, sinks: Tensor | None = None
    ) -> Buffer:
        out = self.new_buffer(queries.width // sources[0].spec.key_size * sources[0].spec.value_size)
        native_sources = [(self._sparse_cache(layer, spec), *_selected(selection)) for spec, selection in sources]
        self.program.attend_sparse(native_sources, queries.array, scale, _listed(sinks), out.array)
        return out

    def convolve(self, layer: int, spec: StateSpec, weights: Tensor, x: Buffer) -> Buffer:
        convolution = cpp_ext.Convolution(*self._pool_of(spec), spec.size // x.width + 1, _listed(weights))
        self.caches[spec][layer], out = convolution, self.new_buffer(x.width)
        self.program.convolve(convolution, x.array, out.array)
        return out

    def delta_rule(
        self, layer: int, net: GatedDeltaNet, weights: DeltaWeights, mixed: Buffer, dt: Buffer, beta: Buffer
    ) -> Buffer:
        shape = cpp_ext.DeltaShape(net.key_heads, net.value_heads, net.key_size, net.value_size, net.heads_are_tiled)
        rule = cpp_ext.DeltaRule(
            *self._pool_of(net.recurrent_state),
            shape,
            _listed(weights.decay_rates),
            _listed(weights.dt_bias),
            net.decay_floor,
        )
        self.caches[net.recurrent_state][layer], out = rule, self.new_buffer(net.value_heads * net.value_size)
        self.program.delta_rule(rule, mixed.array, dt.array, beta.array, out.array)
        return out

    def gate(self, x: Buffer, gates: Buffer, function: Literal["sigmoid", "silu"]) -> Buffer:
        out = self.new_buffer(x.width)
        self.program.gate(x.array, gates.array, function == "silu", out.array)
        return out

    def activate(self, x: Buffer, function: Function, inner: float = 1.0, outer: float = 1.0) -> Buffer:
        out = self.new_buffer(x.width)
        self.program.activate(x.array, cpp_ext.Function[function], inner, outer, out.array)
        return out

    def concatenate(self, *parts: Buffer) -> Buffer:
        out = self.new_buffer(sum(part.width for part in parts))
        self.program.concatenate([part.array for part in parts], out.array)
        return out

    def merge_streams(self, streams: Buffer, count: int, weights: Buffer | None) -> Buffer:
        out = self.new_buffer(streams.width // count)
        self.program.merge_streams(streams.array, _array(weights), out.array)
        return out

    def spread(
        self, x: Buffer, count: int, weights: Buffer | None, streams: Buffer | None = None, mixing: Buffer | None = None
    ) -> Buffer:
        out = self.new_buffer(x.width * count)
        self.program.spread(x.array, _array(weights), _array(streams), _array(mixing), out.array)
        return out

    def stream_weights(self, logits: Buffer, rule: HyperConnections, scales: Tensor, biases: Tensor) -> list[Buffer]:
        native_rule = cpp_ext.StreamRule(rule.streams, rule.iterations, rule.epsilon, _listed(scales), _listed(biases))
        outs = [self.new_buffer(width) for width in (rule.streams, rule.streams, rule.streams**2)[: scales.columns]]
        self.program.stream_weights(native_rule, logits.array, [out.array for out in outs])
        return outs

    def match_streams(self, keys: Buffer, queries: Buffer, count: int) -> Buffer:
        out = self.new_buffer(count)
        self.program.match_streams(keys.array, queries.array, out.array)
        return out

    def route(
        self,
        logits: Buffer,
        rule: RoutingRule,
        bias: Tensor | None,
        expert_scales: Tensor | None = None,
        hashed: Buffer | None = None,
    ) -> Routing:
        grouping = rule.groups, rule.active_groups, rule.group_voters
        native_rule = cpp_ext.RoutingRule(
            _SCORINGS.index(rule.scoring), rule.normalise, rule.scale, *grouping, _listed(bias), _listed(expert_scales)
        )
        routing = self.new_buffer(rule.active), self.new_buffer(rule.active)
        self.program.route(native_rule, logits.array, _arrays(routing), _array(hashed))
        return routing

    def feed_forward(self, x: Buffer, weights: GatedWeights, routing: Routing | None = None) -> Buffer:
        layer, out = self._expert_layer(weights), self.new_buffer(x.width)
        if routing is None:
            self.program.feed_forward(layer, x.array, out.array)
        else:
            self.program.experts(layer, x.array, _arrays(routing), out.array)
        return out

    def start_experts(self, layer: int, x: Buffer, weights: GatedWeights, routing: Routing) -> Callable[[], Buffer]:
        self.expert_load[layer] = np.zeros(weights.gate.count, np.int64)
        self.program.count_routing(_arrays(routing), self.expert_load[layer])
        out = self.new_buffer(x.width)
        if self._workers is None:
            self.program.routed_experts(self._expert_layer(weights), x.array, _arrays(routing), out.array)
            return lambda: out
        channel = self._workers.channel
        self.program.submit(channel, layer, x.array, _arrays(routing))

        def wait() -> Buffer:
            self.program.wait(channel, out.array)
            return out

        return wait

    def add(self, x: Buffer, y: Buffer, scale: float) -> Buffer:
        out = self.new_buffer(x.width)
        self.program.add(x.array, y.array, scale, out.array)
        return out

    def select_outputs(self, x: Buffer) -> Buffer:
        self._selected_from.append(x)  # never reused, since a rerun reads it again
        out = self._buffers.take(self._capacity.outputs, x.width)
        self.program.select_outputs(x.array, out.array)
        return out

    def _pool_of(self, spec: CacheSpec) -> tuple[int, int]:
        """The number of its group, and the size of that group's pool."""
        return list(self.caches).index(spec), self._capacity.pool_size(spec)

    def _sparse_cache(self, layer: int, spec: KvSpec) -> cpp_ext.SparseCache:
        cache = self.caches[spec][layer]
        assert isinstance(cache, cpp_ext.SparseCache)
        return cache

    def _expert_layer(self, weights: GatedWeights) -> cpp_ext.ExpertLayer:
        from_file = self._mmap == "all" or (self._mmap == "experts" and weights.gate.count > 1)
        return self._weights.expert_layer(weights, from_file=from_file)

    def _matrices(self, tensor: Tensor) -> cpp_ext.Matrices:
        return self._weights.matrices(tensor, from_file=self._mmap == "all")


def _listed(vector: Tensor | None) -> list[float]:
    return [] if vector is None else list(vector.vector().tolist())


def _array(buffer: Buffer | None) -> Floats | None:
    return None if buffer is None else buffer.array


def _selected(selection: Buffer | None) -> tuple[NDArray[np.int32] | None, int]:
    return (None, 1) if selection is None else (selection.array.view(np.int32), selection.lists)


def _arrays(routing: Routing) -> tuple[NDArray[np.int32], Floats]:
    return routing[0].array.view(np.int32), routing[1].array
