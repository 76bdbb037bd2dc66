"""The fused operations that the decoder is written in, and that each backend implements."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, Literal, NamedTuple, Protocol, TypeVar

from engine.model.lookups import Lookup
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

Rows = TypeVar("Rows")  # a backend's [tokens, width] values

Function = Literal["identity", "sigmoid", "silu", "tanh"]


class Projection(NamedTuple):
    weight: Tensor
    bias: Tensor | None = None


class DeltaWeights(NamedTuple):
    decay_rates: Tensor  # negative, one for each value head
    dt_bias: Tensor  # as wide as dt


class LatentWeights(NamedTuple):
    """MLA's `kv_b_proj`, as two stacks with a matrix for each head."""

    k_b: Tensor  # [latent, content], which is the transpose of what makes a key from a latent
    v_b: Tensor  # [value, latent]


class RopeInput(NamedTuple, Generic[Rows]):
    """Queries or keys as they are projected. Each head is normalised, if there is a norm, and then rotated."""

    rows: Rows
    head_size: int
    offset: int = 0  # of the rotated part
    norm: Tensor | None = None  # with one row, as `rms_norm` takes it


class Source(NamedTuple):
    """One of a layer's caches, and the entries of it that sparse attention reads."""

    spec: KvSpec
    selection: Any = None  # the rows that `select` gave; None reads every entry that a token can see


