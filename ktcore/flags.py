"""Turns a command line into `Settings`. It takes flags as KTransformers spells them too."""

import argparse
import difflib
import logging
import os
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from ktcore.api_keys import key_file_settings
from ktcore.errors import UserError
from ktcore.settings import Settings, absolute_path, variable_name
from ktcore.settings.reference import flag_name, placeholder
from ktcore.settings_file import SettingsFile, read_settings_file

logger = logging.getLogger(__name__)

_ALIASES = {
    "model_path": ["--model-dir"],
    "optimize_config_path": ["--optimize-rule-path"],
    "chunk_size": ["--chunk-prefill-size"],
}

_NO_EFFECT_SWITCHES = ("cache_q4", "cache_8bit")
_NO_EFFECT_OPTIONS = ("backend_type", "type", "architectures", "device", "mode")

_KEY_SOURCES = {"api_key", "api_key_file"}

_HELP_FLAGS = ("-h", "--help")
_TRUE_WORDS = ("true", "yes", "on", "1")
_FALSE_WORDS = ("false", "no", "off", "0")


def _parse_boolean(word: str) -> bool:
    if word.lower() not in _TRUE_WORDS + _FALSE_WORDS:
        raise argparse.ArgumentTypeError(f"{word!r} is neither true nor false")
    return word.lower() in _TRUE_WORDS


class FlagParser(argparse.ArgumentParser):
    """Has a flag for each field of Settings. A command may add its own with `add_option`."""

    def __init__(self, prog: str, description: str | None = None, epilog: str | None = None) -> None:
        usage = "%(prog)s [MODEL] [flags]"
        super().__init__(prog, usage, description, epilog, allow_abbrev=False, argument_default=argparse.SUPPRESS)
        self._flags: dict[str, argparse.Action] = {}
        self._switches: set[str] = set()
        self.reads_api_keys = True  # a daemon that needs none must start even while their file is broken
        self.flagged_settings: set[str] = set()  # those on the command line that was last parsed
        self.add_argument("named_model", nargs="?", metavar="MODEL", help=Settings.model_fields["model"].description)
        for name, field in Settings.model_fields.items():
            self._add_setting(name, field)
        for name in _NO_EFFECT_SWITCHES:
            self._add_switch(name, argparse.SUPPRESS)
        for name in _NO_EFFECT_OPTIONS:
            self.add_option(flag_name(name), help=argparse.SUPPRESS)

    def add_option(self, *flags: str, **options: Any) -> None:
        self._flags |= dict.fromkeys(flags, self.add_argument(*flags, **options))

    def parse(self, arguments: Sequence[str]) -> tuple[Settings, dict[str, Any]]:
        """The settings, with variables and then the file filling the gaps, and the command's own options."""
        known, surplus = self.parse_known_intermixed_args(list(self._respell(arguments)))
        given = vars(known)
        if surplus:
            words = f"{given.get('named_model')!r} and {surplus[0]!r}"
            raise UserError(f"only one word can be MODEL, but {words} follow no flag; see `{self.prog} --help`")
        if "named_model" in given:
            given["model"] = given.pop("named_model")
        _drop_unused_flags(given)
        fields = {name: given.pop(name) for name in Settings.model_fields if name in given}
        self.flagged_settings = set(fields)
        return _settings_from(fields, self.reads_api_keys), given

    def error(self, message: str) -> NoReturn:
        raise UserError(message)

    def _add_setting(self, name: str, field: FieldInfo) -> None:
        if field.annotation in (bool, bool | None):
            self._add_switch(name, field.description)
            return
        is_told = field.default is None or field.default_factory or "(default: " in (field.description or "")
        default = "" if is_told else f" (default: {field.default})"
        flags = [flag_name(name), *_ALIASES.get(name, [])]
        self.add_option(*flags, metavar=placeholder(field.annotation), help=f"{field.description}{default}")

    def _add_switch(self, name: str, description: str | None) -> None:
        self._switches.add(flag_name(name))
        self.add_option(flag_name(name), type=_parse_boolean, metavar="[true|false]", help=description)

    def _respell(self, arguments: Sequence[str]) -> Iterator[str]:
        """Spells flags with dashes, and joins values to them.

        So a switch cannot swallow MODEL, and a value such as a random API key may start with one dash.
        """
        rest = deque(arguments)
        while rest:
            word = rest.popleft()
            if not word.startswith("-") or word in _HELP_FLAGS:
                yield word
                continue
            typed, equals, value = word.partition("=")
            flag = typed.replace("_", "-")
            if flag in self._switches and not equals:
                has_value = rest and rest[0].lower() in _TRUE_WORDS + _FALSE_WORDS
                yield f"{flag}={rest.popleft() if has_value else 'true'}"
            elif flag in self._flags:
                value_follows = not equals and self._flags[flag].nargs is None and rest and rest[0][:2] != "--"
                yield f"{flag}={rest.popleft()}" if value_follows else flag + equals + value
            elif not equals and (negated := flag.replace("--no-", "--", 1)) in self._switches:
                yield f"{negated}=false"
            else:
                raise UserError(f"unknown flag {typed}; {self._suggestion(flag)}")

    def _suggestion(self, flag: str) -> str:
        flag, flags = "--" + flag.lstrip("-").lower(), {"--help", *self._flags}
        completions = sorted(known for known in flags if known.startswith(flag))
        matches = completions if len(completions) == 1 else difflib.get_close_matches(flag, flags, 1, 0.7)
        return f"did you mean {matches[0]}?" if matches else f"`{self.prog} --help` lists the flags"


