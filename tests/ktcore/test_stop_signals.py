"""Each program signals itself at the moment under test, so nothing depends on timing."""

import signal
import subprocess
import sys

import pytest

PROGRAM = """
import io, signal, sys, threading, time
from ktcore import stop_signals
from ktcore.daemon import run_daemon
from ktcore.errors import UserError

def stop():
    signal.raise_signal(signal.{signal})

def idle():
    for _ in range(6000):
        time.sleep(0.01)
    print("went on")

def twice(settings):
    stop_signals._TIDYING_SECONDS = 600
    try:
        stop()
    finally:
        stop()
        print("tidied")

def in_a_finaliser(settings):
    class Garbage:
        __del__ = lambda self: stop()
    try:
        Garbage()
        idle()
    finally:
        print("tidied")

def in_a_finaliser_at_the_very_end(settings):
    class Garbage:
        __del__ = lambda self: stop()
    print("tidied")
    threading.Timer(0.5, lambda: None).start()  # Python is still waiting for it when the retry is due
    Garbage()

def while_a_finaliser_is_reported(settings):
    class Failure(Exception):
        def __str__(self):
            stop()
            return "no good"
    class Garbage:
        def __del__(self):
            raise Failure
    sys.stderr = io.StringIO()
    try:
        Garbage()
        idle()
    finally:
        print("tidied")

def again_after_a_library_has_swallowed_it(settings):
    stop_signals._TIDYING_SECONDS = 0.01
    try:
        stop()
    except BaseException:
        time.sleep(0.02)
    try:
        stop()
        print("went on")
    finally:
        print("tidied")

def while_python_waits_for_threads(settings):
    def stop_when_main_has_ended():
        threading.main_thread().join()
        # Python handles a signal that lands just before it blocks on a lock only when something else wakes it.
        for _ in range(120):
            signal.pthread_kill(threading.main_thread().ident, signal.{signal})
            time.sleep(0.5)
    threading.Thread(target=stop_when_main_has_ended).start()
    raise UserError("a peer has died")

def with_a_broken_finaliser(settings):
    class Garbage:
        __del__ = lambda self: 1 / 0
    Garbage()

run_daemon("kt-engine", {serve})
"""


@pytest.fixture
def run(tmp_path_factory):
    def run(serve, name):
        program = PROGRAM.format(serve=serve, signal=name)
        command = [sys.executable, "-c", program, "--runtime-dir", tmp_path_factory.mktemp("run")]
        ended = subprocess.run(command, capture_output=True, text=True, check=False)
        return ended.returncode, ended.stdout, ended.stderr

    return run


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1"])
@pytest.mark.parametrize(
    "serve",
    [
        "twice",
        "in_a_finaliser",
        "in_a_finaliser_at_the_very_end",
        "while_a_finaliser_is_reported",
        "again_after_a_library_has_swallowed_it",
    ],
)
def test_the_daemon_tidies_up_and_leaves_quietly(run, serve, name):
    assert run(serve, name) == (0, "tidied\n", "")


@pytest.mark.parametrize("name", ["SIGINT", "SIGUSR1"])
def test_a_daemon_that_is_leaving_already_ends_with_no_traceback(run, name):
    expected = (-signal.Signals[name], "", "kt-engine: error: a peer has died\n")
    assert run("while_python_waits_for_threads", name) == expected


def test_other_errors_in_finalisers_are_still_reported(run):
    assert "ZeroDivisionError" in run("with_a_broken_finaliser", "SIGTERM")[2]
