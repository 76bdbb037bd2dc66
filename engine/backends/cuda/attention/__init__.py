"""Paged attention, for grouped-query attention (GQA) and multi-head latent attention (MLA).

The FlashInfer and Triton modules need optional packages, so they are imported on demand.
"""

from engine.backends.cuda.attention.cache import KvDtype, LayerCache
from engine.backends.cuda.attention.interface import Attention, Heads
from engine.backends.cuda.attention.metadata import AttentionMetadata
from engine.backends.cuda.attention.torch_attention import TorchAttention

__all__ = ["Attention", "AttentionMetadata", "Heads", "KvDtype", "LayerCache", "TorchAttention"]
