"""A pool of torch tensors as bytes, for the backends that use torch."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray


class TensorPages:
    """`Pages` over layers that have a row for each page, on any devices. Each call returns when its copies are done."""

    def __init__(self, layers: Sequence[torch.Tensor], count: int, identity: str) -> None:
        self._layers, self._count = [layer.view(torch.uint8) for layer in layers if layer.numel()], count
        self._sizes = [layer.shape[1] for layer in self._layers]
        self.nbytes = sum(self._sizes)
        self.identity = f"{identity} bytes={self.nbytes}"

    def read(self, page: int, out: NDArray[np.uint8]) -> None:
        for in_pool, on_host in self._parts(page, out):
            on_host.copy_(in_pool)

    def write(self, page: int, source: NDArray[np.uint8]) -> None:
        writable = source if source.flags.writeable else source.copy()  # torch wraps nothing read-only
        for in_pool, on_host in self._parts(page, writable):
            in_pool.copy_(on_host)

    def move(self, source: int, target: int) -> None:
        for layer in self._layers:
            layer[target] = layer[source]
        for layer in {layer.device: layer for layer in self._layers}.values():
            layer[target, 0].item()  # which waits for that device

    def _parts(self, page: int, buffer: NDArray[np.uint8]) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        if buffer.shape != (self.nbytes,):
            raise ValueError("the buffer is not the size of a page")
        if not 0 <= page < self._count:
            raise ValueError("a page is outside the cache")
        on_host = torch.split(torch.from_numpy(buffer), self._sizes)
        return zip((layer[page] for layer in self._layers), on_host, strict=True)
