"""Plants faults in the daemons of a server that has this folder on its PYTHONPATH.

A test steers them with files in the folder that FAULT_SWITCHES names:

    hold-start   no daemon starts while it exists
    hold-step    the engine waits before any step that reaches the position written in it, and makes held-at-POSITION
    sync-disk    no step starts until what earlier ones saved is on disk
    NAME         a step that reads the tokens listed in it does what NAME says: `die` always, `hang` and `nan` once
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

SWITCHES = Path(os.environ["FAULT_SWITCHES"])
NAN_TOKEN = 256  # the test's model embeds it as NaN


def read_switch(name):
    try:
        return json.loads((SWITCHES / name).read_text())
    except FileNotFoundError:
        return None


def is_triggered(name, chunk, once):
    marker = read_switch(name)
    if marker is None or bytes(marker) not in bytes(token % 256 for token in chunk.tokens):
        return False
    if once:
        (SWITCHES / name).unlink()
    return True


def plant_in_engine():
    from engine.backends.cpu.backend import CpuBackend
    from ktcore import notify
    from kvpool.tiers import Tiers

    sound_run, sound_start = CpuBackend.run, Tiers.start

    def start_after_writes(tiers, step):
        if (SWITCHES / "sync-disk").exists():
            for store in filter(None, (tiers, tiers._snapshots)):
                store.flush()
        return sound_start(tiers, step)

    def with_faults(chunk):
        while (position := read_switch("hold-step")) is not None and chunk.start >= position:
            notify.alive()
            (SWITCHES / f"held-at-{position}").touch()
            time.sleep(0.01)
        if is_triggered("die", chunk, once=False):
            os.kill(os.getpid(), signal.SIGKILL)
        if is_triggered("hang", chunk, once=True):
            time.sleep(3600)
        return (
            chunk._replace(tokens=[NAN_TOKEN] * len(chunk.tokens)) if is_triggered("nan", chunk, once=True) else chunk
        )

    CpuBackend.run = lambda self, chunks, *rest: sound_run(self, [with_faults(chunk) for chunk in chunks], *rest)
    Tiers.start = start_after_writes


while (SWITCHES / "hold-start").exists():
    time.sleep(0.01)
if "engine.daemon" in sys.orig_argv:
    plant_in_engine()
