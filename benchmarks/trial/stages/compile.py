"""Writes the models, and checks each kernel at each of their shapes, on every core.

A start compiles its kernels one after another. These checks leave them in Triton's cache, for the later stages.
"""

import dataclasses
import multiprocessing
import os
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import torch

from benchmarks.trial import models
from benchmarks.trial.context import Trial
from benchmarks.trial.stages import kernels
from engine.backends.cuda.choice import KernelSelector
from engine.backends.cuda.self_check import Shapes, select_kernels
from engine.backends.cuda.self_check.shapes import Linear

_SLOWEST_FIRST = "attention", "expanded_mla", "delta_net", "sparse_attention", "experts", "feed_forward", "linear"
_FLASHINFER_BUILDS = 4  # about as many run at once

_trial: Trial  # in a process of the pool


def run(trial: Trial) -> None:
    processes, context = trial.count_processes(), multiprocessing.get_context("spawn")
    trial.record("processes", processes)
    os.environ.setdefault("MAX_JOBS", str(-(-processes // _FLASHINFER_BUILDS)))  # each would take every core
    with ProcessPoolExecutor(processes, context, _start_process, (trial.folder, trial.is_rehearsal)) as pool:
        written = [pool.submit(_write, name) for name in (*models.layer_models(trial), models.R1_WHOLE)]
        timed = kernels.shapes(trial)
        for linear in timed.linear:
            pool.submit(_compile_matmuls, linear)  # the kernels stage reports their errors
        for _ in range(processes):
            pool.submit(int)  # a pool starts a process only for a task, and importing torch takes seconds
        checks = _checks([*(model.result() for model in written), dataclasses.replace(timed, linear=[])])
        chosen: Counter[str] = Counter()
        for done, check in enumerate(as_completed([pool.submit(_check, *each) for each in checks]), 1):
            chosen.update(check.result())
            trial.record("shapes checked", f"{done} of {len(checks)}")
            trial.record("shapes by kernel", dict(sorted(chosen.items())))


def _checks(all_shapes: list[Shapes]) -> list[tuple[str, Any]]:
    def of(shapes: Shapes) -> Iterator[tuple[str, Any]]:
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
    return Shapes.of(models.open_file(models.model_file(_trial, name)))


def _compile_matmuls(linear: Linear) -> None:
    kernels.compile_matmuls(_trial, linear)


def _check(operation: str, shape: Any) -> list[str]:
    reports = []
    with _trial.part(operation):
        card = _trial.card
        reports = select_kernels(Shapes(**{operation: [shape]}), card.device, KernelSelector.of(card.device)).reports
        card.free_bytes()  # which gives torch's cached memory back, for the other processes
    return [f"{report.operation}: {report.explanation}" for report in reports]
