"""Each operation in float32 torch: the oracle for all kernels. It favours being obviously right over speed."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Literal

import numpy as np
import torch
from torch.nn import functional

from engine.backends.interface import Chunk
from engine.backends.reference import sparse, streams
from engine.backends.reference.delta_net import advance_state, convolve_token, decays_of
from engine.model.image_lookups import MropePositionsLookup
from engine.model.lookups import Lookup
from engine.model.operations import DeltaWeights, Function, Operations, Projection, Source
from engine.placement.capacity import entries_per_page
from engine.weights.gated import GatedWeights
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

Rows = torch.Tensor

_FUNCTIONS: dict[str, Callable[[Rows], Rows]] = {
    "identity": lambda x: x,
    "sigmoid": torch.sigmoid,
    "silu": functional.silu,
    "tanh": torch.tanh,
    "gelu": lambda x: functional.gelu(x, approximate="tanh"),
    "softmax": lambda x: x.softmax(-1),
    "sqrt_softplus": lambda x: functional.softplus(x).sqrt(),
}
INT8_GROUP = 32  # values that share a scale
SMALLEST_INT8_PEAK = 1e-30  # a group with nothing larger is stored as zeros
LARGEST_INT8 = 127 * 515.5  # with the next float16 scale, the largest code would overflow float16


@dataclass
class Costs:
    attention_seconds: float = 0.0
    expert_seconds: float = 0.0
    expert_bytes: int = 0
    expert_load: dict[int, torch.Tensor] = field(default_factory=dict)


def quantise_to_int8(x: Rows) -> tuple[Rows, Rows]:
    """For each head in the last dimension, its codes as [group, INT8_GROUP] floats, and each group's float16 scale."""
    padded = functional.pad(x.clamp(-LARGEST_INT8, LARGEST_INT8), (0, -x.shape[-1] % INT8_GROUP))
    groups = torch.unflatten(padded, -1, (-1, INT8_GROUP))
    peaks = groups.abs().amax(-1, keepdim=True)
    largest_codes = torch.full_like(peaks, 127)  # with a plain number, torch may multiply by a rounded reciprocal
    inverses = torch.where(peaks > SMALLEST_INT8_PEAK, largest_codes / peaks, 0)
    codes = (groups.double() * inverses).round().float()  # rounded once, as by a fused multiply-add
    return codes, (peaks / largest_codes).half()[..., 0]


def round_to_int8(x: Rows) -> Rows:
    """What a backend reads back from an int8 cache, for each head in the last dimension."""
    codes, scales = quantise_to_int8(x)
    return (codes * scales[..., None]).half().float().flatten(-2)[..., : x.shape[-1]]


