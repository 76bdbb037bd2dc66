"""Applies the tables to the foreign flags of one command line."""

import contextlib
import json
import logging
import os
import re
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from ktcore.foreign_flags.ktransformers import EARLIER_SERVER, SGLANG
from ktcore.foreign_flags.llama_server import IK_LLAMA, LLAMA_SERVER
from ktcore.foreign_flags.rows import Becomes, Combined, Harmless, Off, Outcome, Refused, Row
from ktcore.settings.reference import flag_name

logger = logging.getLogger(__name__)

_ROWS = (*SGLANG, *EARLIER_SERVER, *LLAMA_SERVER, *IK_LLAMA)
FOREIGN_FLAGS: dict[str, tuple[Row, list[str]]] = {
    spelling: (row, operands) for row in _ROWS for spelling, operands in row.operands().items()
}

_LAUNCHER = re.compile(r"(\S*python[\d.]* (-u )?)?-m sglang\.launch_server|sglang serve|\S*llama-server")
_MOST_LAUNCHER_WORDS = 4


class _Assignment(NamedTuple):
    flag: str
    value: str
    outcome: Becomes


def count_launcher_words(arguments: Sequence[str]) -> int:
    """For a line that was pasted whole after `ktserve`. Its `-m sglang.launch_server` would name a model."""
    for count in range(min(len(arguments), _MOST_LAUNCHER_WORDS), 0, -1):
        launcher = " ".join(arguments[:count])
        if _LAUNCHER.fullmatch(launcher) and not os.path.isdir(launcher):  # noqa: PTH112 (the name may be too long)
            return count
    return 0


def warn_of_foreign_variables() -> None:
    """A server that relied on LLAMA_API_KEY would otherwise be open without a word."""
    if names := sorted(name for name in os.environ if name.startswith("LLAMA_ARG_") or name == "LLAMA_API_KEY"):
        logger.warning("llama-server's variables are not read: %s; use flags or KT_ variables", ", ".join(names))


