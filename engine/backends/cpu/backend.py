"""The native kernels. The decoder runs once, to record a program; each step replays it in one call."""

import functools
import hashlib
import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import cpp_ext
from engine.backends.cpu.buffers import Buffer
from engine.backends.cpu.recorder import Recorder
from engine.backends.cpu.threads import start_device
from engine.backends.interface import Chunk
from engine.backends.mtp import with_next_tokens
from engine.experts.client import ExpertWorkers
from engine.model import Model
from engine.model.decoder import Decoder
from engine.model.image_lookups import ImageRowsLookup, has_image_tokens
from engine.model.lookups import is_lookup_table
from engine.placement.capacity import Capacity
from engine.placement.devices import count_weight_bytes, place
from engine.placement.numa import WeightBinding, running_on
from engine.sampling.sampler import HostSampler
from engine.weights.chunk_claims import ChunkClaims
from engine.weights.formats import Floats
from engine.weights.native import NativeWeights, choose_instruction_set
from engine.weights.progress import LoadProgress
from ktcore.messages import Profile
from ktcore.settings import Settings

logger = logging.getLogger(__name__)


class CpuBackend:
    """Owns the thread pool and the recorded programs, and through them the weights, buffers and pools."""

    def __init__(self, model: Model, capacity: Capacity, settings: Settings, workers: ExpertWorkers | None) -> None:
        threads, instruction_set = settings.cpu_infer or 1, choose_instruction_set(settings)
        logger.info("%s kernels on %d threads", instruction_set, threads)
        device, cpus = start_device(threads, instruction_set, workers)
        binding = WeightBinding(device, cpus)
        loaded = {name: tensor for name, tensor in model.tensors.items() if not is_lookup_table(name)}
        held = {tensor for name, tensor in loaded.items() if not (workers and name.endswith("_exps"))}
        progress = LoadProgress("loading weights", sum(tensor.nbytes for tensor in held))

        def advance(nbytes: int) -> None:
            progress.advance(nbytes)
            binding.check_room()

        weights = NativeWeights(device, advance)
        with progress, weights.deferring(ChunkClaims(settings.runtime_dir)):
            groups, mmap = model.description.cache_groups, settings.mmap or "none"
            self._recorder = Recorder(
                device, groups, capacity, weights, mmap, workers, settings.cpu_kv_dtype, settings.expand_mla
            )
            decoder = Decoder(model, self._recorder)
            self._step = _Recording(self._recorder, decoder.logits(), cpus)
            self._recordings = [self._step]
            self.predictor = None
            if model.description.prediction_layer:
                self._recorder.begin_program()
                mtp = _Recording(self._recorder, decoder.head(decoder.draft_hidden()), cpus)
                self._recordings.append(mtp)
                self.predictor = CpuMtpPredictor(self._step, mtp, decoder)
        self._workers = workers
        self.capacity = capacity
        self.sampler = HostSampler()
        self.weight_bytes = count_weight_bytes(model, place(model, []))
        # Workers add up a layer in parts, so their number changes the rounding.
        arithmetic = f"{instruction_set} {settings.cpu_kv_dtype} workers={len(workers.sockets) if workers else 0}"
        arithmetic += " expanded" * settings.expand_mla
        self.pools = {spec: CpuPages(layers.values(), arithmetic) for spec, layers in self._recorder.caches.items()}

    def run(self, chunks: Sequence[Chunk], outputs: Sequence[int]) -> Iterator[Floats]:
        return self._step.run(chunks, outputs)

    def reserve_pages(self, num_pages: int) -> None:
        """Nothing else can use the pool's memory here."""

    def finite_chunks(self) -> Sequence[bool]:
        return self._step.program.finite_chunks()

    def take_profile(self) -> Profile:
        costs = [recording.program.take_costs() for recording in self._recordings]
        if self._workers:
            costs.append(self._workers.channel.take_costs())
        expert_load = [(layer, load.tolist()) for layer, load in self._recorder.expert_load.items()]
        for load in self._recorder.expert_load.values():
            load.fill(0)
        return Profile(
            attention_seconds=sum(part.attention_seconds + part.indexer_seconds for part in costs),
            indexer_seconds=sum(part.indexer_seconds for part in costs),
            expert_seconds=sum(part.expert_seconds for part in costs),
            hand_off_seconds=sum(part.hand_off_seconds for part in costs),
            expert_bytes=sum(part.expert_bytes for part in costs),
            expert_load=expert_load,
        )


