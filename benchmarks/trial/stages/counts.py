"""The counts that need no card, as this machine's Triton, torch and CPU give them.

Each imports its benchmark in a new process, because Triton reads TRITON_INTERPRET when it is imported.
"""

import importlib.util
import multiprocessing
import os
from concurrent.futures import Future, ProcessPoolExecutor

from benchmarks.trial.context import Trial
from engine.backends.cuda.choice import CardProperties

Figures = dict[str, object]

_MATVECS = ("Q4_K", "projections"), ("Q6_K", "routed_down"), ("Q8_0", "k_b"), ("MXFP4", "routed_down")


def run(trial: Trial) -> None:
    def record(name: str, count: Future[Figures]) -> None:
        with trial.part(name):
            trial.record("", count.result())

    major, minor = CardProperties.of(trial.card.device).capability
    capability, context = 10 * major + minor, multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(trial.count_processes(), context, max_tasks_per_child=1) as pool:
        counts = {"graph nodes of a DeepSeek MoE layer": pool.submit(_graph_nodes)}
        for case in _MATVECS[:1] if trial.is_rehearsal else _MATVECS:
            counts[f"matvec on sm_{capability}, {', '.join(case)}"] = pool.submit(_matvec, capability, case)
        for name, count in counts.items():
            record(name, count)
        record("Python in a decode step", pool.submit(_step_overhead))  # a time, so it has the cores to itself


def _graph_nodes() -> Figures:
    os.environ["TRITON_INTERPRET"] = "1"
    from benchmarks.graph_nodes import count_nodes

    nodes = count_nodes()
    return {"in all": sum(nodes.values()), **nodes}


def _matvec(capability: int, case: tuple[str, str]) -> Figures:
    from benchmarks.matvec_counts import count_matvecs

    (counts,) = count_matvecs(capability, [case])
    return {**counts._asdict(), "meets_the_bar": counts.meets_the_bar}


def _step_overhead() -> Figures:
    if not importlib.util.find_spec("flashinfer"):
        return {"not measured": "it includes FlashInfer's planning, and that is not installed"}
    from benchmarks.step_overhead import measure

    return {f"{each.reply} text": each._asdict() for each in measure(contexts=[1000], steps=100)}
