"""A decode step's barriers, and the model that derives a speed-up from them."""

import functools

import numpy as np
import pytest

from benchmarks import many_cores
from benchmarks.critical_path import Latencies, Loop, makespan, step_seconds

# Its 128 heads and its ranks are the real ones. Narrower rows make it quick, and change no loop.
deepseek = functools.partial(many_cores.deepseek_v3, hidden=2048, inner=256, vocabulary=64)
qwen = functools.partial(many_cores.qwen35_35b, vocabulary=64)


@pytest.mark.parametrize(("build", "layers", "barriers"), [(deepseek, 2, 2 * 8), (qwen, 4, 3 * 6 + 7)])
def test_a_decode_step_has_at_most_8_barriers_a_layer_and_its_bits_do_not_depend_on_the_cut(build, layers, barriers):
    step, logits = many_cores.DecodeStep(build(layers), depth=1000), []
    for threads in (1, 32, 64, 128):
        step.reset_caches()
        loops = [loop for loop in step.trace(threads) if loop.task_seconds]
        logits.append(step.logits.copy())
        if threads > 1:
            # The output matrix is one more.
            assert len(loops) == barriers + 1
            assert all(sum(map(len, loop.task_seconds)) >= 16 for loop in loops[:-1])
    assert all(np.array_equal(each, logits[0]) for each in logits)


def test_a_loop_lasts_as_long_as_its_busiest_thread():
    assert makespan(Loop(0, [[1.0] * 64]), 64, steal_seconds=0.5) == 1
    assert makespan(Loop(0, [[1.0] * 66]), 64, steal_seconds=0.0) == 2
    assert makespan(Loop(0, [[9.0] + [1.0] * 7]), 4, steal_seconds=0.5) == 9


def test_an_idle_thread_steals_at_a_cost():
    # Both ranges start on thread 0, and the other thread takes the second.
    assert makespan(Loop(0, [[3.0], [3.0]]), 2, steal_seconds=0.5) == 3.5


def test_the_critical_path_adds_serial_time_and_barriers():
    loops = [Loop(2, [[1.0] * 8]), Loop(3, [[5.0] * 4]), Loop(7, [])]
    assert step_seconds(loops, 4, Latencies(barrier=10, steal=0)) == (2 + 3 + 7) + (2 + 5) + 2 * 10
