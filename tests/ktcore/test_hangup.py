"""A process on a real pseudo-terminal, which the test closes."""

import contextlib
import os
import signal
import subprocess
import sys

import pytest

PROGRAM = """
import fcntl, os, signal, sys, termios, time
from ktcore import hangup

how = sys.argv[1]
fcntl.ioctl(0, termios.TIOCSCTTY, 0)
signal.signal(signal.SIGHUP, signal.SIG_IGN)
if how == "disowned" and os.fork():  # the parent stands for a shell, which passes nothing on
    sys.exit(os.wait()[1])
signal.signal(signal.SIGHUP, signal.SIG_IGN if how == "nohup" else signal.SIG_DFL)
hangup._SAME_EVENT_SECONDS = 0 if how == "disowned" else 60
watch = hangup._serve_until_terminal_goes
hangup._serve_until_terminal_goes = lambda: watch() or print("alone", flush=True)
signal.signal(signal.SIGUSR1, lambda *_: sys.exit(0))
hangup.listen(signal.SIGUSR1)
hangup.reload_with(lambda: print("reloaded", flush=True))
print(os.getpid(), flush=True)
for _ in range(1200):  # as a daemon ticks: Python runs a handler only when its main thread wakes
    time.sleep(0.05)
"""


@pytest.fixture
def start():
    def start(how):
        """The process, the id of the one that listens, and the terminal's other end."""
        terminal, its_end = os.openpty()
        pipes = {"stdin": its_end, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        process = subprocess.Popen([sys.executable, "-c", PROGRAM, how], start_new_session=True, **pipes)
        stack.enter_context(process)
        stack.callback(lambda: process.poll() is None and os.killpg(process.pid, signal.SIGKILL))
        os.close(its_end)
        return process, int(process.stdout.readline()), stack.enter_context(os.fdopen(terminal))

    with contextlib.ExitStack() as stack:
        yield start


@pytest.mark.parametrize("reloads_first", [False, True])
def test_sighup_reloads_and_a_closed_terminal_stops_with_a_word(start, reloads_first):
    process, pid, terminal = start("plain")
    if reloads_first:
        os.kill(pid, signal.SIGHUP)
        assert process.stdout.readline() == "reloaded\n"
    terminal.close()
    assert process.stdout.read().startswith("the terminal has closed")
    assert process.wait() == 0


@pytest.mark.parametrize("how", ["nohup", "disowned"])
def test_a_process_that_outlives_its_terminal_still_reloads(start, how):
    process, pid, terminal = start(how)
    terminal.close()
    if how == "disowned":
        assert process.stdout.readline() == "alone\n"
    for _ in range(2):
        os.kill(pid, signal.SIGHUP)
        assert process.stdout.readline() == "reloaded\n"
