"""Where a model's lines need other rules than CommonMark's: formulas, stars and underscores in code, bare addresses."""

import re

from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline, emphasis

# Each form gives up at its next opening mark or at code. A lone $ is more often money or a shell's variable, so the
# opening one follows no word and precedes no space, and the closing one follows no space and starts no name or price.
FORMULA = re.compile(
    r"\\\((?P<round>(?:[^\\`]|\\[^()])++)\\\)"
    r"|\\\[(?P<square>(?:[^\\`]|\\[^\[\]])++)\\\]"
    r"|(?<!\$)\$\$(?![*,.)/])(?P<dollars>(?:[^\\`$]|\\.)++)\$\$(?!\$)"
    r"|(?<![A-Za-z0-9_$])\$(?![\s*,;:)?\"'/])(?P<dollar>(?:[^\\`$\n]|\\.)++)"
    r"(?<![\s\"/(])\$(?:(?=th\b)|(?![A-Za-z0-9_{(@#$]))"
    r"|(?<!\S)\$ (?P<spaced>(?=[^$\n]{0,200}[\\^])(?:[^\\`$\n]|\\.)++)(?<= )\$(?![A-Za-z0-9_{(@#$])",
    re.DOTALL,
)
DISPLAY_FORMS = ("square", "dollars")

# Python's special names, and a bracket with no other half, which is TeX far more often than an escape
_AS_WRITTEN = re.compile(r"__[A-Za-z]\w{0,80}?__|\\[()\[\]]")
_ADDRESS = re.compile(r"://[^\s<>\"`*\[\]，。]{1,2048}")
_SCHEME = re.compile(r"\bhttps?\Z", re.ASCII)
_WORD = re.compile(r"[A-Za-z0-9\u00c0-\u052f]")  # of the scripts that put spaces between words


def add_inline_rules(parser: MarkdownIt) -> None:
    rules = parser.inline.ruler
    for rule in (_formula, _as_written, _address):
        rules.before("escape", rule.__name__, rule)
    rules.at("emphasis", _emphasis)


def _formula(state: StateInline, silent: bool) -> bool:
    if not (match := FORMULA.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        token = state.push("formula", "", 0)
        token.info = match.lastgroup or ""
        token.content, token.markup = match[token.info], match[0]
    state.pos = match.end()
    return True


def _as_written(state: StateInline, silent: bool) -> bool:
    if not (match := _AS_WRITTEN.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        state.pending += match[0]
    state.pos = match.end()
    return True


def _address(state: StateInline, silent: bool) -> bool:
    """The text rule stops at the colon, so the scheme is already among the pending text."""
    rest = None if silent else _ADDRESS.match(state.src, state.pos, state.posMax)
    if not rest or not (scheme := _SCHEME.search(state.pending[-6:])):
        return False
    address = scheme[0] + rest[0].rstrip(".,;:!?'_~" if "(" in rest[0] else ".,;:!?'_~)")
    state.pending = state.pending.removesuffix(scheme[0])
    state.push("link_open", "a", 1).attrs = {"href": state.md.normalizeLink(address)}
    state.push("text", "", 0).content = address
    state.push("link_close", "a", -1)
    state.pos += len(address) - len(scheme[0])
    return True


def _emphasis(state: StateInline, silent: bool) -> bool:
    """Stars open nothing after a word, as in 2*x*y. Next to punctuation they work as elsewhere, which Chinese needs."""
    start, num_earlier = state.pos, len(state.delimiters)
    if not emphasis.tokenize(state, silent):
        return False
    if state.src[start] == "*":
        before, after = state.src[start - 1 : start] or " ", state.src[state.pos : state.pos + 1] or " "
        is_product = state.pos - start == 1 and _WORD.match(before) and _WORD.match(after)
        for delimiter in state.delimiters[num_earlier:]:
            delimiter.open = not after.isspace() and not _WORD.match(before)
            delimiter.close = not before.isspace() and not is_product
    return True
