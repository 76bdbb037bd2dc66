"""The fused operations that the decoder is written in, and that each backend implements."""

from collections.abc import Callable
from typing import Literal, NamedTuple, Protocol, TypeVar

from engine.weights.gated import GatedWeights
from engine.weights.tensor import Tensor
from ktcore.description import GatedDeltaNet, KvSpec, Rope, RoutingRule, StateSpec

Rows = TypeVar("Rows")  # a backend's [tokens, width] values


class Projection(NamedTuple):
    weight: Tensor
    bias: Tensor | None = None


class DeltaWeights(NamedTuple):
    decay_rates: Tensor  # negative, one for each value head
    dt_bias: Tensor


class Operations(Protocol[Rows]):
    """No operation changes its inputs. A backend loads a tensor when it first sees it, and keeps it."""

    def embed(self, table: Tensor, scale: float) -> Rows:
        """The table's row for each of the step's tokens."""

    def rms_norm(self, x: Rows, weight: Tensor, epsilon: float, head_size: int | None = None) -> Rows:
        """Normalises as many values of each head as the weight has, and passes the rest through."""

    def linear(self, x: Rows, *projections: Projection) -> list[Rows]:
        """A matmul of x with each weight.

        A weight that is a stack has one matrix for each head of x, as MLA's absorbed projections do. If a head is wider
        than the matrix, its remaining values (MLA's RoPE part) are appended to that head's result unchanged.
        """

    def rope(self, x: Rows, rope: Rope, head_size: int, offset: int) -> Rows:
        """Rotates each head's values from `offset` on by its token's position."""

    def write_cache(self, layer: int, spec: KvSpec, keys: Rows, values: Rows) -> None:
        """Stores each token's key and value in the layer's KV cache. MLA's latent cache ignores `values`."""

    def attend(self, layer: int, spec: KvSpec, queries: Rows, scale: float, sinks: Tensor | None = None) -> Rows:
        """Causal attention over what has been written to the layer's pages, in this step too."""

    def convolve(self, layer: int, spec: StateSpec, weights: Tensor, x: Rows) -> Rows:
        """The SiLU of each channel's causal convolution. The weights are [channels, taps], the oldest tap first."""

    def delta_rule(
        self, layer: int, net: GatedDeltaNet, weights: DeltaWeights, mixed: Rows, steps: Rows, strengths: Rows
    ) -> Rows:
        """The gated delta rule, token by token from each chunk's state, as `reference` defines it.

        For each value head, exp(decay_rate * softplus(dt + dt_bias)) decays the state, and sigmoid(beta) says how far
        the token then corrects it.

        No other operation may read `mixed`, so that a backend can fuse this with the convolution that gives it.
        """

    def gate(self, x: Rows, gates: Rows, function: Literal["sigmoid", "silu"]) -> Rows:
        """x * function(gates)"""

    def route(self, logits: Rows, rule: RoutingRule, bias: Tensor | None) -> tuple[Rows, Rows]:
        """Each token's experts, and their weights."""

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
