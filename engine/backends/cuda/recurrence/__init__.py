"""The gated delta net. The Triton modules need an optional package, so they are imported on demand."""

from engine.backends.cuda.recurrence.interface import DeltaVectors, Recurrence, new_states
from engine.backends.cuda.recurrence.metadata import StateMetadata
from engine.backends.cuda.recurrence.torch_recurrence import TorchRecurrence

__all__ = ["DeltaVectors", "Recurrence", "StateMetadata", "TorchRecurrence", "new_states"]
