"""Runs a recurrent kernel through each kind of step, on slots that hold NaN until they are written."""

from collections.abc import Iterator, Sequence

import torch

from engine.backends.cuda.recurrence import DeltaVectors, Recurrence, StateMetadata, new_states
from engine.backends.cuda.recurrence.chunked import SHORTEST_CHUNK, ChunkedRecurrence
from engine.backends.cuda.self_check.comparison import Disagreement, compare, random_rows
from engine.backends.cuda.self_check.shapes import Convolution
from engine.backends.interface import Chunk
from engine.backends.reference.operations import ReferenceOperations
from engine.model.operations import DeltaWeights
from engine.weights.tensor import from_array
from ktcore.description import GatedDeltaNet, StateSpec

_SLOTS = 6
_BUCKET_ROWS = 5


def state_chunk(tokens: int, source: int | None, *kept: tuple[int, int]) -> Chunk:
    """With no source it is at position zero, and must not read the slot that it names."""
    return Chunk([0] * tokens, 0 if source is None else 1, [[source or 0]] * 2, kept)


# Fresh chunks; one that goes on in place beside two with one source; and drafts, whose first overwrites its source.
_EAGER_STEPS = (
    [state_chunk(7, None, (2, 3), (7, 1)), state_chunk(1, None, (1, 0))],
    [state_chunk(1, 1, (1, 1)), state_chunk(2, 3, (2, 2)), state_chunk(1, 3)],
)
_BUCKET_STEPS = ([state_chunk(3, 2, (1, 2), (2, 4), (3, 3)), state_chunk(1, 0, (1, 0))], [state_chunk(1, 4, (1, 4))])
# For the chunked form: a long chunk that leaves a checkpoint and then overwrites its source, beside a decode.
_LONG_TOKENS = SHORTEST_CHUNK + 5
_LONG_STEP = [state_chunk(1, 0, (1, 0)), state_chunk(_LONG_TOKENS, 1, (48, 2), (_LONG_TOKENS, 1))]


class RecurrenceTrial:
    """The same slots on the device and in the reference."""

    def __init__(self, net: GatedDeltaNet, device: torch.device) -> None:
        self._net, self._device, self._seed = net, device, 0
        rates, biases = random_rows(1, net.value_heads, 1)[0], random_rows(1, net.dt_size, 2)[0]
        vectors = random_rows(net.channels, net.taps), -rates.sigmoid() / 4, biases  # slow decays, so history matters
        self._weights = [from_array(vector.numpy()) for vector in vectors]
        self._vectors = [vector.flatten().to(device, copy=True) for vector in vectors]
        specs = net.convolution_state, net.recurrent_state
        self._reference = ReferenceOperations(dict.fromkeys(specs, _SLOTS))
        self.states = [new_states(spec, _SLOTS, device).fill_(torch.nan) for spec in specs]
        self.expected_states = [self._reference.pool(0, spec).fill_(torch.nan) for spec in specs]

    def step(
        self, kernel: Recurrence, chunks: Sequence[Chunk], metadata: StateMetadata
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The kernel's result and the reference's, less any padded rows."""
        net, real = self._net, sum(len(chunk.tokens) for chunk in chunks)
        widths = net.channels, net.dt_size, net.value_heads
        self._seed += len(widths)
        inputs = [random_rows(metadata.rows, width, self._seed + index) for index, width in enumerate(widths)]
        mixed, *gates = (rows.to(self._device) for rows in inputs)
        mixed = kernel.convolve(metadata, self.states[0], self._vectors[0], mixed)
        actual = kernel.delta_rule(metadata, self.states[1], net, DeltaVectors(*self._vectors[1:]), mixed, *gates)

        self._reference.begin_step(chunks, [])
        mixed, *gates = (rows[:real] for rows in inputs)
        mixed = self._reference.convolve(0, net.convolution_state, self._weights[0], mixed)
        return actual[:real], self._reference.delta_rule(0, net, DeltaWeights(*self._weights[1:]), mixed, *gates)

    def compare_states(self) -> None:
        actual, expected = torch.cat(self.states, 1)[:_SLOTS].cpu(), torch.cat(self.expected_states, 1)
        is_written = expected[:, 0].isfinite()
        if not actual[~is_written].isnan().all():
            raise Disagreement("it wrote to a slot that no chunk named")
        compare(actual[is_written], expected[is_written])


def _steps(device: torch.device) -> Iterator[tuple[Sequence[Chunk], StateMetadata]]:
    yield from ((chunks, StateMetadata.for_step(chunks, device)) for chunks in _EAGER_STEPS)
    bucket = StateMetadata.for_bucket(_BUCKET_ROWS, device)
    for chunks in _BUCKET_STEPS:
        bucket.fill(chunks)
        yield chunks, bucket


def _check_convolution(kernel: Recurrence, shape: Convolution, device: torch.device) -> None:
    spec, taps = StateSpec("convolution", (shape.taps - 1) * shape.channels), random_rows(*shape)
    reference, states = ReferenceOperations({spec: _SLOTS}), new_states(spec, _SLOTS, device).fill_(torch.nan)
    for seed, (chunks, metadata) in enumerate(_steps(device), 1):
        x = random_rows(metadata.rows, shape.channels, seed)
        reference.begin_step(chunks, [])
        expected = reference.convolve(0, spec, from_array(taps.numpy()), x)
        compare(kernel.convolve(metadata, states, taps.flatten().to(device), x.to(device))[: len(expected)], expected)


def check_recurrence(kernel: Recurrence, net: GatedDeltaNet | Convolution, device: torch.device) -> None:
    if isinstance(net, Convolution):
        _check_convolution(kernel, net, device)
        return
    trial = RecurrenceTrial(net, device)
    for chunks, metadata in _steps(device):
        compare(*trial.step(kernel, chunks, metadata))
    if isinstance(kernel, ChunkedRecurrence):
        compare(*trial.step(kernel, _LONG_STEP, StateMetadata.for_step(_LONG_STEP, device)))
    trial.compare_states()
