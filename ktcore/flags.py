"""Turns a command line into `Settings`. It takes the flags of KTransformers and llama-server too."""

import argparse
import contextlib
import functools
import logging
import os
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from pydantic import ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from ktcore.api_keys import key_file_settings
from ktcore.errors import UserError
from ktcore.foreign_flags.translation import FOREIGN_FLAGS, Translation, count_launcher_words
from ktcore.sections import Layers, layers_of_models
from ktcore.settings import Settings, absolute_path, variable_name
from ktcore.settings.reference import flag_name, placeholder
from ktcore.settings_file import SettingsFile, read_settings_file
from ktcore.spelling import intended, is_about_context

logger = logging.getLogger(__name__)

_ALIASES = {
    "model_path": ["--model-dir"],
    "optimize_config_path": ["--optimize-rule-path"],
    "chunk_size": ["--chunk-prefill-size"],
}

_KEY_SOURCES = {"api_key", "api_key_file"}

_HELP_FLAGS = ("-h", "--help")
_TRUE_WORDS = ("true", "yes", "on", "1")
_FALSE_WORDS = ("false", "no", "off", "0")


class FlagError(UserError):
    """Everything that is wrong with a command line, so that one more try is enough."""

    def __init__(self, faults: Sequence[str]) -> None:
        self.faults = list(dict.fromkeys(faults))
        numbered = " ".join(f"[{number}] {fault}" for number, fault in enumerate(self.faults, 1))
        super().__init__(f"{len(self.faults)} faults: {numbered}" if self.faults[1:] else self.faults[0])


