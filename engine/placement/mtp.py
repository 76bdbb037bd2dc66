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
    model: Model,
    settings: Settings,
    files: ModelFiles,
    machine: Callable[[], Machine],
    *,
    verdict: bool | None = None,
    is_dry_run: bool = False,
) -> Model:
    """With `--speculate auto`, the model with its MTP layer, if it has one that works and fits. Otherwise as it is.

    A `verdict` of other daemons takes the place of the plan. A dry run needs only headers, and writes nothing.
    """
    if settings.speculate != "auto":
        return model
    try:
        with without_warnings():
            drafting = open_model(settings.model_copy(update={"speculate": "mtp"}), files, check_sizes=not is_dry_run)
    except NoMtpLayer:
        return model
    except UserError as error:
        logger.warning("drafting with n-grams alone, as the MTP layer cannot be used: %s", error)
        return model
    if verdict is None:
        target = machine()
        if settings.backend == "cuda" or target.gpus:  # there the layer costs time in steps for which it drafts nothing
            logger.info("drafting with n-grams alone on a GPU; --speculate mtp+ngram turns the MTP layer on")
            return model
        obstacle = _obstacle(model, drafting, settings, target)
    else:
        obstacle = None if verdict else "this daemon would differ from those that run; stop them all to choose afresh"
    if obstacle := obstacle or (None if is_dry_run else _failure_to_convert(drafting)):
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


def _failure_to_convert(drafting: Model) -> str | None:
    """The model's own conversion comes first, so that the layer's never takes its room on the disk."""
    if drafting.quantize_cache and drafting.mtp_quantize_cache:
        drafting.quantize_cache.ensure()
        try:
            drafting.mtp_quantize_cache.ensure()
        except UserError as error:
            return f"--quantize fails: {error}"
    return None


@contextlib.contextmanager
def without_warnings() -> Iterator[None]:
    """Opening the model a second time would repeat them."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)
