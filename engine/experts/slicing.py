"""Which part of a layer's experts each worker holds. No weight is held twice."""

import itertools
import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from engine.weights.gated import GatedBiases, GatedWeights
from engine.weights.tensor import from_array

_ACTIVATION_GROUP = 32  # cutting only between these keeps the inner activations quantised as in one process


class ExpertSlice(NamedTuple):
    """The same span of the inner dimension of some experts."""

    weights: GatedWeights
    experts: range  # the model's numbers for them
    first_inner: int  # the first of its rows of gate and up, and of its columns of down

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.weights)


def slice_experts(weights: GatedWeights, worker: int, workers: int) -> list[ExpertSlice]:
    """A share of each expert's inner dimension, so that all workers have work for every token.

    Shares are whole blocks of `down`, so they may be uneven, or empty. They then move on by one worker from each expert
    to the next, which evens out the load. Every worker lists its slices in the same order of experts, so that they all
    read the same part of a file at about the same time.
    """
    down = weights.down
    unit = math.lcm(down.block_size, _ACTIVATION_GROUP)
    units = math.ceil(down.columns / unit)
    edges = [min(units * edge // workers * unit, down.columns) for edge in range(workers + 1)]
    widths = [stop - start for start, stop in itertools.pairwise(edges)]
    period = next(shift for shift in range(1, workers + 1) if widths[shift:] + widths[:shift] == widths)
    slices = []
    for first in range(min(period, down.count)):
        share, experts = (worker + first) % workers, range(first, down.count, period)
        if widths[share]:
            start, stop = edges[share : share + 2]
            slices.append(ExpertSlice(_take_inner(_take_experts(weights, experts), start, stop), experts, start))
    return slices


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


def _take_experts(weights: GatedWeights, experts: range) -> GatedWeights:
    span = experts.start, experts.stop, experts.step
    gate, up, down = (tensor.take_matrices(*span) for tensor in weights)
    biases = GatedBiases(*(bias.take_rows(*span) for bias in weights.biases)) if weights.biases else None
    return replace(weights, gate=gate, up=up, down=down, biases=biases)
