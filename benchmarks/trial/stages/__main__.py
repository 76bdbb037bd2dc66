import faulthandler
import importlib
import signal
import sys
from pathlib import Path

from benchmarks.trial.context import Trial

if __name__ == "__main__":
    faulthandler.register(signal.SIGUSR1)  # the runner sends it when the time is up
    name, folder, *flags = sys.argv[1:]
    trial = Trial(name, Path(folder), is_rehearsal="--stand-in" in flags)
    with trial.part():
        importlib.import_module(f"benchmarks.trial.stages.{name}").run(trial)
