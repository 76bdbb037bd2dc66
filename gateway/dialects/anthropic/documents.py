"""Anthropic's plain-text documents and search results, which reach the model as text and images."""
# ruff: noqa: RUF012  (pydantic copies defaults)

from collections.abc import Sequence
from typing import Annotated, TypeVar

from pydantic import BeforeValidator, Field, InstanceOf, ValidationInfo
from pydantic.json_schema import SkipJsonSchema

from gateway.dialects.common.images import ContentPart, MayBeImage, pieces_of
from gateway.dialects.common.media import InResult, is_text_document
from gateway.dialects.common.schema import Borrowed, Content, Many, Schema, or_text, text_of
from gateway.request import Image

Block = TypeVar("Block")


class TextSource(Schema):
    data: str = ""
    content: Annotated[Many[InResult[ContentPart]], or_text(ContentPart)] = []


class Document(Schema):
    source: TextSource = Field(default_factory=TextSource)
    title: str = ""
    context: str = ""

    def to_pieces(self, param: str) -> list[str | Image]:
        body = [self.source.data] if self.source.data else pieces_of(self.source.content, f"{param}.source.content")
        return _framed("document", body, Title=self.title, Context=self.context)


class SearchResult(Schema):
    source: str = ""
    title: str = ""
    content: Content = []

    def to_pieces(self, param: str) -> list[str | Image]:
        return _framed("search_result", [text_of(self.content)], Title=self.title, Source=self.source)


class ReadableBlock(MayBeImage):
    """A block that may be text, an image, or a quotation that holds both."""

    text: str = ""
    quoted: SkipJsonSchema[Borrowed[InstanceOf[Document] | InstanceOf[SearchResult]]] = None  # set by `OrDocument`

    def pieces(self, param: str) -> list[str | Image]:
        if self.quoted:
            return self.quoted.to_pieces(param)
        return [Image(self.image_source(), param) if self.is_image else self.text]


def _framed(tag: str, body: Sequence[str | Image], **labels: str) -> list[str | Image]:
    """The tags show the model where quoted text ends and the user's own words begin."""
    head = "".join(f"{label}: {value}\n" for label, value in labels.items() if value)
    return [f"<{tag}>", *filter(None, [head]), *([] if body == [""] else body), f"</{tag}>"]


def _as_text(block: object, info: ValidationInfo) -> object:
    if isinstance(block, dict) and is_text_document(block):
        return {"type": "text", "quoted": Document.model_validate(block, context=info.context)}
    if isinstance(block, dict) and block.get("type") == "search_result":
        return {"type": "text", "quoted": SearchResult.model_validate(block, context=info.context)}
    return block


OrDocument = Annotated[Block, BeforeValidator(_as_text)]