class Operations(Protocol[Rows]):
    """No operation changes its inputs. A backend loads a tensor when it first sees it, and keeps it.

    An operation that has a body here is a composition of others. A backend inherits it, or overrides it to be faster.
    """

    def embed(self, table: Tensor, scale: float) -> Rows:
        """The table's row for each of the step's tokens."""

    def may_have_images(self) -> bool:
        """False if the step is known to have no image tokens. The decoder then leaves out all that only they need."""
        return True

    def look_up(self, lookup: Lookup) -> Rows:
        """The lookup's rows for this step. The backend calls it on the host before the step, once for all its uses."""

    def rms_norm(self, x: Rows, weight: Tensor, epsilon: float, head_size: int | None = None) -> Rows:
        """Normalises as many values of each head as the weight has columns, and passes the rest through.

        The weight has one row, or a row for each head.
        """

    def layer_norm(self, x: Rows, weight: Tensor, bias: Tensor, epsilon: float) -> Rows: ...

    def linear(self, x: Rows, *projections: Projection) -> list[Rows]:
        """A matmul of x with each weight.

        A weight that is a stack has one matrix for each head of x, as MLA's absorbed projections do. If a head is wider
        than the matrix, its remaining values (MLA's RoPE part) are appended to that head's result unchanged.
        """

    def rope(self, x: Rows, rope: Rope, head_size: int, offset: int) -> Rows:
        """Rotates each head's values from `offset` on by its token's position.

        If the RoPE has `axes`, the positions are the rows of `MropePositionsLookup(rope.lag)`.
        """

    def write_cache(self, layer: int, spec: KvSpec, keys: Rows, values: Rows) -> None:
        """Stores each token's key and value in the layer's KV cache.

        A latent cache, or one with no values, ignores `values`. If an entry stands for several tokens, only the row of
        the last of them is stored.
        """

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
        """Finishes the keys and stores them, and returns the finished queries.

        Values are as wide as the keys. Only a latent cache has none.
        """

        def finish(heads: RopeInput[Rows]) -> Rows:
            rows = self.rms_norm(heads.rows, heads.norm, epsilon, heads.head_size) if heads.norm else heads.rows
            return self.rope(rows, rope, heads.head_size, heads.offset) if rope.size else rows

        rotated, stored = finish(queries), finish(keys)
        self.write_cache(layer, spec, stored, stored if values is None else values)
        return rotated

    def attend(
        self,
        layer: int,
        spec: KvSpec,
        queries: Rows,
        scale: float,
        sinks: Tensor | None = None,
        ends: Rows | None = None,
    ) -> Rows:
        """Causal attention over what has been written to the layer's pages, in this step too.

        With `ends`, the rows of `ImageEndsLookup`, a token also attends to the later positions before its end. A
        sliding window still counts back from the token itself.
        """

    def attend_latent(self, layer: int, spec: KvSpec, queries: Rows, scale: float, weights: LatentWeights) -> Rows:
        """`attend` for multi-head latent attention (MLA), from queries as the model makes them to each head's value.

        This is the absorbed form, in which the weights act on the queries and on the results. The expanded form applies
        them to the cached latents instead. That is less arithmetic for a long chunk, but it rounds differently.
        """
        (absorbed,) = self.linear(queries, Projection(weights.k_b))
        return self.linear(self.attend(layer, spec, absorbed, scale), Projection(weights.v_b))[0]

    def compress(self, layer: int, spec: KvSpec, compressor: Compressor, position_bias: Tensor | None) -> Rows:
        """For a token that ends a group, the group's entry, pooled from `spec`'s window. Other tokens get zeros.

        The bias is added to the gates, and has a row for each place in a group.
        """

    def select(self, layer: int, indexer: Indexer, queries: Rows, head_weights: Rows | None) -> Rows:
        """For each token, `indexer.lists` rising lists of the entries that it is to read, padded with -1."""

    def attend_sparse(
        self, layer: int, sources: Sequence[Source], queries: Rows, scale: float, sinks: Tensor | None = None
    ) -> Rows:
        """Attention with one softmax over the entries of all the sources, whose heads are of one shape."""

    def convolve(self, layer: int, spec: StateSpec, weights: Tensor, x: Rows) -> Rows:
        """The SiLU of each channel's causal convolution. The weights are [channels, taps], the oldest tap first."""

    def delta_rule(
        self, layer: int, net: GatedDeltaNet, weights: DeltaWeights, mixed: Rows, steps: Rows, strengths: Rows
    ) -> Rows:
        """The gated delta rule, token by token from each chunk's state, as `reference` defines it.

        The state decays by a function of dt + dt_bias (see `GatedDeltaNet.decay_floor`), and sigmoid(beta) says how
        far the token then corrects it.

        No other operation may read `mixed`, so that a backend can fuse this with the convolution that gives it.
        """

    def gate(self, x: Rows, gates: Rows, function: Literal["sigmoid", "silu"]) -> Rows:
        """x * function(gates)"""

    def activate(self, x: Rows, function: Function, inner: float = 1.0, outer: float = 1.0) -> Rows:
        """outer * function(inner * x)"""

    def concatenate(self, *parts: Rows) -> Rows: ...

    def merge_streams(self, streams: Rows, count: int, weights: Rows | None) -> Rows:
        """The weighted sum of the `count` equal parts of each row, or with no weights their mean."""

    def spread(
        self, x: Rows, count: int, weights: Rows | None, streams: Rows | None = None, mixing: Rows | None = None
    ) -> Rows:
        """`count` streams, of which the j-th is weights[j] * x + the sum of mixing[i * count + j] * streams[i].

        Absent weights are ones, absent streams are zeros, and an absent mixing is the identity.
        """

    def stream_weights(self, logits: Rows, rule: HyperConnections, scales: Tensor, biases: Tensor) -> list[Rows]:
        """mHC's weights for `merge_streams`, and then, if the logits go on, the weights and mixing for `spread`."""

    def match_streams(self, keys: Rows, queries: Rows, count: int) -> Rows:
        """For each stream, the sigmoid of the signed square root of keys . queries / sqrt(its width)."""

    def route(
        self,
        logits: Rows,
        rule: RoutingRule,
        bias: Tensor | None,
        expert_scales: Tensor | None = None,
        hashed: Rows | None = None,
    ) -> tuple[Rows, Rows]:
        """Each token's experts, and their weights. With hash routing, `hashed` has the experts' numbers as floats."""

    def feed_forward(self, x: Rows, weights: GatedWeights, routing: tuple[Rows, Rows] | None = None) -> Rows:
        """One gated network, or with a routing the weighted sum of a stack of them."""

    def start_experts(
        self, layer: int, x: Rows, weights: GatedWeights, routing: tuple[Rows, Rows]
    ) -> Callable[[], Rows]:
        """Starts `feed_forward` for a layer's routed experts, and returns a function that waits for the result.

        With expert workers this is the hand-off: it submits the rows to them through shared memory.
        """

    def add(self, x: Rows, y: Rows, scale: float) -> Rows:
        """x + scale * y"""

    def select_outputs(self, x: Rows) -> Rows:
        """Keeps only the rows whose logits are wanted. No later operation may depend on positions."""
