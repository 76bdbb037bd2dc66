"""The trial's runner on small scripts, and its stages on a stand-in card."""

import contextlib
import getpass
import json
import os
import socket
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest

from benchmarks.stand_in import StandInCard
from benchmarks.trial import __main__ as command
from benchmarks.trial.build import ROOT
from benchmarks.trial.privacy import Redactor
from benchmarks.trial.runner import Stage, run_stages
from benchmarks.trial.stages import compile as compile_stage

PRELUDE = """
import json, os, subprocess, sys, time
from pathlib import Path
from benchmarks.trial.runner import Journal
folder = Path(sys.argv[1])
add = Journal(folder, sys.argv[2]).add
"""
HANG = """
sleeper = [sys.executable, "-c", "import time; time.sleep(600)"]
children = [subprocess.Popen(sleeper, **how) for how in ({}, {"process_group": 0}, {"start_new_session": True})]
add("figure", "processes", [os.getpid(), *(child.pid for child in children)])
import signal; signal.signal(signal.SIGUSR1, signal.SIG_IGN)
time.sleep(600)
"""


def run(folder, seconds=60, **scripts):
    stages = [
        Stage(name, [sys.executable, "-c", PRELUDE + script, folder, name], seconds, ROOT, os.environ)
        for name, script in scripts.items()
    ]
    passed = run_stages(stages, {"card": "none"}, folder, folder / "report.json", Redactor({"<trial>": folder}))
    report = json.loads((folder / "report.json").read_text(), parse_constant=pytest.fail)
    assert (report["format"], report["card"]) == (1, "none")
    assert passed == all(stage["outcome"] == "passed" for stage in report["stages"])
    return {stage["name"]: stage for stage in report["stages"]}


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_stages_go_on_after_a_failure_and_each_is_reported_at_once(tmp_path):
    stages = run(
        tmp_path,
        crash='add("figure", "rate", float("nan")); print("in", folder / "x", flush=True); os.kill(os.getpid(), 9)',
        wrong='add("failure", "logits", "too far")',
        slower='add("fallback", "graphs", "dropped")',
        last='add("figure", "seen", [each["outcome"] for each in json.load(open(folder / "report.json"))["stages"]])',
    )
    assert stages["last"]["figures"] == {"seen": ["failed", "failed", "fell back", "not run"]}
    assert stages["last"]["outcome"] == "passed"
    assert stages["crash"]["failures"] == ["crash: exited with status -9"]
    assert (stages["crash"]["figures"], stages["crash"]["log_tail"]) == ({"rate": "NaN"}, ["in <trial>/x"])
    assert (stages["wrong"]["failures"], stages["slower"]["fallbacks"]) == (["logits: too far"], ["graphs: dropped"])
    spent = sum(stages[name]["seconds"] for name in ("crash", "wrong", "slower"))
    assert stages["last"]["limit_seconds"] == pytest.approx(4 * 60 - spent, abs=0.3)


def test_a_stage_that_hangs_is_ended_with_its_children_and_keeps_its_figures(tmp_path):
    stages = run(tmp_path, seconds=2, hang=HANG, after="")
    assert (stages["hang"]["outcome"], stages["after"]["outcome"]) == ("timed out", "passed")
    assert [is_alive(pid) for pid in stages["hang"]["figures"]["processes"]] == [False] * 4


def test_a_stage_that_ends_leaves_no_process(tmp_path):
    stage = run(tmp_path, left='add("figure", "pid", subprocess.Popen(["sleep", "600"], process_group=0).pid)')["left"]
    assert not is_alive(stage["figures"]["pid"])


def test_a_report_names_nobody(monkeypatch):
    monkeypatch.setenv("HOME", "/srv/ada")
    monkeypatch.setenv("HF_TOKEN", "hf_0123456789")
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    monkeypatch.setattr(socket, "gethostname", lambda: "rig7")
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    redactor = Redactor({"<source>": Path("/srv/ada/project"), "<wheels>": None})
    lines = {
        "-I/srv/ada/project/cpp_ext /srv/ada/.triton": "-I<source>/cpp_ext <home>/.triton",
        "ada@rig7 adapts false": "<user>@<host> adapts false",
        "index https://me:word@pypi.example/simple, hf_0123456789": "index <url> <secret>",
        "GPU-5f1c2a9e-0b7d in /home/bob/x": "<uuid> in <home>/x",
    }
    assert redactor.redact({"log": list(lines), "seconds": 1.5}) == {"log": list(lines.values()), "seconds": 1.5}


def test_the_limits_fit_ten_minutes_and_every_wheel_has_a_pin():
    assert sum(command.LIMITS.values()) <= 585  # the rest is for ending stages and removing the folder
    names = [line for line in (ROOT / "benchmarks/trial/wheels.txt").read_text().splitlines() if line[0] != "#"]
    pins = (ROOT / "constraints.txt").read_text().lower().replace("_", "-")
    assert [name for name in names if f"\n{name}==" not in pins] == []


@pytest.mark.slow
def test_the_rehearsal_passes(tmp_path):
    """Without the build, which `make install` repeats, and the stages that run what other tests cover."""
    path, names = tmp_path / "report.json", ["compile", "layers", "start", "kernels"]
    arguments = ["--stand-in", "--patience", "10", "--report", path, "--stages", *names]
    done = subprocess.run([sys.executable, "-m", "benchmarks.trial", *arguments], cwd=ROOT)
    report = json.loads(path.read_text())
    assert done.returncode == 0, report
    assert report["is_measurement"] is False
    _, layers, start, kernels = (stage["figures"] for stage in report["stages"])
    cached = {name.rpartition("a quarter cached: ")[2]: figure for name, figure in layers.items()}
    assert cached["mechanisms"]["graphs"] == [1]
    assert cached["cache"]["MB refilled"] > 0
    assert cached["prefill logits, distance from the first engine's"]["median"] > 0  # so they were streamed
    assert start["second chunk"]["tokens"] == 32
    assert "times cuBLAS on float16" in kernels["matmul, Q4_K 1x32x256: torch, 16 tokens"]


def test_checks_are_not_blamed_for_a_kernel_that_lost_the_card(monkeypatch):
    def select_kernels(shapes, *_):
        if shapes.add == [2]:
            raise RuntimeError("an illegal memory access was encountered")
        return SimpleNamespace(reports=[])

    trial = mock.MagicMock(card=StandInCard())
    for name, value in {"_trial": trial, "select_kernels": select_kernels, "is_usable": lambda _: False}.items():
        monkeypatch.setattr(compile_stage, name, value, raising=False)
    monkeypatch.setattr(compile_stage, "_has_lost_card", False)
    trial.part = lambda _: contextlib.suppress(RuntimeError)
    with ThreadPoolExecutor(1) as pool:
        left = compile_stage._run_checks(trial, pool, [("add", width) for width in (1, 2, 3, 4)], Counter())
    assert left == [("add", 3), ("add", 4)]
