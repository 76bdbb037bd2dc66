"""Where a model's blocks need other rules than CommonMark's: loosely indented code, displayed TeX, pipes in cells."""

import re

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock, paragraph
from markdown_it.rules_core import StateCore

from gateway.web.markdown.inline_rules import FORMULA

MAX_LEVEL = 24  # of quotes, lists and their items. Past its own limit, the parser would drop the text.

_FENCE = re.compile(r"(`{3,}(?=[^`]*$)|~{3,})[ \t]*(\S*)")
_TEX_CLOSERS = {"$$": "$$", "\\[": "\\]"}
_DELIMITER_ROW = re.compile(r"(?=.*\|)(?=.*-)[-:|> \t]+")
_ROW_PREFIX = re.compile(r"^[> \t]*(([-*+]|\d+[.)]) +(?=\|))?")  # the marks of quotes and of a list's item
_CODE_SPAN = re.compile(r"(?<!`)(`++).+?(?<!`)\1(?!`)")
_PIPE = re.compile(r"(?<!\\)\|")
_HIDDEN_PIPE = "\0"  # the parser has replaced any NUL of the source by now


def add_block_rules(parser: MarkdownIt) -> None:
    rules = parser.block.ruler
    rules.before("table", "too_deep", _too_deep)
    rules.at("fence", _fence, {"alt": ["paragraph", "blockquote", "list"]})
    rules.at("paragraph", _paragraph)
    parser.core.ruler.before("block", "hide_pipes", _hide_pipes)
    parser.core.ruler.after("block", "restore_pipes", _restore_pipes)


def _line(state: StateBlock, number: int) -> str:
    """Without its indent, or the marks of the blocks that hold it."""
    return state.src[state.bMarks[number] + state.tShift[number] : state.eMarks[number]].rstrip()


def _too_deep(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    return state.level >= MAX_LEVEL and paragraph(state, start, end, silent)


def _fence(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """In a list, models may not indent code at all. A fence far deeper than the first is code, as in a docstring."""
    opening = _FENCE.match(_line(state, start))
    if not opening or silent:
        return bool(opening)
    fence, indent = opening[1], state.sCount[start]

    def closes(number: int) -> bool:
        line = _line(state, number)
        return line.startswith(fence) and not line.strip(fence[0]) and state.sCount[number] <= indent + 3

    last = next(filter(closes, range(start + 1, end)), end)
    indents = [state.sCount[number] for number in range(start + 1, last) if not state.isEmpty(number)]
    state.line = min(last + 1, end)
    token = state.push("fence", "code", 0)
    token.content = state.getLines(start + 1, last, min([indent, *indents]), False)
    token.info, token.map, token.meta = opening[2], [start, state.line], {"is_open": last == end}
    return True


def _paragraph(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """The lines of displayed TeX may start with a minus or a `>`, and begin no list or quote."""
    outer, state.parentType = state.parentType, "paragraph"
    terminators = state.md.block.ruler.getRules("paragraph")
    number, closer = start + 1, _tex_closer(_line(state, start), None)
    while number < state.lineMax and not state.isEmpty(number):
        is_lazy = state.sCount[number] < 0  # the quote's rule has found that this line continues it
        if not is_lazy and any(
            rule(state, number, state.lineMax, True) for rule in ([_fence] if closer else terminators)
        ):
            break
        number, closer = number + 1, _tex_closer(_line(state, number), closer)
    state.line, state.parentType = number, outer
    state.push("paragraph_open", "p", 1).map = [start, number]
    inline = state.push("inline", "", 0)
    inline.content, inline.children = state.getLines(start, number, state.blkIndent, False).strip(), []
    state.push("paragraph_close", "p", -1)
    return True


def _tex_closer(line: str, awaited: str | None) -> str | None:
    """The mark that displayed TeX still awaits after this line."""
    if awaited:
        return None if awaited in line else awaited
    for opener, closer in _TEX_CLOSERS.items():
        if (line.startswith(opener) or line.endswith(opener)) and closer not in line.replace(opener, "", 1):
            return closer
    return None


def _hide_pipes(state: StateCore) -> None:
    lines, num_columns = state.src.split("\n"), 0
    for number, line in enumerate(lines):
        if number and not num_columns and _DELIMITER_ROW.fullmatch(line):
            num_columns = len(_separators(line)) + 1
            lines[number - 1] = _fit_row(lines[number - 1], num_columns)
        elif num_columns and "|" in line:
            lines[number] = _fit_row(line, num_columns)
        else:
            num_columns = 0
    state.src = "\n".join(lines)


def _fit_row(row: str, num_columns: int) -> str:
    """The table's rule splits code and formulas at their pipes, and drops the cells beyond the last column."""
    row = FORMULA.sub(lambda formula: formula[0].replace("\\|", "\\" + _HIDDEN_PIPE), row)  # a norm, not an escape
    for span in (_CODE_SPAN, FORMULA):
        if len(_separators(row)) >= num_columns:
            row = span.sub(lambda match: _PIPE.sub(_HIDDEN_PIPE, match[0]), row)
    surplus = set(_separators(row)[num_columns - 1 :])
    return "".join(_HIDDEN_PIPE if index in surplus else each for index, each in enumerate(row)) if surplus else row


def _separators(row: str) -> list[int]:
    """The places of the pipes that stand between cells."""
    first = len(row) - len(_ROW_PREFIX.sub("", row))
    return [pipe.start() for pipe in _PIPE.finditer(row, first + 1, len(row.rstrip()) - 1)]


def _restore_pipes(state: StateCore) -> None:
    for token in state.tokens:
        token.content = token.content.replace(_HIDDEN_PIPE, "|")
