"""The supervisor in a process of its own, over small real daemons."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from ktcore.settings import Settings
from ktserve.supervisor import daemons_for
from tests.server.harness import wait_until

SUPERVISOR = """
import sys
from pathlib import Path
from ktcore.daemon import reporting_errors, start_logging
from ktcore.flags import FlagParser
from ktserve import child, supervisor

child._FIRST_BACK_OFF_SECONDS = child._LEAST_SECONDS_BETWEEN_STARTS = 0.01
supervisor.MAX_FAILED_STARTS = 2
supervisor._STOP_SECONDS = float(sys.argv[1])
roles = sys.argv[2].split(",")
daemons = [
    child.Daemon(
        f"kt-{role}", "toy", {"ROLE": role}, role == "gateway", role.partition("@")[2], is_optional=role == "encoder"
    )
    for role in roles
]
start_logging("ktserve")
with reporting_errors("ktserve"):
    settings = FlagParser("ktserve").parse(sys.argv[3:])[0]
    sys.exit(supervisor.supervise(daemons, settings, lambda: all(Path(role).exists() for role in roles), "ready"))
"""
TOY = """
import json, os, signal, time
from pathlib import Path
from ktcore import daemon, notify
from ktcore.errors import UserError

role = os.environ["ROLE"]

def serve(settings):
    if role == "refusing" or Path("broken").exists() or Path(f"{role}.broken").exists():
        raise UserError("the model is bad")
    if role == "stubborn":
        signal.signal(daemon.STOP_SIGNAL, signal.SIG_IGN)
    if role == "gateway":
        signal.signal(daemon.DRAIN_SIGNAL, lambda *_: (Path("drained").touch(), os._exit(0)))
    settings.engine_socket.touch()
    notify.ready()
    Path(f"{role}.new").write_text(json.dumps({"pid": os.getpid(), **settings.to_variables()}))
    Path(f"{role}.new").rename(role)
    for _ in range(1000):
        notify.alive()
        time.sleep(0.1)

if role == "frozen":
    os.kill(os.getpid(), signal.SIGSTOP)
if role == "slow":
    time.sleep(60)
if role == "importing":
    Path(role).touch()
    time.sleep(60)