class _Recording:
    """A program, the buffers of its lookups, and the one where it leaves its logits."""

    def __init__(self, recorder: Recorder, logits: Buffer, cpus: Sequence[int]) -> None:
        self._own_cpu = cpus[:1]
        self.program, self._lookups = recorder.program, recorder.lookups
        self.last_chunks: Sequence[Chunk] = []
        self._logits = logits
        self._num_image_rows = 0  # the buffers of image rows are all zeros from this row on

    def run(self, chunks: Sequence[Chunk], outputs: Sequence[int]) -> Iterator[Floats]:
        self.last_chunks = chunks
        self._look_up(chunks)
        with running_on(self._own_cpu):
            self.program.run(cpp_ext.Batch(chunks), outputs[: len(self._logits.array)])
        return self._read_logits(outputs)

    def _look_up(self, chunks: Sequence[Chunk]) -> None:
        """The buffers of image rows start as zeros, which is what text needs, so it only clears what images left."""
        has_images = has_image_tokens(chunks)
        if has_images:
            self._num_image_rows = max(self._num_image_rows, sum(len(chunk.tokens) for chunk in chunks))
        for lookup, buffer in self._lookups.items():
            if has_images or not isinstance(lookup, ImageRowsLookup):
                rows = lookup.rows(chunks)
                buffer.array[: len(rows)] = rows
            elif self._num_image_rows:
                buffer.array[: self._num_image_rows] = 0
        if not has_images:
            self._num_image_rows = 0

    def _read_logits(self, outputs: Sequence[int]) -> Iterator[Floats]:
        """Scoring a prompt wants more rows of logits than are worth holding at once."""
        held = len(self._logits.array)
        for first in range(0, len(outputs), held):
            rows = outputs[first : first + held]
            if first:
                self.program.rerun_outputs(rows)
            yield from self._logits.array[: len(rows)]


class CpuMtpPredictor:
    """Replays the MTP layer's program: over the positions of the step that was just run, and then beyond them."""

    def __init__(self, step: _Recording, mtp: _Recording, decoder: Decoder[Buffer]) -> None:
        assert decoder.final_rows and decoder.draft_rows
        self._step = step
        self._mtp = mtp
        self._inputs, self._results = decoder.final_rows.array, decoder.draft_rows.array

    def predict(self, next_tokens: Sequence[int], outputs: Sequence[int]) -> list[int]:
        return self._draft(with_next_tokens(self._step.last_chunks, next_tokens), outputs)

    def chain(self, chunks: Sequence[Chunk], sources: Sequence[int]) -> list[int]:
        self._inputs[: len(sources)] = self._results[list(sources)]
        return self._draft(chunks, list(range(len(chunks))))

    def _draft(self, chunks: Sequence[Chunk], outputs: Sequence[int]) -> list[int]:
        return [int(row.argmax()) for row in self._mtp.run(chunks, outputs)]


class CpuPages:
    """One cache group's pool, as the bytes that the cache tiers and snapshots copy."""

    def __init__(self, layers: Iterable[cpp_ext.LayerPages], arithmetic: str) -> None:
        self._pages = cpp_ext.Pages(list(layers))
        self._arithmetic = arithmetic
        self.nbytes = self._pages.nbytes

    @functools.cached_property
    def identity(self) -> str:
        """It names the very build, since any change to a kernel may move a bit."""
        build = hashlib.sha256(Path(cpp_ext.LIBRARY_PATH).read_bytes()).hexdigest()[:16]
        return f"cpu {build} {self._arithmetic} bytes={self.nbytes}"

    def read(self, page: int, out: NDArray[np.uint8]) -> None:
        self._pages.read(page, out)

    def write(self, page: int, source: NDArray[np.uint8]) -> None:
        self._pages.write(page, source)

    def move(self, source: int, target: int) -> None:
        self.read(source, contents := np.empty(self.nbytes, np.uint8))
        self.write(target, contents)
