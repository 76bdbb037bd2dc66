"""What `--speculate auto` decides: whether the model's MTP layer is loaded."""

import contextlib
import logging
from collections.abc import Callable, Iterator

from engine.families.mtp import NoMtpLayer
from engine.model import Model, open_model
from engine.placement.plan import Machine, make_plan
from engine.placement.rules import rules_of
from ktcore.errors import UserError
from ktcore.files.locate import ModelFiles
from ktcore.settings import Settings

logger = logging.getLogger(__name__)

_LEAST_CONTEXT_KEPT = 0.75  # the layer's weights and KV cache must leave this share of the default context


def add_mtp_layer(
    model: Model, settings: Settings, files: ModelFiles, machine: Callable[[], Machine], *, check_sizes: bool = True
) -> Model:
    """With `--speculate auto`, the model with its MTP layer, if it has one that works and fits. Otherwise as it is."""
    if settings.speculate != "auto":
        return model
    try:
        with _without_warnings():
            drafting = open_model(settings.model_copy(update={"speculate": "mtp"}), files, check_sizes=check_sizes)
    except NoMtpLayer:
        return model
    except UserError as error:
        logger.warning("drafting with n-grams alone, as the MTP layer cannot be used: %s", error)
        return model
    if obstacle := _obstacle(model, drafting, settings, machine()):
        logger.warning("drafting with n-grams alone, as with the MTP layer %s", obstacle)
        return model
    logger.info("drafting with the MTP layer and n-grams")
    return drafting


def resolve_speculation(settings: Settings, model: Model) -> Settings:
    """Replaces "auto" with what `add_mtp_layer` made of it."""
    if settings.speculate != "auto":
        return settings
    return settings.model_copy(update={"speculate": "mtp+ngram" if model.description.prediction_layer else "ngram"})


def _obstacle(plain: Model, drafting: Model, settings: Settings, machine: Machine) -> str | None:
    without, plan = (make_plan(model, settings, machine, rules_of(settings)) for model in (plain, drafting))
    if shortfalls := plan.shortfalls():
        return shortfalls[0]
    if plan.bytes_in_files and settings.mmap is None:
        return "the weights would not fit in RAM"
    before, after = (min(each.pool_tokens, plain.description.context_length) for each in (without, plan))
    if after < _LEAST_CONTEXT_KEPT * before:
        return f"the context would shrink from {before} to {after} tokens; --speculate mtp+ngram accepts that"
    return None


@contextlib.contextmanager
def _without_warnings() -> Iterator[None]:
    """Opening the model a second time would repeat them."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)
