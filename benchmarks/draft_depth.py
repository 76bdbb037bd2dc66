"""What it costs to verify one to five tokens and to draft each with the MTP layer, and what that gains.

python -m benchmarks.draft_depth deepseek-r1|qwen3.5-35b

It times a few layers of random weights at their real shapes, the MTP layer and the whole output matrix, on the cpu
backend. The layers' time is then multiplied up to the whole model's. The gains are derived, for stated rates of
acceptance. Random tokens share fewer experts than neighbours in a real text, so verifying is somewhat dearer here.
"""

import argparse
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import real_shapes
from benchmarks.peer import chunk_of
from benchmarks.real_shapes import ModelShapes
from benchmarks.trial.models import write_random_model
from engine.backends.interface import Backend
from engine.model import open_model
from engine.placement.capacity import PAGE_SIZE, Capacity
from engine.speculation.drafters import MAX_MTP_DRAFT
from engine.startup.backend import load_backend
from ktcore.files.locate import locate_model
from ktcore.hardware import usable_cores
from ktcore.settings import Settings

_ROWS = range(1, MAX_MTP_DRAFT + 2)
_LEAST_DEPTH = 2 * max(_ROWS) + 2
_RATES = (0.5, 0.6, 0.7, 0.8, 0.9)
_REAL_EXPERTS, _ACTIVE = 256, 8


class _Choice(NamedTuple):
    shapes: Callable[[range, int], ModelShapes]
    layers: range
    real_layers: int
    experts: int


_MODELS = {
    "deepseek-r1": _Choice(real_shapes.deepseek2, range(3, 4), 61, 128),  # 128 experts take 3.5 GB a layer
    "qwen3.5-35b": _Choice(real_shapes.qwen35moe, range(4), 40, 256),
}


class _Costs(NamedTuple):
    """Of a step of the whole model with some number of rows. Times are in seconds."""

    verify: float
    fill: float  # the MTP layer's pass over those rows, when it makes no draft
    first_draft: float  # the same pass, when it makes one
    deeper_draft: float
    experts: float  # that a layer touches


class _Samples(defaultdict[str, list[float]]):
    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self[name].append(time.perf_counter() - started)


def _sample(backend: Backend[Any], text: list[int], rows: int, samples: _Samples) -> None:
    """Two steps at the end of the text, one without logits or drafts and one with both."""
    predictor, start = backend.predictor, len(text) - 2 * rows - 2
    assert predictor

    def verify(outputs: list[int]) -> None:
        kept_states = [(count, count) for count in _ROWS[:rows]]  # one after each token, for the rollback
        list(backend.run([chunk_of(backend, text, start, rows, (0, 1))._replace(kept_states=kept_states)], outputs))

    with samples.timing("layers"):
        verify([])
    samples["experts"].append(float(np.count_nonzero(backend.take_profile().expert_load[0][1])))
    with samples.timing("fill"):
        predictor.predict(text[start + 1 : start + 1 + rows], [])
    start += rows
    with samples.timing("layers and output"):
        verify(list(range(rows)))
    with samples.timing("first draft"):
        predictor.predict(text[start + 1 : start + 1 + rows], [rows - 1])
    with samples.timing("deeper draft"):
        predictor.chain([chunk_of(backend, text, start + rows, 1, (0, 1))], [0])
    backend.take_profile()


def measure(backend: Backend[Any], vocab_size: int, depth: int, scale: float, rounds: int) -> dict[int, _Costs]:
    """The numbers of rows take turns, so that a machine's drift is the same for all."""
    for spec, pool in backend.pools.items():  # memory that was never written would all be one cached page
        for page in range(backend.capacity.pool_size(spec)):
            pool.write(page, np.zeros(pool.nbytes, np.uint8))
    random, samples = np.random.default_rng(0), {rows: _Samples(list) for rows in _ROWS}
    for _ in range(rounds):
        for rows in _ROWS:
            _sample(backend, random.integers(vocab_size, size=depth).tolist(), rows, samples[rows])
    costs = {}
    for rows, each in samples.items():
        median = {name: statistics.median(values) for name, values in each.items()}
        verify = median["layers and output"] + (scale - 1) * median["layers"]
        passes = median["fill"], median["first draft"], median["deeper draft"]
        costs[rows] = _Costs(verify, *passes, statistics.mean(each["experts"]))
    return costs


def gain(costs: dict[int, _Costs], num_drafts: int, rate: float) -> float:
    """Over plain decoding, if each draft is right at this rate whenever those before it are."""
    step = costs[1 + num_drafts]
    drafting = step.first_draft + (num_drafts - 1) * step.deeper_draft if num_drafts else step.fill
    return sum(rate**depth for depth in range(1 + num_drafts)) * costs[1].verify / (step.verify + drafting)


def report(costs: dict[int, _Costs]) -> None:
    plain = costs[1].verify
    print(f"A plain step of the whole model takes {plain * 1e3:.1f} ms. In such steps:")
    print(f"tokens  verify  MTP, no draft  first draft  each deeper  experts touched (of {_REAL_EXPERTS} at random)")
    for rows, each in costs.items():
        verify, fill, first, deeper = (seconds / plain for seconds in each[:4])
        touched = f"{each.experts:.1f} ({_REAL_EXPERTS * (1 - (1 - _ACTIVE / _REAL_EXPERTS) ** rows):.1f})"
        print(f"{rows:6}  {verify:6.2f}  {fill:13.3f}  {first:11.3f}  {deeper:11.3f}  {touched}")
    print("\nDerived speed against no MTP layer, by the number of drafts:")
    print("accepted" + "".join(f"{rows - 1:6}" for rows in _ROWS))
    for rate in _RATES:
        print(f"{rate:8.0%}" + "".join(f"{gain(costs, rows - 1, rate):6.2f}" for rows in _ROWS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=_MODELS)
    parser.add_argument("--experts", type=int, help="in a layer; fewer than the real 256 make verifying cheaper")
    parser.add_argument("--depth", type=int, default=1024, help="tokens of context")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--threads", type=int, default=usable_cores())
    options = parser.parse_args()
    if options.depth < _LEAST_DEPTH:
        parser.error(f"--depth must be at least {_LEAST_DEPTH}, to hold the steps that are timed")
    choice = _MODELS[options.model]
    shapes = real_shapes.with_mtp_layer(choice.shapes(choice.layers, options.experts or choice.experts))
    with tempfile.TemporaryDirectory() as folder:
        write_random_model(path := Path(folder) / "model.gguf", shapes)
        settings = Settings(model=str(path), backend="cpu", cpu_infer=options.threads, speculate="mtp")
        model = open_model(settings, locate_model(settings))
        capacity = Capacity(options.depth // PAGE_SIZE + 1, len(_ROWS), len(_ROWS), len(_ROWS))
        backend, scale = load_backend(settings, model, capacity, None), choice.real_layers / len(choice.layers)
        report(measure(backend, model.description.vocab_size, options.depth, scale, options.rounds))


if __name__ == "__main__":
    main()
