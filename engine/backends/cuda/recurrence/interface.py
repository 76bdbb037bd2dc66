"""What the backend asks of a recurrent kernel."""

from typing import NamedTuple, Protocol

import torch

from engine.backends.cuda.recurrence.metadata import StateMetadata
from ktcore.description import GatedDeltaNet, StateSpec

L2_NORM_EPSILON = 1e-6  # added under the root when queries and keys are L2-normalised


class DeltaVectors(NamedTuple):
    """`DeltaWeights` on a device, flat and in float32."""

    decay_rates: torch.Tensor
    dt_bias: torch.Tensor


def new_states(spec: StateSpec, slots: int, device: torch.device) -> torch.Tensor:
    """One layer's slots, and after them a spare one that anything may be written to."""
    return torch.zeros(slots + 1, spec.size, device=device)


class Recurrence(Protocol):
    """Its kernels work in float32, and never wait for the device.

    Chunks go side by side, so none may start from a slot that another of the step writes.
    """

    def convolve(
        self, metadata: StateMetadata, states: torch.Tensor, weights: torch.Tensor, x: torch.Tensor
    ) -> torch.Tensor:
        """`Operations.convolve` for the metadata's rows. A slot is the earlier inputs, oldest first."""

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
        """`Operations.delta_rule` for the metadata's rows. A slot is a [key, value] matrix for each value head."""
