"""Refuses a long write that the disk has no room for, so that a service does not attempt it again and again."""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from ktcore.errors import PermanentError

_FULL = tuple(os.strerror(number) for number in (errno.ENOSPC, errno.EDQUOT))


def require_space(folder: Path, nbytes: int, activity: str, remedy: str) -> None:
    disk = shutil.disk_usage(folder)
    if disk.total and nbytes > disk.free:  # some network file systems report no sizes
        raise PermanentError(
            f"not enough disk space: {activity} needs {nbytes:,} bytes, and {folder} has {disk.free:,} free; "
            f"make room, or {remedy}"
        )


@contextlib.contextmanager
def explaining_full_disk(folder: Path, remedy: str) -> Iterator[None]:
    """A quota, or another writer, can still fill the disk after `require_space`."""
    try:
        yield
    except Exception as error:
        # By its text, since the hub's native downloader reports the system's error with no errno.
        if cause := next((text for text in _FULL if text in str(error)), None):
            raise PermanentError(f"cannot write to {folder}: {cause}; make room, or {remedy}") from error
        raise