def _drop_unused_flags(given: dict[str, Any]) -> None:
    unused = [name for name in (*_NO_EFFECT_OPTIONS, *_NO_EFFECT_SWITCHES) if given.pop(name, None) is not None]
    if unused:
        logger.warning("%s %s no effect in ktserve", ", ".join(map(flag_name, unused)), "have" if unused[1:] else "has")
    # Start scripts often pass a shell variable that is not set.
    for name in [name for name, value in given.items() if value == ""]:
        logger.warning("%s is empty, and is ignored", flag_name(name))
        del given[name]


def _settings_from(flags: dict[str, Any], reads_api_keys: bool) -> Settings:
    """The settings file is read here and its name dropped, so a daemon that is handed the result never rereads it."""
    environment = {name.upper(): value for name, value in os.environ.items() if value}
    variables = {name: value for name in Settings.model_fields if (value := environment.get(variable_name(name)))}
    path = (variables | flags).get("settings_file")
    file = read_settings_file(absolute_path(path)) if path else SettingsFile()
    for name, value in file.library_variables.items():
        os.environ.setdefault(name, os.path.expanduser(value))  # noqa: PTH111 (it need not be a path)

    values: dict[str, Any] = {}
    for layer in ({name: value for name, value in file.values.items() if value}, variables, flags):
        if layer.keys() >= _KEY_SOURCES:
            raise UserError("give --api-key or --api-key-file, not both")
        if layer.keys() & _KEY_SOURCES:
            values |= dict.fromkeys(_KEY_SOURCES)
        values |= layer
    if reads_api_keys and (key_path := values.get("api_key_file")):
        values |= key_file_settings(absolute_path(key_path))
    if path:
        values["settings_file"] = None
    places = file.places | {name: variable_name(name) for name in variables} | {name: flag_name(name) for name in flags}
    return _validate(values, places)


def _validate(values: dict[str, Any], places: dict[str, str]) -> Settings:
    try:
        return Settings(**values)
    except ValidationError as error:
        fault = error.errors()[0]
        name = str(fault["loc"][0])
        cause = fault["msg"].removeprefix("Input ").removeprefix("Value error, ").split(", unable to parse")[0]
        shown = "" if name == "api_key" else f", not {fault['input']!r}"
        raise UserError(f"{places.get(name, flag_name(name))} {cause}{shown}") from None
