"""Writes the reference of the flags: python -m ktcore.settings.reference > docs/flags.md"""

import re
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from ktcore.settings import Settings
from ktcore.settings.group import Group

_HEAD = """\
# Flags

Look up any setting and its default here. [Commands and settings](settings.md#giving-a-setting) says how to give one as
a flag, a variable or a line of a file. `python -m ktcore.settings.reference` generates this page.
"""


def flag_name(field: str) -> str:
    return "--" + field.replace("_", "-")


def placeholder(annotation: Any) -> str:
    if get_origin(annotation) is Literal:
        return "|".join(get_args(annotation))
    if get_origin(annotation) is not None:  # optional or annotated
        return placeholder(get_args(annotation)[0])
    return {"int": "N", "float": "X", "Path": "PATH", "bool": ""}.get(annotation.__name__, "TEXT")


def write_reference() -> str:
    sections = [_HEAD]
    for group in reversed(Settings.__bases__):
        assert issubclass(group, Group)
        rows = "".join(_row(name, field) for name, field in group.model_fields.items())
        sections.append(f"## {group.__doc__}\n\n| Flag | Default | Meaning |\n| --- | --- | --- |\n{rows}")
    return "\n".join(sections)


def _row(name: str, field: FieldInfo) -> str:
    """A default that is worked out at start is told at the end of the description, as `--help` shows it."""
    meaning, default = field.description or "", ""
    if told := re.fullmatch(r"(.*) \(default: (.*)\)", meaning):
        meaning, default = told.groups()
    elif field.default is not None and not field.default_factory:
        default = f"`{str(field.default).lower() if isinstance(field.default, bool) else field.default}`"
    usage = f"{flag_name(name)} {placeholder(field.annotation)}".strip()
    return table_row(f"`{usage}`", *(text.replace("*", r"\*") for text in (default, meaning[0].upper() + meaning[1:])))


def table_row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |\n"


if __name__ == "__main__":
    print(write_reference(), end="")