daemon._ORPHAN_GRACE_SECONDS = 0.3
daemon.run_daemon(f"kt-{role}", serve)
"""


@pytest.fixture
def home(tmp_path_factory):
    """Short enough for socket paths. Runtime folders appear under `run`."""
    home = tmp_path_factory.mktemp("s")
    (home / "run").mkdir()
    (home / "lib").mkdir()
    (home / "lib/toy.py").write_text(TOY)
    (home / "toy.py").write_text("raise SystemExit('the current folder was imported')")
    return home


@pytest.fixture
def start(home):
    started = []

    def start(roles, *flags, patience=30):
        process = subprocess.Popen(
            [sys.executable, "-c", SUPERVISOR, str(patience), roles, *flags],
            cwd=home,
            env=os.environ | {"PYTHONPATH": str(home / "lib"), "XDG_RUNTIME_DIR": str(home / "run")},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        started.append(process)
        return process

    yield start
    for process in started:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate()


def ready(process):
    assert process.stdout.readline() == "ready\n"
    return process


def finish(process, home):
    """The exit status and stderr. The children share the pipes, so this returns only when they too are gone."""
    _, errors = process.communicate(timeout=40)
    assert list((home / "run").iterdir()) == []
    return process.returncode, errors


def seen_by(home, role):
    return json.loads((home / role).read_text())


def replace_by(number, home, role):
    """Signals a daemon, and waits for its successor."""
    pid = seen_by(home, role)["pid"]
    os.kill(pid, number)
    wait_until(lambda: seen_by(home, role)["pid"] != pid)
    assert not psutil.pid_exists(pid)


def test_settings_reach_the_children_by_variables_and_sigterm_ends_all(start, home):
    server = ready(start("a,b", "--api-key", "secret", "--cache-lens", "64"))
    seen = seen_by(home, "a")
    assert (seen["KT_API_KEY"], seen["KT_CACHE_LENS"]) == ("secret", "64")
    assert Path(seen["KT_RUNTIME_DIR"]).stat().st_mode & 0o777 == 0o700
    assert sorted(child.name() for child in psutil.Process(server.pid).children()) == ["kt-a", "kt-b"]
    server.terminate()
    assert finish(server, home) == (0, "")


def test_a_terminal_signal_is_quiet_even_while_a_child_is_importing(start, home):
    server = ready(start("a,importing"))
    os.killpg(server.pid, signal.SIGHUP)
    os.killpg(server.pid, signal.SIGINT)
    assert finish(server, home) == (0, "")


def test_a_daemon_that_dies_hangs_or_is_told_to_stop_is_replaced_alone(start, home):
    server = ready(start("a,b", "--step-timeout", "10"))  # longer than a busy machine holds up the bystander
    bystander = seen_by(home, "a")["pid"]
    for number in (signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP):  # more than the limit on failed starts
        replace_by(number, home, "b")
    assert seen_by(home, "a")["pid"] == bystander
    server.terminate()
    status, errors = finish(server, home)
    assert status == 0
    assert errors.count("restarting it") == 3
    assert "kt-b was killed by SIGKILL" in errors
    assert "kt-b made no progress for 10 s" in errors


def test_a_daemon_that_never_starts_again_stops_the_server(start, home):
    server = ready(start("a"))
    (home / "broken").touch()
    os.kill(seen_by(home, "a")["pid"], signal.SIGKILL)
    status, errors = finish(server, home)
    assert status == 1
    assert errors.count("the model is bad") == 2
    assert errors.endswith("has failed to start 2 times in a row, so the server has stopped\n")


def test_an_encoder_that_never_starts_again_leaves_the_rest_running(start, home):
    server = ready(start("engine,encoder"))
    (home / "encoder.broken").touch()
    os.kill(seen_by(home, "encoder")["pid"], signal.SIGKILL)
    assert any("requests for text go on" in line for line in server.stderr)
    replace_by(signal.SIGKILL, home, "engine")


def test_a_death_during_start_up_is_named_and_stops_the_rest(start, home):
    server = start("slow,b")
    wait_until((home / "b").exists)
    os.kill(seen_by(home, "b")["pid"], signal.SIGKILL)
    status, errors = finish(server, home)
    assert status == 1
    (line,) = errors.splitlines()
    assert line.startswith("ktserve: error: kt-b was killed by SIGKILL")


def test_slow_loading_is_no_hang_but_frozen_loading_is(start, home):
    server = start("slow,frozen", "--step-timeout", "1")
    assert finish(server, home)[1].endswith("ktserve: error: kt-frozen hung, so the server has stopped\n")


def test_a_refusal_is_the_only_line(start, home):
    assert finish(start("a,refusing"), home) == (1, "kt-refusing: error: the model is bad\n")


def test_a_child_that_will_not_stop_is_killed(start, home):
    server = ready(start("stubborn", patience=0.2))
    server.terminate()
    status, errors = finish(server, home)
    assert status == 0
    assert "kt-stubborn did not stop" in errors


@pytest.mark.parametrize("roles", ["a,b", "stubborn"])
def test_nothing_outlives_a_killed_supervisor(start, home, roles):
    server = ready(start(roles))
    server.kill()
    assert finish(server, home) == (-signal.SIGKILL, "")


def test_a_stopped_daemon_notices_a_killed_supervisor_and_empties_a_given_folder(start, home):
    server = ready(start("a", "--runtime-dir", "mine"))
    os.kill(seen_by(home, "a")["pid"], signal.SIGSTOP)
    server.kill()
    assert finish(server, home) == (-signal.SIGKILL, "")
    assert list((home / "mine").iterdir()) == []


def test_a_given_folder_serves_one_server_and_is_left_empty(start, home):
    server = ready(start("a", "--runtime-dir", "mine"))
    status, errors = finish(start("b", "--runtime-dir", "mine"), home)
    assert status == 1
    assert "another server is using" in errors
    assert (home / "mine/engine.sock").exists()
    server.terminate()
    assert finish(server, home) == (0, "")
    assert list((home / "mine").iterdir()) == []


def test_a_model_that_can_never_start_again_stops_the_server_only_if_it_is_the_last(start, home):
    server = ready(start("engine@big,engine@small"))
    (home / "engine@big.broken").touch()
    os.kill(seen_by(home, "engine@big")["pid"], signal.SIGKILL)
    assert any("the other models go on" in line for line in server.stderr)
    replace_by(signal.SIGKILL, home, "engine@small")
    (home / "broken").touch()
    os.kill(seen_by(home, "engine@small")["pid"], signal.SIGKILL)
    assert server.wait(40) == 1 and "so the server has stopped" in server.stderr.read()


def test_a_model_that_has_loaded_is_restarted_while_another_still_loads(start, home):
    server = start("engine@small,slow")
    wait_until((home / "engine@small").exists)
    replace_by(signal.SIGKILL, home, "engine@small")
    assert server.poll() is None


def test_sigterm_drains_a_model_that_has_loaded_while_another_still_loads(start, home):
    server = start("engine@small,slow,gateway")
    wait_until(lambda: (home / "engine@small").exists() and (home / "gateway").exists())
    replace_by(signal.SIGKILL, home, "engine@small")  # by now the supervisor knows that it has loaded
    server.terminate()
    assert finish(server, home)[0] == 0 and (home / "drained").exists()


def test_each_expert_worker_gets_its_index():
    daemons = daemons_for(Settings(expert_workers=2))
    workers = [daemon.variables for daemon in daemons if daemon.module == "engine.experts.daemon"]
    assert workers == [{"KT_WORKER_INDEX": "0"}, {"KT_WORKER_INDEX": "1"}]
    assert len({daemon.name for daemon in daemons}) == 5


def test_each_daemon_is_told_to_stop_before_those_that_it_needs():
    names = [daemon.name for daemon in reversed(daemons_for(Settings(expert_workers=1)))]
    assert names == ["kt-gateway", "kt-scheduler", "kt-engine", "kt-experts 0"]
