"""The gated delta net in plain torch, for any card. It launches a few kernels for every token."""

import numpy as np
import torch
from torch.nn import functional

from engine.backends.cuda.recurrence.interface import L2_NORM_EPSILON, DeltaVectors
from engine.backends.cuda.recurrence.metadata import NO_SLOT, StateMetadata
from engine.backends.reference.delta_net import decays_of
from ktcore.description import GatedDeltaNet


class TorchRecurrence:
    def convolve(
        self, metadata: StateMetadata, states: torch.Tensor, weights: torch.Tensor, x: torch.Tensor
    ) -> torch.Tensor:
        inputs, taken = _convolution_inputs(metadata, states, x)
        convolved = torch.zeros_like(x)
        for tap, factors in enumerate(weights.view(x.shape[1], -1).T):
            convolved.addcmul_(inputs[taken[:, tap]], factors)
        # A bucket cannot ask which rows keep their state, so it writes the others' to the spare slot.
        for row in (
            range(metadata.rows) if metadata.is_bucket else np.flatnonzero(metadata.host.kept != NO_SLOT).tolist()
        ):
            states[metadata.device.kept[row : row + 1]] = inputs[taken[row, 1:]].flatten()
        return functional.silu(convolved, inplace=True)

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
        queries, keys, values = split_heads(net, mixed)
        decays = decays_of(net, weights.decay_rates, dt + weights.dt_bias)[..., None]
        beta = beta.sigmoid()[..., None, None]

        out, state = torch.empty_like(values), mixed.new_zeros(net.value_heads, net.key_size, net.value_size)
        for row in range(metadata.rows):
            state = _state_before(metadata, states, row, state) * decays[row]
            state.addcmul_(keys[row].mT, beta[row] * (values[row] - keys[row] @ state))
            out[row] = queries[row] @ state
            if metadata.is_bucket or metadata.host.kept[row] != NO_SLOT:
                states[metadata.device.kept[row : row + 1]] = state.flatten()
        return out.flatten(1).mul_(net.key_size**-0.5)


def _convolution_inputs(
    metadata: StateMetadata, states: torch.Tensor, mixed: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Every chunk's earlier inputs and then the step's; and for each row, which of them each tap takes."""
    tables, count = metadata.device, states.shape[1] // mixed.shape[1]
    earlier = torch.where(tables.sources[:, None] == NO_SLOT, 0, states[tables.sources]).view(-1, mixed.shape[1])
    rows = torch.arange(metadata.rows, device=mixed.device)[:, None] + torch.arange(-count, 1, device=mixed.device)
    chunks = tables.row_chunks[:, None]
    within_chunk = rows - tables.row_starts[chunks]
    return torch.cat([earlier, mixed]), torch.where(
        within_chunk < 0, (chunks + 1) * count + within_chunk, len(earlier) + rows
    )


def split_heads(net: GatedDeltaNet, convolved: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Unit queries, unit keys and values, each as [row, value head, 1, size]."""
    rows, width = len(convolved), 2 * net.key_heads * net.key_size
    pairs = convolved[:, :width].reshape(rows, 2, net.key_heads, 1, net.key_size)
    units = pairs * torch.rsqrt(pairs.square().sum(-1, keepdim=True) + L2_NORM_EPSILON)
    heads = torch.arange(net.value_heads, device=convolved.device)
    units = units[:, :, heads % net.key_heads if net.heads_are_tiled else heads // (net.value_heads // net.key_heads)]
    return units[:, 0], units[:, 1], convolved[:, width:].reshape(rows, net.value_heads, 1, net.value_size)


def _state_before(metadata: StateMetadata, states: torch.Tensor, row: int, carried: torch.Tensor) -> torch.Tensor:
    """A bucket asks the device where chunks start, because a graph replays this for other chunks."""
    if not metadata.is_bucket and metadata.host.row_starts[metadata.host.row_chunks[row]] != row:
        return carried
    tables = metadata.device
    chunk = tables.row_chunks[row : row + 1]
    source = tables.sources[chunk]
    stored = torch.where(source == NO_SLOT, 0, states[source]).view_as(carried)
    return torch.where(tables.row_starts[chunk] == row, stored, carried)
