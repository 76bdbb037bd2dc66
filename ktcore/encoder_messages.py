"""What the gateway and kt-encoder say to each other. `ktcore.messages` encodes these as it does the others.

Each call ends with `Described`, with its last `RowSlice`, or with `CallFailed`, unless it is cancelled.
"""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field

TextEncoderKind = Literal["embedder", "reranker"]
EncoderKind = Literal["tower", TextEncoderKind]


@dataclass(frozen=True, slots=True)
class ImageRun:
    """Tokens [offset, offset + length) of a layout, which take rows [first_row, first_row + length) of its image."""

    offset: int
    length: int
    first_row: int
    grid: tuple[int, int]  # its rows and columns, in tokens


@dataclass(frozen=True, slots=True)
class ImageLayout:
    """How an image appears in a prompt."""

    digest: bytes  # of the image's bytes, the tower and the processor's settings
    tokens: list[int]  # these replace the template's placeholder
    runs: list[ImageRun]

    @property
    def num_rows(self) -> int:
        return sum(run.length for run in self.runs)


# Gateway to encoder


@dataclass(frozen=True, slots=True)
class Describe:
    """Asks for an image's layout, and finds out whether the image is broken."""

    image: bytes = field(repr=False)
    kind: Literal["describe"] = "describe"


@dataclass(frozen=True, slots=True)
class Encode:
    """Asks for an image's rows."""

    image: bytes = field(repr=False)
    digest: bytes  # from its layout, so that a tower which has been replaced since is noticed
    kind: Literal["encode"] = "encode"


@dataclass(frozen=True, slots=True)
class Embed:
    """Asks for a row for each input."""

    inputs: list[str | list[int]]
    truncate: bool = False
    prompt_name: str | None = None
    input_type: Literal["query", "document"] | None = None
    max_tokens: int | None = None  # of each input, if that is fewer than the model's limit
    param: str = "input"  # the request's field, for a refusal
    is_list: bool = True  # whether that field is one
    kind: Literal["embed"] = "embed"


@dataclass(frozen=True, slots=True)
class Rerank:
    """Asks for a row of one score for each document."""

    query: str
    documents: list[str]
    truncate: bool = False
    max_tokens: int | None = None  # of each pair, if that is fewer than the model's limit
    max_document_tokens: int | None = None
    param: str = "documents"  # the request's field, for a refusal
    kind: Literal["rerank"] = "rerank"


Task = Describe | Encode | Embed | Rerank


@dataclass(frozen=True, slots=True)
class Call:
    call_id: int
    model: str
    task: Annotated[Task, Field(discriminator="kind")]
    client: list[str] = field(default_factory=list)  # whose turn it runs in; with none it is a client by itself


@dataclass(frozen=True, slots=True)
class NextSlice:
    """Rows come one slice at a time, so that reading them never holds up the gateway's event loop."""

    call_id: int


@dataclass(frozen=True, slots=True)
class CancelCall:
    """It gets no reply, and an unknown id is ignored."""

    call_id: int


# Encoder to gateway


@dataclass(frozen=True, slots=True)
class EncoderInfo:
    kind: EncoderKind
    device: str
    width: int  # of a row
    context_length: int | None = None  # an embedder's or reranker's
    identity: bytes = b""  # a tower's


@dataclass(frozen=True, slots=True)
class EncoderReady:
    """Sent to a gateway when it joins. Every model has been loaded and has run once."""

    models: dict[str, EncoderInfo]
    text_only: dict[str, str] = field(default_factory=dict)  # why these models' towers could not be loaded


@dataclass(frozen=True, slots=True)
class StillWorking:
    """Sent at each heartbeat to a gateway with open calls. A failed send is the only sign that it has gone."""


@dataclass(frozen=True, slots=True)
class Described:
    call_id: int
    layout: ImageLayout


@dataclass(frozen=True, slots=True)
class RowSlice:
    call_id: int
    shape: tuple[int, int]  # of all the call's rows
    first_row: int
    data: bytes = field(repr=False)  # float32
    num_tokens: int = 0  # that the call's texts have
    was_cached: bool = False


@dataclass(frozen=True, slots=True)
class CallFailed:
    call_id: int
    message: str
    is_bad_input: bool
    param: str | None = None
    code: str | None = None


EncoderMessage = Call | NextSlice | CancelCall | EncoderReady | StillWorking | Described | RowSlice | CallFailed
