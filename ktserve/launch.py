"""What `ktserve run` does before it starts a daemon: it finds each model's files, and plans the models together."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from engine.model import fetch_model
from engine.placement.preflight import preflight
from engine.placement.sharing import cards_here, guest_here, open_tenant, share_machine
from ktcore import hardware
from ktcore.encoder_messages import TextEncoderKind
from ktcore.encoder_models import EncoderModel, text_encoder_in, tower_in
from ktcore.errors import UserError
from ktcore.files.locate import ModelFiles, locate_headers, with_local_paths
from ktcore.files.text_encoders import locate_text_encoder, text_encoder_kind
from ktcore.files.vision import text_only_notice
from ktcore.settings import Settings
from ktserve.model_names import with_distinct_names

logger = logging.getLogger(__name__)


class Located(NamedTuple):
    settings: Settings
    files: ModelFiles  # they may hold only their headers
    kind: TextEncoderKind | None = None  # None for a model that generates

    def in_encoder(self) -> EncoderModel | None:
        return (
            text_encoder_in(self.settings, self.files, self.kind) if self.kind else tower_in(self.settings, self.files)
        )


def prepare_models(models: Sequence[Settings]) -> list[Settings]:
    """Downloads what is missing, and returns settings that leave nothing open."""
    if len(models) == 1 and not text_encoder_kind(models[0]):
        files = fetch_model(models[0])
        settings = with_local_paths(models[0], files)
        if tower_in(settings, files):
            [settings] = _divide_machine([Located(settings, files)])
        return [_preflight(settings, files)]
    with located(models) as found:  # so that models which cannot run together are refused before any download
        divided = _divide_machine(found)
    return [_prepare_one_of_several(settings, each.kind) for settings, each in zip(divided, found, strict=True)]


@contextlib.contextmanager
def located(models: Sequence[Settings]) -> Iterator[list[Located]]:
    """Each model with its name."""
    with contextlib.ExitStack() as stack:
        kinds = [text_encoder_kind(settings) for settings in models]
        files = [
            locate_text_encoder(settings, weights=False) if kind else stack.enter_context(locate_headers(settings))
            for settings, kind in zip(models, kinds, strict=True)
        ]
        yield list(map(Located, with_distinct_names(models, files), files, kinds))


def _divide_machine(found: Sequence[Located]) -> list[Settings]:
    tenants = [open_tenant(each.settings, each.files, cards_here) for each in found if not each.kind]
    guests = [guest_here(model) for each in found if (model := each.in_encoder())]
    division = share_machine(tenants, hardware.available_memory(), guests)
    if division.shortfalls:
        raise UserError(division.shortfalls[0])
    limited = iter(division.models)
    return [division.encoders.settle(each.settings if each.kind else next(limited)) for each in found]


def _prepare_one_of_several(settings: Settings, kind: TextEncoderKind | None) -> Settings:
    from gateway.generation.model import load_model  # late, since a lone model has no use for it

    try:
        if kind:
            return with_local_paths(settings, locate_text_encoder(settings)).model_copy(update={"vision": False})
        logger.info("planning %s%s", settings.model_name, f", on CPUs {settings.cpus}" if settings.cpus else "")
        files = fetch_model(settings)
        settings = with_local_paths(settings, files)
        load_model(_text_only(settings))  # a gateway with several models outlives a bad template, so we would wait
        return _preflight(settings, files)
    except UserError as error:
        raise type(error)(f"{settings.model_name}: {error}") from error


def _preflight(settings: Settings, files: ModelFiles) -> Settings:
    """In the result `vision` says whether there is a tower, and so whether the daemons expect a kt-encoder."""
    if notice := text_only_notice(files):
        logger.warning("%s", notice)
    return preflight(settings if tower_in(settings, files) else _text_only(settings), files)


def _text_only(settings: Settings) -> Settings:
    return settings.model_copy(update={"vision": False, "mmproj": None})
