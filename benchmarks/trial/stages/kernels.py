"""The kernels that take most of a step, against the card's copy rate and cuBLAS. `benchmarks/gpu.py` measures them."""

from collections.abc import Iterator
from dataclasses import replace

from benchmarks.gpu import Benchmark, Sizes, Timing
from benchmarks.trial.context import Trial
from engine.backends.cuda.attention import Heads
from engine.backends.cuda.self_check import Shapes
from engine.backends.cuda.self_check.samples import SAMPLES, random_model
from engine.backends.cuda.self_check.shapes import Linear, Stack
from ktcore.description import GatedDeltaNet, KvSpec

_FORMATS = "Q4_K", "Q6_K", "Q8_0", "MXFP4"
_TINY = Sizes(
    contexts=(32,), chunk=16, long_matmuls=(16,), batch=2, vocabulary=100, rounds=1, bytes_beyond_cache=1 << 10
)


def shapes(trial: Trial) -> Shapes:
    """The matmul is DeepSeek-R1's largest, the output projection of its attention."""
    if trial.is_rehearsal:
        heads, net = Heads(KvSpec(1, 16, 16), 2, 0.25), GatedDeltaNet(1, 1, 16, 16, 4)
        return Shapes(attention=[heads], delta_net=[net], linear=[Linear(Stack("Q4_K", 1, 32, 256))])
    deepseek, qwen = (Shapes.of(random_model(SAMPLES[name])) for name in ("DeepSeek-V3", "Qwen3.5-35B"))
    linear = [Linear(Stack(format, 1, 7168, 16384)) for format in _FORMATS]
    attention = deepseek.attention + qwen.attention
    return Shapes(attention=attention, delta_net=qwen.delta_net, linear=linear, sampling=[Sizes.vocabulary])


def compile_matmuls(trial: Trial, linear: Linear) -> None:
    """A self-check compiles only the library that it picks, and this stage times them all."""
    sizes = _TINY if trial.is_rehearsal else Sizes(long_matmuls=(512,), batch=4, rounds=1, bytes_beyond_cache=1 << 20)
    list(Benchmark(trial.card, sizes, times_fallbacks=False).matmul(linear))


def run(trial: Trial) -> None:
    sizes = _TINY if trial.is_rehearsal else replace(Sizes(), contexts=(16384,), batch=4, rounds=5)
    benchmark, timed = Benchmark(trial.card, sizes, times_fallbacks=False), shapes(trial)

    def record(title: str, timings: Iterator[Timing | str]) -> None:
        with trial.part(title):
            for timing in timings:
                if isinstance(timing, str):
                    trial.fail(timing)
                else:
                    trial.record(timing.name, {"µs": 1e6 * timing.seconds, **timing.rates})

    record("VRAM", benchmark.copy())
    for linear in timed.linear:
        record(f"matmul, {linear.stack}", benchmark.matmul(linear))
    for heads in timed.attention:
        record("MLA" if heads.cache.latent else "GQA", benchmark.attention(heads))
    for net in timed.delta_net:
        assert isinstance(net, GatedDeltaNet)
        record("delta net", benchmark.delta_net(net))
    record("sampling", benchmark.sampling())
