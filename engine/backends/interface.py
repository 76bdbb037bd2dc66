"""What the decoder asks of a backend, and what the engine does."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from engine.model import GatedWeights
from engine.sampler import Sampler
from engine.speculation.drafters import MAX_DRAFT
from engine.weights.tensor import Tensor
from ktcore.description import CacheSpec, GatedDeltaNet, KvSpec, Rope, RoutingRule, StateSpec
from ktcore.messages import Profile
from kvpool.table import count_window_pages

PAGE_SIZE = 16
_SPARE_STATES = 4  # slots for checkpoints and drafts while the batch is full

Rows = TypeVar("Rows")  # a backend's [tokens, width] values
Logits = TypeVar("Logits")  # one row of them, wherever the backend keeps it


class Chunk(NamedTuple):
    """A scheduled chunk as a backend computes it: with its tokens, drafts included, and its whole tables."""

    tokens: list[int]
    start: int  # the position of the first
    # One for each cache group. A table of pages covers every position up to the last. In a window's, a page with no
    # position that these tokens attend to may be another request's by now, and is never read. A state's table is one
    # slot, the same in every group, with the state before the first token. At position 0 the state is zero instead.
    tables: Sequence[Sequence[int]]
    # Pairs (n, slot) in rising n: every state after the first n tokens is written to that slot. No slot is named twice,
    # and one of them may be the chunk's own. Nothing else is written.
    kept_states: Sequence[tuple[int, int]] = ()


@dataclass(frozen=True)
class Capacity:
    pages: int  # of each paged group
    tokens: int  # in a step
    outputs: int  # rows of logits computed at once
    requests: int = 1  # in a step

    def pool_size(self, spec: CacheSpec) -> int:
        """The pages or slots in the pool of this spec's group."""
        if isinstance(spec, StateSpec):
            return self.requests + _SPARE_STATES
        if spec.window:
            return count_window_pages(spec.window, PAGE_SIZE, self.requests, self.tokens, MAX_DRAFT)
        return self.pages


def page_size_for(specs: Iterable[CacheSpec]) -> int:
    """The tokens in a page of the paged groups, which must be a whole number of entries for each."""
    return math.lcm(PAGE_SIZE, *(spec.tokens_per_entry for spec in specs if isinstance(spec, KvSpec)))


class Projection(NamedTuple):
    weight: Tensor
    bias: Tensor | None = None


class DeltaWeights(NamedTuple):
    decay_rates: Tensor  # negative, one for each value head
    step_biases: Tensor


class Operations(Protocol[Rows]):
    """No operation changes its inputs. A backend loads a tensor when it first sees it, and keeps it."""

    def embed(self, table: Tensor, scale: float) -> Rows:
        """The table's row for each of the step's tokens."""

    def rms_norm(self, x: Rows, weight: Tensor, epsilon: float, head_size: int | None = None) -> Rows:
        """Normalises as many values of each head as the weight has, and passes the rest through."""

    def linear(self, x: Rows, *projections: Projection) -> list[Rows]:
        """A stack has one matrix per head of x. Values beyond its columns follow that head's product unchanged."""

    def rope(self, x: Rows, rope: Rope, head_size: int, offset: int) -> Rows:
        """Rotates each head's values from `offset` on by its token's position."""

    def write_cache(self, layer: int, spec: KvSpec, keys: Rows, values: Rows) -> None:
        """Stores each token's key and value in the layer's pages. A latent cache ignores `values`."""

    def attend(self, layer: int, spec: KvSpec, queries: Rows, scale: float, sinks: Tensor | None = None) -> Rows:
        """Causal attention over what has been written to the layer's pages, in this step too."""

    def convolve(self, layer: int, spec: StateSpec, weights: Tensor, x: Rows) -> Rows:
        """The SiLU of each channel's causal convolution. The weights are [channels, taps], the oldest tap first."""

    def delta_rule(
        self, layer: int, net: GatedDeltaNet, weights: DeltaWeights, mixed: Rows, steps: Rows, strengths: Rows
    ) -> Rows:
        """The gated delta rule, token by token from each chunk's state, as `reference` defines it.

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
        """`feed_forward`, wherever the routed experts live. Other work may be done before calling for the result."""

    def add(self, x: Rows, y: Rows, scale: float) -> Rows:
        """x + scale * y"""

    def select_outputs(self, x: Rows) -> Rows:
        """Keeps only the rows whose logits are wanted. No later operation may depend on positions."""


class Pages(Protocol):
    """A cache group's pages or slots, as bytes. Another thread may call these during a step on other pages."""

    @property
    def nbytes(self) -> int:
        """Of one page, over all the group's layers."""

    @property
    def identity(self) -> str:
        """Whatever about this backend changes a page's layout or its bits."""

    def read(self, page: int, out: NDArray[np.uint8]) -> None: ...

    def write(self, page: int, source: NDArray[np.uint8]) -> None:
        """Any step that starts after this returns sees the page."""


class Predictor(Protocol):
    """The multi-token-prediction layer. It keeps its own keys and values, in the step's pages."""

    def predict(self, next_tokens: Sequence[int], outputs: Sequence[int]) -> list[int]:
        """Given the token after each row of the step just run, the likeliest token after that, for some rows.

        Call it once after every step, even for no rows, since later drafts attend to what it stores.
        """


class Backend(Protocol[Logits]):
    @property
    def capacity(self) -> Capacity: ...

    @property
    def sampler(self) -> Sampler[Logits]: ...

    @property
    def pools(self) -> Mapping[CacheSpec, Pages]:
        """One for each cache group, in their order."""

    @property
    def predictor(self) -> Predictor | None:
        """There is one exactly with `--speculate mtp`."""

    def run(self, chunks: Sequence[Chunk], outputs: Sequence[int]) -> Iterator[Logits]:
        """Computes a step, and yields the logits of the given rows. Each is valid until the next is asked for."""

    def finite_chunks(self) -> Sequence[bool]:
        """For each chunk of the step just run, whether its keys and values are all finite, and so fit to be shared.

        The prediction layer's do not count: they can spoil only drafts.
        """

    def take_profile(self) -> Profile:
        """The figures on attention, experts and hand-off since the last call."""
