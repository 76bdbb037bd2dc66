"""What a row of a table of foreign flags is made of."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

ON = "on|true|yes|enabled|1"
OFF = "off|false|no|disabled|0"


@dataclass(frozen=True)
class Becomes:
    """Honoured as one of our settings. In `value`, `{}` is the value given and `{first}` its part before any comma."""

    setting: str
    value: str = "{}"
    notice: str = ""  # for a translation that is not exact
    gives_way: bool = False  # to any other flag that names the setting, wherever that is on the line


@dataclass(frozen=True)
class Harmless:
    reason: str


@dataclass(frozen=True)
class Off:
    """A shortcut that would cost accuracy, and is not taken."""

    reason: str


@dataclass(frozen=True)
class Refused:
    reason: str


@dataclass(frozen=True)
class Combined:
    """Means something only with other flags, so `Translation` keeps the value under `key` until the line is read."""

    key: str
    meaning: str


Outcome = Becomes | Harmless | Off | Refused | Combined


@dataclass(frozen=True)
class Row:
    """Flags that share their outcomes.

    `usage` lists them, with ", " between flags and "/" between spellings. After a flag come its operands: `N`, a
    word that may be left out as `[on|off]`, numbers as `N...`, or any words as `TEXT...`.
    `cases` gives the outcomes of certain values, as shell patterns with "|" between them. The first match wins.
    A row with no `otherwise` is for a flag that we have too, and lists only values that ours would refuse.
    """

    usage: str
    otherwise: Outcome | None
    cases: Mapping[str, Outcome] = field(default_factory=dict)

    def operands(self) -> dict[str, list[str]]:
        """By spelling."""
        flags = (flag.split() for flag in self.usage.split(", "))
        return {spelling: operands for names, *operands in flags for spelling in names.split("/")}

    def case_for(self, value: str) -> Outcome | None:
        value = value.strip().lower()
        with contextlib.suppress(ValueError):
            value = f"{float(value):.15g}"  # 1.0 is 1
        for patterns, outcome in self.cases.items():
            if any(fnmatchcase(value, pattern) for pattern in patterns.lower().split("|")):
                return outcome
        return None
