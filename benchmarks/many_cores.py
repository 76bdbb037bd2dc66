"""The speed-up that 32, 64 and 128 threads could give a decode step. It is derived from one thread, not measured.

python -m benchmarks.many_cores [deepseek-v3] [qwen3.5-35b] [--barrier-us 1] [--loops 64]

A step of the cpu backend is cut into tasks as it would be for that many threads, and runs on one. Every task is timed,
and so is the serial work between loops. The critical path is then the serial work, plus each loop's time under the
pool's work stealing, plus a fixed cost for each barrier. The speed-up is over the step as it is cut for one thread.

It assumes that a task takes as long beside the others as it does alone. So memory bandwidth must grow with the threads,
which on a real machine it does not, and reading what another core wrote costs nothing beyond the barrier. Sampling is
left out, and there are no expert workers.

The weights are random, with the types of Q4_K_M. Layers of one kind share them, and a bias sends the token to the only
8 experts that are held. Even so, over 150 MB is read between two uses of a weight. The vocabulary shrinks with the
number of layers.
"""

import argparse
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import cpp_ext
from benchmarks import hybrid_peer, real_shapes
from benchmarks.critical_path import Latencies, Loop, best_of, count_barriers, makespan, step_seconds
from benchmarks.peer import write_header
from benchmarks.random_weights import random_tensor
from engine.backends.cpu.recorder import Recorder
from engine.backends.interface import Chunk
from engine.model import Model, open_model
from engine.model.decoder import Decoder
from engine.placement.capacity import PAGE_SIZE, Capacity
from engine.weights.native import NativeWeights
from engine.weights.tensor import Tensor, from_array, stack_shape
from ktcore.files.locate import locate_model
from ktcore.settings import Settings

_THREADS = (32, 64, 128)
_ACTIVE_EXPERTS = 8
_SMALL_NUMBERS = 0x2C  # as every byte of a cache, this makes normal numbers of any float type
_DEEPSEEK_FORMATS = {"ffn_gate_inp": "F32", "attn_k_b": "Q8_0", "ffn_down": "Q6_K", "output": "Q6_K"}


