"""Anthropic's plain-text documents and search results, which reach the model as text."""
# ruff: noqa: RUF012  (pydantic copies defaults)

from typing import Annotated, TypeVar

from pydantic import BeforeValidator, Field, ValidationInfo

from gateway.dialects.common.media import InDocument, is_text_document
from gateway.dialects.common.schema import Content, Many, Schema, TextPart, or_text, text_of

Block = TypeVar("Block")


class TextSource(Schema):
    data: str = ""
    content: Annotated[Many[InDocument[TextPart]], or_text(TextPart)] = []


class Document(Schema):
    source: TextSource = Field(default_factory=TextSource)
    title: str = ""
    context: str = ""

    def to_text(self) -> str:
        text = self.source.data or text_of(self.source.content)
        return _framed("document", text, Title=self.title, Context=self.context)


class SearchResult(Schema):
    source: str = ""
    title: str = ""
    content: Content = []

    def to_text(self) -> str:
        return _framed("search_result", text_of(self.content), Title=self.title, Source=self.source)


def _framed(tag: str, text: str, **labels: str) -> str:
    """The tags show the model where quoted text ends and the user's own words begin."""
    head = "".join(f"{label}: {value}\n" for label, value in labels.items() if value)
    return "\n".join(filter(None, (f"<{tag}>", head, text, f"</{tag}>")))


def _as_text(block: object, info: ValidationInfo) -> object:
    if isinstance(block, dict) and is_text_document(block):
        return {"type": "text", "text": Document.model_validate(block, context=info.context).to_text()}
    if isinstance(block, dict) and block.get("type") == "search_result":
        return {"type": "text", "text": SearchResult.model_validate(block, context=info.context).to_text()}
    return block


OrDocument = Annotated[Block, BeforeValidator(_as_text)]
