"""Several models on one server: which settings are each model's own, and how they reach the gateway."""

import json
import os
from collections import Counter
from collections.abc import Sequence
from urllib.parse import quote

from ktcore.cores import share_cores
from ktcore.errors import UserError
from ktcore.settings import Settings, variable_name
from ktcore.settings.batching import BatchingSettings
from ktcore.settings.compute import ComputeSettings
from ktcore.settings.model import ModelSettings
from ktcore.settings.replies import ReplySettings
from ktcore.settings.template import TemplateSettings

MODELS_VARIABLE = "KTSERVE_MODELS"  # set by `ktserve run` for the gateway and the encoder, with several models

MODEL_SOURCES = ("model", "gguf_path", "model_path")
# Two models cannot have the same value of these.
UNSHARED_FIELDS = (*MODEL_SOURCES, "mtp_path", "model_name", "scheduler_url", "engine_url")
_MODEL_GROUPS = (ModelSettings, ComputeSettings, BatchingSettings, TemplateSettings, ReplySettings)
# Those that may differ between models. The rest are the whole server's.
MODEL_FIELDS = frozenset(
    [name for group in _MODEL_GROUPS for name in group.model_fields]
    + [*UNSHARED_FIELDS, "max_queue", "recovery_timeout", "log_prompts", "vision", "encoder_device"]
    + ["mmproj", "image_max_tokens"]  # an embedder passes over these, so they can be flags beside one
)


def in_own_folder(settings: Settings, folder: str) -> Settings:
    """Each model's daemons meet in a folder of their own, inside the server's runtime folder."""
    return settings.model_copy(update={"runtime_dir": settings.runtime_dir / folder})


def own_variables(settings: Settings) -> dict[str, str]:
    """A variable for each of the model's own settings. An empty one hides the value of another model."""
    variables = settings.to_variables()
    return {name: variables.get(name, "") for name in map(variable_name, sorted(MODEL_FIELDS))}


def gateway_variables(folders: Sequence[str], models: Sequence[Settings]) -> dict[str, str]:
    own = {folder: own_variables(settings) for folder, settings in zip(folders, models, strict=True)}
    return dict.fromkeys(own[folders[0]], "") | {MODELS_VARIABLE: json.dumps(own)}


def models_from_supervisor(server: Settings) -> list[Settings]:
    """Reads `gateway_variables`. The list is empty without them."""
    shared = {name: getattr(server, name) for name in server.model_fields_set | {"runtime_dir"}}
    models = []
    for folder, variables in json.loads(os.environ.get(MODELS_VARIABLE, "{}")).items():
        own = {name: value for name in MODEL_FIELDS if (value := variables[variable_name(name)])}
        models.append(in_own_folder(Settings(**shared | own), folder))
    return models


def refuse_clashes(models: Sequence[Settings]) -> None:
    for field in ("model_name", "scheduler_url", "engine_url"):
        for value, count in Counter(getattr(settings, field) for settings in models).items():
            if value is not None and count > 1:
                raise UserError(f"{count} models have {variable_name(field)}={value}; give each its own")


def keep_apart(models: Sequence[Settings], core_parts: Sequence[int] | None = None) -> list[Settings]:
    """Gives each of these named models its own cores, and its own file where they share --routing-counts."""
    refuse_clashes(models)
    paths = Counter(settings.routing_counts for settings in models)
    models = [_with_own_counts(each) if paths[each.routing_counts] > 1 else each for each in models]
    return share_cores(models, core_parts)


def _with_own_counts(settings: Settings) -> Settings:
    if (path := settings.routing_counts) is None:
        return settings
    name = quote(str(settings.model_name), safe="")
    return settings.model_copy(update={"routing_counts": path.with_name(f"{path.stem}.{name}{path.suffix}")})