@dataclass
class _Line:
    """A command line as it is read."""

    given: dict[str, Any] = field(default_factory=dict)  # by field of Settings, or the name of a command's option
    models: list[str] = field(default_factory=list)  # the words that follow no flag
    flags_before_models: list[str] = field(default_factory=list)  # the last flag before each that is not empty
    faults: list[str] = field(default_factory=list)
    foreign: Translation = field(default_factory=Translation)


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
        self.sections: list[str] = []  # those of the settings file that it chose
        self.add_argument("named_model", nargs="?", metavar="MODEL", help=Settings.model_fields["model"].description)
        for name, setting in Settings.model_fields.items():
            self._add_setting(name, setting)

    def add_option(self, *flags: str, **options: Any) -> None:
        self._flags |= dict.fromkeys(flags, self.add_argument(*flags, **options))

    def parse(self, arguments: Sequence[str]) -> tuple[Settings, dict[str, Any]]:
        """The settings, with variables and then the file filling the gaps, and the command's own options.

        If the file has several models and MODEL chooses none, they are the first one's.
        """
        line = self._read(arguments)
        if line.models[1:]:
            words = f"{line.models[0]!r} and {line.models[1]!r}"
            line.faults.append(f"only one word can be MODEL, but {words} follow no flag; see `{self.prog} --help`")
        return self._models_of(line, only_first=True)[0], line.given

    def parse_models(self, arguments: Sequence[str]) -> tuple[list[Settings], dict[str, Any]]:
        """As `parse`, with settings for each MODEL word, or else for each section of the file."""
        line = self._read(arguments)
        return self._models_of(line, only_first=False), line.given

    def _models_of(self, line: _Line, *, only_first: bool) -> list[Settings]:
        fields = {name: line.given.pop(name) for name in Settings.model_fields if name in line.given}
        self.flagged_settings = set(fields)
        with _reporting(line):
            words = [word for word in line.models if word] if line.models[1:] and not only_first else []
            models = layers_of_models(_read_layers(fields), words, only_first=only_first)
            self.sections = [layers.section for layers in models if layers.section]
            read_keys = functools.cache(key_file_settings) if self.reads_api_keys else None  # it may be a pipe
            return [_settings_from(layers, read_keys, line.foreign.places) for layers in models]

    def error(self, message: str) -> NoReturn:
        raise UserError(message)

    def _add_setting(self, name: str, setting: FieldInfo) -> None:
        if setting.annotation in (bool, bool | None):
            self._add_switch(name, setting.description)
            return
        is_told = setting.default is None or setting.default_factory or "(default: " in (setting.description or "")
        default = "" if is_told else f" (default: {setting.default})"
        flags = [flag_name(name), *_ALIASES.get(name, [])]
        self.add_option(*flags, metavar=placeholder(setting.annotation), help=f"{setting.description}{default}")

    def _add_switch(self, name: str, description: str | None) -> None:
        self._switches.add(flag_name(name))
        self.add_option(flag_name(name), type=_parse_boolean, metavar="[true|false]", help=description)

    def _read(self, arguments: Sequence[str]) -> _Line:
        if start := count_launcher_words(arguments):
            logger.warning("`%s` is ignored: ktserve takes its place", " ".join(arguments[:start]))
        line, rest = _Line(), deque(arguments[start:])
        last_flag = ""
        while rest:
            word = rest.popleft()
            if not word.startswith("-"):
                line.models.append(word)
                line.flags_before_models += [last_flag] if word else []
                continue
            last_flag = _name_in(word).replace("_", "-")
            following: deque[str] = deque()
            while rest and not self._is_flag(rest[0]):
                following.append(rest.popleft())
            self._read_flag(word, following, line)
            rest.extendleft(reversed(following))
        _take_model_words(line)
        _drop_empty_values(line.given)
        line.foreign.apply(line.given)
        return line

    def _is_flag(self, word: str) -> bool:
        """A value, such as a negative number or a random API key, may start with one dash."""
        return word.startswith("--") or word.partition("=")[0] in FOREIGN_FLAGS

    def _read_flag(self, word: str, following: deque[str], line: _Line) -> None:
        """Takes the flag's value off `following`. A switch takes only true or false, so it cannot swallow MODEL."""
        typed, equals, text = word.partition("=")
        flag, value = typed.replace("_", "-"), text if equals else None
        if flag in _HELP_FLAGS:
            self._store(flag, None, line)
        elif flag in self._switches:
            has_value = value is None and following and following[0].lower() in _TRUE_WORDS + _FALSE_WORDS
            self._store(flag, following.popleft() if has_value else "true" if value is None else value, line)
        elif flag in self._flags:
            if value is None and self._flags[flag].nargs is None and following:
                value = following.popleft()
            if not line.foreign.takes_over(flag, value):
                self._store(flag, value, line)
        elif value is None and (negated := flag.replace("--no-", "--", 1)) in self._switches:
            self._store(negated, "false", line)
        elif flag in FOREIGN_FLAGS:
            line.foreign.take(flag, value, following)
        else:
            name = _name_in(word)
            advice = self._suggestion(flag) if name == typed else "a flag and its value are two words, or joined by ="
            line.faults.append(f"unknown flag {name}{'' if name == typed else '...'}; {advice}")
            while value is None and following and not re.match("-[a-zA-Z]", following[0]):
                following.popleft()  # these may be its values, so they are not taken for MODEL

    def _store(self, flag: str, value: str | None, line: _Line) -> None:
        """argparse stops at the first fault, so it is given one flag at a time."""
        try:
            namespace, _ = self.parse_known_args([flag if value is None else f"{flag}={value}"])
            line.given |= vars(namespace)
        except UserError as error:
            line.faults.append(str(error))

    def _suggestion(self, flag: str) -> str:
        if meant := self._intended_flag(flag):
            return f"did you mean {meant}?"
        return "--cache-lens sets the context" if is_about_context(flag) else f"`{self.prog} --help` lists the flags"

    def _intended_flag(self, flag: str) -> str | None:
        """A short flag is too near too many others, so it is suggested only where the dashes alone are wrong."""
        if (short := "-" + flag.lstrip("-")) in FOREIGN_FLAGS:
            return short
        ours = {"--help", *self._flags}
        negated = {switch.replace("--", "--no-", 1) for switch in self._switches if not switch.startswith("--no-")}
        theirs = {foreign for foreign in FOREIGN_FLAGS if foreign.startswith("--")}
        return intended(flag, ours | negated) or intended(flag, theirs)