def deepseek_v3(layers: int, vocabulary: int | None = None, **sizes: int) -> Model:
    """Only layers with experts, as 58 of the 61 are."""
    shapes = real_shapes.deepseek2(range(3, 3 + layers), vocabulary=vocabulary or 129280 * layers // 61, **sizes)

    def tensor(name: str, shape: tuple[int, ...]) -> Tensor:
        if len(shape) == 1:
            return from_array(np.full(shape, 0.02, np.float32))
        kind = name.split(".")[-1]
        format = next((format for start, format in _DEEPSEEK_FORMATS.items() if kind.startswith(start)), "Q4_K")
        return random_tensor(format, *stack_shape(shape))

    tensors = {name: tensor(name, shape) for name, shape in shapes.tensors.items()}
    return _open(shapes.architecture, shapes.metadata, tensors, period=1)


def qwen35_35b(layers: int, vocabulary: int | None = None) -> Model:
    return _open("qwen35moe", *hybrid_peer.hybrid_model(layers, vocabulary), period=4)


def _layer_of(name: str) -> int:
    return int(name.split(".")[1]) if name.startswith("blk.") else 0


def _open(architecture: str, metadata: dict[str, Any], tensors: dict[str, Tensor], period: int) -> Model:
    """The file has only headers. Every layer gets the random weights of the layer that is `period` before it."""
    with tempfile.TemporaryDirectory() as folder:
        write_header(path := Path(folder) / "model.gguf", architecture, metadata, tensors).close()
        with path.open("r+b") as file:
            file.truncate(path.stat().st_size + sum(tensor.nbytes + 64 for tensor in tensors.values()))
        settings = Settings(gguf_path=str(path), speculate="off")
        model = open_model(settings, locate_model(settings))
    held: dict[str, Tensor] = {}
    for name, tensor in sorted(model.tensors.items(), key=lambda item: _layer_of(item[0])):
        layer = _layer_of(name)
        if layer >= period:
            held[name] = held[name.replace(f"blk.{layer}.", f"blk.{layer % period}.")]
        elif tensor.rows == 1 and name in tensors:
            held[name] = tensors[name]
        elif tensor.rows == 1:
            held[name] = from_array(np.full(tensor.columns, 0.02, np.float32))
        else:
            count = _ACTIVE_EXPERTS if name.endswith("_exps") else tensor.count
            held[name] = random_tensor(tensor.format, count, tensor.rows, tensor.columns)
    for layer, experts in model.description.expert_layers.items():
        held[f"blk.{layer}.exp_probs_b.bias"] = from_array(
            np.float32(10) * (np.arange(experts.count) < _ACTIVE_EXPERTS)
        )
    return replace(model, tensors=held)


class DecodeStep:
    """Owns a recorded model, and repeats one token's step at a fixed depth."""

    def __init__(self, model: Model, depth: int, instruction_set: str | None = None) -> None:
        device = cpp_ext.Device(1, instruction_set or cpp_ext.instruction_sets()[0])
        pages, groups = depth // PAGE_SIZE + 1, model.description.cache_groups
        self._recorder = Recorder(
            device, groups, Capacity(pages, 1, 1), NativeWeights(device), kv_dtype=Settings().cpu_kv_dtype
        )
        self.logits = Decoder(model, self._recorder).logits().array
        self._tables = [[0] if spec.kind == "state" else list(range(pages)) for spec in self._recorder.caches]
        self._batch = cpp_ext.Batch([Chunk([1], depth, self._tables, [(1, 0)])])
        self.reset_caches()

    def reset_caches(self) -> None:
        """Memory that was never written is all one page of zeros, which would stay in the CPU's cache."""
        for layers, table in zip(self._recorder.caches.values(), self._tables, strict=True):
            pool = cpp_ext.Pages(list(layers.values()))
            for page in table:
                pool.write(page, np.full(pool.nbytes, _SMALL_NUMBERS, np.uint8))

    def trace(self, threads: int) -> list[cpp_ext.TracedLoop]:
        loops = self._recorder.program.trace(self._batch, [0], threads)
        if not np.isfinite(self.logits).all():
            raise SystemExit("the logits are not finite, so the times would mean nothing")
        return loops


@dataclass(frozen=True)
class _Shape:
    build: Callable[[int], Model]
    layers: int


_SHAPES = {"deepseek-v3": _Shape(deepseek_v3, 12), "qwen3.5-35b": _Shape(qwen35_35b, 40)}


def report(name: str, options: argparse.Namespace) -> None:
    layers = options.layers or _SHAPES[name].layers
    step = DecodeStep(_SHAPES[name].build(layers), options.depth, options.isa)
    rounds = [[step.trace(threads) for threads in (1, *_THREADS)] for _ in range(options.repeats)]
    alone, *cut = map(best_of, zip(*rounds, strict=True))
    one_thread = sum(loop.serial_seconds + loop.work_seconds for loop in alone)
    latencies, per_layer = Latencies(options.barrier_us / 1e6, options.steal_us / 1e6), 1e6 / layers
    print(
        f"\n{name}, {layers} layers, {options.depth} tokens deep: {one_thread * per_layer:.0f} us a layer on one thread"
    )
    print("threads  barriers a layer  us a layer: serial   loops  barriers  derived speed-up  efficiency")
    for threads, loops in zip(_THREADS, cut, strict=True):
        seconds, barriers = step_seconds(loops, threads, latencies), count_barriers(loops)
        serial, waiting = sum(loop.serial_seconds for loop in loops), barriers * latencies.barrier
        in_layers = (barriers - 1) / layers  # one is the output matrix's
        print(
            f"{threads:7} {in_layers:17.2f} {serial * per_layer:19.1f} {(seconds - serial - waiting) * per_layer:7.1f}"
            f" {waiting * per_layer:9.1f} {one_thread / seconds:17.1f} {one_thread / seconds / threads:11.0%}"
        )
    if options.loops:
        _list_loops(cut[_THREADS.index(options.loops)], options.loops, latencies)


def _list_loops(loops: list[Loop], threads: int, latencies: Latencies) -> None:
    print(f"us: serial before  work / {threads}  makespan  tasks")
    for loop in loops:
        span, tasks = makespan(loop, threads, latencies.steal), " + ".join(str(len(each)) for each in loop.ranges)
        print(f"{loop.serial_seconds * 1e6:17.1f} {loop.work_seconds * 1e6 / threads:10.1f} {span * 1e6:9.1f}  {tasks}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = partial(parser.add_argument, type=int)
    parser.add_argument("shapes", nargs="*", help=f"any of {', '.join(_SHAPES)}; by default all")
    parser.add_argument("--barrier-us", type=float, default=1.0, help="to start a loop and to learn that it is over")
    parser.add_argument("--steal-us", type=float, default=0.2, help="to claim tasks from another thread")
    parser.add_argument("--isa")
    add("--depth", default=1000, help="tokens of context")
    add("--layers", help="by default 12 of DeepSeek's and all 40 of Qwen's")
    add("--repeats", default=10)
    add("--loops", choices=_THREADS, help="list the loops as they are cut for this many threads")
    options = parser.parse_args()
    if unknown := set(options.shapes) - set(_SHAPES):
        parser.error(f"no such shape: {', '.join(sorted(unknown))}")
    print(
        f"Derived, not measured: a barrier costs {options.barrier_us} us, and memory bandwidth grows with the threads."
    )
    for name in options.shapes or _SHAPES:
        report(name, options)


if __name__ == "__main__":
    main()
