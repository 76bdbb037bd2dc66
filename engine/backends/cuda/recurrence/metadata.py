"""Which slots a step's chunks take their recurrent state from, and which they leave it in."""

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch

from engine.backends.cuda.attention.metadata import Integers, aligned
from engine.backends.cuda.transfers import host_zeros
from engine.backends.interface import Chunk

Array = TypeVar("Array")

NO_SLOT = -1  # as an index, this is the spare slot


class StateTables(NamedTuple, Generic[Array]):
    """All int32. Chunk r has rows [row_starts[r], row_starts[r + 1])."""

    row_starts: Array
    sources: Array  # for each chunk; with no slot it starts from zero
    row_chunks: Array
    kept: Array  # for each row, the slot that gets the state after it


class StateMetadata:
    """Owns a step's `StateTables`, on the host and on a device.

    The device's tables keep their addresses from one `fill` to the next, so a CUDA graph can read them. A bucket's
    host tables are pinned, with the same rule as in `AttentionMetadata`.
    """

    def __init__(self, rows: int, chunks: int, device: torch.device, group: int, *, is_bucket: bool) -> None:
        self.rows, self.chunks, self.is_bucket = rows, chunks, is_bucket
        self._group = group
        sizes = chunks + 1, chunks, rows, rows
        self._host = host_zeros(len(sizes) * aligned(max(sizes)), device, is_pinned=is_bucket).view(len(sizes), -1)
        self._device = torch.zeros(self._host.shape, dtype=torch.int32, device=device)
        self.host: StateTables[Integers] = StateTables(
            *(self._host[at, :size].numpy() for at, size in enumerate(sizes))
        )
        self.device: StateTables[torch.Tensor] = StateTables(
            *(self._device[at, :size] for at, size in enumerate(sizes))
        )

    @classmethod
    def for_step(cls, chunks: Sequence[Chunk], device: torch.device, group: int = 0) -> "StateMetadata":
        """For an eager step: sized to these chunks exactly, and already filled."""
        metadata = cls(sum(len(chunk.tokens) for chunk in chunks), len(chunks), device, group, is_bucket=False)
        metadata.fill(chunks)
        return metadata

    @classmethod
    def for_bucket(cls, rows: int, device: torch.device, group: int = 0) -> "StateMetadata":
        """For a CUDA graph: takes any chunks with at most `rows` tokens in all. It starts as all padding."""
        metadata = cls(rows, rows, device, group, is_bucket=True)
        metadata.fill([])
        return metadata

    def fill(self, chunks: Sequence[Chunk]) -> None:
        """A padded row is a chunk of its own, which keeps nothing. The chunks that are then left over have no rows."""
        counts = [len(chunk.tokens) for chunk in chunks]
        if sum(counts) > self.rows:
            raise ValueError(f"the step does not fit metadata of {self.rows} rows")
        counts += [1] * (self.rows - sum(counts))
        counts += [0] * (self.chunks - len(counts))
        host = self.host
        np.cumsum(counts, out=host.row_starts[1:])
        host.row_chunks[:] = np.repeat(np.arange(self.chunks), counts)
        host.sources[:], host.kept[:] = NO_SLOT, NO_SLOT
        for index, chunk in enumerate(chunks):
            if chunk.start:
                host.sources[index] = chunk.tables[self._group][0]
            for count, slot in chunk.kept_states:
                host.kept[host.row_starts[index] + count - 1] = slot
        self._device.copy_(self._host, non_blocking=True)
