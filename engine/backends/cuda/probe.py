"""Tries what the backend needs of the driver, without a model, for `ktserve doctor`."""

import ctypes
import mmap
import time

import numpy as np
import torch

from engine.backends.cuda.driver import Card

_COPY_BYTES = 128 * 2**20
_COPIES = 8


class DriverProbe:
    """Owns a buffer of shared memory that is pinned in the same way as the channel and the staging ring."""

    def __init__(self, card: Card, nbytes: int = _COPY_BYTES) -> None:
        self._card = card
        self._memory = np.frombuffer(mmap.mmap(-1, nbytes), np.uint8)
        card.pin(self._memory, self)

    def check_graph(self) -> None:
        """Raises unless every replay of a graph runs its host function, and then copies what that wrote."""
        card, shared = self._card, torch.from_numpy(self._memory[:8].view(np.int64))
        write_time = ctypes.cast(ctypes.CDLL(None).time, ctypes.c_void_p).value  # stores the time at its argument
        assert write_time
        on_card = torch.zeros(1, dtype=torch.int64, device=card.device)
        card.synchronize()
        end_capture = card.begin_capture()
        try:
            card.call_on_host(write_time, shared.data_ptr())
            on_card.copy_(shared, non_blocking=True)
        finally:
            replay = end_capture()
        for number in (1, 2):
            shared.zero_()
            replay()
            card.synchronize()
            if not on_card.item():
                raise RuntimeError(f"replay {number} of a CUDA graph did not run its host function")

    def copy_rate(self) -> float:
        """Bytes a second, to the card."""
        card, source = self._card, torch.from_numpy(self._memory)
        target = torch.empty_like(source, device=card.device)
        card.copy_on_side_stream(target, source, card.record_event()).synchronize()
        started = time.perf_counter()
        for _ in range(_COPIES):
            copied = card.copy_on_side_stream(target, source, card.record_event())
        copied.synchronize()
        return _COPIES * len(source) / (time.perf_counter() - started)
