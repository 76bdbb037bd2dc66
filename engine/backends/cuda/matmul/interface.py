"""What the backend asks of a set of matmul kernels."""

from collections.abc import Sequence
from typing import Protocol

import torch

from engine.backends.cuda.matmul.weights import NO_EXTRAS, DeviceMatrices, ExpertExtras

SYNC_FREE_TOKENS = 256  # a step of up to this many tokens never waits for the device, and so can be captured

Projection = tuple[DeviceMatrices, torch.Tensor | None]  # with its bias


class Matmul(Protocol):
    """Rows come in as float32 or float16, and go out as float32: real models' sums overflow float16."""

    def embed(self, table: DeviceMatrices, tokens: torch.Tensor) -> torch.Tensor:
        """The table's row for each token."""

    def dequantise(self, matrices: DeviceMatrices, dtype: torch.dtype) -> torch.Tensor:
        """The whole stack as [count, rows, columns]."""

    def linear(
        self,
        x: torch.Tensor,
        matrices: DeviceMatrices,
        bias: torch.Tensor | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> torch.Tensor:
        """A stack has one matrix per head of x. Values beyond its columns follow that head's output unchanged.

        The bias is float32, with a value for each row of the whole stack. A float16 result saturates.
        """

    def linears(self, x: torch.Tensor, projections: Sequence[Projection]) -> list[torch.Tensor]:
        """`linear` for each. In a short step, single matrices of one format share a launch."""

    def feed_forward(
        self,
        x: torch.Tensor,
        gate: DeviceMatrices,
        up: DeviceMatrices,
        down: DeviceMatrices,
        extras: ExpertExtras = NO_EXTRAS,
    ) -> torch.Tensor:
        """down(activation(gate(x)) * up(x)). The extras give the activation, and have no biases."""

    def experts(
        self,
        x: torch.Tensor,
        gate: DeviceMatrices,
        up: DeviceMatrices,
        down: DeviceMatrices,
        ids: torch.Tensor,
        topk_weights: torch.Tensor,
        extras: ExpertExtras = NO_EXTRAS,
        loads: Sequence[int] | None = None,
    ) -> torch.Tensor:
        """The weighted sum of each token's experts. The routing is [tokens, top k].

        An id indexes the matrices' places and the biases. An id of -1 adds nothing, nor does an absent expert.
        If no expert is absent and the host knows how many tokens chose each, those `loads` allow a product for each.
        """