class Translation:
    """Collects what one line's foreign flags come to. Call `apply` once, after the last of them.

    A message quotes a value only where the outcome depends on it, since other values may be secrets.
    """

    def __init__(self) -> None:
        self.places: dict[str, str] = {}  # by setting, how a message names the flag that gave it
        self._assignments: list[_Assignment] = []  # the last on the line comes first, since it wins
        self._combined: dict[str, str] = {}
        self._not_honoured: dict[Harmless | Off | Refused, list[str]] = {}
        self._faults: list[str] = []
        self._notices: list[str] = []

    def take(self, flag: str, joined: str | None, words: deque[str]) -> None:
        """`joined` is what followed "=". `words` runs up to the next flag, and loses those that are operands."""
        row, operands = FOREIGN_FLAGS[flag]
        if joined is not None and not operands:
            self._faults.append(f"{flag} takes no value")
            return
        values = [joined] if joined is not None else _take_operands(operands, words)
        if operands and not values and not operands[0].startswith("["):
            self._faults.append(f"{flag} needs a value")
        elif values == [""]:
            self._notices.append(f"{flag} is empty, and is ignored")
        else:
            assert row.otherwise is not None
            value = " ".join(values)
            self._record(flag, value, row.case_for(value) or row.otherwise, quotes_value=bool(row.cases))

    def takes_over(self, flag: str, value: str | None) -> bool:
        """For a flag of ours: deals with a value that only the other server allows, and says whether it did."""
        row, _ = FOREIGN_FLAGS.get(flag, (None, None))
        case = row.case_for(value or "") if row and row.otherwise is None and value != "" else None
        if case:
            self._record(flag, value or "", case, quotes_value=True)
        return case is not None

    def flag_for(self, setting: str) -> str | None:
        return next((each.flag for each in self._assignments if each.outcome.setting == setting), None)

    def apply(self, given: dict[str, Any]) -> None:
        """Adds to the settings that our own flags gave, which win."""
        for flag, value, outcome in sorted(self._assignments, key=lambda each: each.outcome.gives_way):
            setting, ours = outcome.setting, flag_name(outcome.setting)
            if setting not in given:
                given[setting], self.places[setting] = value, f"{flag} ({ours})"
                if outcome.notice:
                    self._notices.append(f"{flag} becomes {ours} {value}: {outcome.notice}")
            elif str(given[setting]).lower() != value.lower():
                self._notices.append(f"{flag} gives way to {self.places.get(setting, ours)}")
        self._check_tokenizer(given)
        self._choose_weights(given)
        self._choose_hub_file(given)
        self._add_effort(given)

    def faults(self) -> list[str]:
        return self._faults + self._told(Refused, "is refused", "are refused")

    def log_notices(self) -> None:
        unused = self._told(Harmless, "has no effect", "have no effect") + self._told(Off, "is off", "are off")
        for notice in unused + self._notices:
            logger.warning("%s", notice)

    def _told(self, kind: type, of_one: str, of_several: str) -> list[str]:
        """One message for all the flags that share a reason."""
        return [
            f"{', '.join(flags)} {of_several if flags[1:] else of_one}: {outcome.reason}"
            for outcome, flags in self._not_honoured.items()
            if isinstance(outcome, kind)
        ]

    def _record(self, flag: str, value: str, outcome: Outcome, *, quotes_value: bool) -> None:
        shown = f"{flag} {value}".strip() if quotes_value and len(value) <= 40 and value.isprintable() else flag
        self._assignments = [each for each in self._assignments if each.flag != flag]  # a repeat undoes it
        match outcome:
            case Becomes():
                value = outcome.value.format(value, first=value.split(",")[0].strip())
                self._assignments.insert(0, _Assignment(flag, value, outcome))
            case Combined():
                self._combined[outcome.key] = value
            case _:
                self._not_honoured.setdefault(outcome, []).append(shown)

    def _check_tokenizer(self, given: dict[str, Any]) -> None:
        if (tokenizer := self._combined.get("tokenizer")) is None:
            return
        if any(_is_same_path(tokenizer, given.get(name)) for name in ("model", "model_path")):
            self._notices.append("--tokenizer-path has no effect: it names the model's own tokenizer")
        else:
            self._faults.append("--tokenizer-path is refused: the tokenizer is the model's own; put its files there")

    def _choose_weights(self, given: dict[str, Any]) -> None:
        """KTransformers reads only the routed experts from --kt-weight-path. We read every weight from there."""
        if (weights := self._combined.get("weights")) is None:
            return
        if "gguf_path" in given:
            self._notices.append(f"--kt-weight-path gives way to {self.places.get('gguf_path', '--gguf-path')}")
            return
        model = given.pop("model", None)
        config = given.pop("model_path", model)
        given["gguf_path" if "gguf" in self._combined else "model"] = weights
        if config and not _is_same_path(weights, config):
            given["model_path"] = config
            self._notices.append(f"every weight comes from --kt-weight-path, and none from {config}")

    def _choose_hub_file(self, given: dict[str, Any]) -> None:
        if (file := self._combined.get("hub_file")) is None:
            return
        if "gguf_path" in self.places:
            given["gguf_path"] = f"{given['gguf_path'].partition(':')[0]}:{file}"
        else:
            self._faults.append("--hf-file needs -hf, to name its repository")

    def _add_effort(self, given: dict[str, Any]) -> None:
        if (effort := self._combined.get("effort", "default")) != "default":
            with contextlib.suppress(ValueError, TypeError, RecursionError):  # the setting's own check reports these
                variables = {"reasoning_effort": effort} | json.loads(given.get("chat_template_kwargs", "{}"))
                given["chat_template_kwargs"] = json.dumps(variables)


def _take_operands(operands: list[str], words: deque[str]) -> list[str]:
    """One that may be left out or repeated takes only words of its kind, so that MODEL may follow it."""
    taken = []
    for operand in operands:
        while words and _fits(operand, words[0]):
            taken.append(words.popleft())
            if not operand.endswith("..."):
                break
    return taken


def _fits(operand: str, word: str) -> bool:
    if operand.startswith("["):
        return word.lower() in operand.strip("[]").split("|")
    return operand != "N..." or word.isdecimal()


def _is_same_path(path: str, other: str | None) -> bool:
    return other is not None and os.path.normpath(path) == os.path.normpath(other)
