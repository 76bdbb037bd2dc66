"""The delta rule for long chunks, in the chunked form that turns most of its work into matmuls."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch

from engine.backends.cuda.attention.cache import saturate
from engine.backends.cuda.recurrence.interface import DeltaVectors, Recurrence
from engine.backends.cuda.recurrence.metadata import NO_SLOT, StateMetadata
from engine.backends.cuda.recurrence.torch_recurrence import split_heads
from engine.backends.interface import Chunk
from engine.backends.reference.delta_net import log_decays_of
from ktcore.description import GatedDeltaNet

# flash-linear-attention's `chunk_gated_delta_rule` or `chunk_kda`.
ChunkedRule = Callable[..., tuple[torch.Tensor, torch.Tensor]]

SHORTEST_CHUNK = 128  # for fewer tokens, one launch of the recurrent kernel costs less than the dozens of a segment
# Tokens times heads in one segment. This bounds the scratch. It is also the most for which the library's KDA keeps to
# the kernels that the self-check has compiled and tuned.
_MOST_HEADS = 1024 * 64


class _ShortChunks(NamedTuple):
    rows: torch.Tensor  # of the step
    metadata: StateMetadata  # as if the step had no others


class ChunkedRecurrence:
    """Gives an eager step's long chunks to flash-linear-attention, and everything else to a recurrent kernel.

    The library gives only the state after its last token. So a chunk goes in segments, which end at each token whose
    state is to be kept. Its matmuls take float16, and the state stays float32.
    """

    def __init__(self, recurrent: Recurrence, gated_delta_rule: ChunkedRule, kda: ChunkedRule) -> None:
        self._recurrent, self._gated_delta_rule, self._kda = recurrent, gated_delta_rule, kda
        self._short: WeakKeyDictionary[StateMetadata, _ShortChunks] = WeakKeyDictionary()  # for all of a step's layers

    def convolve(
        self, metadata: StateMetadata, states: torch.Tensor, weights: torch.Tensor, x: torch.Tensor
    ) -> torch.Tensor:
        return self._recurrent.convolve(metadata, states, weights, x)

    def delta_rule(
        self,
        metadata: StateMetadata,
        states: torch.Tensor,
        net: GatedDeltaNet,
        weights: DeltaVectors,
        mixed: torch.Tensor,
        dt: torch.Tensor,
        beta: torch.Tensor,
    ) -> torch.Tensor:
        is_long, inputs = np.diff(metadata.host.row_starts) >= SHORTEST_CHUNK, (mixed, dt, beta)
        if metadata.is_bucket or not is_long.any():
            return self._recurrent.delta_rule(metadata, states, net, weights, *inputs)
        out = mixed.new_empty(metadata.rows, net.value_heads * net.value_size)
        if not is_long.all():
            if metadata not in self._short:
                self._short[metadata] = _short_chunks(metadata, np.flatnonzero(~is_long).tolist())
            rows, part = self._short[metadata]
            out[rows] = self._recurrent.delta_rule(part, states, net, weights, *(each[rows] for each in inputs))
        for chunk in np.flatnonzero(is_long).tolist():
            source = int(metadata.host.sources[chunk])
            state = torch.zeros_like(states[0]) if source == NO_SLOT else states[source]
            for segment in _segments(metadata, chunk, max(1, _MOST_HEADS // net.value_heads)):
                out[segment], state = self._advance(state, net, weights, *(each[segment] for each in inputs))
                if (slot := int(metadata.host.kept[segment.stop - 1])) != NO_SLOT:
                    states[slot] = state
        return out

    def _advance(
        self,
        state: torch.Tensor,
        net: GatedDeltaNet,
        weights: DeltaVectors,
        mixed: torch.Tensor,
        dt: torch.Tensor,
        beta: torch.Tensor,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """A segment's results, and the state after it. The library takes a batch of [token, head, value]."""
        queries, keys, values = (saturate(heads[None, :, :, 0], torch.float16) for heads in split_heads(net, mixed))
        log_decays = log_decays_of(net, weights.decay_rates, dt + weights.dt_bias)[None]
        rule = self._kda if net.kda_rank else self._gated_delta_rule
        out, state = rule(
            q=queries,
            k=keys,
            v=values,
            g=log_decays if net.kda_rank else log_decays[..., 0],
            beta=beta.sigmoid()[None],
            scale=net.key_size**-0.5,
            initial_state=state.view(1, net.value_heads, net.key_size, net.value_size),
            output_final_state=True,
        )
        return out[0].flatten(1), state.flatten()


def _segments(metadata: StateMetadata, chunk: int, longest: int) -> list[slice]:
    start, end = metadata.host.row_starts[chunk : chunk + 2].tolist()
    after_kept = start + 1 + np.flatnonzero(metadata.host.kept[start:end] != NO_SLOT)
    return [slice(*edges) for edges in pairwise(sorted({*range(start, end, longest), *after_kept.tolist(), end}))]


def _short_chunks(metadata: StateMetadata, which: Sequence[int]) -> _ShortChunks:
    host, device = metadata.host, metadata.device.kept.device
    rows, chunks = [], []
    for chunk in which:
        own, source = range(*host.row_starts[chunk : chunk + 2]), int(host.sources[chunk])
        kept = [(count, int(host.kept[row])) for count, row in enumerate(own, 1) if host.kept[row] != NO_SLOT]
        chunks.append(Chunk([0] * len(own), 0 if source == NO_SLOT else 1, [[source]], kept))
        rows += list(own)
    return _ShortChunks(torch.tensor(rows).to(device, non_blocking=True), StateMetadata.for_step(chunks, device))
