"""A layer, and a whole model."""

from dataclasses import dataclass

from ktcore.description.caches import CacheSpec
from ktcore.description.feed_forward import Experts, FeedForward
from ktcore.description.mixers import Attention, GatedDeltaNet, GroupedQueryAttention, Mixer
from ktcore.description.residuals import HyperConnections, NgramEmbedding, ResidualRule


@dataclass(frozen=True)
class Layer:
    mixer: Mixer
    feed_forward: FeedForward
    has_post_norms: bool = False  # each sublayer's result is normalised before it is added
    has_output_scale: bool = False  # a learned number multiplies the residual stream after the layer
    ngrams: NgramEmbedding | None = None  # comes before the mixer

    @property
    def caches(self) -> tuple[CacheSpec, ...]:
        return (*self.mixer.caches, *([self.ngrams.convolution_state] if self.ngrams else ()))

    @property
    def is_recurrent(self) -> bool:
        """Whether it keeps nothing for each token."""
        return all(spec.kind == "state" for spec in self.mixer.caches)


@dataclass(frozen=True)
class ImageInput:
    """A vision tower's rows take the place of the placeholder tokens' embeddings, after the embedding scale."""

    deepstack_layers: int = 0  # a row has a further part for each of the first layers, which is added to its result
    least_chunk_size: int = 1  # if images must be computed whole, the tokens of the largest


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
    prediction_layer: Layer | None = None  # for multi-token prediction (MTP); None unless --speculate uses it
    residual: ResidualRule = None
    logit_cap: float | None = None  # the logits become cap * tanh(logits / cap)
    images: ImageInput | None = None  # None unless the model is served with a vision tower

    @property
    def image_row_size(self) -> int:
        """The values that an image's token brings, which are none without a tower."""
        return self.hidden_size * (1 + self.images.deepstack_layers) if self.images else 0

    @property
    def needs_whole_spans(self) -> bool:
        """Whether a chunk must not end inside an image. It may always start inside one."""
        mixers = self.attention_layers.values()
        return any(isinstance(mixer, GroupedQueryAttention) and mixer.sees_whole_images for mixer in mixers)

    @property
    def all_layers(self) -> tuple[Layer, ...]:
        """Those with weights and a cache, by their numbers."""
        return (*self.layers, self.prediction_layer) if self.prediction_layer else self.layers

    def residual_of(self, layer: int) -> ResidualRule:
        """An MTP layer has the model's streams, and merges them by weights of its own.

        Where the model only averages its streams, as GLM-5.3 does, the layer reads that average and has one stream.
        """
        is_averaged = isinstance(self.residual, HyperConnections) and not self.residual.has_learned_head
        return None if is_averaged and layer >= len(self.layers) else self.residual

    @property
    def mtp_input_size(self) -> int:
        """Of the hidden state that an MTP layer reads, and that it hands on to a deeper draft."""
        rule = self.residual_of(len(self.layers))
        return self.hidden_size * (rule.streams if rule else 1)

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
            for spec in layer.caches:
                groups.setdefault(spec, []).append(index)
        return groups

    @property
    def window(self) -> int | None:
        """The widest of the sliding windows, if a layer's attention has one. A compressor's open groups are none."""
        return max((attention.cache.window or 0 for attention in self.attention_layers.values()), default=0) or None

    @property
    def needs_snapshots(self) -> bool:
        """Whether a sequence has a window or a state, so that its pages alone are too little to resume it from."""
        return any(spec.kind != "paged" for spec in self.cache_groups)

    @property
    def expert_layers(self) -> dict[int, Experts]:
        feed_forwards = (layer.feed_forward for layer in self.all_layers)
        return {index: experts for index, experts in enumerate(feed_forwards) if isinstance(experts, Experts)}
