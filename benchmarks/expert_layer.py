"""One expert layer at DeepSeek-V3's shape, against this machine's memory bandwidth and int8 peak.

python -m benchmarks.expert_layer [FORMAT ...] [--isa NAME]
"""

import argparse
import ctypes
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import cpp_ext
from benchmarks.random_weights import random_tensor
from engine.weights.gated import GatedWeights
from engine.weights.native import NativeWeights
from ktcore.hardware import usable_cores

HIDDEN, INNER, EXPERTS, ACTIVE = 7168, 2048, 64, 8
PREFILL_TOKENS = 32 * EXPERTS // ACTIVE
_DECODE_STEPS = 16
_PEAK_ROUNDS = 100_000_000


def deepseek_experts(format: str) -> GatedWeights:
    shapes = ((INNER, HIDDEN), (INNER, HIDDEN), (HIDDEN, INNER))
    gate, up, down = (random_tensor(format, EXPERTS, *shape, seed) for seed, shape in enumerate(shapes))
    return GatedWeights(gate, up, down)


class ExpertLayer:
    def __init__(self, device: cpp_ext.Device, format: str) -> None:
        weights = deepseek_experts(format)
        self._expert_bytes = sum(tensor.nbytes for tensor in weights) // EXPERTS
        self._random = np.random.default_rng(0)
        self._x, self._out = self._random.standard_normal((2, PREFILL_TOKENS, HIDDEN + 16), np.float32)[..., :HIDDEN]
        self._routing = np.zeros((PREFILL_TOKENS, ACTIVE), np.int32), np.ones((PREFILL_TOKENS, ACTIVE), np.float32)
        self._program = cpp_ext.Program(device, PREFILL_TOKENS, 1)
        layer = NativeWeights(device).expert_layer(weights, from_file=False)
        self._program.experts(layer, self._x, self._routing, self._out)

    def decode_bandwidth(self) -> float:
        """Bytes per second, as a median like the bandwidth's. Steps take the experts in turn, so none is in cache."""
        choices = np.tile(self._random.permutation(EXPERTS), _DECODE_STEPS).reshape(-1, 1, ACTIVE)[:_DECODE_STEPS]
        return ACTIVE * self._expert_bytes / statistics.median(map(self._seconds, choices))

    def prefill_rate(self) -> float:
        """Operations per second, with exactly 32 tokens for each expert."""
        rounds = [self._random.permutation(EXPERTS) for _ in range(PREFILL_TOKENS * ACTIVE // EXPERTS)]
        return 2 * 3 * HIDDEN * INNER * ACTIVE * PREFILL_TOKENS / self._seconds(np.reshape(rounds, (-1, ACTIVE)))

    def _seconds(self, choices: np.ndarray) -> float:
        tokens = len(choices)
        self._routing[0][:tokens] = choices
        batch = cpp_ext.Batch([([0] * tokens, 0, [], [])])
        start = time.perf_counter()
        self._program.run(batch, [])
        return time.perf_counter() - start


def int8_peak_meter(instruction_set: str, threads: int) -> Callable[[], float]:
    """Compiles int8_peak.cpp at the width of the kernels under test."""
    width = "-mavx512bw" if instruction_set in ("avx512", "avx512bw", "amx") else "-mavx2"
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("int8_peak.cpp"), f"{folder}/peak.so"
        subprocess.run(["c++", "-O2", "-shared", "-fPIC", width, str(source), "-o", library], check=True)
        multiply = ctypes.CDLL(library).multiply_in_registers
    multiply.argtypes, multiply.restype = [ctypes.c_long], ctypes.c_double

    def measure() -> float:
        with ThreadPoolExecutor(threads) as pool:
            start = time.perf_counter()
            return float(sum(pool.map(multiply, [_PEAK_ROUNDS] * threads))) / (time.perf_counter() - start)

    return measure


def alternate(ours: Callable[[], float], other: Callable[[], float], rounds: int) -> tuple[float, float, float]:
    """The two medians, and the median of each round's ratio."""
    ours()
    pairs = [(ours(), other()) for _ in range(rounds)]
    first, second = (statistics.median(column) for column in zip(*pairs, strict=True))
    return first, second, statistics.median(a / b for a, b in pairs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("formats", nargs="*", default=["Q4_K", "Q6_K", "Q8_0"])
    parser.add_argument("--isa", default=cpp_ext.instruction_sets()[0], choices=cpp_ext.instruction_sets())
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    device = cpp_ext.Device(options.threads, options.isa)
    int8_peak = int8_peak_meter(options.isa, options.threads)
    for format in options.formats:
        layer = ExpertLayer(device, format)
        read, bandwidth, share = alternate(
            layer.decode_bandwidth, lambda: device.measure_read_bandwidth(1 << 30), options.rounds
        )
        print(f"{format:8} 1 token {read / 1e9:5.1f} of {bandwidth / 1e9:5.1f} GB/s, {share:4.0%}", end="")
        rate, peak, share = alternate(layer.prefill_rate, int8_peak, options.rounds)
        print(f"    32 per expert {rate / 1e9:5.0f} of {peak / 1e9:5.0f} GOP/s, {share:4.0%}", flush=True)
        del layer  # before the next is loaded


if __name__ == "__main__":
    main()
