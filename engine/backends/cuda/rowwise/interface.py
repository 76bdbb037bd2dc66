"""What the backend asks of a set of row kernels."""

from typing import Literal, Protocol

import torch

from ktcore.description import HyperConnections, Rope, RoutingRule


def rope_vector(rope: Rope) -> tuple[float, ...]:
    """What the kernels read of a RoPE: each pair's frequency, and after those, with M-RoPE, each pair's axis."""
    return (*rope.frequencies, *rope.axes)


class Rowwise(Protocol):
    """As `Operations` defines them. Rows come in as float32 or float16, and go out as float32.

    Weights, biases and frequencies are float32 vectors on the device. Nothing here waits for the device.
    """

    def rms_norm(
        self, x: torch.Tensor, weight: torch.Tensor, epsilon: float, head_size: int | None = None
    ) -> torch.Tensor:
        """The weight is one vector, or a matrix with a row for each head."""

    def rope(
        self,
        x: torch.Tensor,
        positions: torch.Tensor,
        frequencies: torch.Tensor,
        rope: Rope,
        head_size: int,
        offset: int,
    ) -> torch.Tensor:
        """`frequencies` is the caller's float32 copy of `rope_vector(rope)` on the device.

        With M-RoPE, the positions are the rows of `MropePositionsLookup`, which has already applied the lag.
        """

    def route(
        self,
        logits: torch.Tensor,
        rule: RoutingRule,
        bias: torch.Tensor | None,
        expert_scales: torch.Tensor | None = None,
        hashed: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Each token's experts (int32) and their weights. Even for a row of NaN, ranked experts exist and differ."""

    def gate(self, x: torch.Tensor, gates: torch.Tensor, function: Literal["sigmoid", "silu"]) -> torch.Tensor: ...

    def add(self, x: torch.Tensor, y: torch.Tensor, scale: float) -> torch.Tensor: ...

    def merge_streams(self, streams: torch.Tensor, count: int, weights: torch.Tensor | None) -> torch.Tensor: ...

    def spread(
        self,
        x: torch.Tensor,
        count: int,
        weights: torch.Tensor | None,
        streams: torch.Tensor | None = None,
        mixing: torch.Tensor | None = None,
    ) -> torch.Tensor: ...

    def stream_weights(
        self, logits: torch.Tensor, rule: HyperConnections, scales: torch.Tensor, biases: torch.Tensor
    ) -> list[torch.Tensor]: ...
