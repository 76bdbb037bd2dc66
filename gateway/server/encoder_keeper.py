"""Keeps the link to kt-encoder, if any of the server's models needs one."""

import logging

from gateway.generation.model_table import EncoderEntry, ModelTable
from gateway.link.encoder_client import EncoderClient
from ktcore.encoder_lock import is_encoder_running
from ktcore.encoder_messages import TextEncoderKind
from ktcore.encoder_models import text_encoder_weights
from ktcore.errors import UserError
from ktcore.files.identity import fingerprint
from ktcore.files.text_encoders import locate_text_encoder, text_encoder_kind
from ktcore.settings import Settings
from ktcore.vocabulary.from_folder import read_config

logger = logging.getLogger(__name__)


class EncoderKeeper:
    """The client connects when the first model needs it. That may be late, since a model's files may be read late.

    A server that was set up without kt-encoder must stay healthy on a model that has a tower. So such a model reads
    only text until an encoder is expected: the settings ask for one, or one has been seen. That is never undone.
    """

    def __init__(self, settings: Settings) -> None:
        self.client = EncoderClient(settings, {})
        self.entries: list[EncoderEntry] = []
        self._is_expected = False
        self._text_only: set[str] = set()  # the models for which that has been logged

    def adopt(self, settings: Settings) -> bool:
        """False for a model that generates, which has a keeper of its own."""
        # `ktserve run` states every setting, and leaves `vision` on only if it starts an encoder.
        self._is_expected |= settings.vision and bool(settings.mmproj or "vision" in settings.model_fields_set)
        try:
            kind = text_encoder_kind(settings)
        except UserError:  # that keeper explains files which cannot be read
            return False
        if kind:
            self._is_expected = True
            self.entries.append(self._entry(settings, kind))
            self.client.metrics.add_model(self.entries[-1].name, kind)
        return kind is not None

    def check(self, models: ModelTable) -> Exception | None:
        """For each heartbeat, after the models' own keepers. Returns why the gateway must exit, if it must."""
        for entry in models:
            reads_images = entry.model is not None and entry.model.reads_images and self._expects(entry.name)
            if reads_images and entry.encoder is None:
                self.client.metrics.add_model(entry.name, "tower")
            entry.encoder = self.client if reads_images else None
        if models.encoder is None and any(entry.encoder for entry in models.all):
            models.encoder = self.client
            self.client.connect()
        return self.client.fault

    def _expects(self, name: str) -> bool:
        """Whether there will be an encoder for the tower of this model."""
        if not self._is_expected and is_encoder_running(self.client.settings):
            self._is_expected = True
            logger.info("kt-encoder has started, so images are read once it has loaded")
        if not self._is_expected and name not in self._text_only:
            self._text_only.add(name)
            remedy = "Start it to read images, or give --no-vision to free the memory that is kept for it"
            logger.warning("%s serves text only, since kt-encoder is not running. %s", name, remedy)
        return self._is_expected

    def _entry(self, settings: Settings, kind: TextEncoderKind) -> EncoderEntry:
        try:
            files = locate_text_encoder(settings, weights=False)
            assert files.folder is not None
            weights, config = text_encoder_weights(files), read_config(files.folder / "config.json")
        except UserError as error:
            if settings.model_name is None:
                raise
            logger.error("cannot read %s: %s", settings.model_name, error)  # which must not stop the other models
            return EncoderEntry(settings.model_name, kind, self.client)
        size, architecture = sum(path.stat().st_size for path in weights), str(config.get("model_type") or "")
        return EncoderEntry(files.name, kind, self.client, fingerprint(weights), size, architecture)
