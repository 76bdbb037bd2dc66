"""Reads the settings file, as people's editors save it."""

import codecs
import io
import logging
import re
from dataclasses import dataclass, field
from pathlib import Path

from dotenv.parser import parse_stream

from ktcore.errors import UserError
from ktcore.settings import Settings, variable_name
from ktcore.several import MODEL_FIELDS, MODEL_SOURCES, UNSHARED_FIELDS
from ktcore.spelling import intended, is_about_context

logger = logging.getLogger(__name__)

_MAX_FILE_BYTES = 2**20
# Variables of the libraries that we use. Any other name is taken for a mistake.
_LIBRARY_VARIABLE = re.compile(r"(HF|CUDA|TRITON|FLASHINFER|PYTORCH|OMP)_\w+|(?i:(https?|all|no)_proxy)")
_CURLY_QUOTES = re.compile(r"\A[“„‘](.*)[”“’]\Z")
_HEADING = re.compile(r"\s*\[\s*(.*?)\s*\]\s*(?:#.*)?\s*")
_SECTION_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")  # it is also the name of a unit and of a folder
_HOME = re.compile(r"\A\$(HOME|\{HOME\})(?=/)")


@dataclass(frozen=True)
class SettingsFile:
    values: dict[str, str] = field(default_factory=dict)  # by field of Settings
    places: dict[str, str] = field(default_factory=dict)  # where each was given, for a message
    library_variables: dict[str, str] = field(default_factory=dict)
    sections: dict[str, "SettingsFile"] = field(default_factory=dict)  # the lines under each [NAME], for one model


def read_settings_file(path: Path) -> SettingsFile:
    """No message quotes a value, since it may be a key."""
    found = part = SettingsFile()
    for binding in parse_stream(io.StringIO(read_text(path, "the settings file"))):
        text = binding.original.string
        line = binding.original.line + text[: len(text) - len(text.lstrip())].count("\n")
        place = f"{path}, line {line}"
        if heading := _HEADING.fullmatch(text):
            part = _add_section(found, heading[1], place)
            continue
        if binding.error or (binding.key and binding.value is None) or "\n" in (binding.value or ""):
            raise UserError(f"{place}: expected NAME=VALUE on one line, with any quotes closed")
        if not binding.key:
            continue
        value = _HOME.sub("~", _CURLY_QUOTES.sub(r"\1", binding.value or ""))
        if part is found and _LIBRARY_VARIABLE.fullmatch(binding.key):
            found.library_variables[binding.key] = value
            continue
        name = _field_named(binding.key, place) if part is found else _model_field_named(binding.key, place)
        if name == "visible_devices" and binding.key.startswith("CUDA_"):
            value = value or "-1"  # for CUDA, an empty list is no card, and not the default
        if name in part.values:
            logger.warning("%s: %s is set again, and this value counts", place, binding.key)
        part.values[name], part.places[name] = value, f"{place}: {binding.key}"
    _check_sections(found, path)
    return found


def _add_section(file: SettingsFile, name: str, place: str) -> SettingsFile:
    if not _SECTION_NAME.fullmatch(name):
        rule = "up to 64 letters, digits, dots, dashes and underscores"
        raise UserError(f"{place}: a section's name is {rule}; KT_MODEL_NAME under it gives the model any other")
    if name in file.sections:
        raise UserError(f"{place}: there is a section [{name}] already")
    return file.sections.setdefault(name, SettingsFile())


def _check_sections(file: SettingsFile, path: Path) -> None:
    for name in UNSHARED_FIELDS if file.sections else ():
        if file.values.get(name):
            raise UserError(f"{file.places[name]} is for one model, so move it under that model's [section]")
    for name, section in file.sections.items():
        if not any(map(section.values.get, MODEL_SOURCES)):
            raise UserError(f"{path}: the section [{name}] names no model; give it a line KT_MODEL=")


def _model_field_named(key: str, place: str) -> str:
    if key == "CUDA_VISIBLE_DEVICES":
        return "visible_devices"
    if _LIBRARY_VARIABLE.fullmatch(key) or (name := _field_named(key, place)) not in MODEL_FIELDS:
        raise UserError(f"{place}: {key} is for the whole server, so move it above the first [section]")
    return name


def _field_named(key: str, place: str) -> str:
    name = key.lower().lstrip("-").replace("-", "_").removeprefix("kt_")
    if name == "settings_file":
        raise UserError(f"{place}: a settings file cannot name another")
    if name not in Settings.model_fields:
        advice = "KT_CACHE_LENS sets the context" if is_about_context(name) else "`ktserve --help` lists the settings"
        if meant := intended(name, Settings.model_fields):
            advice = f"did you mean {variable_name(meant)}?"
        raise UserError(f"{place}: unknown setting {key}; {advice}")
    return name


def read_text(path: Path, role: str) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UserError(f"{role} {path} cannot be read: {error.strerror}") from error
    if len(content) > _MAX_FILE_BYTES:
        raise UserError(f"{role} {path} is larger than {_MAX_FILE_BYTES} bytes")
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = content.decode("utf-16", errors="replace")
    else:
        text = content.decode("utf-8-sig", errors="surrogateescape")  # a comment may be in any encoding
    if "\0" in text:
        raise UserError(f"{role} {path} is not text; save it as UTF-8")
    return re.sub(r"\r+\n|\r", "\n", text)
