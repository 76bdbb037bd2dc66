"""What the routes for embeddings and reranking share."""

from abc import ABC, abstractmethod
from typing import Annotated, ClassVar

from pydantic import AfterValidator, AliasChoices, BaseModel, BeforeValidator, Field

from gateway.dialects.common.schema import Integer, Sharing
from gateway.json_encoding import Json
from gateway.limits import MAX_ENCODED_CHARACTERS
from gateway.link.encoder_client import Rows
from ktcore.encoder_messages import Embed, Rerank, TextEncoderKind

_MOST_TOKENS = 2**31


def _as_switch(given: object) -> object:
    """Cohere's and NVIDIA's clients name the end to cut."""
    return {"END": True, "NONE": False}.get(given.upper(), given) if isinstance(given, str) else given


def _not_zero(count: int) -> int:
    if count == 0:
        raise ValueError("must be a number of tokens, or -1 for the model's limit")
    return count


Text = Annotated[str, Field(max_length=MAX_ENCODED_CHARACTERS)]
TokenLimit = Annotated[Integer, Field(ge=-1, le=_MOST_TOKENS), AfterValidator(_not_zero)]


class Truncating(Sharing):
    truncate: Annotated[bool, BeforeValidator(_as_switch)] = Field(
        False, validation_alias=AliasChoices("truncate", "truncation")
    )
    truncate_prompt_tokens: TokenLimit | None = None  # vLLM's

    @property
    def may_truncate(self) -> bool:
        return self.truncate or self.truncate_prompt_tokens is not None

    @property
    def max_tokens(self) -> int | None:
        return None if self.truncate_prompt_tokens == -1 else self.truncate_prompt_tokens


class EncoderExchange(ABC):
    """One request and its reply, in one dialect."""

    schema: ClassVar[type[BaseModel]]
    kind: ClassVar[TextEncoderKind]

    id: str
    task: Embed | Rerank
    user: str

    @abstractmethod
    def __init__(self, fields: Json, model_name: str, width: int | None) -> None:
        """Translate a request body, or raise `ApiError`. `width` is None while the model is first being loaded."""

    @abstractmethod
    def whole(self, rows: Rows) -> Json | list[Json]:
        """The reply. Its long arrays are iterators, for `json_pieces`."""

    @property
    def inputs(self) -> list[str | list[int]]:
        return self.task.inputs if isinstance(self.task, Embed) else [*self.task.documents]


def usage_of(rows: Rows) -> Json:
    return {"prompt_tokens": rows.num_tokens, "total_tokens": rows.num_tokens}
