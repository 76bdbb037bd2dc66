"""The API keys that the server accepts."""

import hashlib
import logging
import secrets
from collections.abc import Iterable, Sequence
from pathlib import Path

from gateway.observability.encoder_metrics import EncoderMetrics
from gateway.observability.metrics import Metrics
from gateway.request import ApiKey
from ktcore.api_keys import KeyEntry, can_be_read_again, read_api_keys
from ktcore.errors import UserError
from ktcore.settings import Settings

logger = logging.getLogger(__name__)


class Keyring:
    """A server that starts with keys always has one. A reload replaces them all at once, so any thread may do it."""

    def __init__(self, settings: Settings, metrics: Sequence[Metrics | EncoderMetrics] = ()) -> None:
        self._metrics = metrics
        self._path = settings.api_key_file
        self._hash_key = secrets.token_bytes(32)
        self._accept(self._by_digest(_keys_in(self._path) if self._path else _given_key(settings)))

    def __len__(self) -> int:
        return len(self._keys)

    def find(self, offer: bytes) -> ApiKey | None:
        return self._keys.get(self._digest(offer))

    def reload(self) -> None:
        if self._path is None:
            logger.warning("SIGHUP: there is no --api-key-file to read again, so nothing has changed")
            return
        try:
            keys = self._read_again(self._path)
        except (UserError, OSError) as error:
            logger.error("SIGHUP: the API keys stay as they were, because %s", error)
            return
        changes = f"{len(keys.keys() - self._keys)} added, {len(self._keys.keys() - keys)} removed, {len(keys)} in all"
        self._accept(keys)
        logger.info("SIGHUP: reloaded the API keys from %s: %s", self._path, changes)

    def _accept(self, keys: dict[str, ApiKey]) -> None:
        for metrics in self._metrics:
            metrics.expect_keys(key.name for key in keys.values())
        self._keys: dict[str, ApiKey] = keys

    def _read_again(self, path: Path) -> dict[str, ApiKey]:
        if path.exists() and not can_be_read_again(path):  # opening a pipe could wait for ever
            raise UserError(f"--api-key-file {path} is not a regular file")
        entries = read_api_keys(path)
        keys = self._by_digest(entries)
        if entries[0].looks_like_a_comment and keys.keys() != self._keys.keys():  # the last key was commented out
            raise UserError(f"--api-key-file {path} holds only a comment")
        return keys

    def _by_digest(self, entries: Iterable[KeyEntry]) -> dict[str, ApiKey]:
        digests = {self._digest(entry.secret.encode(errors="surrogateescape")): entry for entry in entries}
        return {
            digest: ApiKey(entry.name, digest[:16], entry.most_urgent_priority) for digest, entry in digests.items()
        }

    def _digest(self, secret: bytes) -> str:
        """The hash has a key of its own, so neither a digest nor the time of its lookup betrays an API key."""
        return hashlib.blake2s(secret, key=self._hash_key).hexdigest()


def _keys_in(path: Path) -> list[KeyEntry]:
    entries = read_api_keys(path)
    if entries[0].looks_like_a_comment:
        logger.warning("the only line of %s starts with #, and is taken as the key, # included", path)
    return entries


def _given_key(settings: Settings) -> list[KeyEntry]:
    if not settings.api_key:
        return []
    secret = settings.api_key.get_secret_value()
    if "," in secret:
        logger.warning("--api-key is one key, commas included; for several, put one on each line of --api-key-file")
    return [KeyEntry(secret)]
