"""Send a request to the model that its body names."""

from collections.abc import Callable
from typing import NamedTuple

from gateway.generation.generator import Generator
from gateway.generation.model_table import ModelTable
from gateway.http.body import parse_object, too_large
from gateway.json_encoding import Json
from gateway.limits import MAX_BODY_BYTES, MAX_BODY_BYTES_WITH_IMAGES
from gateway.request import GenerationRequest, images_of
from gateway.threads import off_loop
from ktcore.messages import Serving


class Routed(NamedTuple):
    generator: Generator
    serving: Serving
    fields: Callable[[], Json]  # call it once, off the event loop
    body_size: int

    def size_without_images(self, request: GenerationRequest, num_recalled_bytes: int = 0) -> int:
        """What is left to tokenize. Only images may take a body beyond the usual limit."""
        size = self.body_size + num_recalled_bytes - sum(len(image.source) for image in images_of(request.prompts))
        if min(size, self.body_size) > MAX_BODY_BYTES:
            raise too_large(aside=", apart from its images")
        return size


def body_limit(models: ModelTable) -> int:
    """For a route that takes a conversation, whose model is not known until its body has been read."""
    return MAX_BODY_BYTES_WITH_IMAGES if any(entry.reads_images for entry in models) else MAX_BODY_BYTES


async def route(body: bytes, models: ModelTable) -> Routed:
    """Waits out the model's restart. The body is parsed once: here if it has a choice to make, or else by `fields`."""
    if len(models.all) == 1:
        return Routed(*await models.first.wait_until_serving(), lambda: parse_object(body), len(body))
    parsed = [await off_loop(len(body), lambda: parse_object(body))]
    entry = models.find(parsed[0].get("model"))
    if len(body) > MAX_BODY_BYTES and not entry.reads_images:
        raise too_large()
    # Handing the fields over lets go of them, so a long reply does not keep a large document alive.
    return Routed(*await entry.wait_until_serving(), parsed.pop, len(body))
