"""Writes the models, and checks each kernel at each of their shapes, on every core.

A start compiles its kernels one after another. These checks leave them in Triton's cache, for the later stages.
"""

import contextlib
import dataclasses
import multiprocessing
import os
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import torch

from benchmarks.trial import models
from benchmarks.trial.context import Trial
from benchmarks.trial.stages import kernels
from engine.backends.cuda.choice import KernelSelector
from engine.backends.cuda.self_check import Shapes, select_kernels
from engine.backends.cuda.self_check.selection import is_usable
from engine.backends.cuda.self_check.shapes import Linear

_SLOWEST_FIRST = "attention", "expanded_mla", "delta_net", "sparse_attention", "experts", "feed_forward", "linear"
_FLASHINFER_BUILDS = 4  # about as many run at once

_Check = tuple[str, Any]  # an operation, and a shape

# In a process of the pool. After a bad memory access, CUDA fails every later call of that process.
_trial: Trial
_has_lost_card = False


def run(trial: Trial) -> None:
    processes = trial.count_processes()
    trial.record("processes", processes)
    os.environ.setdefault("MAX_JOBS", str(-(-processes // _FLASHINFER_BUILDS)))  # each would take every core
    chosen: Counter[str] = Counter()
    with _new_pool(trial) as pool:
        written = [pool.submit(_write, name) for name in (*models.layer_models(trial), models.R1_WHOLE)]
        timed = kernels.shapes(trial)
        for linear in timed.linear:
            pool.submit(_compile_matmuls, linear)  # the kernels stage reports their errors
        for _ in range(processes):
            pool.submit(int)  # a pool starts a process only for a task, and importing torch takes seconds
        checks = _checks([*(model.result() for model in written), dataclasses.replace(timed, linear=[])])
        trial.record("shapes", len(checks))
        checks = _run_checks(trial, pool, checks, chosen)
    while checks:
        with _new_pool(trial) as pool:
            checks = _run_checks(trial, pool, checks, chosen)


def _new_pool(trial: Trial) -> ProcessPoolExecutor:
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(trial.count_processes(), context, _start_process, (trial.folder, trial.is_rehearsal))


def _run_checks(trial: Trial, pool: Executor, checks: list[_Check], chosen: Counter[str]) -> list[_Check]:
    """Returns those that were given to a process which had lost the card."""
    futures, left = {pool.submit(_check, *each): each for each in checks}, dict.fromkeys(checks)
    for future in as_completed(futures):
        if (explanations := future.result()) is not None:
            del left[futures[future]]
            chosen.update(explanations)
            trial.record("shapes left to check", len(left))
            trial.record("shapes by kernel", dict(sorted(chosen.items())))
    return list(left)


def _checks(all_shapes: list[Shapes]) -> list[_Check]:
    def of(shapes: Shapes) -> Iterator[_Check]:
        for operation in dataclasses.fields(shapes):
            yield from ((operation.name, shape) for shape in getattr(shapes, operation.name))

    distinct = dict.fromkeys(check for shapes in all_shapes for check in of(shapes))
    ranks = {operation: rank for rank, operation in enumerate(_SLOWEST_FIRST)}
    return sorted(distinct, key=lambda check: ranks.get(check[0], len(ranks)))


def _start_process(folder: Path, is_rehearsal: bool) -> None:
    global _trial
    torch.set_num_threads(1)
    _trial = Trial("compile", folder, is_rehearsal=is_rehearsal)


def _write(name: str) -> Shapes:
    with _trial.part(name):
        return Shapes.of(models.open_file(models.model_file(_trial, name)))
    return Shapes()


def _compile_matmuls(linear: Linear) -> None:
    with _watching_card():
        kernels.compile_matmuls(_trial, linear)


@contextlib.contextmanager
def _watching_card() -> Iterator[None]:
    global _has_lost_card
    try:
        yield
    except Exception:
        _has_lost_card = not is_usable(_trial.card.device)
        raise


def _check(operation: str, shape: Any) -> list[str] | None:
    if _has_lost_card:
        return None
    reports = []
    with _trial.part(operation), _watching_card():
        card = _trial.card
        reports = select_kernels(Shapes(**{operation: [shape]}), card.device, KernelSelector.of(card.device)).reports
        card.free_bytes()  # which gives torch's cached memory back, for the other processes
    return [f"{report.operation}: {report.explanation}" for report in reports]
