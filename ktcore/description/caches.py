"""What a layer keeps from one step to the next."""

from dataclasses import dataclass
from typing import ClassVar, Literal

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
    is_sparse: bool = False  # it is read at scattered entries, so each entry is stored in one piece
    name: str = ""  # of a cache that serves an indexer or a compressor. Such a cache is always float16.

    @property
    def kind(self) -> CacheKind:
        return "window" if self.window else "paged"

    @property
    def values_per_entry(self) -> int:
        return self.heads * (self.key_size + (0 if self.latent else self.value_size))

    def bytes_per_entry(self, kv_dtype: Literal["f16", "int16", "int8"]) -> int:
        """On the cpu backend, which pads a dense cache's values to 16. Integer codes come in groups with a scale of two
        bytes: 32 codes in int8, and in int16 a whole key or value, or as much of a latent key as its value has.
        """
        padded = -(-self.value_size // 16) * 16
        sizes = self.key_size, 0 if self.latent else self.value_size if self.is_sparse else padded
        if kv_dtype == "f16" or self.name:
            return self.heads * 2 * sum(sizes)
        code_bytes, group = (1, 32) if kv_dtype == "int8" else (2, padded if self.latent else max(sizes))
        return self.heads * sum(code_bytes * (size + size % 2) + 2 * -(-size // group) for size in sizes)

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
