"""Runs stages as child processes with time limits, and rewrites the report after each."""

import contextlib
import json
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from benchmarks.trial.privacy import Redactor

REPORT_FORMAT = 1
DEADLINE_VARIABLE = "KTSERVE_TRIAL_DEADLINE"  # when the stage will be killed, as `time.time` counts

_LOG_TAIL_LINES = 60
_LONGEST_LINE = 400
_SECONDS_TO_DIE = 2.0  # a process that is stuck in the driver may never do so

EntryKind = Literal["figure", "fallback", "failure"]


class Stage(NamedTuple):
    name: str
    command: Sequence[str | Path]
    seconds: float
    cwd: Path
    variables: Mapping[str, str]


class Journal:
    """What a stage has found so far. Each entry is appended at once, so a crash or a hang loses none.

    Several processes may add to one journal.
    """

    def __init__(self, folder: Path, stage: str) -> None:
        self._path = folder / f"{stage}.jsonl"

    def add(self, kind: EntryKind, name: str, value: object) -> None:
        with self._path.open("a") as file:
            file.write(json.dumps([kind, name, value], default=str) + "\n")

    def read(self) -> dict[str, Any]:
        """A later figure replaces an earlier one of its name."""
        lines = self._path.read_text().split("\n")[:-1] if self._path.exists() else []  # less one that was cut short
        entries = [json.loads(line, parse_constant=str) for line in lines]  # strict JSON has no NaN

        def messages(wanted: EntryKind) -> list[str]:
            return list(dict.fromkeys(f"{name}: {value}" for kind, name, value in entries if kind == wanted))

        figures = {name: value for kind, name, value in entries if kind == "figure"}
        return {"figures": figures, "fallbacks": messages("fallback"), "failures": messages("failure")}


def run_stages(
    stages: Sequence[Stage], header: Mapping[str, Any], folder: Path, path: Path, redactor: Redactor
) -> bool:
    """Returns whether all passed. Time that a stage does not use goes to the next."""
    results = [{"name": stage.name, "outcome": "not run"} for stage in stages]
    report = {"format": REPORT_FORMAT, **header, "stages": results}
    _write(path, redactor.redact(report))
    spare = 0.0
    for index, stage in enumerate(stages):
        print(f"{stage.name:<10}", end="", flush=True)
        limit = stage.seconds + spare
        result = _run(stage, limit, folder)
        spare = max(0.0, limit - result["seconds"])
        result = redactor.redact(result)  # before lines are cut, which could leave half of a secret
        result["log_tail"] = [line[:_LONGEST_LINE] for line in result["log_tail"]]
        results[index] = result
        _write(path, {**redactor.redact(report), "stages": results})
        print(f"{result['outcome']:<12}{result['seconds']:6.0f} s", flush=True)
        for message in (*result["failures"], *result["fallbacks"]):
            print(f"  {message[:_LONGEST_LINE]}", flush=True)
        if result["outcome"] == "interrupted":
            break
    return all(result["outcome"] == "passed" for result in results)


def _run(stage: Stage, limit: float, folder: Path) -> dict[str, Any]:
    log, journal, started = folder / f"{stage.name}.log", Journal(folder, stage.name), time.monotonic()
    outcome = None
    try:
        if status := _run_process(stage, limit, log):
            journal.add("failure", stage.name, f"exited with status {status}")
    except subprocess.TimeoutExpired:
        outcome = "timed out"
    except KeyboardInterrupt:
        outcome = "interrupted"
    except OSError as error:
        journal.add("failure", stage.name, f"could not start: {error}")
    found = journal.read()
    return {
        "name": stage.name,
        "outcome": outcome or ("failed" if found["failures"] else "fell back" if found["fallbacks"] else "passed"),
        "seconds": round(time.monotonic() - started, 1),
        "limit_seconds": round(limit, 1),
        **found,
        "log_tail": log.read_text(errors="replace").splitlines()[-_LOG_TAIL_LINES:],
    }


def _run_process(stage: Stage, limit: float, log: Path) -> int:
    with log.open("ab") as output:
        process = subprocess.Popen(
            stage.command,
            cwd=stage.cwd,
            env={**stage.variables, DEADLINE_VARIABLE: str(time.time() + limit)},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        return process.wait(limit)
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGUSR1)  # a stage answers by logging its threads' stacks
        time.sleep(0.2)
        raise
    finally:
        _kill_session(process.pid)
        process.poll()


def _kill_session(session: int) -> None:
    """Killing the process group is not enough, since ninja gives each compiler a group of its own."""
    deadline = time.monotonic() + _SECONDS_TO_DIE
    while (members := _members(session)) and time.monotonic() < deadline:
        for pid in members:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.02)


def _members(session: int) -> set[int]:
    """The session's living processes, and their descendants that have left it."""
    parents, members = {}, set()
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):  # noqa: PTH208
        with contextlib.suppress(OSError):
            state, parent, _, its_session = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[:4]
            if state != b"Z":
                parents[pid] = int(parent)
                members |= {pid} if int(its_session) == session else set()
    while children := {pid for pid, parent in parents.items() if parent in members} - members:
        members |= children
    return members


def _write(path: Path, report: Mapping[str, Any]) -> None:
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(json.dumps(report, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
    partial.replace(path)
