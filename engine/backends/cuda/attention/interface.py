"""What the cuda backend asks of an attention kernel."""

from dataclasses import dataclass
from typing import Protocol

import torch

from engine.backends.cuda.attention.cache import LayerCache
from engine.backends.cuda.attention.metadata import AttentionMetadata
from ktcore.description import Attention as Mixer
from ktcore.description import GroupedQueryAttention, KvSpec


@dataclass(frozen=True)
class Heads:
    """All that a kernel knows of a layer. Layers with equal `Heads` share a kernel and its plans."""

    cache: KvSpec
    count: int  # of query heads
    scale: float
    has_sinks: bool = False
    looks_ahead: bool = False  # an image's tokens attend to its later ones; such a layer has other `Heads` for text

    @classmethod
    def of(cls, mixer: Mixer, has_images: bool = False) -> "Heads":
        """In a step that has image tokens, or in one that has none."""
        if not isinstance(mixer, GroupedQueryAttention):
            return cls(mixer.cache, mixer.heads, mixer.scale)
        return cls(mixer.cache, mixer.heads, mixer.scale, mixer.has_sinks, has_images and mixer.sees_whole_images)

    @property
    def group(self) -> int:
        """The GQA group size: how many query heads read each KV head."""
        return self.count // self.cache.heads


class Attention(Protocol):
    @property
    def suits_graphs(self) -> bool:
        """Whether a CUDA graph is worth having. If not, a captured step would always read the longest context."""

    def plan(self, *parts: AttentionMetadata) -> None:
        """Prepares for a step on the host. Call it after each `metadata.fill`, outside any capture.

        An eager step may come in several parts, which are then attended one by one. That may undo the plan of any
        other metadata but a bucket's. The device must have finished the copies of the plan before, because FlashInfer
        reuses the pinned memory that it copies plans from. Planning a bucket does not wait for the device.
        """

    def store(self, metadata: AttentionMetadata, cache: LayerCache, keys: torch.Tensor, values: torch.Tensor) -> None:
        """`Operations.write_cache` for the metadata's rows. It needs no plan, and never waits for the device."""

    def attend(
        self,
        metadata: AttentionMetadata,
        cache: LayerCache,
        queries: torch.Tensor,
        sinks: torch.Tensor | None = None,
        ahead: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """`Operations.attend` for the metadata's rows, in the queries' dtype. It never waits for the device.

        With float16 queries, FlashInfer and Triton launch only attention and the merge of its splits. The metadata is
        that of the cache's group. Sinks are float32, one for each query head.

        `ahead` is for heads that look ahead, and never comes with a bucket. It is int32, and says for each row how many
        of its chunk's later tokens it attends to.
        """
