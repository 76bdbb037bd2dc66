"""The mixers: attention with its indexers and compressors, and the delta net."""

from dataclasses import dataclass, replace
from typing import Literal

from ktcore.description.caches import CacheSpec, KvSpec, StateSpec


@dataclass(frozen=True)
class Rope:
    """Rotary position embedding, with any context scaling already worked into its numbers."""

    frequencies: tuple[float, ...]  # radians per position, for each pair of values
    magnitude: float  # multiplies the cosines and sines
    interleaved: bool  # a pair is two neighbours; otherwise its values are half the size apart
    lag: int = 0  # a row is rotated as if it stood this many positions earlier
    # With multimodal RoPE (M-RoPE), which of a token's time, row and column (0, 1 or 2) turns each pair. It is empty
    # when the model is served without a vision tower, since for text the three are the token's place in the cache.
    axes: tuple[int, ...] = ()

    @property
    def size(self) -> int:
        return 2 * len(self.frequencies)


@dataclass(frozen=True)
class Compressor:
    """Pools each group of `ratio` consecutive tokens into one entry, which exists from the group's last token on."""

    ratio: int
    size: int  # of an entry
    is_gated: bool = True  # each channel is weighed by a softmax over the tokens' gates; otherwise they are averaged
    # A token then brings two halves of `size` values. Its second goes into its own group's entry, its first into the
    # next group's.
    overlaps: bool = False

    @property
    def width(self) -> int:
        """Of a token's values, and of its gates."""
        return self.size * (1 + self.overlaps)

    def open_groups(self, name: str) -> KvSpec:
        """A window over the values and gates of the tokens that the next entry will pool."""
        window = self.ratio * (1 + self.overlaps)
        return KvSpec(1, self.width, self.width * self.is_gated, window=window, is_sparse=True, name=f"{name} groups")


@dataclass(frozen=True)
class Indexer:
    """Picks the positions that sparse attention reads, by a small attention of its own with one key head.

    A key scores the sum over the heads of weight * relu(query . key). The `top_k` best keys that a token can see are
    picked, and of two equal scores the earlier wins.
    """

    heads: int
    head_size: int
    top_k: int
    norm_epsilon: float
    rope: Rope | None = None
    rope_offset: int = 0  # within a head
    compressor: Compressor | None = None  # a key then stands for a group of tokens
    # LayerNorm acts on each token's key, before any compressor. RMSNorm acts on the key that is stored.
    key_norm: Literal["layer", "rms"] = "layer"
    has_query_norm: bool = False
    weighs_heads: bool = True  # by a projection of the input; otherwise each weight is one
    span: int = 1  # a pick stands for this many consecutive entries of the attention's own cache
    selects_tail: bool = False  # the tokens after the last whole span are always read
    # MiniMax-M3 picks blocks of `span` keys instead. Each head picks for one KV head, a block scores as its best
    # query . key, and this many blocks, ending with the token's own, are always among the `top_k`.
    local_blocks: int | None = None

    @property
    def cache(self) -> KvSpec:
        ratio = self.compressor.ratio if self.compressor else 1
        return KvSpec(1, self.head_size, 0, tokens_per_entry=ratio, is_sparse=True, name="indexer")

    @property
    def caches(self) -> tuple[CacheSpec, ...]:
        return (self.cache, self.compressor.open_groups("indexer")) if self.compressor else (self.cache,)

    @property
    def lists(self) -> int:
        """How many lists of positions a token gets."""
        return 1 if self.local_blocks is None else self.heads

    @property
    def list_size(self) -> int:
        return self.top_k * self.span + (self.span - 1) * self.selects_tail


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
    has_value_norm: bool = False  # an RMSNorm of each head, with no weight
    keys_are_values: bool = False  # one projection gives both, before their norms and RoPE
    indexer: Indexer | None = None  # its queries are a projection of the input
    sees_whole_images: bool = False  # an image's tokens also attend to the later ones of that image

    @property
    def cache(self) -> KvSpec:
        return KvSpec(self.kv_heads, self.head_size, self.head_size, window=self.window, is_sparse=bool(self.indexer))

    @property
    def caches(self) -> tuple[CacheSpec, ...]:
        return (self.cache, *(self.indexer.caches if self.indexer else ()))

    @property
    def channels(self) -> int:
        """The width of a token's queries."""
        return self.heads * self.cache.key_size


