"""Checks that our top-level packages are ours.

Their names are plain words, and other distributions use some of them too. pip lets the one that is installed last
overwrite the other's files, so a clash would otherwise show as a strange ImportError in one of the daemons.
"""

from importlib.util import find_spec
from pathlib import Path

from ktcore.errors import PermanentError

_PACKAGES = ("cpp_ext", "encoder", "engine", "gateway", "kvpool", "scheduler")


def check_packages_are_ours() -> None:
    """Each of ours names ktserve in the first line of its `__init__.py`, which is read here and not imported."""
    for name in _PACKAGES:
        spec = find_spec(name)
        path = Path(spec.origin) if spec and spec.has_location and spec.origin else None
        if path is None or b"ktserve" not in path.read_bytes().partition(b"\n")[0]:
            problem = f"at {path} belongs to another project" if path else "is missing"
            raise PermanentError(f"the package `{name}` {problem}; install ktserve in a virtual environment of its own")