@contextlib.contextmanager
def _reporting(line: _Line) -> Iterator[None]:
    """Raises the line's faults together with any that the block finds. With none, it logs the line's notices."""
    faults = line.faults + line.foreign.faults()
    try:
        yield
    except UserError as error:
        faults += error.faults if isinstance(error, FlagError) else [str(error)]
    if faults:
        raise FlagError(faults) from None
    line.foreign.log_notices()


def _name_in(word: str) -> str:
    """Messages show no more of a flag's word than this, since the rest may be a key."""
    return re.split(r"[=:\s]", word, maxsplit=1)[0]


def _take_model_words(line: _Line) -> None:
    """A word that a flag left over, as in `--jinja true` or `--api-key a b`, must not pass for MODEL unnoticed.

    Its fault names the flag before it, and not the word, which may be a key.
    """
    before = line.flags_before_models
    if before and (naming := line.foreign.flag_for("model") or line.foreign.flag_for("gguf_path")):
        where = f"after {before[0]}" if before[0] else "at the start"
        line.faults.append(f"{naming} names the model, but a word {where} belongs to no flag")
        line.models.clear()
    elif "--api-key" in before and (before[0] != "--api-key" or line.given.get("model")):
        line.faults.append("--api-key takes one key; put several in --api-key-file, and name the models before it")
        line.models.clear()
    elif line.models:
        if before and line.given.get("model"):
            logger.warning("--model is ignored, since a word that belongs to no flag is taken for MODEL")
        line.given["model"] = line.models[0]


def _drop_empty_values(given: dict[str, Any]) -> None:
    """Start scripts often pass a shell variable that is not set."""
    for name in [name for name, value in given.items() if value == ""]:
        logger.warning("%s is empty, and is ignored", flag_name(name))
        del given[name]


def _read_layers(flags: dict[str, Any]) -> Layers:
    environment = {name.upper(): value for name, value in os.environ.items() if value}
    variables = {name: value for name in Settings.model_fields if (value := environment.get(variable_name(name)))}
    path = (variables | flags).get("settings_file")
    file = read_settings_file(absolute_path(path)) if path else SettingsFile()
    for name, value in file.library_variables.items():
        os.environ.setdefault(name, os.path.expanduser(value))  # noqa: PTH111 (it need not be a path)
    return Layers(file, variables, flags)


def _settings_from(
    layers: Layers, read_keys: Callable[[Path], dict[str, object]] | None, foreign_places: dict[str, str]
) -> Settings:
    """The settings file's name is dropped, so a daemon that is handed the result never rereads it."""
    file, variables, flags, _ = layers
    values: dict[str, Any] = {}
    for layer in ({name: value for name, value in file.values.items() if value}, variables, flags):
        if layer.keys() >= _KEY_SOURCES:
            raise UserError("give --api-key or --api-key-file, not both")
        if layer.keys() & _KEY_SOURCES:
            values |= dict.fromkeys(_KEY_SOURCES)
        values |= layer
    if read_keys and (key_path := values.get("api_key_file")):
        values |= read_keys(absolute_path(key_path))
    if values.get("settings_file"):
        values["settings_file"] = None
    places = file.places | {name: variable_name(name) for name in variables} | {name: flag_name(name) for name in flags}
    return _validate(values, places | foreign_places)


def _validate(values: dict[str, Any], places: dict[str, str]) -> Settings:
    try:
        return Settings(**values)
    except ValidationError as error:
        raise FlagError([_describe(fault, places) for fault in error.errors()]) from None


def _describe(fault: ErrorDetails, places: dict[str, str]) -> str:
    name = str(fault["loc"][0])
    cause = fault["msg"].removeprefix("Input ").removeprefix("Value error, ").split(", unable to parse")[0]
    shown = "" if name == "api_key" else f", not {fault['input']!r}"
    return f"{places.get(name, flag_name(name))} {cause}{shown}"
