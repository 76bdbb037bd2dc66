"""What `ktserve run` does before it starts a daemon: it finds each model's files, and plans the models together."""

import contextlib
import logging
from collections.abc import Iterator, Sequence

from engine.model import fetch_model
from engine.placement.preflight import preflight
from engine.placement.sharing import cards_here, open_tenant, share_machine
from ktcore import hardware
from ktcore.errors import UserError
from ktcore.files.locate import ModelFiles, locate_headers, with_local_paths
from ktcore.settings import Settings
from ktserve.model_names import with_distinct_names

logger = logging.getLogger(__name__)


def prepare_models(models: Sequence[Settings]) -> list[Settings]:
    """Downloads what is missing, and returns settings that leave nothing open."""
    if len(models) == 1:
        files = fetch_model(models[0])
        return [preflight(with_local_paths(models[0], files), files)]
    with located(models) as found:  # so that models which cannot run together are refused before any download
        tenants = [open_tenant(settings, files, cards_here) for settings, files in found]
    division = share_machine(tenants, hardware.available_memory())
    if division.shortfalls:
        raise UserError(division.shortfalls[0])
    return [_prepare_one_of_several(settings) for settings in division.models]


@contextlib.contextmanager
def located(models: Sequence[Settings]) -> Iterator[list[tuple[Settings, ModelFiles]]]:
    """Each model with its name, and files that may hold only their headers."""
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(locate_headers(settings)) for settings in models]
        yield list(zip(with_distinct_names(models, files), files, strict=True))


def _prepare_one_of_several(settings: Settings) -> Settings:
    from gateway.generation.model import load_model  # late, since a lone model has no use for it

    logger.info("planning %s, on CPUs %s", settings.model_name, settings.cpus)
    try:
        files = fetch_model(settings)
        settings = with_local_paths(settings, files)
        load_model(settings)  # a gateway with several models outlives a bad template, so we would wait for ever
        return preflight(settings, files)
    except UserError as error:
        raise type(error)(f"{settings.model_name}: {error}") from error
