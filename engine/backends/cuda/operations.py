"""The decoder's operations. Each runs on the card that has its weights, and brings its input there."""

import itertools
from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch.nn import functional

from engine.backends.cuda.attention import Heads
from engine.backends.cuda.attention.mla import MlaLayer
from engine.backends.cuda.cards import Cards, MixerTimer, Rows
from engine.backends.cuda.driver import Card
from engine.backends.cuda.experts import RoutedExperts
from engine.backends.cuda.fused import Norm, RopeRows, Sum
from engine.backends.cuda.matmul.weights import upload_extras
from engine.backends.cuda.pending import PendingRows
from engine.backends.cuda.pools import Pools
from engine.backends.cuda.recurrence import DeltaVectors
from engine.backends.cuda.rowwise.torch_rowwise import FUNCTIONS
from engine.backends.cuda.sparse import CacheView
from engine.backends.cuda.step_inputs import StepInputs
from engine.backends.cuda.weights import CardWeights
from engine.backends.reference.streams import match_streams
from engine.model.image_lookups import MropePositionsLookup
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


class CudaOperations(Operations[Rows]):
    """The decoder's `Operations` for the step that `begin` last named.

    In a bucket's step nothing here waits for a card or reads a value from one, so a CUDA graph can capture it.
    """

    def __init__(
        self, cards: Cards, weights: CardWeights, experts: RoutedExperts, pools: Pools, timer: MixerTimer
    ) -> None:
        self._cards = cards
        self._weights = weights
        self._experts = experts
        self._pools = pools
        self._timer = timer
        self.begin(StepInputs())

    def begin(self, step: StepInputs) -> None:
        self._step = step
        self._real_rows: dict[Card, torch.Tensor | None] = {}
        self._timed_layer: int | None = None
        # By row. A key or value that is not finite comes from such a row, or spoils the row's attention.
        self.is_finite = torch.empty(0, dtype=torch.bool)

    def embed(self, table: Tensor, scale: float) -> Rows:
        card = self._weights.embedding_card
        matmul, rows = self._cards.use(card).matmul, self._step.embedded
        if rows is None:
            rows = matmul.embed(self._weights.matrices(table, card), self._step.metadata(card).device.tokens)
        return Rows(rows * scale, card)

    def may_have_images(self) -> bool:
        return self._step.has_images

    def look_up(self, lookup: Lookup) -> Rows:
        card = self._cards.last_used
        return Rows(self._step.looked_up[card, lookup], card)

    def rms_norm(self, x: Rows, weight: Tensor, epsilon: float, head_size: int | None = None) -> Rows:
        rowwise = self._cards.use(x.card).rowwise
        factors = self._weights.vector(weight, x.card).view(-1, weight.columns)
        if head_size is None and (normed := x.fuse_norm(Norm(factors[0], epsilon))) is not None:
            return Rows(normed, x.card)
        return Rows(rowwise.rms_norm(x.values, factors, epsilon, head_size), x.card)

    def layer_norm(self, x: Rows, weight: Tensor, bias: Tensor, epsilon: float) -> Rows:
        self._cards.use(x.card)
        factors, offsets = (self._weights.vector(tensor, x.card) for tensor in (weight, bias))
        return Rows(functional.layer_norm(x.values, x.values.shape[1:], factors, offsets, epsilon), x.card)

    def linear(self, x: Rows, *projections: Projection) -> list[Rows]:
        outs: list[Rows] = []
        for card, group in itertools.groupby(projections, lambda each: self._weights.home(each.weight)):
            x = Rows(self._cards.to_card(x, card), card)
            weights = [(self._weights.matrices(each, card), self._weights.optional(bias, card)) for each, bias in group]
            outs += [Rows(out, card) for out in self._cards.use(card).matmul.linears(x.values, weights)]
        return outs

    def rope(self, x: Rows, rope: Rope, head_size: int, offset: int) -> Rows:
        if not rope.size:
            return x
        rowwise, positions = self._cards.use(x.card).rowwise, self._rope_positions(rope, x.card)
        frequencies = self._weights.vector(rope, x.card)
        return Rows(rowwise.rope(x.values, positions, frequencies, rope, head_size, offset), x.card)

    def _rope_positions(self, rope: Rope, card: Card) -> torch.Tensor:
        if rope.axes:
            return self._step.looked_up[card, MropePositionsLookup(rope.lag)]
        return self._step.metadata(card).device.positions

    def write_cache(self, layer: int, spec: KvSpec, keys: Rows, values: Rows) -> None:
        card = self._weights.cache_cards[layer]
        rows = self._cards.to_card(keys, card), self._cards.to_card(values, card)
        kernels = self._cards.use(card)
        self._start_timing(layer)
        if spec.is_sparse:
            kernels.sparse.write_cache(self._view(layer, spec), *rows)
        else:
            kernel = next(kernel for heads, kernel in kernels.attention.items() if heads.cache == spec)
            kernel.store(self._step.metadata(card, spec), self._pools.caches[layer, spec], *rows)

    def rope_and_cache(
        self,
        layer: int,
        spec: KvSpec,
        rope: Rope,
        epsilon: float,
        queries: RopeInput[Rows],
        keys: RopeInput[Rows],
        values: Rows | None = None,
    ) -> Rows:
        card, cache = self._weights.cache_cards[layer], self._pools.caches[layer, spec]
        fused = self._cards.kernels[card].fused
        if fused is None or cache.is_int8:
            return super().rope_and_cache(layer, spec, rope, epsilon, queries, keys, values)
        of_queries, of_keys = (self._rope_rows(each, epsilon, card) for each in (queries, keys))
        inputs = of_queries, of_keys, self._optional(values, card)
        self._cards.use(card)
        self._start_timing(layer)
        metadata = self._step.sparse_metadata[card, spec] if spec.is_sparse else self._step.metadata(card, spec)
        angles = rope, self._weights.vector(rope, card), self._rope_positions(rope, card)
        return Rows(fused.rope_and_cache(*inputs, *angles, metadata, cache), card)

    def _rope_rows(self, heads: RopeInput[Rows], epsilon: float, card: Card) -> RopeRows:
        norm = Norm(self._weights.vector(heads.norm, card), epsilon) if heads.norm else None
        return RopeRows(self._cards.to_card(heads.rows, card), heads.head_size, heads.offset, norm)

    def _start_timing(self, layer: int) -> None:
        """A layer's time runs from the first of its caches."""
        if layer != self._timed_layer:
            self._timed_layer = layer
            self._timer.start(layer)

    def attend(
        self,
        layer: int,
        spec: KvSpec,
        queries: Rows,
        scale: float,
        sinks: Tensor | None = None,
        ends: Rows | None = None,
    ) -> Rows:
        card = self._weights.cache_cards[layer]
        moved, moved_ends = self._cards.to_card(queries, card), self._optional(ends, card)
        heads = Heads(spec, moved.shape[1] // spec.key_size, scale, sinks is not None, ends is not None)
        kernel = self._cards.use(card).attention[heads]
        inputs = self._step.metadata(card, spec), self._pools.caches[layer, spec], moved
        scores = self._weights.optional(sinks, card)
        if moved_ends is None:
            out = kernel.attend(*inputs, scores)
        else:  # a window's metadata counts positions from its first page, so the kernel is given distances
            out = kernel.attend(
                *inputs, scores, moved_ends[:, 0].int() - self._step.metadata(card).device.positions - 1
            )
        self._timer.stop(layer)
        return Rows(out, card)

    def attend_latent(self, layer: int, spec: KvSpec, queries: Rows, scale: float, weights: LatentWeights) -> Rows:
        card, heads = self._weights.cache_cards[layer], Heads(spec, weights.k_b.count, scale)
        inputs = self._step.metadata(card, spec), self._cards.to_card(queries, card)
        k_b, v_b = (self._weights.matrices(tensor, card) for tensor in weights)
        kernels = self._cards.use(card)
        mla = MlaLayer(self._pools.caches[layer, spec], k_b, v_b, kernels.attention[heads], kernels.matmul)
        out = (
            kernels.expanded_mla[heads].attend(mla, *inputs) if heads in kernels.expanded_mla else mla.absorbed(*inputs)
        )
        self._timer.stop(layer)
        return Rows(out, card)

    def compress(self, layer: int, spec: KvSpec, compressor: Compressor, position_bias: Tensor | None) -> Rows:
        card = self._weights.cache_cards[layer]
        kernel, bias = self._cards.use(card).sparse, self._weights.optional(position_bias, card)
        return Rows(kernel.compress(self._view(layer, spec), compressor, bias), card)

    def select(self, layer: int, indexer: Indexer, queries: Rows, head_weights: Rows | None) -> Rows:
        card = self._weights.cache_cards[layer]
        inputs = self._cards.to_card(queries, card), self._optional(head_weights, card)
        return Rows(self._cards.use(card).sparse.select(self._view(layer, indexer.cache), indexer, *inputs), card)

    def attend_sparse(
        self, layer: int, sources: Sequence[Source], queries: Rows, scale: float, sinks: Tensor | None = None
    ) -> Rows:
        card = self._weights.cache_cards[layer]
        views = [self._view(layer, *source) for source in sources]
        inputs = self._cards.to_card(queries, card), scale, self._weights.optional(sinks, card)
        out = self._cards.use(card).sparse.attend_sparse(views, *inputs)
        self._timer.stop(layer)
        return Rows(out, card)

    def _view(self, layer: int, spec: KvSpec, selection: Rows | None = None) -> CacheView:
        """A shared selection may come from a layer on another card."""
        card = self._weights.cache_cards[layer]
        metadata = self._step.sparse_metadata[card, spec]
        return CacheView(metadata, self._pools.caches[layer, spec], self._optional(selection, card))

    def _optional(self, rows: Rows | None, card: Card) -> torch.Tensor | None:
        return None if rows is None else self._cards.to_card(rows, card)

    def convolve(self, layer: int, spec: StateSpec, weights: Tensor, x: Rows) -> Rows:
        card = self._weights.cache_cards[layer]
        inputs = self._cards.to_card(x, card)
        kernel, metadata = self._cards.use(card).recurrence, self._step.state_metadata[card]
        taps = self._weights.vector(weights, card)
        self._timer.start(layer)
        return Rows(kernel.convolve(metadata, self._pools.states[layer, spec], taps, inputs), card)

    def delta_rule(
        self, layer: int, net: GatedDeltaNet, weights: DeltaWeights, mixed: Rows, dt: Rows, beta: Rows
    ) -> Rows:
        card = self._weights.cache_cards[layer]
        inputs = [self._cards.to_card(rows, card) for rows in (mixed, dt, beta)]
        kernel, metadata = self._cards.use(card).recurrence, self._step.state_metadata[card]
        vectors = DeltaVectors(*(self._weights.vector(tensor, card) for tensor in weights))
        out = kernel.delta_rule(metadata, self._pools.states[layer, net.recurrent_state], net, vectors, *inputs)
        self._timer.stop(layer)
        return Rows(out, card)

    def gate(self, x: Rows, gates: Rows, function: Literal["sigmoid", "silu"]) -> Rows:
        logits = self._cards.to_card(gates, x.card)
        return Rows(self._cards.use(x.card).rowwise.gate(x.values, logits, function), x.card)

    def activate(self, x: Rows, function: Function, inner: float = 1.0, outer: float = 1.0) -> Rows:
        self._cards.use(x.card)
        out = FUNCTIONS[function](inner * x.values)
        return Rows(out if outer == 1 else out.mul_(outer), x.card)

    def concatenate(self, *parts: Rows) -> Rows:
        card = parts[-1].card
        values = [self._cards.to_card(part, card) for part in parts]
        self._cards.use(card)
        return Rows(torch.cat(values, 1), card)

    def merge_streams(self, streams: Rows, count: int, weights: Rows | None) -> Rows:
        card = (weights or streams).card
        inputs = self._cards.to_card(streams, card), count, self._optional(weights, card)
        return Rows(self._cards.use(card).rowwise.merge_streams(*inputs), card)

    def spread(
        self, x: Rows, count: int, weights: Rows | None, streams: Rows | None = None, mixing: Rows | None = None
    ) -> Rows:
        others = [self._optional(rows, x.card) for rows in (weights, streams, mixing)]
        return Rows(self._cards.use(x.card).rowwise.spread(x.values, count, *others), x.card)

    def stream_weights(self, logits: Rows, rule: HyperConnections, scales: Tensor, biases: Tensor) -> list[Rows]:
        card, rowwise = logits.card, self._cards.use(logits.card).rowwise
        vectors = self._weights.vector(scales, card), self._weights.vector(biases, card)
        return [Rows(values, card) for values in rowwise.stream_weights(logits.values, rule, *vectors)]

    def match_streams(self, keys: Rows, queries: Rows, count: int) -> Rows:
        moved = self._cards.to_card(queries, keys.card)
        self._cards.use(keys.card)
        return Rows(match_streams(keys.values, moved, count), keys.card)

    def route(
        self,
        logits: Rows,
        rule: RoutingRule,
        bias: Tensor | None,
        expert_scales: Tensor | None = None,
        hashed: Rows | None = None,
    ) -> tuple[Rows, Rows]:
        card = logits.card
        others = (
            self._weights.optional(bias, card),
            self._weights.optional(expert_scales, card),
            self._optional(hashed, card),
        )
        ids, topk_weights = self._cards.use(card).rowwise.route(logits.values, rule, *others)
        return Rows(ids, card), Rows(topk_weights, card)

    def feed_forward(self, x: Rows, weights: GatedWeights, routing: tuple[Rows, Rows] | None = None) -> Rows:
        """A dense MLP or a shared expert. The only routing that comes here is a shared expert's gate, a mere scale."""
        card = self._weights.home(weights.gate)
        inputs, topk_weights = self._cards.to_card(x, card), self._cards.to_card(routing[1], card) if routing else None
        gate, up, down = (self._weights.matrices(tensor, card) for tensor in weights)
        extras = upload_extras(weights, card.device, [0])
        out = self._cards.use(card).matmul.feed_forward(inputs, gate, up, down, extras)
        return Rows(out if topk_weights is None else out * topk_weights, card)

    def start_experts(
        self, layer: int, x: Rows, weights: GatedWeights, routing: tuple[Rows, Rows]
    ) -> Callable[[], Rows]:
        card = self._experts.layers[layer].card
        inputs, ids, topk_weights = (self._cards.to_card(rows, card) for rows in (x, *routing))
        self._cards.use(card)
        if card not in self._real_rows:
            self._real_rows[card] = self._step.real_rows(card)
        result = self._experts.start(layer, inputs, ids, topk_weights, self._real_rows[card])

        def finish() -> Rows:
            self._cards.use(card)
            return PendingRows(result(), card, self._cards)

        return finish

    def add(self, x: Rows, y: Rows, scale: float) -> Rows:
        base = x.as_sum() if x.card is y.card else Sum.of(self._cards.to_card(x, y.card))
        return PendingRows(base.plus(y.as_sum(), scale), y.card, self._cards)

    def select_outputs(self, x: Rows) -> Rows:
        outputs = self._step.outputs
        self._cards.use(x.card)
        self.is_finite = x.values.isfinite().all(1)
        if outputs is None:
            return x
        if not outputs:  # kernels are not launched on no rows, so one goes on as padding
            self._real_rows = {card: torch.zeros(1, 1, dtype=torch.bool, device=card.device) for card in self._cards}
        return Rows(x.values[torch.tensor(outputs or [0]).to(x.card.device, non_blocking=True)], x.card)
