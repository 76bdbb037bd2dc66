"""How many tokens each expert has been sent, kept in a file from one run to the next."""

import json
import logging
import os
import threading
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from ktcore.description import ModelDescription
from ktcore.errors import UserError

logger = logging.getLogger(__name__)

_VERSION = 1
_SECONDS_BETWEEN_SAVES = 60
_MAX_FILE_BYTES = 16 * 2**20  # a model with 100,000 experts needs 2 MB
_MAX_COUNT = 2**62


class RoutingCounts:
    """Owns the counts and their file. They choose the experts that a card's cache starts with."""

    def __init__(self, description: ModelDescription, path: Path | None = None) -> None:
        self.layers = {layer: np.zeros(experts.count, np.int64) for layer, experts in description.expert_layers.items()}
        self._mtp_layer = str(len(description.layers))  # one run may load it, and the next leave it out
        self._unused: dict[str, list[int]] = {}  # its saved counts, while it is left out
        self._path = path
        self._saved_at = time.monotonic()
        self._is_saved = True
        self._has_warned = False
        self._writer: threading.Thread | None = None
        if path and path.exists():
            self._read(path)

    def add(self, load: Iterable[tuple[int, Sequence[int]]]) -> None:
        for layer, tokens in load:
            if layer in self.layers:
                self.layers[layer] += tokens
                self._is_saved = False
        if time.monotonic() - self._saved_at >= _SECONDS_BETWEEN_SAVES:
            self._start_saving()

    def save(self) -> None:
        if self._writer:
            self._writer.join()
        self._start_saving()
        if self._writer:
            self._writer.join()

    def _start_saving(self) -> None:
        """On a thread, so that a slow disk never holds up a step."""
        if self._path is None or self._is_saved or (self._writer and self._writer.is_alive()):
            return
        self._saved_at, self._is_saved = time.monotonic(), True
        layers = {str(layer): counts.tolist() for layer, counts in self.layers.items()} | self._unused
        text = json.dumps({"version": _VERSION, "layers": layers})
        self._writer = threading.Thread(target=self._write, args=(self._path, text), name="routing-counts")
        self._writer.start()

    def _write(self, path: Path, text: str) -> None:
        partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("w") as file:
                print(text, file=file, flush=True)
                os.fsync(file.fileno())
            partial.replace(path)
        except OSError as error:
            if not self._has_warned:
                logger.warning("cannot save the routing counts in %s: %s", path, error.strerror)
            self._has_warned = True

    def _read(self, path: Path) -> None:
        """A file that is not ours is refused, since it would be overwritten."""

        def refusal(fault: str) -> UserError:
            return UserError(f"{path} {fault}; delete it, or give another --routing-counts")

        try:
            with path.open("rb") as file:
                text = file.read(_MAX_FILE_BYTES)
            saved = json.loads(text) if text.strip() else {"version": _VERSION, "layers": None}
            version, layers = saved["version"], saved["layers"]
        except OSError as error:
            raise UserError(f"cannot read the routing counts in {path}: {error.strerror}") from error
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise refusal("is not a file of routing counts") from error
        if version != _VERSION:
            raise refusal(f"has version {version!r:.20}, and this release reads version {_VERSION}")
        if layers is None:  # an empty file, as `touch` leaves it
            return
        own = {str(layer): counts for layer, counts in self.layers.items()}
        if not isinstance(layers, dict) or (layers.keys() ^ own.keys()) - {self._mtp_layer}:
            raise refusal("counts the layers of another model")
        for layer, row in layers.items():
            if not isinstance(row, list) or (layer in own and len(row) != len(own[layer])):
                raise refusal("counts the experts of another model")
            if not all(isinstance(count, int) and 0 <= count < _MAX_COUNT for count in row):
                raise refusal(f"has a count for layer {layer} that is not a number of tokens")
            if layer in own:
                own[layer][:] = row
            else:
                self._unused[layer] = row
