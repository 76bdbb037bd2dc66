"""The counts that need no card, as this machine's Triton and torch give them.

Each imports its benchmark in a new process, because Triton reads TRITON_INTERPRET when it is imported.
"""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

from benchmarks.trial.context import Trial


def run(trial: Trial) -> None:
    with ProcessPoolExecutor(
        trial.count_processes(), multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        counts = {"graph nodes of a DeepSeek MoE layer": pool.submit(_graph_nodes)}
        for name, count in counts.items():
            with trial.part(name):
                trial.record("", count.result())


def _graph_nodes() -> dict[str, object]:
    os.environ["TRITON_INTERPRET"] = "1"
    from benchmarks.graph_nodes import count_nodes

    nodes = count_nodes()
    return {"in all": sum(nodes.values()), **nodes}
