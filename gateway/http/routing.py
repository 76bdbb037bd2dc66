"""Send a request to the model that its body names."""

from collections.abc import Callable
from typing import NamedTuple

from gateway.generation.generator import Generator
from gateway.generation.model_table import ModelTable
from gateway.http.body import parse_object
from gateway.json_encoding import Json
from gateway.threads import off_loop
from ktcore.messages import Serving


class Routed(NamedTuple):
    generator: Generator
    serving: Serving
    fields: Callable[[], Json]  # call it once, off the event loop


async def route(body: bytes, models: ModelTable) -> Routed:
    """Waits out the model's restart. The body is parsed once: here if it has a choice to make, or else by `fields`."""
    if len(models.all) == 1:
        return Routed(*await models.first.wait_until_serving(), lambda: parse_object(body))
    parsed = [await off_loop(len(body), lambda: parse_object(body))]
    # Handing the fields over lets go of them, so a long reply does not keep a large document alive.
    return Routed(*await models.find(parsed[0].get("model")).wait_until_serving(), parsed.pop)
