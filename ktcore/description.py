"""A model as data. Each layer names a mixer and a feed-forward, and one decoder runs them all."""

from dataclasses import dataclass
from typing import ClassVar, Literal


@dataclass(frozen=True)
class Rope:
    """Rotary position embedding, with any context scaling already worked into its numbers."""

    frequencies: tuple[float, ...]  # radians per position, for each pair of values
    magnitude: float  # multiplies the cosines and sines
    interleaved: bool  # a pair is two neighbours; otherwise its values are half the size apart

    @property
    def size(self) -> int:
        return 2 * len(self.frequencies)


CacheKind = Literal["paged", "window", "state"]


@dataclass(frozen=True)
class KvSpec:
    """A KV cache: entries of keys and values, which are paged, and kept for the whole sequence or within a window."""

    heads: int
    key_size: int
    value_size: int  # 0 keeps only keys, as an indexer does
    latent: bool = False  # a value is the start of its key, and is not stored again
    window: int | None = None  # a token attends to this many positions, its own included, and older ones are dropped
    tokens_per_entry: int = 1  # more than one for a compressed sequence

    @property
    def kind(self) -> CacheKind:
        return "window" if self.window else "paged"

    @property
    def values_per_entry(self) -> int:
        return self.heads * (self.key_size + (0 if self.latent else self.value_size))

    def bytes_per_entry(self, kv_dtype: Literal["f16", "int8"]) -> int:
        """On the cpu backend, which pads a value to a multiple of 16, and gives each 32 int8 codes a float16 scale."""
        sizes = self.key_size, 0 if self.latent else -(-self.value_size // 16) * 16
        return self.heads * sum(2 * size if kv_dtype == "f16" else size + 2 * -(-size // 32) for size in sizes)

    values_per_token, bytes_per_token = values_per_entry, bytes_per_entry  # aliases for code written against 0.1


CacheShape = KvSpec  # an alias for code written against 0.1


@dataclass(frozen=True)
class StateSpec:
    """A state of fixed size for each sequence, which every token overwrites."""

    name: str  # tells apart two states of one size in a layer
    size: int  # in float32 values
    kind: ClassVar[CacheKind] = "state"


# A mixer lists its `caches`, no two of them equal. Equal specs in different layers form a cache group.
CacheSpec = KvSpec | StateSpec


@dataclass(frozen=True)
class GroupedQueryAttention:
    """Grouped-query attention (GQA), which is multi-head attention (MHA) when every head has its own KV head."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    rope: Rope  # turns the start of each head
    has_qkv_bias: bool = False
    has_output_bias: bool = False
    has_qk_norm: bool = False
    qk_norm_spans_heads: bool = False  # otherwise each head is normalised by itself
    window: int | None = None
    has_sinks: bool = False  # each head has a learned score, which takes part in the softmax and has no value
    is_gated: bool = False  # the output is multiplied by the sigmoid of a projection of the input

    @property
    def cache(self) -> KvSpec:
        return KvSpec(self.kv_heads, self.head_size, self.head_size, window=self.window)

    @property
    def caches(self) -> tuple[CacheSpec, ...]:
        return (self.cache,)

    @property
    def channels(self) -> int:
        """The width of a token's queries."""
        return self.heads * self.cache.key_size


@dataclass(frozen=True)
class LatentAttention:
    """Multi-head latent attention (MLA), as in DeepSeek.

    The KV cache holds one compressed vector for each token, which all heads read. We compute the absorbed form, where
    each head's key and value projections are applied to its query and its output, and not to the cache.
    """

    heads: int
    query_rank: int | None  # q_lora_rank; None projects the queries directly
    latent_size: int  # kv_lora_rank
    content_size: int  # qk_nope_head_dim, the part of a query head that is not rotated
    value_size: int  # v_head_dim; in the absorbed form the cache's value is the latent, so `cache` has another
    scale: float
    rope: Rope  # turns the end of each head
    norm_epsilon: float  # of the compressed queries and keys

    @property
    def cache(self) -> KvSpec:
        return KvSpec(1, self.latent_size + self.rope.size, self.latent_size, latent=True)

    @property
    def caches(self) -> tuple[CacheSpec, ...]:
        return (self.cache,)

    @property
    def channels(self) -> int:
        """The width of a token's queries."""
        return self.heads * self.cache.key_size


@dataclass(frozen=True)
class GatedDeltaNet:
    """A recurrent mixer. It keeps a state of fixed size for each sequence, and nothing for each token."""

    key_heads: int
    value_heads: int  # a multiple of the key heads
    key_size: int
    value_size: int
    taps: int  # of the causal convolution over queries, keys and values
    heads_are_tiled: bool = False  # value head h reads key head h % key_heads; otherwise neighbours share one

    @property
    def channels(self) -> int:
        """All queries, then all keys, then all values."""
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size

    @property
    def convolution_state(self) -> StateSpec:
        """The convolution's earlier inputs."""
        return StateSpec("convolution", (self.taps - 1) * self.channels)

    @property
    def recurrent_state(self) -> StateSpec:
        """Each value head's matrix."""
        return StateSpec("delta rule", self.value_heads * self.key_size * self.value_size)

    @property
    def caches(self) -> tuple[CacheSpec, ...]:
        return self.convolution_state, self.recurrent_state

    @property
    def state_bytes(self) -> int:
        return 4 * (self.convolution_state.size + self.recurrent_state.size)


@dataclass(frozen=True)
class Dense:
    inner_size: int


@dataclass(frozen=True)
class RoutingRule:
    active: int  # experts per token
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalise: bool = False  # the chosen weights are made to sum to one
    scale: float = 1.0
    has_bias: bool = False  # which sways the choice but not the weights
    groups: int = 1  # experts are chosen only from the best `active_groups`
    active_groups: int = 1
    group_voters: int = 1  # a group ranks by the sum of this many of its best experts


@dataclass(frozen=True)
class Clamp:
    """The activation g * sigmoid(sharpness * g) * (u + 1), with gate g at most the limit and up u within it."""

    limit: float
    sharpness: float


@dataclass(frozen=True)
class Experts:
    count: int
    inner_size: int
    routing: RoutingRule
    shared: Dense | None = None  # sees every token
    shared_is_gated: bool = False  # by a sigmoid of its own
    has_biases: bool = False  # on the router's logits, and on each routed expert's three matmuls
    clamp: Clamp | None = None  # replaces silu(gate) * up in the routed experts


Attention = GroupedQueryAttention | LatentAttention
Mixer = Attention | GatedDeltaNet
FeedForward = Dense | Experts


@dataclass(frozen=True)
class Layer:
    mixer: Mixer
    feed_forward: FeedForward

    @property
    def is_recurrent(self) -> bool:
        """Whether it keeps nothing for each token."""
        return all(spec.kind == "state" for spec in self.mixer.caches)


@dataclass(frozen=True)
class ModelDescription:
    vocab_size: int
    hidden_size: int
    context_length: int
    norm_epsilon: float
    layers: tuple[Layer, ...]
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # multiplies what each mixer and feed-forward adds
    logit_scale: float = 1.0
    prediction_layer: Layer | None = None  # for multi-token prediction (MTP); None unless --speculate is mtp

    @property
    def all_layers(self) -> tuple[Layer, ...]:
        """Those with weights and a cache, by their numbers."""
        return (*self.layers, self.prediction_layer) if self.prediction_layer else self.layers

    @property
    def attention_layers(self) -> dict[int, Attention]:
        mixers = (layer.mixer for layer in self.all_layers)
        return {index: mixer for index, mixer in enumerate(mixers) if isinstance(mixer, Attention)}

    @property
    def recurrent_layers(self) -> dict[int, GatedDeltaNet]:
        mixers = (layer.mixer for layer in self.all_layers)
        return {index: mixer for index, mixer in enumerate(mixers) if isinstance(mixer, GatedDeltaNet)}

    @property
    def cache_groups(self) -> dict[CacheSpec, list[int]]:
        """Each distinct spec and the layers that have it. Pools and a chunk's tables are in this order."""
        groups: dict[CacheSpec, list[int]] = {}
        for index, layer in enumerate(self.all_layers):
            for spec in layer.mixer.caches:
                groups.setdefault(spec, []).append(index)
        return groups

    @property
    def window(self) -> int | None:
        """The widest of the sliding windows, if a layer has one."""
        return max((spec.window or 0 for spec in self.cache_groups if isinstance(spec, KvSpec)), default=0) or None

    @property
    def needs_snapshots(self) -> bool:
        """Whether a sequence has a window or a state, so that its pages alone are too little to resume it from."""
        return any(spec.kind != "paged" for spec in self.cache_groups)

    @property
    def expert_layers(self) -> dict[int, Experts]:
        feed_forwards = (layer.feed_forward for layer in self.all_layers)
        return {index: experts for index, experts in enumerate(feed_forwards) if isinstance(experts, Experts)}
