"""Colours code by Pygments' lexers."""

import functools

from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.token import Token
from pygments.util import ClassNotFound

from gateway.web.markdown.tree import Element, append, element

MAX_CHARACTERS = 100_000  # longer code is left plain

_ALIASES = {"yml": "yaml", "jsonc": "json", "svg": "xml", "h": "c"}
_CLASSES = {  # of markdown.css; a token takes the first that it belongs to
    Token.Comment.Preproc: "keyword",
    Token.Comment.PreprocFile: "string",
    Token.Comment: "comment",
    Token.String: "string",
    Token.Number: "number",
    Token.Keyword: "keyword",
    Token.Operator.Word: "keyword",
    Token.Name.Function: "call",
    Token.Name.Class: "call",
    Token.Name.Builtin: "call",
    Token.Name.Decorator: "call",
    Token.Name.Tag: "call",
    Token.Generic.Inserted: "string",
    Token.Generic.Deleted: "error",
}


def highlight(code: str, language: str) -> Element:
    """A `code` element whose text is exactly `code`, since that is what the copy button takes."""
    lexer = _lexer(language.lower()) if len(code) <= MAX_CHARACTERS else None
    tokens = list(lexer.get_tokens_unprocessed(code + "\n")) if lexer else []  # many rules need the last line's end
    if "".join(text for _, _, text in tokens) != code + "\n":
        return element("code", code)
    node, num_left = element("code"), len(code)
    for _, token, text in tokens:
        text, kind = text[:num_left], _class_of(token)
        num_left -= len(text)
        append(node, element("span", text, kind=kind) if kind and text else text)
    return node


@functools.lru_cache(maxsize=64)
def _lexer(language: str) -> Lexer | None:
    try:
        return get_lexer_by_name(_ALIASES.get(language, language), startinline=True)  # PHP without its `<?php`
    except ClassNotFound:
        return None


@functools.cache
def _class_of(token: tuple[str, ...]) -> str:
    return next((kind for family, kind in _CLASSES.items() if token[: len(family)] == family), "")