class ReferenceOperations(Operations[Rows]):
    """Owns float32 copies of the weights and the cache pools. `begin_step` says which tokens the rows are."""

    def __init__(self, pool_sizes: Mapping[CacheSpec, int] | None = None, kv_dtype: str = "f16") -> None:
        """The sizes are in the groups' order. A cache is float32, and with "int8" holds what that rounding leaves."""
        self._pool_sizes = pool_sizes or {}
        self._groups = {spec: group for group, spec in enumerate(self._pool_sizes)}
        self._round: Callable[[Rows], Rows] = round_to_int8 if kv_dtype == "int8" else lambda x: x
        self._weights: dict[Tensor, torch.Tensor] = {}
        self._pools: dict[tuple[int, CacheSpec], torch.Tensor] = {}
        self.costs = Costs()
        self.begin_step([], [])

    def begin_step(self, chunks: Sequence[Chunk], outputs: Sequence[int]) -> None:
        self._chunks = chunks
        self._rows = [
            slice(*edges) for edges in pairwise(accumulate((len(chunk.tokens) for chunk in chunks), initial=0))
        ]
        self._outputs = list(outputs)
        self.finite_chunks = [True] * len(chunks)
        self._tokens = [token for chunk in chunks for token in chunk.tokens]
        self._positions = torch.tensor([chunk.start + index for chunk in chunks for index in range(len(chunk.tokens))])

    def embed(self, table: Tensor, scale: float) -> Rows:
        return self._load(table)[0, self._tokens] * scale

    def look_up(self, lookup: Lookup) -> Rows:
        return torch.from_numpy(lookup.rows(self._chunks))

    def rms_norm(self, x: Rows, weight: Tensor, epsilon: float, head_size: int | None = None) -> Rows:
        heads = torch.unflatten(x, 1, (-1, head_size or x.shape[1])).clone()
        size = weight.columns
        heads[..., :size] = functional.rms_norm(heads[..., :size], (size,), eps=epsilon) * self._load(weight)
        return heads.flatten(1)

    def layer_norm(self, x: Rows, weight: Tensor, bias: Tensor, epsilon: float) -> Rows:
        return functional.layer_norm(x, x.shape[1:], self._load(weight).flatten(), self._load(bias).flatten(), epsilon)

    def linear(self, x: Rows, *projections: Projection) -> list[Rows]:
        return [self._project(x, *projection) for projection in projections]

    def _project(self, x: Rows, weight: Tensor, bias: Tensor | None) -> Rows:
        heads = torch.unflatten(x, 1, (weight.count, -1))
        inputs = heads[..., : weight.columns].unbind(1)
        products = torch.stack([self.multiply(rows, weight, head) for head, rows in enumerate(inputs)], 1)
        if bias is not None:
            products = products + self._load(bias)
        return torch.cat([products, heads[..., weight.columns :]], -1).flatten(1)

    def multiply(self, x: Rows, weight: Tensor, matrix: int) -> Rows:
        return x @ self._load(weight)[matrix].T

    def rope(self, x: Rows, rope: Rope, head_size: int, offset: int) -> Rows:
        positions = self._positions[:, None] - rope.lag
        if rope.axes:
            positions = self.look_up(MropePositionsLookup(rope.lag))[:, list(rope.axes)]
        angles = (positions * torch.tensor(rope.frequencies))[:, None]
        cosines, sines = angles.cos() * rope.magnitude, angles.sin() * rope.magnitude
        heads = torch.unflatten(x, 1, (-1, head_size)).clone()
        turned = heads[..., offset : offset + rope.size]
        a, b = (turned[..., 0::2], turned[..., 1::2]) if rope.interleaved else turned.chunk(2, -1)
        a[:], b[:] = a * cosines - b * sines, b * cosines + a * sines
        return heads.flatten(1)

    def write_cache(self, layer: int, spec: KvSpec, keys: Rows, values: Rows) -> None:
        began = time.perf_counter()
        stored = list(zip(self._keys_and_values(layer, spec), (keys, values), strict=True))
        for index, (chunk, rows) in enumerate(zip(self._chunks, self._rows, strict=True)):
            ends_entry = (self._positions[rows] + 1) % spec.tokens_per_entry == 0
            places = self._places(spec, chunk, self._positions[rows][ends_entry] // spec.tokens_per_entry)
            for cache, fresh in stored[: 1 if spec.latent or not spec.value_size else 2]:
                heads = torch.unflatten(fresh[rows][ends_entry], 1, (spec.heads, -1))
                cache[places] = heads if spec.name else self._round(heads)
                self.finite_chunks[index] &= bool(heads.isfinite().all())
        self.costs.attention_seconds += time.perf_counter() - began

    def attend(
        self,
        layer: int,
        spec: KvSpec,
        queries: Rows,
        scale: float,
        sinks: Tensor | None = None,
        ends: Rows | None = None,
    ) -> Rows:
        ends = self._positions[:, None] + 1 if ends is None else ends
        began, (keys, values), results = time.perf_counter(), self._keys_and_values(layer, spec), []
        for chunk, rows in zip(self._chunks, self._rows, strict=True):
            end = chunk.start + len(chunk.tokens)
            window = spec.window or end
            positions = torch.arange(max(chunk.start + 1 - window, 0), end)
            places = self._places(spec, chunk, positions)
            grouped = torch.unflatten(queries[rows], 1, (spec.heads, -1, spec.key_size))
            scores = torch.einsum("thgd,shd->hgts", grouped, keys[places]) * scale
            is_hidden = (positions >= ends[rows]) | (self._positions[rows, None] - positions >= window)
            weights = self._softmax(scores.masked_fill(is_hidden, -torch.inf), sinks)
            results.append(torch.einsum("hgts,shd->thgd", weights, values[places]).flatten(1))
        self.costs.attention_seconds += time.perf_counter() - began
        return torch.cat(results)

    def compress(self, layer: int, spec: KvSpec, compressor: Compressor, position_bias: Tensor | None) -> Rows:
        out = torch.zeros(len(self._tokens), compressor.size)
        bias = self._load(position_bias)[0] if position_bias else None
        for row, chunk, position in self._each_token():
            if (position + 1) % compressor.ratio == 0:
                values, gates = self._read(layer, spec, chunk, sparse.visible_entries(spec, position))
                out[row] = sparse.pool_group(compressor, values[:, 0], gates[:, 0], bias)
        return out

    def select(self, layer: int, indexer: Indexer, queries: Rows, head_weights: Rows | None) -> Rows:
        for index, rows in enumerate(self._rows):  # a NaN score still yields valid picks, so nothing later shows it
            inputs = (queries,) if head_weights is None else (queries, head_weights)
            self.finite_chunks[index] &= all(part[rows].isfinite().all() for part in inputs)
        lists = []
        for row, chunk, position in self._each_token():
            keys, _ = self._read(layer, indexer.cache, chunk, sparse.visible_entries(indexer.cache, position))
            dots = queries[row].view(indexer.heads, -1) @ keys[:, 0].T
            lists.append(sparse.select(indexer, dots, None if head_weights is None else head_weights[row], position))
        return torch.stack(lists)

    def attend_sparse(
        self, layer: int, sources: Sequence[Source], queries: Rows, scale: float, sinks: Tensor | None = None
    ) -> Rows:
        began, shape, results = time.perf_counter(), sources[0].spec, []
        for row, chunk, position in self._each_token():
            for head, group in enumerate(queries[row].view(shape.heads, -1, shape.key_size)):
                read = [
                    self._read(layer, source.spec, chunk, sparse.entries_to_read(source, row, position, head))
                    for source in sources
                ]
                keys, values = (torch.cat(parts)[:, head] for parts in zip(*read, strict=True))
                scores = group @ keys.T * scale
                if sinks:
                    scores = torch.cat([scores, self._load(sinks).view(shape.heads, -1, 1)[head]], 1)
                results.append(scores.softmax(1)[:, : len(keys)] @ values)
        self.costs.attention_seconds += time.perf_counter() - began
        return torch.cat(results).view(len(queries), -1)

    def _each_token(self) -> Iterator[tuple[int, Chunk, int]]:
        """Its row, its chunk and its position."""
        for chunk, rows in zip(self._chunks, self._rows, strict=True):
            yield from ((row, chunk, chunk.start + row - rows.start) for row in range(rows.start, rows.stop))

    def _read(self, layer: int, spec: KvSpec, chunk: Chunk, entries: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Their keys and values, as [entry, head, value]."""
        (keys, values), places = self._keys_and_values(layer, spec), self._places(spec, chunk, entries)
        return keys[places], values[places]

    def _keys_and_values(self, layer: int, spec: KvSpec) -> tuple[torch.Tensor, torch.Tensor]:
        """Each is [page, offset, head, value]. In a latent cache they overlap."""
        entries = torch.unflatten(self.pool(layer, spec), 1, (entries_per_page(spec, self._groups), spec.heads, -1))
        return entries[..., : spec.key_size], entries[..., 0 if spec.latent else spec.key_size :][
            ..., : spec.value_size
        ]

    def _places(self, spec: KvSpec, chunk: Chunk, entries: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        per_page = entries_per_page(spec, self._groups)
        return torch.tensor(chunk.tables[self._groups[spec]])[entries // per_page], entries % per_page

    def _softmax(self, scores: Rows, sinks: Tensor | None) -> Rows:
        if sinks is None:
            return scores.softmax(-1)
        sunk = self._load(sinks).view(*scores.shape[:2], 1, 1).expand(*scores.shape[:3], 1)
        return torch.cat([scores, sunk], -1).softmax(-1)[..., :-1]

    def convolve(self, layer: int, spec: StateSpec, weights: Tensor, x: Rows) -> Rows:
        taps = self._load(weights)[0]
        return self._scan(layer, spec, lambda state, row: convolve_token(state, taps, x[row]))

    def delta_rule(
        self, layer: int, net: GatedDeltaNet, weights: DeltaWeights, mixed: Rows, dt: Rows, beta: Rows
    ) -> Rows:
        rates, biases = (self._load(tensor)[0] for tensor in weights)
        decays, beta = decays_of(net, rates[0], dt + biases), beta.sigmoid()
        return self._scan(
            layer,
            net.recurrent_state,
            lambda state, row: advance_state(net, state, mixed[row], decays[row], beta[row]),
        )

    def _scan(self, layer: int, spec: StateSpec, advance: Callable[[torch.Tensor, int], torch.Tensor]) -> Rows:
        """`advance` takes a row of the step into a state, and returns that row's result."""
        began, slots, results = time.perf_counter(), self.pool(layer, spec), []
        for chunk, rows in zip(self._chunks, self._rows, strict=True):
            (source,), kept = chunk.tables[self._groups[spec]], dict(chunk.kept_states)
            state = slots[source].clone() if chunk.start else torch.zeros_like(slots[0])
            for count, row in enumerate(range(rows.start, rows.stop), 1):
                results.append(advance(state, row))
                if count in kept:
                    slots[kept[count]] = state
        self.costs.attention_seconds += time.perf_counter() - began
        return torch.stack(results)

    def gate(self, x: Rows, gates: Rows, function: Literal["sigmoid", "silu"]) -> Rows:
        return x * _FUNCTIONS[function](gates)

    def activate(self, x: Rows, function: Function, inner: float = 1.0, outer: float = 1.0) -> Rows:
        return outer * _FUNCTIONS[function](inner * x)

    def concatenate(self, *parts: Rows) -> Rows:
        return torch.cat(parts, 1)

    merge_streams = staticmethod(streams.merge_streams)
    spread = staticmethod(streams.spread)
    match_streams = staticmethod(streams.match_streams)

    def stream_weights(self, logits: Rows, rule: HyperConnections, scales: Tensor, biases: Tensor) -> list[Rows]:
        return streams.stream_weights(logits, rule, self._load(scales).flatten(), self._load(biases).flatten())

    def route(
        self,
        logits: Rows,
        rule: RoutingRule,
        bias: Tensor | None,
        expert_scales: Tensor | None = None,
        hashed: Rows | None = None,
    ) -> tuple[Rows, Rows]:
        scores = _FUNCTIONS[rule.scoring](logits)
        ranks = scores if bias is None else scores + self._load(bias).flatten()
        if rule.active_groups < rule.groups:
            grouped = torch.unflatten(ranks, 1, (rule.groups, -1))
            best = grouped.topk(rule.group_voters).values.sum(-1).topk(rule.active_groups).indices
            is_weak = torch.ones(grouped.shape[:2], dtype=torch.bool).scatter(1, best, False)
            ranks = grouped.masked_fill(is_weak[..., None], -torch.inf).flatten(1)
        experts = ranks.topk(rule.active).indices if hashed is None else hashed.long()
        weights = scores.gather(1, experts)
        if rule.normalise:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        if expert_scales:
            weights = weights * self._load(expert_scales).flatten()[experts]
        return experts, weights * rule.scale

    def feed_forward(self, x: Rows, weights: GatedWeights, routing: tuple[Rows, Rows] | None = None) -> Rows:
        experts, shares = routing or (torch.zeros(len(x), 1, dtype=torch.long), torch.ones(len(x), 1))
        total = torch.zeros_like(x)
        for expert in sorted(set(experts.flatten().tolist())):
            tokens, choices = torch.where(experts == expert)
            total.index_add_(0, tokens, self._expert(x[tokens], weights, expert) * shares[tokens, choices, None])
        return total

    def _expert(self, x: Rows, weights: GatedWeights, expert: int) -> Rows:
        biases = [self._load(bias)[0, expert] for bias in weights.biases] if weights.biases else [torch.zeros(1)] * 3
        gate = self.multiply(x, weights.gate, expert) + biases[0]
        up = self.multiply(x, weights.up, expert) + biases[1]
        if clamp := weights.clamp:
            gate = gate.clamp(max=clamp.limit)
            inner = gate * (clamp.sharpness * gate).sigmoid() * (up.clamp(-clamp.limit, clamp.limit) + clamp.up_offset)
        else:
            inner = _FUNCTIONS[weights.activation](gate) * up
        return self.multiply(inner, weights.down, expert) + biases[2]

    def start_experts(
        self, layer: int, x: Rows, weights: GatedWeights, routing: tuple[Rows, Rows]
    ) -> Callable[[], Rows]:
        began, costs = time.perf_counter(), self.costs
        total = self.feed_forward(x, weights, routing)
        costs.expert_seconds += time.perf_counter() - began
        load = routing[0].flatten().bincount(minlength=weights.gate.count)
        costs.expert_load[layer] = load + costs.expert_load.get(layer, 0)
        costs.expert_bytes += int(load.count_nonzero()) * sum(4 * tensor.rows * tensor.columns for tensor in weights)
        return lambda: total

    def add(self, x: Rows, y: Rows, scale: float) -> Rows:
        return x + scale * y

    def select_outputs(self, x: Rows) -> Rows:
        return x[self._outputs]

    def _load(self, tensor: Tensor) -> torch.Tensor:
        if tensor not in self._weights:
            self._weights[tensor] = torch.from_numpy(np.stack([tensor.floats(index) for index in range(tensor.count)]))
        return self._weights[tensor]

    def pool(self, layer: int, spec: CacheSpec) -> torch.Tensor:
        """A row for each page or slot."""
        if (layer, spec) not in self._pools:
            if isinstance(spec, StateSpec):
                width = spec.size
            else:
                width = entries_per_page(spec, self._groups) * spec.values_per_entry
            self._pools[layer, spec] = torch.empty(self._pool_sizes[spec], width)
        return self._pools[layer, spec]
