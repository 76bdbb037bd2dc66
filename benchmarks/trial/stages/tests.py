"""The part of `pytest -m gpu` that fits the time, on every core."""

import os
import time
from collections import Counter
from pathlib import Path

import pytest
import torch

from benchmarks.trial.context import Trial
from benchmarks.trial.runner import DEADLINE_VARIABLE
from engine.backends.cuda.self_check.selection import is_usable

_FOLDER = Path("tests/engine/cuda")
_FIRST = "test_backend.py"  # the whole backend against transformers, which takes longest
# These compile more kernels than the stage has time for. The other stages check real shapes and whole models.
_LEFT_OUT = {f"test_{name}.py" for name in ("formats", "doctor", "families", "mtp", "self_check", "flashinfer")}
_SECONDS_TO_FINISH = 20
_OUT_OF_TIME = "left for lack of time"
_LONGEST_REASON = 600


class _Tally:
    """A pytest plugin that records each result as it comes, so that the report has them even if a test hangs."""

    def __init__(self, trial: Trial) -> None:
        self._trial = trial
        self.outcomes: Counter[str] = Counter()

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        self._trial.record("chosen", len(ids))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self.outcomes[_OUT_OF_TIME if _OUT_OF_TIME in report.longreprtext else report.outcome] += 1
            self._trial.record("outcomes", dict(self.outcomes))
        self.pytest_collectreport(report)

    def pytest_collectreport(self, report: pytest.CollectReport | pytest.TestReport) -> None:
        if report.failed:
            lines = report.longreprtext.splitlines()
            reason = " ".join([line[1:].strip() for line in lines if line.startswith("E ")] or lines[-1:])
            self._trial.fail(f"{report.nodeid}: {reason[:_LONGEST_REASON]}")


def pytest_runtest_setup() -> None:
    """pytest calls this in each of its processes. With it, the stage times out only if a test hangs."""
    if time.time() > float(os.environ[DEADLINE_VARIABLE]) - _SECONDS_TO_FINISH:
        pytest.skip(_OUT_OF_TIME)


def pytest_runtest_teardown() -> None:
    """After a bad memory access every later test of this process would fail too, so xdist is made to replace it."""
    if torch.cuda.is_initialized() and not is_usable(torch.device("cuda")):  # type: ignore[no-untyped-call]
        os._exit(1)


def run(trial: Trial) -> None:
    """In a rehearsal the same tests are collected, and skip for want of a card."""
    files = sorted(_FOLDER.rglob("test_*.py"), key=lambda path: (path.name != _FIRST, path))
    choice = ["-m", "gpu", "-k", "not torch", *(str(path) for path in files if path.name not in _LEFT_OUT)]
    # An image may have many other plugins, which every process would have to import.
    plugins = ["-p", "xdist.plugin", "-p", "pytest_timeout", "-p", __name__, "-p", "no:cacheprovider"]
    options = ["-q", "--tb=short", f"--numprocesses={trial.count_processes()}", "--dist=worksteal"]
    options += ["-W", "ignore::pytest.PytestAssertRewriteWarning"]  # this module was imported before pytest began
    tally = _Tally(trial)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
        patch.setenv("OMP_NUM_THREADS", "1")
        status = pytest.main([*plugins, *options, *choice], [tally])
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        trial.fail(f"pytest exited with status {int(status)}; the log says why")
    elif not tally.outcomes["skipped" if trial.is_rehearsal else "passed"]:
        trial.fail("no test passed; they skip where torch sees no card")
