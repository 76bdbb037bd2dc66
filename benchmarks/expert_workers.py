"""How even the workers' loads are, and what it costs an engine and a worker to share their CPUs.

python -m benchmarks.expert_workers [--threads N]

The loads are counted, for tokens that choose their experts at random. The times are those of layers with Qwen3-30B's
shapes in Q4_K: a dense matmul in the engine, and then the routed experts.
"""

import argparse
import multiprocessing
import os
import socket
import statistics
import time

import numpy as np

import cpp_ext
from benchmarks.random_weights import random_tensor
from engine.experts.slicing import slice_experts
from engine.weights.gated import GatedWeights
from engine.weights.native import NativeWeights
from engine.weights.tensor import Tensor
from ktcore import hardware, topology

_MODELS = {"Qwen3-30B": (128, 768), "Qwen3.5-35B": (256, 512), "DeepSeek-V3": (256, 2048)}  # experts, inner size
_HIDDEN, _INNER, _DENSE_ROWS, _ACTIVE = 2048, 768, 9216, 8
_LAYERS, _ROUNDS = 16, 15
_SHAPE = cpp_ext.ChannelShape(1, _HIDDEN, _ACTIVE, 1)


def count_loads(experts: int, inner: int, workers: int) -> tuple[float, float]:
    """The busiest worker's load over an even one: in the weights that it holds, and on average for one token."""
    unread = Tensor("Q4_K", experts, inner, inner, lambda _: np.empty(0, np.uint8))
    widths = np.zeros((workers, experts))
    for worker in range(workers):
        for part in slice_experts(GatedWeights(unread, unread, unread), worker, workers):
            widths[worker, part.experts] = part.weights.down.columns
    chosen = np.random.default_rng(0).random((20_000, experts)).argsort()[:, :_ACTIVE]
    held, read = widths.sum(1), widths[:, chosen].sum(2)
    return held.max() / held.mean(), read.max(0).mean() / read.mean()


def _start_device(cpus: list[int]) -> cpp_ext.Device:
    device = cpp_ext.Device(len(cpus), cpp_ext.instruction_sets()[0])
    device.pin(cpus)
    return device


def _load_experts(device: cpp_ext.Device) -> cpp_ext.ExpertLayer:
    shapes = (_INNER, _HIDDEN), (_INNER, _HIDDEN), (_HIDDEN, _INNER)
    gate, up, down = (random_tensor("Q4_K", _LAYERS * _ACTIVE, *shape) for shape in shapes)
    return NativeWeights(device).expert_layer(GatedWeights(gate, up, down), from_file=False)


def _serve(cpus: list[int], memory: int, ours: socket.socket, engines: socket.socket) -> None:
    engines.close()
    device = _start_device(cpus)
    channel, layers = cpp_ext.Channel(memory, _SHAPE, [ours.fileno()]), {0: [_load_experts(device)]}
    while channel.serve(device, 0, layers):
        pass


def _time_layers(cpus: list[int], channel: cpp_ext.Channel | None) -> float:
    device = _start_device(cpus)
    program, experts = cpp_ext.Program(device, 1, 1), None if channel else _load_experts(device)
    x, out = np.ones((2, 1, _HIDDEN), np.float32)
    projected, dense = np.ones((1, _DENSE_ROWS), np.float32), random_tensor("Q4_K", 1, _DENSE_ROWS, _HIDDEN)
    routings = np.arange(_LAYERS * _ACTIVE, dtype=np.int32).reshape(_LAYERS, 1, _ACTIVE)
    shares = np.ones((1, _ACTIVE), np.float32)
    for chosen in routings:
        program.linear(x, [(NativeWeights(device).matrices(dense, from_file=False), [], projected)])
        if channel:
            program.submit(channel, 0, x, (chosen, shares))
            program.wait(channel, out)
        elif experts:
            program.experts(experts, x, (chosen, shares), out)

    def time_step() -> float:
        start = time.perf_counter()
        program.run(cpp_ext.Batch([([0], 0, [], [])]), [])
        return time.perf_counter() - start

    return statistics.median(time_step() for _ in range(_ROUNDS)) / _LAYERS


def time_with_worker(cpus: list[int], *, takes_turns: bool) -> float:
    memory, (ours, theirs) = os.memfd_create("channel"), socket.socketpair()
    os.ftruncate(memory, _SHAPE.size_in_bytes)
    worker = multiprocessing.get_context("fork").Process(target=_serve, args=(cpus, memory, theirs, ours))
    worker.start()
    theirs.close()
    with ours:
        channel = cpp_ext.Channel(memory, _SHAPE, [ours.fileno()])
        os.close(memory)
        if takes_turns:
            channel.take_turns()
        seconds = _time_layers(cpus, channel)
    worker.join()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=hardware.usable_cores())
    (cpus,) = topology.assign_cpus(topology.usable_nodes(), 1, parser.parse_args().threads)
    for name, shape in _MODELS.items():
        for workers in (2, 3, 4, 6, 8):
            held, read = count_loads(*shape, workers)
            print(f"{name:12} {workers} workers: the busiest holds {held:.2f} and reads {read:.2f} times its share")
    rounds = [
        (time_with_worker(cpus, takes_turns=False), time_with_worker(cpus, takes_turns=True), _time_layers(cpus, None))
        for _ in range(3)
    ]
    for name, seconds in zip(("both spinning", "taking turns", "no worker"), zip(*rounds, strict=True), strict=True):
        print(f"{name:14} {statistics.median(seconds) * 1e6:6.0f} µs a layer on {len(cpus)} threads")


if __name__ == "__main__":
    main()