@dataclass(frozen=True)
class Temperature:
    """Llama 4's scaling of the queries, by 1 + beta * ln(1 + position // period)."""

    beta: float
    period: int


@dataclass(frozen=True)
class LatentAttention:
    """Multi-head latent attention (MLA), as in DeepSeek.

    The KV cache holds one compressed vector for each token, which all heads read. In the absorbed form, each head's
    key and value projections are applied to its query and its output, and not to the cache. Only the cuda backend also
    has the expanded form, for long chunks.
    """

    heads: int
    query_rank: int | None  # q_lora_rank; None projects the queries directly
    latent_size: int  # kv_lora_rank
    content_size: int  # qk_nope_head_dim, the part of a query head that is not rotated
    value_size: int  # v_head_dim; in the absorbed form the cache's value is the latent, so `cache` has another
    scale: float
    rope: Rope  # turns the end of each head; it may have no frequencies
    norm_epsilon: float  # of the compressed queries and keys
    indexer: Indexer | None = None  # DeepSeek sparse attention (DSA). Its queries come from the compressed queries.
    shares_selection: bool = False  # it has no indexer, and reads the positions that the last indexer picked
    temperature: Temperature | None = None

    @property
    def cache(self) -> KvSpec:
        is_sparse = bool(self.indexer) or self.shares_selection
        return KvSpec(1, self.latent_size + self.rope.size, self.latent_size, latent=True, is_sparse=is_sparse)

    @property
    def caches(self) -> tuple[CacheSpec, ...]:
        return (self.cache, *(self.indexer.caches if self.indexer else ()))

    @property
    def channels(self) -> int:
        """The width of a token's queries."""
        return self.heads * self.cache.key_size


@dataclass(frozen=True)
class CompressedAttention:
    """DeepSeek-V4's attention: one softmax, with sinks, over a sliding window and over a compressed sequence.

    All heads share one vector for each entry, which is both key and value. Since the values are rotated too, the
    output is rotated back by the query's position.
    """

    heads: int
    head_size: int
    query_rank: int
    output_groups: int  # the heads are projected in this many groups, each to `output_rank` values
    output_rank: int
    window: int
    rope: Rope  # turns the end of each head
    compressor: Compressor | None = None  # None attends to the window alone
    indexer: Indexer | None = None  # None attends to the whole compressed sequence

    @property
    def scale(self) -> float:
        return float(self.head_size**-0.5)

    @property
    def cache(self) -> KvSpec:
        return KvSpec(1, self.head_size, self.head_size, latent=True, window=self.window, is_sparse=True)

    @property
    def compressed_cache(self) -> KvSpec:
        assert self.compressor
        return replace(self.cache, window=None, tokens_per_entry=self.compressor.ratio)

    @property
    def caches(self) -> tuple[CacheSpec, ...]:
        compressed = (self.compressed_cache, self.compressor.open_groups("attn")) if self.compressor else ()
        return (self.cache, *compressed, *(self.indexer.caches if self.indexer else ()))

    @property
    def channels(self) -> int:
        """The width of a token's queries."""
        return self.heads * self.head_size


@dataclass(frozen=True)
class GatedDeltaNet:
    """A recurrent mixer. It keeps a state of fixed size for each sequence, and nothing for each token."""

    key_heads: int
    value_heads: int  # a multiple of the key heads
    key_size: int
    value_size: int
    taps: int  # of the causal convolution over queries, keys and values
    heads_are_tiled: bool = False  # value head h reads key head h % key_heads; otherwise neighbours share one
    gate_function: Literal["sigmoid", "silu"] = "silu"  # of the output's gate
    # Kimi delta attention (KDA) has a dt, and so a decay, for each key channel and not only for each head. Its dt and
    # its gate are projected through this rank, and its queries, keys and values each by a matrix of their own.
    kda_rank: int | None = None
    # With a floor, the logarithm of a decay is floor * sigmoid(-rate * dt), and otherwise rate * softplus(dt).
    decay_floor: float | None = None

    @property
    def dt_size(self) -> int:
        return self.value_heads * (self.key_size if self.kda_rank else 1)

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


Attention = GroupedQueryAttention | LatentAttention | CompressedAttention
Mixer = Attention | GatedDeltaNet
