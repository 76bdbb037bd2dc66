"""The models that one gateway fronts, and which of them a request means."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from gateway.errors import ApiError, bad_field
from gateway.generation.generator import Generator
from gateway.generation.model import ServedModel
from gateway.link.scheduler_client import SchedulerClient
from gateway.observability.metrics import Metrics
from gateway.request import Caller
from ktcore.messages import Serving

_OLLAMA_TAG = ":latest"  # Ollama's clients add it to a name, or leave it out, as they please
_MAX_QUOTED_LENGTH = 200


@dataclass
class ModelEntry:
    """One model's place in the table. When its files change, `model` and `scheduler` are replaced together.

    `model` is None while the gateway cannot read the files, and `scheduler` then refuses every request.
    """

    name: str
    model: ServedModel | None
    scheduler: SchedulerClient
    metrics: Metrics

    async def wait_until_serving(self) -> tuple[Generator, Serving]:
        """The generator stays with these files, so tokens of an old vocabulary never reach new weights."""
        model, scheduler = self.model, self.scheduler
        serving = await scheduler.wait_until_serving()
        assert model is not None
        return Generator(model, scheduler, self.metrics), serving


class ModelTable:
    def __init__(self, entries: Sequence[ModelEntry]) -> None:
        self._entries = {entry.name: entry for entry in entries}
        self.first = entries[0]

    def __iter__(self) -> Iterator[ModelEntry]:
        return iter(self._entries.values())

    def __len__(self) -> int:
        return len(self._entries)

    def logged(self, caller: Caller, name: str) -> Caller:
        """The request log names the model only where there is a choice."""
        return replace(caller, model=name) if len(self) > 1 else caller

    def find(self, name: object) -> ModelEntry:
        """`name` is a request's `model`. Any name reaches a lone model, and no name means the first."""
        if len(self) == 1 or name is None or name == "":
            return self.first
        if not isinstance(name, str):
            raise bad_field("model", "Input should be a valid string")
        for spelling in (name, name.removesuffix(_OLLAMA_TAG), name + _OLLAMA_TAG):
            if spelling in self._entries:
                return self._entries[spelling]
        message = f"The model {name[:_MAX_QUOTED_LENGTH]!r} was not found. This server has: {', '.join(self._entries)}"
        raise ApiError(404, message, param="model", code="model_not_found")
