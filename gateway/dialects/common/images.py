"""Images among the parts of a message, in the ways that clients spell them."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import Field, ValidationInfo

from gateway.dialects.common.schema import IMAGE_KINDS, Borrowed, Schema, TextPart, or_string, text_of
from gateway.http.body import model_reads_images
from gateway.request import Image, Message


class ImageUrl(Schema):
    url: str = ""


class ImageSource(Schema):
    """The media type is not read, as the file's own first bytes say it better."""

    data: str = ""
    url: str = ""


class MayBeImage(Schema):
    type: str = Field(examples=["text", *IMAGE_KINDS])
    image_url: Borrowed[Annotated[ImageUrl, or_string(ImageUrl, "url")]] = None  # OpenAI's
    source: Borrowed[ImageSource] = None  # Anthropic's
    data: Borrowed[str] = None  # MCP's
    image: Borrowed[str] = None  # this and the next are transformers'
    url: Borrowed[str] = None

    @property
    def is_image(self) -> bool:
        return self.type in IMAGE_KINDS

    def image_source(self) -> str:
        image_url, source = self.image_url or ImageUrl(), self.source or ImageSource()
        return image_url.url or source.data or source.url or self.data or self.image or self.url or ""


class ContentPart(TextPart, MayBeImage):
    """Text, or an image for a model that reads them."""

    def require_readable(self, info: ValidationInfo) -> None:
        if not (self.is_image and model_reads_images(info)):
            super().require_readable(info)

    def to_piece(self, param: str) -> str | Image:
        return Image(self.image_source(), param) if self.is_image else text_of([self])


def pieces_of(parts: Sequence[ContentPart], param: str) -> list[str | Image]:
    return [part.to_piece(f"{param}[{index}]") for index, part in enumerate(parts)]


def as_reasoning(pieces: Sequence[str | Image]) -> Message:
    """Templates take reasoning only as text, and drop that of earlier turns. So its images go before the answer."""
    thought = "\n".join(piece for piece in pieces if isinstance(piece, str))
    return Message("assistant", reasoning=thought, images=[piece for piece in pieces if isinstance(piece, Image)])
