"""Shows that a kt-encoder is running, even while it loads and has no socket. The lock ends with its process."""

import contextlib
import os
from collections.abc import Iterator

from ktcore.daemon import ENCODER_LOCK
from ktcore.errors import UserError
from ktcore.settings import Settings


@contextlib.contextmanager
def holding_encoder_lock(server: Settings) -> Iterator[None]:
    path = server.runtime_dir / ENCODER_LOCK
    with path.open("ab") as file:
        try:
            os.lockf(file.fileno(), os.F_TLOCK, 0)
        except (BlockingIOError, PermissionError):
            raise UserError(f"another kt-encoder uses {path.parent}; give each server its own --runtime-dir") from None
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def is_encoder_running(server: Settings) -> bool:
    """Only tests the lock, since taking it for a moment could turn away an encoder that starts just then."""
    with contextlib.suppress(OSError), (server.runtime_dir / ENCODER_LOCK).open("rb") as file:
        try:
            os.lockf(file.fileno(), os.F_TEST, 0)
        except (BlockingIOError, PermissionError):
            return True
    return False
