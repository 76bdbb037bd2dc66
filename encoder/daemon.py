"""kt-encoder: one process for all of a server's vision towers, embedders and rerankers."""

import asyncio
import os
from collections.abc import Mapping, Sequence

from ktcore import notify
from ktcore.cores import CARDS_VARIABLE
from ktcore.encoder_lock import holding_encoder_lock
from ktcore.encoder_models import EncoderModel
from ktcore.loading import report_to
from ktcore.settings import Settings


def serve(server: Settings, models: Sequence[EncoderModel]) -> None:
    """`server` is the first model's settings. A model whose --encoder-device is still auto runs on the CPU."""
    report_to(server.encoder_loading_socket, "kt-encoder")
    notify.status("starting")
    devices = _choose_devices(models)
    # These are read when the libraries load. The cores are the engine's too, so our idle threads must not spin.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    with holding_encoder_lock(server):
        from encoder.startup import load_and_serve

        asyncio.run(load_and_serve(server, models, devices))


def _choose_devices(models: Sequence[EncoderModel]) -> Mapping[str, str]:
    """Each model's card is the first that its settings let it see. The process is then shown only those."""
    cards = {model.name: _first_card(model.settings) for model in models if model.settings.encoder_device == "cuda"}
    visible = list(dict.fromkeys(cards.values()))
    os.environ[CARDS_VARIABLE] = ",".join(visible)
    return {model.name: "cpu" for model in models} | {
        name: f"cuda:{visible.index(each)}" for name, each in cards.items()
    }


def _first_card(settings: Settings) -> str:
    return (settings.visible_devices or os.environ.get(CARDS_VARIABLE) or "0").split(",")[0].strip()
