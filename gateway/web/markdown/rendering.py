"""Markdown to trees, by markdown-it-py. HTML is text, every line break is kept, and an image becomes a link."""

import re
from collections.abc import Sequence
from typing import TypedDict

from markdown_it import MarkdownIt
from markdown_it.token import Token

from gateway.web.markdown.block_rules import MAX_LEVEL, add_block_rules
from gateway.web.markdown.formulas import to_mathml
from gateway.web.markdown.highlight import highlight
from gateway.web.markdown.inline_rules import DISPLAY_FORMS, add_inline_rules
from gateway.web.markdown.tree import Element, Node, append, element

_MAX_DEPTH = MAX_LEVEL + 12  # the parser does not bound the nesting of emphasis
_SAFE_ADDRESS = re.compile(r"https?://[^/]|mailto:.", re.IGNORECASE)
_BREAK_TAG = re.compile(r"<br ?/?>")
_TAGS = {"s": "del", "h1": "h2", "h2": "h3", "h3": "h4", "h4": "h5", "h5": "h6"}  # the page has the first heading
_WITH_DIRECTION = {"p", "ul", "ol", "blockquote", "h2", "h3", "h4", "h5", "h6"}


class Rendering(TypedDict):
    blocks: list[Node]
    # These first blocks, which were made from these first lines, stay as they are whatever text follows.
    settled_blocks: int
    settled_lines: int


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return bool(_SAFE_ADDRESS.match(url))


def _make_parser() -> MarkdownIt:
    parser = _Parser("commonmark", {"html": False, "tasklists": True, "maxNesting": MAX_LEVEL + 3})
    # Models indent freely and put rules right under text. A link's definition would change blocks that have settled.
    parser.enable(["table", "strikethrough"]).disable(["code", "lheading", "reference"])
    return parser.use(add_block_rules).use(add_inline_rules)


_parser = _make_parser()


def render(source: str) -> Rendering:
    tokens, root = _parser.parse(source), element("")
    _add(tokens, [root])
    # A block's first two lines decide what it is, and so whether the one before it has ended.
    num_whole_lines = len(re.findall(r"\r\n?|\n", source))
    starts = [token.map[0] for token in tokens if token.level == 0 and token.map]
    decided = [start for start in starts if start + 2 <= num_whole_lines] or [0]
    return {"blocks": root.children, "settled_blocks": len(decided) - 1, "settled_lines": decided[-1]}


def _add(tokens: Sequence[Token], parents: list[Element]) -> None:
    """`parents` are the open elements. One that is left out is stood in for by its own parent."""
    for token in tokens:
        if token.nesting < 0:
            parents.pop()
        elif token.nesting > 0:
            parents.append(_open(token, parents))
        elif token.type == "inline":
            _add(token.children or [], parents)
        elif token.type == "image":  # loading it could carry a conversation away
            parents.append(_open(token, parents))
            append(parents[-1], "Image: " if token.children else f"Image: {token.attrs['src']}")
            _add(token.children or [], parents)
            parents.pop()
        else:
            for node in _leaves(token, parents):
                append(parents[-1], node)


def _open(token: Token, parents: list[Element]) -> Element:
    address = token.attrs.get("href") or token.attrs.get("src")
    is_link = token.tag in ("a", "img")
    if len(parents) > _MAX_DEPTH or (is_link and (not address or any(parent.tag == "a" for parent in parents))):
        return parents[-1]
    node = Element("a", {"href": str(address)}, []) if is_link else element(_TAGS.get(token.tag, token.tag))
    if node.tag in _WITH_DIRECTION:
        node.attributes["dir"] = "auto"
    if "start" in token.attrs:
        node.attributes["start"] = str(token.attrs["start"])
    if "style" in token.attrs:
        node.attributes["class"] = str(token.attrs["style"]).removeprefix("text-align:")
    if "checked" in token.meta:
        node.attributes["class"] = "task"
        state = {"checked": "", "aria-label": "Done"} if token.meta["checked"] else {"aria-label": "To do"}
        append(node, Element("input", {"type": "checkbox", "disabled": "", **state}, []))
    append(parents[-1], element("div", node, kind="table") if node.tag == "table" else node)
    return node


def _leaves(token: Token, parents: list[Element]) -> list[Node]:
    match token.type:
        case "softbreak" | "hardbreak":
            return [element("br")]
        case "hr":
            return [element("hr")]
        case "code_inline":
            return [element("code", token.content)]
        case "fence":
            bar = element("div", element("span", token.info, kind="muted"), element("copy-button"))
            code = element("pre", highlight(token.content, token.info), kind="open" if token.meta["is_open"] else "")
            return [element("div", bar, code, kind="code")]
        case "formula":
            return [_formula(token)]
    if not any(parent.tag in ("th", "td") for parent in parents):
        return [token.content]
    # A cell is one line, so models break it with <br>. Elsewhere they are writing about the tag.
    return [node for line in _BREAK_TAG.split(token.content) for node in (element("br"), line)][1:]


def _formula(token: Token) -> Element:
    is_display = token.info in DISPLAY_FORMS
    if (math := to_mathml(token.content, is_display=is_display)) is None:
        return element("span", token.markup, kind="tex")
    return Element("span", {"class": "formula display" if is_display else "formula", "title": token.markup}, [math])
