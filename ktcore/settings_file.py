"""Reads the settings file, as people's editors save it."""

import codecs
import difflib
import io
import logging
import re
from dataclasses import dataclass, field
from pathlib import Path

from dotenv.parser import parse_stream

from ktcore.errors import UserError
from ktcore.settings import Settings, variable_name

logger = logging.getLogger(__name__)

_MAX_FILE_BYTES = 2**20
# Variables of the libraries that we use. Any other name is taken for a mistake.
_LIBRARY_VARIABLE = re.compile(r"(HF|CUDA|TRITON|FLASHINFER|PYTORCH|OMP)_\w+|(?i:(https?|all|no)_proxy)")
_CURLY_QUOTES = re.compile(r"\A[“„‘](.*)[”“’]\Z")
_HOME = re.compile(r"\A\$(HOME|\{HOME\})(?=/)")


@dataclass(frozen=True)
class SettingsFile:
    values: dict[str, str] = field(default_factory=dict)  # by field of Settings
    places: dict[str, str] = field(default_factory=dict)  # where each was given, for a message
    library_variables: dict[str, str] = field(default_factory=dict)


def read_settings_file(path: Path) -> SettingsFile:
    """No message quotes a value, since it may be a key."""
    found = SettingsFile()
    for binding in parse_stream(io.StringIO(read_text(path, "the settings file"))):
        text = binding.original.string
        line = binding.original.line + text[: len(text) - len(text.lstrip())].count("\n")
        place = f"{path}, line {line}"
        if binding.error or (binding.key and binding.value is None) or "\n" in (binding.value or ""):
            raise UserError(f"{place}: expected NAME=VALUE on one line, with any quotes closed")
        if not binding.key:
            continue
        value = _HOME.sub("~", _CURLY_QUOTES.sub(r"\1", binding.value or ""))
        if _LIBRARY_VARIABLE.fullmatch(binding.key):
            found.library_variables[binding.key] = value
            continue
        name = _field_named(binding.key, place)
        if name in found.values:
            logger.warning("%s: %s is set again, and this value counts", place, binding.key)
        found.values[name], found.places[name] = value, f"{place}: {binding.key}"
    return found


def _field_named(key: str, place: str) -> str:
    name = key.lower().lstrip("-").replace("-", "_").removeprefix("kt_")
    if name == "settings_file":
        raise UserError(f"{place}: a settings file cannot name another")
    if name not in Settings.model_fields:
        matches = difflib.get_close_matches(name, Settings.model_fields, 1, 0.7)
        advice = f"did you mean {variable_name(matches[0])}?" if matches else "`ktserve --help` lists the settings"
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
