"""How fast a worker fills the staging ring with DeepSeek-V3's experts, against a plain copy of as many bytes.

python -m benchmarks.ring_fill [FORMAT ...] [--isa NAME] [--threads N] [--workers N]

With several workers it times the first one's slice. The last column is the time of a one-token job of the experts
while the ring is filled for the expert cache without a pause, over its time alone.
"""

import argparse
import functools
import itertools
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import cpp_ext
from benchmarks.expert_layer import EXPERTS, ExpertLayer, alternate, deepseek_experts
from engine.experts.filling import FileReader, RingFiller, load_slice
from engine.experts.slicing import slice_experts
from engine.experts.staging import Request, map_ring
from engine.placement.stream_sizes import ring_bytes, slot_bytes
from engine.weights.native import NativeWeights
from ktcore.hardware import usable_cores

_SOURCE_BYTES = 2**30  # of the plain copy, which is more than any cache


class Fill:
    def __init__(self, device: cpp_ext.Device, format: str, workers: int) -> None:
        weights = deepseek_experts(format)
        parts, native = slice_experts(weights, 0, workers), NativeWeights(device)
        layers, slices = {0: weights}, {0: [load_slice(native, part, from_file=False) for part in parts]}
        self._filler = RingFiller(device, [], layers, slices, FileReader(layers, 0, workers, 1, []))
        self._slot_bytes, self._nbytes = slot_bytes(weights), sum(part.nbytes for part in parts)
        descriptor = os.memfd_create("ring")
        os.ftruncate(descriptor, ring_bytes([weights]))
        self._ring = map_ring(descriptor)
        os.close(descriptor)
        self._ring[:] = 0
        self._source = np.ones(_SOURCE_BYTES, np.uint8)

    def rate(self) -> float:
        started = time.perf_counter()
        for expert in range(EXPERTS):
            self._fill(expert, is_urgent=True)
        return self._nbytes / (time.perf_counter() - started)

    def copy_rate(self, threads: int) -> float:
        """Each thread copies its share of a slot at a time."""
        size = self._slot_bytes // threads
        sources = self._source[: _SOURCE_BYTES // size * size].reshape(-1, size)
        targets = itertools.cycle(self._ring[: len(self._ring) // size * size].reshape(-1, size))
        with ThreadPoolExecutor(threads) as pool:
            started = time.perf_counter()
            list(pool.map(np.copyto, targets, sources))
            return sources.nbytes / (time.perf_counter() - started)

    def job_seconds_beside_refills(self, layer: ExpertLayer) -> float:
        is_done = threading.Event()

        def refill() -> None:
            for expert in itertools.takewhile(lambda _: not is_done.is_set(), itertools.cycle(range(EXPERTS))):
                self._fill(expert, is_urgent=False)

        thread = threading.Thread(target=refill)
        thread.start()
        seconds = job_seconds(layer)
        is_done.set()
        thread.join()
        return seconds

    def _fill(self, expert: int, *, is_urgent: bool) -> None:
        offset = expert % (len(self._ring) // self._slot_bytes) * self._slot_bytes
        self._filler.fill(self._ring, Request(offset, 0, [expert], is_urgent))


def job_seconds(layer: ExpertLayer) -> float:
    """For each byte of weights."""
    return 1 / layer.decode_bandwidth()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("formats", nargs="*", default=["Q4_K", "Q6_K", "Q8_0", "MXFP4"])
    parser.add_argument("--isa", default=cpp_ext.instruction_sets()[0], choices=cpp_ext.instruction_sets())
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    device = cpp_ext.Device(options.threads, options.isa)
    for format in options.formats:
        fill, layer = Fill(device, format, options.workers), ExpertLayer(device, format)
        ours, plain, share = alternate(fill.rate, functools.partial(fill.copy_rate, options.threads), options.rounds)
        beside, alone = functools.partial(fill.job_seconds_beside_refills, layer), functools.partial(job_seconds, layer)
        _, _, slowdown = alternate(beside, alone, options.rounds)
        print(f"{format:8} fill {ours / 1e9:5.1f}, copy {plain / 1e9:5.1f} GB/s, {share:4.0%}    job x{slowdown:.2f}")
        del fill, layer, beside, alone  # before the next is loaded


if __name__ == "__main__":
    main()
