"""The shapes at which the self-check tries each operation."""

from typing import Literal, NamedTuple

from ktcore.description import (
    Activation,
    CacheSpec,
    Clamp,
    Compressor,
    HyperConnections,
    Indexer,
    KvSpec,
    Rope,
    RoutingRule,
)


class Stack(NamedTuple):
    format: str
    count: int  # type: ignore[assignment]  # hides tuple.count
    rows: int
    columns: int

    def __str__(self) -> str:
        return f"{self.format} {self.count}x{self.rows}x{self.columns}"


class Linear(NamedTuple):
    stack: Stack
    passed: int = 0  # values of each head beyond the columns
    has_bias: bool = False
    beside: tuple["Linear", ...] = ()  # the other projections of the same input, in the same call


class Mlp(NamedTuple):
    gate: Stack
    up: Stack
    down: Stack
    choices: int = 1  # of experts, for each token
    has_biases: bool = False
    clamp: Clamp | None = None
    activation: Activation = "silu"


class Norm(NamedTuple):
    heads: int
    head_size: int
    size: int
    weight_rows: int = 1


class Rotation(NamedTuple):
    heads: int
    head_size: int
    offset: int
    rope: Rope


class RopeAndCache(NamedTuple):
    spec: KvSpec
    queries: Rotation
    keys: Rotation
    norm_sizes: tuple[int, int]  # of each, or zero


class Division(NamedTuple):
    experts: int
    choices: int


FusedShape = RopeAndCache | Division | int  # or the width of a sum


class Gate(NamedTuple):
    width: int
    function: Literal["sigmoid", "silu"]


class Routing(NamedTuple):
    experts: int
    rule: RoutingRule


class Merge(NamedTuple):
    streams: int
    width: int  # of one stream
    has_weights: bool


class Spread(NamedTuple):
    streams: int
    width: int
    has_weights: bool
    has_streams: bool
    has_mixing: bool


class StreamWeights(NamedTuple):
    rule: HyperConnections
    logits: int
    scales: int


class Convolution(NamedTuple):
    """One that is no part of a delta net."""

    channels: int
    taps: int


class Compression(NamedTuple):
    groups: tuple[CacheSpec, ...]  # all of the model's, which settle the size of a page
    spec: KvSpec
    compressor: Compressor


class Selection(NamedTuple):
    groups: tuple[CacheSpec, ...]
    indexer: Indexer


class SparseAttention(NamedTuple):
    groups: tuple[CacheSpec, ...]
    sources: tuple[tuple[KvSpec, Indexer | None], ...]  # each with the indexer that picks its entries
    heads: int
    scale: float
    has_sinks: bool = False


SparseShape = Compression | Selection | SparseAttention
