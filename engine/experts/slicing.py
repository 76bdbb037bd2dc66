"""Which part of a layer's experts each worker holds. No weight is held twice."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from engine.weights.gated import GatedBiases, GatedWeights
from engine.weights.tensor import from_array

_ACTIVATION_GROUP = 32  # cutting only between these keeps the inner activations quantised as in one process


class ExpertSlice(NamedTuple):
    weights: GatedWeights
    first_expert: int
    first_inner: int = 0  # the first of its rows of gate and up, and of its columns of down


def slice_experts(weights: GatedWeights, worker: int, workers: int) -> ExpertSlice | None:
    """A share of every expert's inner dimension, so that all workers have work for every token.

    Shares are whole blocks of `down`. With fewer blocks than workers, they are whole experts, or nothing.
    """
    down = weights.down
    unit = math.lcm(down.block_size, _ACTIVATION_GROUP)
    units = math.ceil(down.columns / unit)
    if units >= workers:
        start, stop = (min(units * edge // workers * unit, down.columns) for edge in (worker, worker + 1))
        return ExpertSlice(_take_inner(weights, start, stop), 0, start)
    start, stop = (down.count * edge // workers for edge in (worker, worker + 1))
    return ExpertSlice(_take_experts(weights, start, stop), start) if start < stop else None


def _take_inner(weights: GatedWeights, start: int, stop: int) -> GatedWeights:
    biases = None
    if weights.biases:
        gate, up, down = (bias.floats() for bias in weights.biases)
        # The shares' outputs are added up, so only the first may bring the output's bias.
        parts = gate[:, start:stop], up[:, start:stop], np.zeros_like(down) if start else down
        biases = GatedBiases(*map(from_array, parts))
    return replace(
        weights,
        gate=weights.gate.take_rows(start, stop),
        up=weights.up.take_rows(start, stop),
        down=weights.down.take_columns(start, stop),
        biases=biases,
    )


def _take_experts(weights: GatedWeights, start: int, stop: int) -> GatedWeights:
    gate, up, down = (tensor.take_matrices(start, stop) for tensor in weights)
    biases = GatedBiases(*(bias.take_rows(start, stop) for bias in weights.biases)) if weights.biases else None
    return replace(weights, gate=gate, up=up, down=down, biases=biases)
