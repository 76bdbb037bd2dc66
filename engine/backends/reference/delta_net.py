"""The convolution and the gated delta rule for one token, in plain torch."""

import torch
from torch import Tensor
from torch.nn import functional

from ktcore.description import GatedDeltaNet

_LENGTH_EPSILON = 1e-6


def convolve_token(state: Tensor, weights: Tensor, x: Tensor) -> Tensor:
    """Shifts the token into `state`, which is the earlier inputs, oldest first."""
    inputs = torch.cat([state, x]).view(-1, len(x))
    state[:] = inputs[1:].flatten()
    return functional.silu((inputs * weights.T).sum(0))


def decays_of(net: GatedDeltaNet, rates: Tensor, dt: Tensor) -> Tensor:
    return log_decays_of(net, rates, dt).exp()


def log_decays_of(net: GatedDeltaNet, rates: Tensor, dt: Tensor) -> Tensor:
    """[token, value head, key channel], where the last is 1 unless the net is KDA. `dt` includes its bias."""
    dt, rates = torch.unflatten(dt, 1, (net.value_heads, -1)), rates[:, None]
    if net.decay_floor is None:
        return rates * functional.softplus(dt)
    return net.decay_floor * (-rates * dt).sigmoid()


def advance_state(net: GatedDeltaNet, state: Tensor, convolved: Tensor, decays: Tensor, beta: Tensor) -> Tensor:
    """Writes the token into `state`, a [key, value] matrix for each value head, and returns what its queries recall."""
    memory = state.view(net.value_heads, net.key_size, net.value_size)
    width = net.key_heads * net.key_size
    queries, keys = (_for_value_heads(net, convolved[start : start + width]) for start in (0, width))
    values = convolved[2 * width :].view(net.value_heads, -1)

    memory *= decays[..., None]
    corrections = beta[:, None] * (values - torch.einsum("hk,hkv->hv", keys, memory))
    memory += keys[:, :, None] * corrections[:, None]
    return torch.einsum("hk,hkv->hv", queries * net.key_size**-0.5, memory).flatten()


def _for_value_heads(net: GatedDeltaNet, heads: Tensor) -> Tensor:
    heads = heads.view(net.key_heads, -1)
    units = heads * torch.rsqrt(heads.square().sum(-1, keepdim=True) + _LENGTH_EPSILON)
    sharers = net.value_heads // net.key_heads
    return units.repeat(sharers, 1) if net.heads_are_tiled else units.repeat_interleave(sharers, 0)
