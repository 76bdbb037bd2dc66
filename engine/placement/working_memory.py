"""Estimates, from above, of the memory that a step works in. A width is a token's number of float32 values."""

from engine.model import Model
from engine.weights.expansion import key_expansion
from ktcore.description import (
    Dense,
    GatedDeltaNet,
    GroupedQueryAttention,
    LatentAttention,
    Layer,
    Mixer,
    ModelDescription,
)
from ktcore.settings import Settings

PROCESS_BYTES = 512 * 2**20  # the daemons' interpreters, or a card's driver context
# Kept free on each card beside what was measured, for kernels that are loaded later and for steps of other shapes.
RESERVE_BYTES = 384 * 2**20

# The most that one kernel takes at any length: a piece of expanded MLA, cuBLAS's tiles, or the experts' outputs.
_WORKSPACE_BYTES = 256 * 2**20
_BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)  # none above the matmuls' SYNC_FREE_TOKENS
_ROWS_PER_SPECULATING_REQUEST = 8
# With more rows, the workers take far longer over a layer than Python takes to launch it. A graph would gain nothing,
# and each keeps its logits in VRAM.
_MOST_ROWS_BESIDE_WORKERS = 64
_BYTES_PER_GRAPH, _SCRATCH_BYTES_PER_ROW = 8 * 2**20, 2**20  # the graphs share the scratch of the largest


def on_cpu(description: ModelDescription, tokens: int, requests: int) -> int:
    """With no card: a few copies of the widest values that a token has, and the logits."""
    streams = description.residual.streams if description.residual else 0
    width = (8 + 6 * streams) * description.hidden_size + max(map(_cpu_width, description.all_layers))
    width += 3 * description.image_row_size  # as the engine holds them, as a lookup gives them, and in its buffers
    return PROCESS_BYTES + 4 * (tokens * width + requests * description.vocab_size)


def for_expanded_mla(model: Model, tokens: int) -> int:
    """Each layer's transposed weights, and for one layer the whole context's keys and a segment's results."""
    weights = scratch = 0
    for index, layer in enumerate(model.description.all_layers):
        if isinstance(mla := layer.mixer, LatentAttention) and not mla.cache.is_sparse:
            weights += key_expansion(*(model.tensors[f"blk.{index}.attn_{part}_b"] for part in "kv")).nbytes
            results = 2 * tokens * mla.heads * mla.value_size
            scratch = 4 * (model.description.context_length * mla.cache.key_size + results)
    return weights + scratch


def beside_cards(description: ModelDescription, tokens: int, workers: int) -> int:
    """Beside a card, the CPU runs only routed experts. Each worker has every input, and its slice of the rest."""
    inner = (experts.routing.active * experts.inner_size for experts in description.expert_layers.values())
    return PROCESS_BYTES + 4 * tokens * (workers * description.hidden_size + max(inner, default=0))


def on_card(description: ModelDescription, settings: Settings, tokens: int, *, has_output: bool) -> int:
    graphs = graph_bytes(description, bucket_sizes(settings, tokens), has_output=has_output)
    return PROCESS_BYTES + RESERVE_BYTES + graphs + card_activation_bytes(description, tokens)


def card_activation_bytes(description: ModelDescription, tokens: int) -> int:
    """On a card a value is freed after its last use, so a step needs only what the widest part of a layer does."""
    hidden, streams = description.hidden_size, description.residual.streams if description.residual else 0
    widths: list[float] = [3 * streams * hidden]
    for layer in description.all_layers:
        widths += [_mixer_width(layer.mixer), _feed_forward_width(layer, hidden)]
        widths += [6 * layer.ngrams.channels] if layer.ngrams else []
    return int(4 * tokens * ((3 + streams) * hidden + description.image_row_size + max(widths))) + _WORKSPACE_BYTES


def bucket_sizes(settings: Settings, chunk_size: int) -> list[int]:
    """The rows of each CUDA graph."""
    if not settings.use_cuda_graph:
        return []
    rows = (settings.max_batch_size or 1) * (1 if settings.speculate == "off" else _ROWS_PER_SPECULATING_REQUEST)
    if settings.expert_workers:
        rows = min(rows, max(settings.max_batch_size or 1, _MOST_ROWS_BESIDE_WORKERS))
    largest = min(rows, chunk_size, _BUCKETS[-1])
    return [*(size for size in _BUCKETS if size < largest), largest]


def graph_bytes(description: ModelDescription, buckets: list[int], *, has_output: bool) -> int:
    """Each graph keeps its logits, and capping them takes two more copies of one graph's."""
    largest = max(buckets, default=0)
    logit_rows = sum(buckets) + (2 * largest if description.logit_cap else 0) if has_output else 0
    return _BYTES_PER_GRAPH * len(buckets) + _SCRATCH_BYTES_PER_ROW * largest + 4 * logit_rows * description.vocab_size


def _cpu_width(layer: Layer) -> int:
    network = layer.feed_forward
    inner = network.inner_size * (1 if isinstance(network, Dense) else network.routing.active)
    ngrams = 2 * layer.ngrams.channels if layer.ngrams else 0
    return 4 * layer.mixer.channels + _indexer_width(layer.mixer) + inner + ngrams


def _mixer_width(mixer: Mixer) -> float:
    """A matmul's input also has a float16 copy, which is the halves here."""
    if isinstance(mixer, LatentAttention) and not mixer.cache.is_sparse:  # a long chunk takes the expanded form
        queries = mixer.heads * (mixer.content_size + mixer.rope.size)
        return queries + max(queries, 1.5 * mixer.heads * mixer.value_size)
    if isinstance(mixer, GroupedQueryAttention):
        keys_and_values = 2 * mixer.kv_heads * mixer.head_size
        return (3.5 + 2 * mixer.is_gated) * mixer.channels + keys_and_values + _indexer_width(mixer)
    return mixer.channels + max(2.5 * mixer.channels, _indexer_width(mixer))


def _indexer_width(mixer: Mixer) -> int:
    if isinstance(mixer, GatedDeltaNet) or not (indexer := mixer.indexer):
        return 0
    return 2 * indexer.heads * indexer.head_size + 2 * indexer.lists * indexer.list_size


def _feed_forward_width(layer: Layer, hidden: int) -> float:
    network = layer.feed_forward
    if isinstance(network, Dense):
        return 2.5 * network.inner_size + hidden
    shared = 2.5 * network.shared.inner_size if network.shared else 0
    # The streamed experts' sum stays while the held ones run, and so do the rows that a group of them was given.
    return max(1.5 * network.routing.active * network.inner_size, shared) + 4 * hidden
