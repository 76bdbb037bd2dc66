"""Small copies between the host and a card that do not wait for the work queued before them.

The driver may hold a copy of pageable memory back until the stream is idle, so all of these use pinned memory.
"""

from typing import Any

import torch
from numpy.typing import NDArray


def host_zeros(count: int, device: torch.device, *, is_pinned: bool) -> torch.Tensor:
    """An int32 table to upload from. A pinned one must not be written again until its upload is done."""
    return torch.zeros(count, dtype=torch.int32, pin_memory=is_pinned and device.type == "cuda")


def upload(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    """torch's allocator keeps the pinned copy until the card has read it."""
    values = torch.from_numpy(array)
    return (values.pin_memory() if device.type == "cuda" else values).to(device, non_blocking=True)


def download(values: torch.Tensor) -> torch.Tensor:
    """The result may be read only once the card has done the work queued so far. torch makes it pinned."""
    return values.to("cpu", non_blocking=True)
