"""TeX to MathML by math-core, whose output passes through an allow-list."""

import re
from html.parser import HTMLParser
from itertools import accumulate

from math_core import LatexError, LatexToMathML

from gateway.web.markdown.tree import Element, append, element

MAX_CHARACTERS = 8192
MAX_DEPTH = 64  # of braces, and of the elements that they become. The converter recurses, on the native stack.

_TAGS = {
    *("math", "mrow", "mi", "mn", "mo", "mtext", "mspace", "mstyle", "mpadded", "mphantom", "menclose"),
    *("mfrac", "msqrt", "mroot", "msub", "msup", "msubsup", "munder", "mover", "munderover"),
    *("mmultiscripts", "mprescripts", "mtable", "mtr", "mtd", "b", "i", "em", "code"),
}
_ATTRIBUTES = {
    *("display", "displaystyle", "scriptlevel", "mathvariant", "linethickness", "notation", "accent", "accentunder"),
    *("form", "stretchy", "symmetric", "largeop", "movablelimits", "lspace", "rspace", "minsize", "maxsize"),
    *("width", "height", "depth", "voffset", "columnspan"),
}
_STYLE = re.compile(r"color|text-align|justify-items|width|(padding|border)-(top|right|bottom|left)")
# Keywords, colours and lengths of up to 100 units. There are no brackets, so no value can name a resource.
_VALUE = re.compile(r"( *([a-z-]++|#[0-9A-Fa-f]{6}|-?(100|\d{1,2})(\.\d+)?[a-z%]*+(?![\d.])))+ *")

# A macro that doubles its argument takes gigabytes within the converter's limit on expansions.
_DEFINITION = re.compile(r"\\([egx]?def|let|(new|renew|provide)command|DeclareMathOperator)(?![A-Za-z])")
_BRACED = r"\{((?:[^{}]|\{[^{}]*\})*)\}"
# What models write and math-core lacks. Numbered environments lose their numbers, which would each start at 1.
_RESPELLINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in {
        r"\\(begin|end)\{equation\*?\}|\\label\{[^{}]*\}|\\(nonumber|notag)\b": "",
        r"\\(begin|end)\{(split|align\*?)\}": r"\\\1{aligned}",
        r"\\(begin|end)\{gather\*?\}": r"\\\1{gathered}",
        r"\\(begin|end)\{smallmatrix\}": r"\\\1{matrix}",
        r"\\\\\[[-\d. ]+[a-z]{2}\]": r"\\\\",
        r"\\mbox\b": r"\\text",
        r"\\tag\*?" + _BRACED: r"\\qquad\\text{(\1)}",
        r"\\substack" + _BRACED: r"\\begin{subarray}{c}\1\\end{subarray}",
    }.items()
]
_converter = LatexToMathML(fancy_error=False, allow_unreliable_rendering=True)


class _TooDeep(Exception):
    pass


def to_mathml(tex: str, *, is_display: bool) -> Element | None:
    """None if the TeX is faulty, or beyond our limits."""
    if len(tex) > MAX_CHARACTERS or _DEFINITION.search(tex) or _brace_depth(tex) > MAX_DEPTH:
        return None
    for pattern, replacement in _RESPELLINGS:
        tex = pattern.sub(replacement, tex)
    try:
        return allowed(_converter.convert_with_local_state(tex, displaystyle=is_display))
    except (LatexError, _TooDeep):
        return None


def _brace_depth(tex: str) -> int:
    return max(accumulate({"{": 1, "}": -1}.get(mark, 0) for mark in re.findall(r"\\.|[{}]", tex)), default=0)


def allowed(markup: str) -> Element:
    """The markup's first element. Any element that is not on the list becomes an `mrow`, so that its text stays."""
    reader = _AllowList()
    reader.feed(markup)
    reader.close()
    return next(node for node in reader.open[0].children if isinstance(node, Element))


class _AllowList(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.open = [element("")]

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if len(self.open) > MAX_DEPTH:
            raise _TooDeep
        kept = {name: value for name, value in attrs if name in _ATTRIBUTES and value and _VALUE.fullmatch(value)}
        if style := _allowed_style(dict(attrs).get("style") or ""):
            kept["style"] = style
        node = Element(tag if tag in _TAGS else "mrow", kept, [])
        append(self.open[-1], node)
        self.open.append(node)

    def handle_endtag(self, tag: str) -> None:
        if len(self.open) > 1:
            self.open.pop()

    def handle_data(self, data: str) -> None:
        append(self.open[-1], data)


def _allowed_style(style: str) -> str:
    rules = (rule.strip().partition(":") for rule in style.split(";"))
    return ";".join(f"{name}:{value}" for name, _, value in rules if _STYLE.fullmatch(name) and _VALUE.fullmatch(value))
