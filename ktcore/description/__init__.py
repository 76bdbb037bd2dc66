"""A model as data. Each layer names a mixer and a feed-forward, and one decoder runs them all."""

from ktcore.description.caches import CacheKind, CacheShape, CacheSpec, KvSpec, StateSpec
from ktcore.description.feed_forward import MAX_NGRAM_SIZE, Activation, Clamp, Dense, Experts, FeedForward, RoutingRule
from ktcore.description.mixers import (
    Attention,
    CompressedAttention,
    Compressor,
    GatedDeltaNet,
    GroupedQueryAttention,
    Indexer,
    LatentAttention,
    Mixer,
    Rope,
    Temperature,
)
from ktcore.description.model import ImageInput, Layer, ModelDescription
from ktcore.description.residuals import GatedStreams, HyperConnections, NgramEmbedding, ResidualRule

__all__ = [
    "MAX_NGRAM_SIZE",
    "Activation",
    "Attention",
    "CacheKind",
    "CacheShape",
    "CacheSpec",
    "Clamp",
    "CompressedAttention",
    "Compressor",
    "Dense",
    "Experts",
    "FeedForward",
    "GatedDeltaNet",
    "GatedStreams",
    "GroupedQueryAttention",
    "HyperConnections",
    "ImageInput",
    "Indexer",
    "KvSpec",
    "LatentAttention",
    "Layer",
    "Mixer",
    "ModelDescription",
    "NgramEmbedding",
    "ResidualRule",
    "Rope",
    "RoutingRule",
    "StateSpec",
    "Temperature",
]
