"""The time to hand one token to an expert worker in another process and get its sums back.

python -m benchmarks.hand_off

The worker holds no experts, so this is the channel alone: both copies, both signals and the waiting.
"""

import os
import socket
import statistics
import time

import numpy as np

import cpp_ext
from benchmarks.expert_layer import ACTIVE, HIDDEN

_TRIPS, _ROUNDS = 1000, 31


def measure(hidden_size: int) -> float:
    shape = cpp_ext.ChannelShape(1, hidden_size, ACTIVE, 1)
    memory = os.memfd_create("hand-off")
    os.ftruncate(memory, shape.size_in_bytes)
    engine_end, worker_end = socket.socketpair()
    device = cpp_ext.Device(1, cpp_ext.instruction_sets()[0])
    engine_cpu, worker_cpu, *_ = sorted(os.sched_getaffinity(0))
    if (worker := os.fork()) == 0:
        engine_end.close()
        device.pin([worker_cpu])
        channel = cpp_ext.Channel(memory, shape, [worker_end.fileno()])
        while channel.serve(device, 0, {}):
            pass
        os._exit(0)

    channel = cpp_ext.Channel(memory, shape, [engine_end.fileno()])
    x, out = np.ones((2, 1, hidden_size), np.float32)
    routing = np.zeros((1, ACTIVE), np.int32), np.ones((1, ACTIVE), np.float32)
    program = cpp_ext.Program(device, 1, 1)
    for _ in range(_TRIPS):
        program.submit(channel, 0, x, routing)
        program.wait(channel, out)
    allowed = os.sched_getaffinity(0)
    device.pin([engine_cpu])
    seconds = statistics.median(_time(program) for _ in range(_ROUNDS)) / _TRIPS
    os.sched_setaffinity(0, allowed)
    engine_end.close()
    os.waitpid(worker, 0)
    return seconds


def _time(program: cpp_ext.Program) -> float:
    batch = cpp_ext.Batch([([0], 0, [], [])])
    start = time.perf_counter()
    program.run(batch, [])
    return time.perf_counter() - start


if __name__ == "__main__":
    for size in (1024, HIDDEN):
        print(f"hidden size {size}: {measure(size) * 1e6:.1f} µs there and back")
