"""What a card does at real models' shapes, with random weights: each library's kernels, and whole steps.

python -m benchmarks.gpu [--card N] [--no-flash-attn]

Whole steps leave out the routed experts, which are the workers'. `make trial` measures the two together, and runs the
main kernels from here.
"""

import argparse
import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import torch

from engine.backends.cuda import driver
from engine.backends.cuda.attention import Attention, AttentionMetadata, Heads, LayerCache
from engine.backends.cuda.backend import CudaBackend
from engine.backends.cuda.choice import KernelSelector, Option
from engine.backends.cuda.matmul.weights import upload
from engine.backends.cuda.recurrence import DeltaVectors, StateMetadata, new_states
from engine.backends.cuda.sampler import DeviceSampler
from engine.backends.cuda.self_check import Shapes, checks
from engine.backends.cuda.self_check.attention_check import check_attention
from engine.backends.cuda.self_check.libraries import Libraries
from engine.backends.cuda.self_check.random_weights import RandomWeights
from engine.backends.cuda.self_check.recurrence_check import check_recurrence, state_chunk
from engine.backends.cuda.self_check.samples import SAMPLES, random_model, start_sample
from engine.backends.cuda.self_check.shapes import Linear, Stack
from engine.backends.interface import Chunk
from engine.placement.capacity import PAGE_SIZE
from engine.sampling.sampler import Draw, RowQuery
from ktcore.description import GatedDeltaNet, ModelDescription
from ktcore.errors import UserError
from ktcore.messages import Sampling
from ktcore.settings import Settings

_MOST_CHECKED_TOKENS = 131  # of a matmul, whose reference is computed on the CPU
_SAMPLINGS = {"greedy": Sampling(), "temperature": Sampling(1), "top-p": Sampling(1, 0.95)}


class Timing(NamedTuple):
    name: str
    seconds: float
    rates: Mapping[str, float] = {}  # by unit

    def __str__(self) -> str:
        rates = ", ".join(
            f"{rate:.3g} {unit}" if rate < 100 else f"{rate:.0f} {unit}" for unit, rate in self.rates.items()
        )
        return f"{self.name:<48}{self.seconds * 1e6:12.1f} µs  {rates}".rstrip()


Timings = Iterator[Timing | str]  # a string says how a kernel failed


@dataclass(frozen=True)
class Sizes:
    contexts: tuple[int, ...] = 1024, 16384
    chunk: int = 1024
    long_matmuls: tuple[int, ...] = 512, 2048, 4096  # tokens
    batch: int = 8
    layers: int = 8
    vocabulary: int = 129280  # for the sampler
    rounds: int = 9
    bytes_beyond_cache: int = 512 << 20  # a kernel that is timed on less would read its card's cache


