"""Notices that a model's files have changed under a running daemon, which must then start again.

A file that is *overwritten* changes the weights that are mapped from it, so their daemon stops at once. A file that
is *replaced*, by a rename, harms nobody until some daemon restarts and loads the new one. The daemons that still hold
the old one then stop too. They learn of that start from a marker file in the runtime folder.
"""

import contextlib
import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from ktcore.daemon import MODEL_MARKER
from ktcore.errors import UserError
from ktcore.files.identity import sample_file, weight_files
from ktcore.files.locate import ModelFiles, has_moved
from ktcore.files.naming import CONFIG_FILE, MISTRAL_CONFIG_FILE, VOCABULARY_FILES
from ktcore.settings import Settings

# The daemons must agree on these, but not on a chat template.
_SHARED_FILES = (CONFIG_FILE, MISTRAL_CONFIG_FILE, *VOCABULARY_FILES)


class _OpenFile:
    """One file as it was when it was opened. Its descriptor follows the file, whatever becomes of the path."""

    def __init__(self, path: Path, descriptor: int) -> None:
        self.path = path
        self._descriptor = descriptor
        self._status = os.fstat(descriptor)
        self._sample = _digest(descriptor)

    def is_overwritten(self) -> bool:
        status = os.fstat(self._descriptor)
        if (status.st_size, status.st_mtime_ns) != (self._status.st_size, self._status.st_mtime_ns):
            return True
        # A copy may keep the modification time. The change time moves then, but so it does for a chmod or a rename.
        if status.st_ctime_ns != self._status.st_ctime_ns:
            if _digest(self._descriptor) != self._sample:
                return True
            self._status = status
        return False

    def has_changed(self) -> bool:
        """Whether opening the path again might give other bytes."""
        try:
            return not os.path.samestat(self.path.stat(), self._status) or self.is_overwritten()
        except OSError:
            return True

    def is_another_model(self) -> bool:
        """As `model_id` would judge, to which a fresh copy of a file is that file."""
        try:
            with self.path.open("rb", buffering=0) as file:
                return _digest(file.fileno()) != self._sample
        except OSError:
            return True


def _digest(descriptor: int) -> bytes:
    return hashlib.sha256(sample_file(descriptor)).digest()


class ModelWatch(contextlib.ExitStack):
    """Holds the model's files open, and the marker. Make it before reading the files, so that no change is missed."""

    def __init__(self, settings: Settings, files: ModelFiles) -> None:
        super().__init__()
        self._settings, self._files = settings, files
        self._weights = self._open([*weight_files(files), *files.mtp_shards])
        self._others = self._open(files.folder / name for name in _SHARED_FILES) if files.folder else []
        self._mapped: list[_OpenFile] = []
        self._marker = settings.runtime_dir / MODEL_MARKER
        with contextlib.suppress(FileNotFoundError):  # with no runtime folder there are no peers to tell
            self._marker.touch()
        self.callback(self._marker.unlink, missing_ok=True)
        self._last_start = self._read_marker()

    def finish_loading(self, settings: Settings, converted_files: Iterable[Path], *, has_ngrams: bool = False) -> None:
        """`settings` are resolved.

        Whatever `--mmap` says, an n-gram table stays in its file, and the cuda backend goes back there for experts.
        """
        for file in self._weights:
            if file.has_changed():
                raise UserError(f"{file.path} changed while it was being loaded")
        if settings.mmap != "none" or settings.backend == "cuda" or has_ngrams:
            self._mapped = self._weights + self._open(converted_files)

    def check(self) -> None:
        """For a daemon that holds weights, at each heartbeat."""
        self.check_mapped()
        if self._has_peer_started():
            changed = next((file for file in self._weights if file.has_changed()), None)
            if error := _superseded(changed.path) if changed else self._find_other_model():
                raise error

    def check_mapped(self) -> None:
        """Costs one fstat for each mapped file."""
        for file in self._mapped:
            try:
                is_overwritten = file.is_overwritten()
            except OSError as error:  # as when another machine has removed it from a network file system
                raise UserError(f"cannot read {file.path} any more: {error.strerror}") from error
            if is_overwritten:
                raise UserError(f"{file.path} was overwritten while weights were mapped from it; it must be reloaded")

    def find_other_model(self, *, is_suspected: bool = False) -> UserError | None:
        """For the gateway, at each heartbeat. Its restart cuts open replies, so a copy of the same model is let be.

        An engine on another machine leaves no marker here. `is_suspected` says that it has greeted with another model.
        """
        return self._find_other_model() if self._has_peer_started() or is_suspected else None

    def _find_other_model(self) -> UserError | None:
        for file in self._weights + self._others:
            if file.has_changed() and file.is_another_model():
                return _superseded(file.path)
        return _superseded(self._files.name) if has_moved(self._settings, self._files) else None

    def _open(self, paths: Iterable[Path]) -> list[_OpenFile]:
        """Whoever needs a file that cannot be opened explains that."""
        files = []
        for path in paths:
            with contextlib.suppress(OSError):
                files.append(_OpenFile(path, self.enter_context(path.open("rb", buffering=0)).fileno()))
        return files

    def _has_peer_started(self) -> bool:
        before, self._last_start = self._last_start, self._read_marker()
        return self._last_start not in (None, before)

    def _read_marker(self) -> int | None:
        try:
            return self._marker.stat().st_mtime_ns
        except OSError:
            return None


def _superseded(what: Path | str) -> UserError:
    return UserError(f"{what} has changed and another daemon is loading the new model, so this one must restart")
