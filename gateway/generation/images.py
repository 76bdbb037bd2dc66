"""A request's images: how each appears in the prompt, and where its rows come from."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from gateway.errors import ApiError, ContextOverflow, bad_field
from gateway.generation.image_sources import ImageReader, image_error
from gateway.limits import MAX_IMAGES
from gateway.link.encoder_client import EncoderClient
from gateway.request import Conversation, Image, Message, with_content
from ktcore.encoder_messages import ImageLayout
from ktcore.messages import ImageSpan

_UNREADABLE = "Error: this image cannot be read, so it is not shown."


@dataclass(frozen=True)
class RequestImages:
    """Owns the images' bytes for as long as the request is open, so their rows can be asked for again at any time."""

    encoder: EncoderClient
    model_name: str
    client: Sequence[str]
    images: Sequence[Image]
    layouts: dict[str, ImageLayout] = field(default_factory=dict)  # by the image's `param`
    _files: dict[bytes, tuple[int, bytes]] = field(default_factory=dict, repr=False)  # by digest, after their index

    async def describe(self, reader: ImageReader, prompt_field: str, context_length: int | None) -> None:
        """Finds every broken image, but stops decoding once the prompt is far too long for the context."""
        if len(self.images) > MAX_IMAGES:
            problem = f"a request may have {MAX_IMAGES} images, and this one has {len(self.images)}"
            raise bad_field(prompt_field, problem, "too_many_images")
        num_tokens = 0
        for index, content in enumerate(await reader.read()):
            if content is None:
                continue
            if context_length is not None and num_tokens > 2 * context_length:
                raise ContextOverflow(prompt_field, context_length, num_tokens, counted_all=False)
            try:
                layout = await self.encoder.describe(self.model_name, content, self.client)
            except ApiError as error:
                if error.status != 400:
                    raise self._named(error, index) from None
                reader.give_up(index, error.message)
                continue
            self.layouts[self.images[index].param] = layout
            self._files.setdefault(layout.digest, (index, content))
            num_tokens += len(layout.tokens)

    def with_unreadable_noted(self, conversation: Conversation) -> Conversation:
        def noted(message: Message) -> Message:
            if all(image.param in self.layouts for image in message.images):
                return message
            pieces = message.pieces()
            return with_content(
                message,
                (each if isinstance(each, str) or each.param in self.layouts else _UNREADABLE for each in pieces),
            )

        return replace(conversation, messages=list(map(noted, conversation.messages)))

    @property
    def num_tokens(self) -> int:
        return sum(len(layout.tokens) for layout in self.layouts.values())

    async def rows(self, digest: bytes) -> NDArray[np.float32]:
        index, content = self._files[digest]
        try:
            return await self.encoder.encode(self.model_name, content, digest, self.client)
        except ApiError as error:
            raise self._named(error, index) from None

    def _named(self, error: ApiError, index: int) -> ApiError:
        """An outage is no fault of the image."""
        return image_error(self.images, index, error.message, error.status) if error.status in (400, 500) else error


def expand_placeholders(
    tokens: list[int], placeholder: int, images: Sequence[Image], layouts: Mapping[str, ImageLayout], prompt_field: str
) -> tuple[list[int], list[ImageSpan]]:
    """The tokens with each placeholder replaced by its image's layout, and the spans that take rows."""
    if (count := tokens.count(placeholder)) != len(images):
        raise bad_field(prompt_field, f"the model's chat template wrote {count} placeholders for {len(images)} images")
    expanded: list[int] = []
    spans: list[ImageSpan] = []
    done = 0
    for image in images:
        position, layout = tokens.index(placeholder, done), layouts[image.param]
        expanded += tokens[done:position]
        spans += _spans(layout, len(expanded))
        expanded += layout.tokens
        done = position + 1
    return expanded + tokens[done:], spans


def _spans(layout: ImageLayout, start: int) -> Iterator[ImageSpan]:
    return (ImageSpan(start + run.offset, run.length, layout.digest, run.first_row, run.grid) for run in layout.runs)
