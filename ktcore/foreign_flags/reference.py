"""Rewrites the tables at the end of a page: python -m ktcore.foreign_flags.reference docs/moving.md"""

import sys
from collections.abc import Iterator
from pathlib import Path

from ktcore.foreign_flags.ktransformers import EARLIER_SERVER, SGLANG
from ktcore.foreign_flags.llama_server import IK_LLAMA, LLAMA_SERVER
from ktcore.foreign_flags.rows import Becomes, Combined, Harmless, Off, Outcome, Refused, Row
from ktcore.settings.reference import flag_name, table_row

_MARK = "<!-- `python -m ktcore.foreign_flags.reference docs/moving.md` writes the rest of this page. -->\n"
_TABLES = {
    "KTransformers' flags": (*SGLANG, *EARLIER_SERVER),
    "llama-server's flags": LLAMA_SERVER,
    "ik_llama.cpp's further flags": IK_LLAMA,
}


def with_current_tables(page: str) -> str:
    sections = [page[: page.index(_MARK)] + _MARK]
    for title, rows in _TABLES.items():
        lines = "".join(line for row in rows for line in _lines(row))
        sections.append(f"## {title}\n\n| Flags | Value | What happens |\n| --- | --- | --- |\n{lines}")
    return "\n".join(sections)


def _lines(row: Row) -> Iterator[str]:
    flags = ", ".join(f"`{spelling}`" for spelling in row.operands())
    for patterns, outcome in row.cases.items():
        values = ", ".join(f"`{pattern}`" for pattern in patterns.split("|")) if patterns else "left out"
        yield table_row(flags, values, _describe(outcome))
        flags = ""
    if row.otherwise:
        yield table_row(flags, "any other" if row.cases else "", _describe(row.otherwise))


def _describe(outcome: Outcome) -> str:
    match outcome:
        case Becomes():
            flag = f"{flag_name(outcome.setting)} {outcome.value.format('VALUE', first='FIRST')}"
            return f"Becomes `{flag}`" + (f": {outcome.notice}" if outcome.notice else "")
        case Combined():
            return outcome.meaning
        case Harmless():
            return f"No effect: {outcome.reason}"
        case Off():
            return f"Off: {outcome.reason}"
        case Refused():
            return f"**Refused**: {outcome.reason}"


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(with_current_tables(path.read_text()))
