"""What every stage after the build is given: its card, its sizes, and a place for what it finds."""

import contextlib
import functools
import logging
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from benchmarks.trial.runner import Journal
from ktcore import hardware

if TYPE_CHECKING:
    from engine.backends.cuda.driver import Card

_RAM_PER_PROCESS = 3 << 30
_VRAM_PER_PROCESS = 3 << 30  # a CUDA context, and the largest matrix of a kernel's check


class Trial:
    """One process's view of a stage. Making one sets up logging, and in a rehearsal the stand-in card."""

    def __init__(self, stage: str, folder: Path, *, is_rehearsal: bool) -> None:
        self.stage, self.folder, self.is_rehearsal = stage, folder, is_rehearsal
        self._journal = Journal(folder, stage)
        self._parts: list[str] = []
        logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S", level=logging.INFO)
        logging.getLogger("engine").addHandler(_Fallbacks(self))

    @functools.cached_property
    def card(self) -> "Card":
        # Imported on demand: torch takes seconds to load, and some stages only start other processes.
        from engine.backends.cuda import driver

        if self.is_rehearsal:
            from benchmarks.trial.rehearsal import use_stand_in

            use_stand_in()
        return driver.find_cards()[0]

    def count_processes(self) -> int:
        """How many can compile kernels and run them on the card at once."""
        if self.is_rehearsal:
            return 1
        vram = sum(hardware.gpu_memory()[:1])
        fitting = hardware.available_memory() // _RAM_PER_PROCESS, vram // _VRAM_PER_PROCESS
        return max(1, min(hardware.allowed_cpus(), *fitting))

    @contextlib.contextmanager
    def part(self, name: str = "") -> Iterator[None]:
        """Names what is recorded within it. An error ends only this part, and fails the stage."""
        outer, self._parts = self._parts, [*self._parts, name] if name else self._parts
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.fail(f"{type(error).__name__}: {error}")
        finally:
            self._parts = outer

    def record(self, name: str, value: object) -> None:
        self._journal.add("figure", ": ".join(filter(None, [*self._parts, name])), _rounded(value))

    def fell_back(self, message: str) -> None:
        self._journal.add("fallback", ": ".join(self._parts) or self.stage, message)

    def fail(self, message: str) -> None:
        self._journal.add("failure", ": ".join(self._parts) or self.stage, message)


class _Fallbacks(logging.Handler):
    """Each of the backend's mechanisms warns when it fails its check and gives way to a slower one."""

    def __init__(self, trial: Trial) -> None:
        super().__init__(logging.WARNING)
        self._trial = trial

    def emit(self, record: logging.LogRecord) -> None:
        self._trial.fell_back(record.getMessage())


def _rounded(value: object) -> object:
    if isinstance(value, dict):
        return {key: _rounded(each) for key, each in value.items()}
    return float(f"{value:.4g}") if isinstance(value, float) else value
