"""Loads each model and runs it once, so that whatever is wrong shows before a user's first request."""

import contextlib
import logging
from collections.abc import Mapping, Sequence

import torch

from encoder.calls import CallServer
from encoder.service import Service
from ktcore import hardware, notify
from ktcore.encoder_messages import EncoderReady
from ktcore.encoder_models import EncoderModel
from ktcore.errors import UserError
from ktcore.files.locate import ModelFiles, locate_model
from ktcore.files.text_encoders import locate_text_encoder
from ktcore.files.watch import ModelWatch
from ktcore.link import Listener
from ktcore.settings import Settings

logger = logging.getLogger(__name__)


async def load_and_serve(server: Settings, models: Sequence[EncoderModel], devices: Mapping[str, str]) -> None:
    """`devices` has torch's name for each model's."""
    torch.set_num_threads(min(server.encoder_threads or hardware.usable_cores(), hardware.allowed_cpus()))
    service, text_only, watches = Service(server.image_cache), {}, []
    with contextlib.ExitStack() as stack:
        for model in models:
            settings, is_tower = model.settings, model.kind == "tower"
            files = locate_model(settings, mtp=False) if is_tower else locate_text_encoder(settings)
            if is_tower:
                watches.append(stack.enter_context(ModelWatch(settings, files)))
            if obstacle := await _try_to_load(service, model, files, devices[model.name]):
                text_only[model.name] = obstacle
        listener = stack.enter_context(contextlib.closing(Listener(server.encoder_socket)))
        notify.ready()
        await CallServer(service, listener, EncoderReady(service.models, text_only)).run(lambda: _check(watches))


def _check(watches: Sequence[ModelWatch]) -> None:
    for watch in watches:
        if error := watch.find_other_model():
            raise error


async def _try_to_load(service: Service, model: EncoderModel, files: ModelFiles, device: str) -> str | None:
    """Returns why a tower cannot be used. Its model then serves text, as it would without one."""
    try:
        await _load(service, model, files, device)
    except torch.OutOfMemoryError:
        logger.warning("%s runs on the CPU, since another program has taken its room on the card", model.title)
    except Exception as error:
        if model.kind == "tower":
            logger.warning("%s serves text only: %s", model.name, error, exc_info=not isinstance(error, UserError))
            return str(error) if isinstance(error, UserError) else "its vision tower failed; the log has the cause"
        if isinstance(error, UserError):
            raise UserError(f"{model.name}: {error}") from error
        raise
    else:
        return None
    torch.cuda.empty_cache()
    return await _try_to_load(service, model, files, "cpu")


async def _load(service: Service, model: EncoderModel, files: ModelFiles, device: str) -> None:
    notify.status(f"loading {model.title}")
    # Each of these imports takes seconds, and many servers need only one.
    if model.kind == "tower":
        from encoder.vision.load import load_tower

        await service.add_tower(model.name, load_tower(model.settings, files, device), device)
    else:
        from encoder.text.load import load_text_encoder

        assert files.folder is not None
        await service.add_text_encoder(model.name, model.kind, load_text_encoder(files.folder, device), device)
    logger.info("%s runs on %s", model.title, "the CPU" if device == "cpu" else "a card")
