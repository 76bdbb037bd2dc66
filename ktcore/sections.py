"""Which models a command line means, and which lines of the settings file are for each."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ktcore.errors import UserError
from ktcore.settings import variable_name
from ktcore.settings.reference import flag_name
from ktcore.settings_file import SettingsFile
from ktcore.several import MODEL_SOURCES, UNSHARED_FIELDS


class Layers(NamedTuple):
    """What sets one model's settings. Each layer beats the one before it."""

    file: SettingsFile
    variables: dict[str, Any]
    flags: dict[str, Any]
    section: str | None = None


def layers_of_models(common: Layers, words: Sequence[str], *, only_first: bool = False) -> list[Layers]:
    """A MODEL word is a section's name or else a model's. If nothing names a model, every section is meant."""
    given = common.variables | common.flags
    if not words and given.get("model") in common.file.sections:
        words = [given["model"]]
    elif not words and not given.keys() & MODEL_SOURCES:
        words = list(common.file.sections)
    if len(words) > 1 and not only_first:
        _refuse_shared(common)
    return [_for_word(common, word) for word in words[: 1 if only_first else None]] or [common]


def _for_word(common: Layers, word: str) -> Layers:
    file, variables, flags, _ = common
    if (section := file.sections.get(word)) is None:
        return Layers(file, variables, flags | {"model": word})
    values = file.values | {"model_name": word} | section.values
    own = replace(file, values=values, places=file.places | section.places)
    return Layers(own, _without_model(variables), _without_model(flags), word)


def _without_model(layer: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in layer.items() if name != "model"}


def _refuse_shared(common: Layers) -> None:
    places = {name: place for name, place in common.file.places.items() if common.file.values[name]}
    places |= {name: variable_name(name) for name in common.variables}
    places |= {name: flag_name(name) for name in common.flags}
    places = _without_model(places)  # the MODEL words take its place
    for name in UNSHARED_FIELDS:
        if name in places:
            advice = "give it in that model's [section] of --settings-file"
            raise UserError(f"{places[name]} is for one model, and there are several; {advice}")
