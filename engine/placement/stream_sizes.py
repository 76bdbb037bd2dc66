"""The RAM and VRAM that it takes to copy experts from the workers to a card. Start-up and `plan` both use these sums.

Each function takes the routed experts of the layers that the workers serve.
"""

import itertools
import math
from collections.abc import Collection

from engine.weights.gated import GatedWeights

MIN_BUFFERS = 2  # on each card: it multiplies by the experts in one while the other is filled

_ALIGNMENT = 256
_RING_BYTES = 256 * 2**20  # 10 ms of PCIe 4.0, which outlasts the Python that queues a layer's attention
_MIN_RING_EXPERTS = 4
_BUFFER_BYTES = 128 * 2**20  # milliseconds of PCIe, so that the launches for a buffer's experts do not show
_MAX_PREFETCH_BYTES = 2**30  # 40 ms of PCIe 4.0, for the attention of a full chunk
_PREFETCH_SHARE = 1 / 8  # of the spare VRAM


def matrix_offsets(weights: GatedWeights) -> list[int]:
    """Where an expert's gate, up and down matrices start in a slot, and where the slot ends."""
    sizes = (math.ceil(tensor.nbytes // tensor.count / _ALIGNMENT) * _ALIGNMENT for tensor in weights)
    return list(itertools.accumulate(sizes, initial=0))


def slot_bytes(weights: GatedWeights) -> int:
    """The room for one expert, in the staging ring or on a card."""
    return matrix_offsets(weights)[-1]


def ring_bytes(layers: Collection[GatedWeights]) -> int:
    """The pinned RAM of the staging ring. An engine has one, whatever the number of its cards and workers."""
    two_layers = 2 * max(weights.gate.count * slot_bytes(weights) for weights in layers)
    return max(min(_RING_BYTES, two_layers), _MIN_RING_EXPERTS * max(map(slot_bytes, layers)))


def experts_per_buffer(weights: GatedWeights) -> int:
    return max(1, min(_BUFFER_BYTES // slot_bytes(weights), weights.gate.count))


def buffer_bytes(layers: Collection[GatedWeights]) -> int:
    """The VRAM of one of the buffers that streamed experts pass through."""
    return max(experts_per_buffer(weights) * slot_bytes(weights) for weights in layers)


def count_buffers(layers: Collection[GatedWeights], spare: int) -> int:
    """How many buffers a card gets, if it has `spare` bytes for the KV pool and experts once it has `MIN_BUFFERS`.

    Copies go on during a layer's attention only while there is a free buffer. More than a layer's worth is of no use.
    """
    one_layer = max(math.ceil(weights.gate.count / experts_per_buffer(weights)) for weights in layers)
    size = buffer_bytes(layers)
    affordable = MIN_BUFFERS + int(spare * _PREFETCH_SHARE) // size
    return max(MIN_BUFFERS, min(one_layer, _MAX_PREFETCH_BYTES // size, affordable))
