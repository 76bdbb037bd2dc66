"""What the parts of the decoder share: a backend's operations, applied with tensors that are found by name."""

import functools
from typing import Generic

import numpy as np

from engine.model.loader import Model
from engine.model.operations import Operations, Projection, Rows
from engine.weights.tensor import Tensor, from_array


class Block(Generic[Rows]):
    """The tensors whose names have one prefix, such as a layer's `blk.3.`."""

    def __init__(self, model: Model, operations: Operations[Rows], prefix: str) -> None:
        self.model = model
        self.ops = operations
        self.epsilon = model.description.norm_epsilon
        self._prefix = prefix

    def tensor(self, name: str) -> Tensor:
        return self.model.tensors[self._prefix + name]

    def optional(self, name: str) -> Tensor | None:
        return self.model.tensors.get(self._prefix + name)

    def norm(self, x: Rows, name: str, head_size: int | None = None, epsilon: float | None = None) -> Rows:
        return self.ops.rms_norm(x, self.tensor(name), epsilon or self.epsilon, head_size)

    def plain_norm(self, x: Rows, head_size: int) -> Rows:
        """An RMSNorm with no weight."""
        return self.ops.rms_norm(x, ones(head_size), self.epsilon, head_size)

    def project(self, x: Rows, *names: str) -> list[Rows]:
        return self.ops.linear(x, *(Projection(self.tensor(name), self.optional(f"{name}.bias")) for name in names))

    def project_through(self, x: Rows, *names: str) -> Rows:
        """By each matrix in turn."""
        for name in names:
            (x,) = self.project(x, name)
        return x


@functools.cache
def ones(size: int) -> Tensor:
    return from_array(np.ones(size, np.float32))
