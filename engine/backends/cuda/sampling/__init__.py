"""Sampling on a card, for all of a step's rows at once."""

from engine.backends.cuda.sampling.interface import NOT_FINITE, Picker
from engine.backends.cuda.sampling.torch_picker import TorchPicker

__all__ = ["NOT_FINITE", "Picker", "TorchPicker"]
