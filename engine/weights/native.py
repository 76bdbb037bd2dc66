"""Hands tensors to the native kernels."""

import contextlib
import logging
from collections.abc import Callable, Iterator

import numpy as np

import cpp_ext
from engine.weights.chunk_claims import ChunkClaims
from engine.weights.formats import Bytes
from engine.weights.gated import GatedWeights
from engine.weights.repacking import native_source, repack
from engine.weights.tensor import Tensor
from ktcore.errors import UserError
from ktcore.settings import Settings

logger = logging.getLogger(__name__)


def choose_instruction_set(settings: Settings) -> str:
    """The best that this CPU has, from `--cpu-isa` down, whose kernels agree with the portable ones here."""
    supported = cpp_ext.instruction_sets()
    if settings.cpu_isa not in (None, *supported):
        raise UserError(f"--cpu-isa {settings.cpu_isa}: this CPU runs only {', '.join(supported)}")
    *candidates, portable = supported[supported.index(settings.cpu_isa or supported[0]) :]
    for name in candidates:
        if (kernel := cpp_ext.find_disagreement(name)) is None:
            return name
        logger.warning("not using the %s kernels: %s is wrong on this machine; please report this", name, kernel)
    return portable


class NativeWeights:
    """Loads each tensor once. It must outlive whatever uses the results, since it holds the files' mappings."""

    def __init__(self, device: cpp_ext.Device, on_loaded: Callable[[int], None] = lambda nbytes: None) -> None:
        self._device = device
        self._on_loaded = on_loaded
        self._loaded: dict[Tensor, cpp_ext.Matrices] = {}
        self._mapped: list[Bytes | cpp_ext.Planes] = []
        self._deferred: dict[Tensor, cpp_ext.Matrices] | None = None
        self._claims: ChunkClaims | None = None  # kept, to show the other workers that this one is there

    @contextlib.contextmanager
    def deferring(self, claims: ChunkClaims) -> Iterator[None]:
        """Matrices that are asked for in the block are filled at its end, in one pass over the files."""
        self._claims, self._deferred = claims, {}
        try:
            yield
            repack(self._device, self._deferred, claims, self._on_loaded)
        finally:
            self._deferred = None

    def matrices(self, tensor: Tensor, *, from_file: bool) -> cpp_ext.Matrices:
        if tensor not in self._loaded:
            resident = not (from_file and tensor.is_mapped)
            matrices = cpp_ext.Matrices(self._device, tensor.format, *tensor.shape, resident)
            if not resident:
                self._map(tensor, matrices)
            elif self._deferred is None:
                repack(self._device, {tensor: matrices}, None, self._on_loaded)
            else:
                self._deferred[tensor] = matrices
            self._loaded[tensor] = matrices
        return self._loaded[tensor]

    def expert_layer(
        self, weights: GatedWeights, first_expert: int = 0, expert_step: int = 1, *, from_file: bool
    ) -> cpp_ext.ExpertLayer:
        gate, up, down = (self.matrices(tensor, from_file=from_file) for tensor in weights)
        biases = [np.ascontiguousarray(bias.vector()) for bias in weights.biases or ()]
        clamp = (weights.clamp.limit, weights.clamp.sharpness) if weights.clamp else None
        up_offset, is_gelu = weights.clamp.up_offset if weights.clamp else 0.0, weights.activation == "gelu"
        return cpp_ext.ExpertLayer(gate, up, down, first_expert, biases, clamp, up_offset, is_gelu, expert_step)

    def _map(self, tensor: Tensor, matrices: cpp_ext.Matrices) -> None:
        for index in range(tensor.count):
            source = native_source(tensor.read_stored(index))
            if isinstance(source, cpp_ext.Planes):
                matrices.load_planes(self._device, index, source)
            else:
                matrices.load(self._device, index, source)
            self._mapped.append(source)
        self._on_loaded(tensor.nbytes)
