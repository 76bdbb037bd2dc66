"""Builds the project in a temporary folder, tries the cuda backend on one card, and writes a JSON report.

python -m benchmarks.trial [--wheels FOLDER] [--stand-in] [--stages NAME ...]

It needs a Python with a CUDA build of torch, and installs nothing into it. It needs no model. The card is the first
that CUDA_VISIBLE_DEVICES leaves. The exit status is 0 only if every stage passed.
"""

import argparse
import os
import platform
import signal
import subprocess
import sys
import sysconfig
import tempfile
from importlib import metadata
from pathlib import Path
from typing import Any

from benchmarks.trial import build
from benchmarks.trial.privacy import Redactor
from benchmarks.trial.runner import Stage, run_stages

# Seconds on 16 cores. A stage also gets what the earlier ones left, so those with the most telling figures come first.
LIMITS = {
    "build": 110,
    "probe": 25,
    "compile": 90,
    "layers": 100,
    "start": 90,
    "kernels": 45,
    "tests": 90,
    "counts": 30,
}
# Where one of these is installed, its first compile takes minutes beyond the ten.
_SLOW_TO_COMPILE = "flashinfer-python", "fla-core"
_SECONDS_FOR_LIBRARIES = 600
_CORES = 16
_MOST_PATIENCE = 4.0
_PACKAGES = "torch", "triton", "cuda-bindings", "flashinfer-python", "fla-core", "numpy", "transformers"
_CARD_FIELDS = "name", "memory.total", "compute_cap", "driver_version", "pcie.link.gen.max", "pcie.link.width.max"


def main() -> int:
    options = _parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="kt-trial-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        redactor = Redactor({"<trial>": folder, "<source>": build.ROOT, "<wheels>": options.wheels})
        try:
            passed = run_stages(_stages(options, folder), _header(options), folder, options.report, redactor)
        except KeyboardInterrupt:
            passed = False
    print(f"The report is in {options.report}." + " It is a rehearsal, and measures nothing." * options.stand_in)
    return 0 if passed else 1


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.trial", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    patience = min(max(1.0, _CORES / len(os.sched_getaffinity(0))), _MOST_PATIENCE)
    add = parser.add_argument
    add("--wheels", type=lambda path: Path(path).resolve(), help="use no network, and this folder of wheels instead")
    add("--report", type=Path, default=Path("trial-report.json"), help="default: %(default)s")
    add("--stages", nargs="+", choices=LIMITS, default=list(LIMITS), help="without build, the installed ktserve runs")
    add("--stand-in", action="store_true", help="rehearse with no card, at tiny shapes")
    add("--patience", type=float, default=patience, help="multiplies the time limits; here by default %(default).1f")
    options = parser.parse_args()
    if options.wheels and not any(options.wheels.glob("*.whl")):
        parser.error(f"{options.wheels} has no wheels; `make trial-wheels WHEELS=FOLDER` fetches them")
    if not options.patience > 0:
        parser.error("--patience must be above 0")
    if options.report.is_dir() or not os.access(options.report.parent, os.W_OK):
        parser.error(f"cannot write {options.report}")
    return options


def _stages(options: argparse.Namespace, folder: Path) -> list[Stage]:
    python, home = build.locations(folder) if "build" in options.stages else (Path(sys.executable), build.ROOT)
    variables = {name: value for name, value in os.environ.items() if not name.upper().startswith("KT_")}
    variables |= {
        "PATH": os.pathsep.join([str(python.parent), sysconfig.get_path("scripts"), os.environ.get("PATH", "")]),
        "TMPDIR": str(folder),  # so that a stage that is killed leaves nothing behind
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        "CUDA_VISIBLE_DEVICES": "" if options.stand_in else _card(),
        "TRITON_INTERPRET": "0",
        "PYTHONUNBUFFERED": "1",
        "PYTHONFAULTHANDLER": "1",
    }

    def stage(name: str) -> Stage:
        has_libraries = name == "compile" and not options.stand_in and any(map(_version, _SLOW_TO_COMPILE))
        seconds = (LIMITS[name] + _SECONDS_FOR_LIBRARIES * has_libraries) * options.patience
        if name == "build":
            paths = [str(path) for path in (folder, options.wheels) if path]
            return Stage(name, [sys.executable, "-m", build.__name__, *paths], seconds, build.ROOT, variables)
        command = [str(python), "-m", "benchmarks.trial.stages", name, str(folder), *["--stand-in"] * options.stand_in]
        return Stage(name, command, seconds, home, variables)

    return [stage(name) for name in LIMITS if name in options.stages]


def _card() -> str:
    return os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]


def _header(options: argparse.Namespace) -> dict[str, Any]:
    """What is known without the build, so that the report of a failed one has it too."""
    query = ["nvidia-smi", f"--id={_card()}", f"--query-gpu={','.join(_CARD_FIELDS)}", "--format=csv,noheader"]
    card = None if options.stand_in else _output(*query)
    nvcc = _output("nvcc", "--version")
    return {
        "is_measurement": not options.stand_in,
        "card": card and dict(zip(_CARD_FIELDS, card.split(", "), strict=False)),
        "cpus": len(os.sched_getaffinity(0)),
        "versions": {
            "revision": _output("git", "-C", str(build.ROOT), "describe", "--always", "--dirty"),
            "python": platform.python_version(),
            "nvcc": nvcc and nvcc.partition("release ")[2].partition(",")[0],
            **{package: _version(package) for package in _PACKAGES},
        },
    }


def _output(*command: str) -> str | None:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=5).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return None


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


if __name__ == "__main__":
    raise SystemExit(main())
