"""The first stage: installs the project in a temporary environment that also sees this Python's packages."""

import faulthandler
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from benchmarks.trial.runner import Journal

ROOT = Path(__file__).resolve().parents[2]


def locations(folder: Path) -> tuple[Path, Path]:
    """The new Python, and where to run it. In the source tree, the unbuilt `cpp_ext` would hide the built one."""
    return folder / "venv/bin/python", folder / "tools"


def build(folder: Path, wheels: Path | None = None) -> None:
    journal, (python, tools) = Journal(folder, "build"), locations(folder)
    if not importlib.util.find_spec("torch"):
        journal.add("failure", "build", "this Python has no torch; install a CUDA build of it, or use another Python")
        return
    _create_environment(python.parents[1])
    for name in ("benchmarks", "tests"):
        shutil.copytree(ROOT / name, tools / name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", tools)

    os.environ["SKBUILD_BUILD_DIR"] = str(folder / "build")
    install = [str(python), "-m", "pip", "install", "--disable-pip-version-check", "--no-cache-dir"]
    if wheels:
        # Without --no-deps, a conflict between any two packages that are there already would stop the build.
        install += ["--no-index", "--no-deps"]
        subprocess.run([*install, *sorted(wheels.glob("*.whl"))], check=True)
        subprocess.run([*install, "--no-build-isolation", ROOT], check=True)
    else:
        subprocess.run([*install, f"{ROOT}[trial]"], check=True)
    subprocess.run([python, "-c", "import engine.daemon, engine.experts.daemon, ktserve.doctor"], cwd=tools, check=True)


def _create_environment(prefix: Path) -> None:
    """`--system-site-packages` would not do: it skips a virtual environment, which is where torch often is."""
    venv.create(prefix, symlinks=True, with_pip=not importlib.util.find_spec("pip"))
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(prefix)}))
    ours = [entry for entry in sys.path if entry and Path(entry).resolve() != ROOT]
    (packages / "outer.pth").write_text("\n".join(ours) + "\n")


if __name__ == "__main__":
    faulthandler.register(signal.SIGUSR1)
    build(*map(Path, sys.argv[1:]))