class Benchmark:
    """With `times_fallbacks` it also times torch's kernels where a better library suits the card."""

    def __init__(
        self, card: driver.Card, sizes: Sizes, *, no_flash_attn: bool = False, times_fallbacks: bool = True
    ) -> None:
        self._card, self._sizes, self._times_fallbacks = card, sizes, times_fallbacks
        self._selector = KernelSelector.of(card.device, no_flash_attn=no_flash_attn)
        self._libraries = Libraries(self._selector, card.device)

    def run(self, samples: dict[str, ModelDescription]) -> Iterator[str]:
        yield f"{self._selector.card}, torch {torch.__version__}"
        for title, timings in self._sections(samples):
            yield f"\n{title}"
            yield from (f"  {timing}" for timing in timings)

    def _sections(self, samples: dict[str, ModelDescription]) -> Iterator[tuple[str, Timings]]:
        yield "VRAM", self.copy()
        for name, description in samples.items():
            shapes = Shapes.of(random_model(description))
            for heads in shapes.attention:
                kind = "sliding" if heads.cache.window else "full"
                yield f"{name}: {kind} attention, one layer", self.attention(heads)
            for net in description.recurrent_layers.values():
                yield f"{name}: delta net, one layer", self.delta_net(net)
            largest = max(shapes.linear, key=lambda linear: linear.stack.rows * linear.stack.columns)
            yield f"{name}: matmul with {largest.stack}", self.matmul(largest)
            yield f"{name}: whole steps, for each of {self._sizes.layers} layers", self._steps(description)
        yield "sampling", self.sampling()

    def copy(self) -> Timings:
        seconds = 2 * self._sizes.bytes_beyond_cache / self._copy_rate
        yield Timing("copy", seconds, {"GB/s read and written": self._copy_rate / 1e9})

    def attention(self, heads: Heads) -> Timings:
        return self._each(self._selector.for_attention(heads), partial(self._attention, heads))

    def delta_net(self, net: GatedDeltaNet) -> Timings:
        return self._each(self._selector.for_delta_net(), partial(self._delta_net, net))

    def matmul(self, linear: Linear) -> Timings:
        options = self._selector.for_long_matmul()[:1] + self._selector.for_matmul()
        return self._each(options, partial(self._matmul, linear))

    def sampling(self) -> Timings:
        return self._each(self._selector.for_others(), self._sampling)

    def _each(self, options: list[Option], measure: Callable[[Option], Timings]) -> Timings:
        """A kernel that is wrong gets no figure."""
        usable = [option for option in options if not option.obstacle]
        for option in usable if self._times_fallbacks else usable[:-1] or usable:
            try:
                yield from measure(option)
            except Exception as error:
                yield f"{option.library} failed: {type(error).__name__}: {error}"

    @cached_property
    def _copy_rate(self) -> float:
        """Bytes a second, read and written. A kernel that only reads can at best match it."""
        source, target = torch.ones(2, self._sizes.bytes_beyond_cache, dtype=torch.uint8, device=self._card.device)
        return 2 * len(source) / self._replayed([partial(target.copy_, source)] * 4)

    def _reading(self, nbytes: int, seconds: float) -> dict[str, float]:
        return {"GB/s": nbytes / seconds / 1e9, "times the copy rate": nbytes / seconds / self._copy_rate}

    def _workloads(self) -> Iterator[tuple[str, list[Chunk]]]:
        sizes = self._sizes
        for context in sizes.contexts:
            width = context // PAGE_SIZE
            for requests, tokens in ((1, 1), (sizes.batch, 1), (1, sizes.chunk)):
                tables = [list(range(index * width, (index + 1) * width)) for index in range(requests)]
                chunks = [
                    Chunk(list(range(tokens)), context - tokens, [pages], [(tokens, slot)])
                    for slot, pages in enumerate(tables)
                ]
                yield f"{requests} x {tokens} tokens, context {context}", chunks

    def _attention(self, heads: Heads, option: Option) -> Timings:
        device, attention = self._card.device, self._libraries.attention(option.library, heads)
        check_attention(attention, heads, device)
        for name, chunks in self._workloads():
            metadata, pages = (
                AttentionMetadata.for_step(chunks, device, heads.cache.window),
                chunks[-1].tables[0][-1] + 1,
            )
            nbytes = 2 * len(metadata.host.pages) * PAGE_SIZE * heads.cache.values_per_entry
            copies = self._copies(2 * pages * PAGE_SIZE * heads.cache.values_per_entry, metadata.rows)
            caches = [LayerCache(heads.cache, pages, device) for _ in range(copies)]
            for cache in caches:
                cache.data.normal_()
            widths = heads.count, heads.cache.heads, heads.cache.heads
            inputs = [torch.randn(metadata.rows, width * heads.cache.key_size, device=device) for width in widths]
            sinks = torch.randn(heads.count, device=device) if heads.has_sinks else None
            attention.plan(metadata)
            calls = [partial(_attend, attention, metadata, cache, inputs, sinks) for cache in caches]
            seconds = self._seconds(calls, metadata.rows)
            yield Timing(f"{option.library}, {name}", seconds, self._reading(nbytes, seconds))

    def _delta_net(self, net: GatedDeltaNet, option: Option) -> Timings:
        device, kernel = self._card.device, self._libraries.recurrence(option.library)
        check_recurrence(kernel, net, device)
        widths = net.channels, net.value_heads, net.value_heads
        taps, *vectors = (-torch.rand(size, device=device) for size in (net.channels * net.taps, *widths[1:]))
        specs = net.convolution_state, net.recurrent_state

        def step(
            metadata: StateMetadata, states: list[torch.Tensor], mixed: torch.Tensor, *gates: torch.Tensor
        ) -> None:
            convolved = kernel.convolve(metadata, states[0], taps, mixed)
            kernel.delta_rule(metadata, states[1], net, DeltaVectors(*vectors), convolved, *gates)

        for requests, tokens in ((1, 1), (self._sizes.batch, 1), (1, self._sizes.chunk)):
            metadata = StateMetadata.for_step(
                [state_chunk(tokens, slot, (tokens, slot)) for slot in range(requests)], device
            )
            copies = self._copies(4 * sum(spec.size for spec in specs), metadata.rows)
            pools = [[new_states(spec, requests, device) for spec in specs] for _ in range(copies)]
            inputs = [torch.randn(metadata.rows, width, device=device) for width in widths]
            seconds = self._seconds([partial(step, metadata, pool, *inputs) for pool in pools], metadata.rows)
            yield Timing(f"{option.library}, {requests} x {tokens} tokens", seconds)

    def _matmul(self, linear: Linear, option: Option) -> Timings:
        device, matmul = self._card.device, self._libraries.matmul(option.library)
        short, long = (1, self._sizes.batch), self._sizes.long_matmuls
        # cuBLAS takes only long steps, and the two Triton libraries differ only in short ones.
        lengths = {"cuBLAS": long, "general Triton": short}.get(option.library, (*short, *long))
        checks.linear(matmul, linear, device, [min(tokens, _MOST_CHECKED_TOKENS) for tokens in lengths])
        tensor = RandomWeights(linear.stack).tensor
        uploaded = upload(tensor, device)
        for tokens in lengths:
            copies = [
                replace(uploaded, arena=uploaded.arena.clone()) for _ in range(self._copies(tensor.nbytes, tokens))
            ]
            x = torch.randn(tokens, tensor.count * tensor.columns, device=device)
            seconds = self._seconds([partial(matmul.linear, x, matrices) for matrices in copies], tokens)
            del copies
            rates = self._reading(tensor.nbytes, seconds) | {"TFLOP/s": 2 * tokens * tensor.size / seconds / 1e12}
            rates["times cuBLAS on float16"] = self._cublas_seconds(linear.stack, tokens) / seconds
            yield Timing(f"{option.library}, {tokens} tokens", seconds, rates)

    def _cublas_seconds(self, stack: Stack, tokens: int) -> float:
        """For the same product, of weights and inputs that are float16 already."""
        random = partial(torch.randn, dtype=torch.float16, device=self._card.device)
        x, copies = random(stack.count, tokens, stack.columns), self._copies(2 * math.prod(stack[1:]), tokens)
        return self._seconds([partial(torch.matmul, x, random(stack[1:]).mT) for _ in range(copies)], tokens)

    def _steps(self, description: ModelDescription) -> Timings:
        sizes = self._sizes
        settings = Settings(
            cache_lens=sizes.batch * max(sizes.contexts),
            chunk_size=sizes.chunk,
            max_batch_size=sizes.batch,
            no_flash_attn=self._selector.no_flash_attn,
        )
        backend = start_sample(self._card, description, sizes.layers, settings)
        eager = CudaBackend(backend.runner, [], backend.capacity)
        for name, chunks in self._workloads():
            is_captured = any(graph.rows >= len(chunks) * len(chunks[0].tokens) for graph in backend.graphs)
            for kind, stepping in [("graph", backend)] * is_captured + [("eager", eager)]:
                seconds = self._median(partial(_step, stepping, [_in_pools(backend, chunk) for chunk in chunks]))
                yield Timing(f"{kind}, {name}", seconds / sizes.layers)

    def _sampling(self, option: Option) -> Timings:
        sampler = DeviceSampler(self._libraries.picker(option.library))
        for rows in (1, self._sizes.batch):
            logits = 3 * torch.randn(rows, self._sizes.vocabulary, device=self._card.device)
            for name, sampling in _SAMPLINGS.items():
                seconds = self._median(partial(sampler.queue, logits, [RowQuery(Draw(sampling, 0.5))] * rows))
                yield Timing(f"{option.library}, {name}, {rows} rows", seconds)

    def _copies(self, nbytes: int, tokens: int) -> int:
        """A long step is bound by arithmetic, and needs only one."""
        return 1 if tokens > self._sizes.batch else min(32, -(-self._sizes.bytes_beyond_cache // nbytes))

    def _seconds(self, calls: Sequence[Callable[[], object]], tokens: int) -> float:
        """A long step is eager in the backend too, and its kernels need not suit a capture."""
        return self._median(calls[0]) if tokens > self._sizes.batch else self._replayed(calls)

    def _replayed(self, calls: Sequence[Callable[[], object]]) -> float:
        """Seconds for each, in a graph, so that Python's time to launch them is left out."""
        calls[0]()
        self._card.synchronize()
        end_capture = self._card.begin_capture()
        try:
            for call in calls:
                call()
        finally:
            replay = end_capture()
        return self._median(replay) / len(calls)

    def _median(self, work: Callable[[], object]) -> float:
        times = []
        for _ in range(1 + self._sizes.rounds):
            started = time.perf_counter()
            work()
            self._card.synchronize()
            times.append(time.perf_counter() - started)
        return statistics.median(times[1:])


def _attend(
    attention: Attention,
    metadata: AttentionMetadata,
    cache: LayerCache,
    inputs: list[torch.Tensor],
    sinks: torch.Tensor | None,
) -> None:
    attention.store(metadata, cache, *inputs[1:])
    attention.attend(metadata, cache, inputs[0], sinks)


def _in_pools(backend: CudaBackend, chunk: Chunk) -> Chunk:
    """Makes a table for each group from a workload's one table and slot."""
    (pages,), ((_, slot),) = chunk.tables, chunk.kept_states
    sizes = {spec: backend.capacity.pool_size(spec) for spec in backend.pools}
    tables = [[slot] if spec.kind == "state" else [page % size for page in pages] for spec, size in sizes.items()]
    return chunk._replace(tables=tables)


def _step(backend: CudaBackend, chunks: list[Chunk]) -> None:
    next(backend.run(chunks, [0]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--card", type=int, default=0)
    parser.add_argument("--no-flash-attn", action="store_true")
    arguments = parser.parse_args()
    try:
        cards = driver.find_cards()
    except UserError as error:
        print(f"skipped: {error}")
        return
    if not 0 <= arguments.card < len(cards):
        parser.error(f"--card must be from 0 to {len(cards) - 1}")
    cards[arguments.card].activate()
    for line in Benchmark(cards[arguments.card], Sizes(), no_flash_attn=arguments.no_flash_attn).run(SAMPLES):
        print(line, flush=True)


if __name__ == "__main__":
    main()
