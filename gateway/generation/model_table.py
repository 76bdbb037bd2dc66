"""The models that one gateway fronts, and which of them a request means."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from gateway.errors import ApiError, bad_field
from gateway.generation.generator import Generator
from gateway.generation.model import ServedModel
from gateway.link.encoder_client import EncoderClient
from gateway.link.scheduler_client import SchedulerClient
from gateway.observability.metrics import Metrics
from gateway.request import Caller
from ktcore.encoder_messages import TextEncoderKind
from ktcore.messages import Serving

_OLLAMA_TAG = ":latest"  # Ollama's clients add it to a name, or leave it out, as they please
_MAX_QUOTED_LENGTH = 200
_USES = {"embedder": "an embedding model, for /v1/embeddings", "reranker": "a reranking model, for /v1/rerank"}


@dataclass
class ModelEntry:
    """One model's place in the table. When its files change, `model` and `scheduler` are replaced together.

    `model` is None while the gateway cannot read the files, and `scheduler` then refuses every request.
    """

    name: str
    model: ServedModel | None
    scheduler: SchedulerClient
    metrics: Metrics
    encoder: EncoderClient | None = None  # the server's, if it holds a vision tower for this model

    @property
    def reads_images(self) -> bool:
        return self.encoder is not None and self.encoder.why_text_only(self.name) is None

    @property
    def context_length(self) -> int | None:
        """None while it is not serving."""
        return self.scheduler.serving.context_length if self.scheduler.serving else None

    def require_serving(self) -> None:
        """For /health. Requests for text alone do not need the encoder, and do not ask this."""
        self.scheduler.require_serving()
        if self.encoder and self.reads_images:
            self.encoder.require_serving(self.name)

    async def wait_until_serving(self) -> tuple[Generator, Serving]:
        """The generator stays with these files, so tokens of an old vocabulary never reach new weights."""
        model, scheduler, encoder = self.model, self.scheduler, self.encoder
        serving = await scheduler.wait_until_serving()
        assert model is not None
        return Generator(model, scheduler, self.metrics, encoder if self.reads_images else None), serving


@dataclass(frozen=True)
class EncoderEntry:
    """An embedder or a reranker. It runs in kt-encoder, and has no scheduler or engine."""

    name: str
    kind: TextEncoderKind
    encoder: EncoderClient
    id: str = ""  # of the weights
    weight_bytes: int = 0
    architecture: str = ""

    @property
    def context_length(self) -> int | None:
        """None until the encoder has loaded it."""
        info = self.encoder.info(self.name)
        return info.context_length if info else None

    def require_serving(self) -> None:
        self.encoder.require_serving(self.name)


class ModelTable:
    """Iterating and `len` see only the models that generate. There may be none of those."""

    def __init__(
        self, entries: Sequence[ModelEntry], encoders: Sequence[EncoderEntry] = (), encoder: EncoderClient | None = None
    ) -> None:
        self._entries = list(entries)
        self.encoders = list(encoders)
        self.all: list[ModelEntry | EncoderEntry] = [*entries, *encoders]
        self.encoder = encoder  # None if no model needs kt-encoder
        self._by_name = {entry.name: entry for entry in self.all}

    def __iter__(self) -> Iterator[ModelEntry]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def first(self) -> ModelEntry:
        return self.find(None)

    def logged(self, caller: Caller, name: str) -> Caller:
        """The request log names the model only where there is a choice."""
        return replace(caller, model=name) if len(self.all) > 1 else caller

    def find(self, name: object) -> ModelEntry:
        """`name` is a request's `model`. Any name but an encoder's reaches a lone model, and none means the first."""
        entry = self.find_any(name)
        if isinstance(entry, EncoderEntry):
            raise _wrong_kind(f"{entry.name} is {_USES[entry.kind]}, and generates no text")
        return entry

    def find_encoder(self, name: object, kind: TextEncoderKind) -> EncoderEntry:
        """As `find`, among the embedders or the rerankers."""
        candidates = [entry for entry in self.encoders if entry.kind == kind]
        if not candidates:
            raise _wrong_kind(
                f"this server has no {kind}; name one after the chat model: ktserve run MODEL {kind.upper()}"
            )
        entry = self._choose(name, candidates)
        if not isinstance(entry, EncoderEntry) or entry.kind != kind:
            raise _wrong_kind(f"{entry.name} is not {_USES[kind]}; use {' or '.join(each.name for each in candidates)}")
        return entry

    def find_any(self, name: object) -> ModelEntry | EncoderEntry:
        return self._choose(name, self._entries or self.encoders)

    def _choose(self, name: object, candidates: Sequence[ModelEntry | EncoderEntry]) -> ModelEntry | EncoderEntry:
        if isinstance(name, str):
            for spelling in (name, name.removesuffix(_OLLAMA_TAG), name + _OLLAMA_TAG):
                if spelling in self._by_name:
                    return self._by_name[spelling]
        if len(candidates) == 1 or name is None or name == "":
            return candidates[0]
        if not isinstance(name, str):
            raise bad_field("model", "Input should be a valid string")
        message = f"The model {name[:_MAX_QUOTED_LENGTH]!r} was not found. This server has: {', '.join(self._by_name)}"
        raise ApiError(404, message, param="model", code="model_not_found")


def _wrong_kind(problem: str) -> ApiError:
    return bad_field("model", problem, code="model_not_supported")
