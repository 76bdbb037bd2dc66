"""Everything that the gateway, scheduler and engine say to each other, and its encoding.

On the wire a message is the msgpack array ``[PROTOCOL_VERSION, class name, fields]``.
"""

from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal, get_args

import msgpack
from pydantic import TypeAdapter

from ktcore.description import CacheKind
from ktcore.encoder_messages import EncoderMessage
from ktcore.errors import UserError

PROTOCOL_VERSION = 5

FinishReason = Literal["stop", "length", "error"]


@dataclass(frozen=True, slots=True)
class Thought:
    """The reasoning that may lead a reply. Its marks are matched in the reply's text, whatever tokens spell them."""

    opening: str  # counts only at the start of the reply, after any white space
    closing: str
    is_open: bool  # the prompt ends inside the thought
    budget: int | None = None  # after this many tokens of the reply, an open thought is closed for the model


@dataclass(frozen=True, slots=True)
class Sampling:
    """How to pick tokens. The pick depends on these, the request's tokens and the position alone."""

    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token
    repetition_penalty: float = 1.0
    seed: int = 0  # in [0, 2**64)
    num_logprobs: int | None = None  # how many alternatives to score beside each token; None scores nothing
    min_p: float = 0.0
    presence_penalty: float = 0.0  # this and the next count only the reply's tokens
    frequency_penalty: float = 0.0
    logit_bias: list[tuple[int, float]] = field(default_factory=list)  # no token twice
    grammar: str | None = None  # llguidance's form; it binds what follows the thought, and then allows an end token
    thought: Thought | None = None  # matters only with a grammar or a budget


@dataclass(frozen=True, slots=True)
class TokenScore:
    """A token's log-probability under the unmodified model, and the likeliest tokens, best first."""

    logprob: float
    top_tokens: list[int]
    top_logprobs: list[float]


@dataclass(frozen=True, slots=True)
class TierFill:
    name: Literal["host", "disk"]
    used_bytes: int
    capacity_bytes: int


@dataclass(frozen=True, slots=True)
class PlacementReport:
    """Where the engine has put the model. It is only shown, and decides nothing."""

    backend: str
    threads: int
    expert_workers: int
    mmap: str  # which of the CPU's weights stay in their files
    pool_tokens: int
    weights: dict[str, dict[str, int]]  # bytes, by device and then by role
    tiers: list[TierFill]  # when the engine started


@dataclass(frozen=True, slots=True)
class ImageSpan:
    """A run of placeholder tokens, whose inputs are rows [first_row, first_row + length) of an encoded image."""

    start: int  # the position of its first token
    length: int
    digest: bytes  # of all that the image's rows depend on
    first_row: int
    grid: tuple[int, int]  # its rows and columns, in tokens

    @property
    def end(self) -> int:
        return self.start + self.length


# Gateway to scheduler


@dataclass(frozen=True, slots=True)
class Submit:
    request_id: str
    prompt: list[int]
    sampling: Sampling
    max_tokens: int  # 0 only reads the prompt; the prompt plus this never exceeds the context
    stop_tokens: list[int]
    score_prompt: bool = False  # needs every position's logits, so the prefix cache cannot help
    cache_salt: str = ""  # requests share cached pages only if their salts are equal
    output: list[int] = field(default_factory=list)  # from a lost scheduler: counts to max_tokens, is not sent again
    # Whose share it runs on, widest first: any key, any user, and the HTTP request. With none it is a client by itself.
    client_path: list[str] = field(default_factory=list)
    priority: int = 0  # lower is sooner
    is_paced: bool = True  # somebody waits for its next token, so --stream-gap-ms protects it
    images: list[ImageSpan] = field(default_factory=list)  # within the prompt, in order, and not overlapping


@dataclass(frozen=True, slots=True)
class Cancel:
    """Nobody wants this request any more. It gets no reply; an unknown id is ignored."""

    request_id: str


@dataclass(frozen=True, slots=True)
class ImageRows:
    """Answers a `RowsWanted`. The scheduler passes it on to the engine, with the first chunk that needs it."""

    request_id: str
    start: int
    count: int
    values: bytes = field(repr=False)  # float32 [count, width]


# Scheduler to gateway


@dataclass(frozen=True, slots=True)
class RowsWanted:
    """Asks for the input rows of positions [start, start + count), which lie in one span. Answers come in order.

    A count of 0 takes back all that the request has asked for.
    """

    request_id: str
    start: int
    count: int


@dataclass(frozen=True, slots=True)
class Serving:
    """Requests will succeed from now on. Sent to a gateway when it joins, or when the engine does."""

    context_length: int  # the smaller of the model's and the pool's
    vocab_size: int
    model_id: str = ""  # the engine's `ktcore.files.identity.model_id`
    layout: PlacementReport | None = None


@dataclass(frozen=True, slots=True)
class Loading:
    """What a daemon on the scheduler's machine is doing before it can serve."""

    daemon: str
    activity: str
    share: float | None = None  # of the activity that is done, if that is known

    @property
    def stage(self) -> str:
        """The activity without its figures, which follow a colon."""
        return self.activity.partition(":")[0]


@dataclass(frozen=True, slots=True)
class NotServing:
    """The engine is gone. Open and new requests wait in the scheduler for the next one, until they are cancelled."""

    reason: str


@dataclass(frozen=True, slots=True)
class Start:
    """How a request's first admission went."""

    queue_seconds: float
    num_host_tokens: int = 0  # those of the cached tokens that came from the host cache
    num_disk_tokens: int = 0


# The messages that are made for every token are not frozen, which would triple the time to make one.
@dataclass(slots=True)
class RequestUpdate:
    """What is new for one request. A stop token that ends it is the last of `tokens`."""

    request_id: str
    tokens: list[int]
    num_cached_tokens: int  # prompt tokens found in the prefix cache at first admission
    scores: list[TokenScore] = field(default_factory=list)  # one per token, if asked for
    prompt_scores: list[TokenScore] = field(default_factory=list)  # of prompt[1:], whole, in the first update
    finish_reason: FinishReason | None = None
    error: str | None = None
    start: Start | None = None  # in the first update, unless that is an error


@dataclass(frozen=True, slots=True)
class Progress:
    """Sent after a step that produced something, and whenever the counts change."""

    updates: list[RequestUpdate]
    num_running: int
    num_waiting: int
    kv_usage: float  # the share of the pool's pages that requests hold
    num_preemptions: int = 0  # since the last message


# Scheduler to engine


@dataclass(frozen=True, slots=True)
class Admission:
    """All that the engine needs to start or resume a request, whose page tables start empty."""

    request_id: str
    tokens: list[int]  # the prompt and any output so far
    sampling: Sampling
    num_scored_tokens: int = 0  # score tokens[1:num_scored_tokens] as the positions before them are computed
    num_output_tokens: int = 0  # how many of `tokens` are the reply so far
    snapshot: int | None = None  # the slot to restore its windows and states from, before its first chunk
    images: list[ImageSpan] = field(default_factory=list)  # all of them, since cached ones move later RoPE positions


@dataclass(slots=True)
class ScheduledChunk:
    """Compute positions [start, start + count) of a request.

    When that reaches the end of the request's tokens, the engine samples the next one and appends it
    to its own copy. So the next step may name a position whose token the scheduler has not seen yet.

    Rejected drafts and late grammar masks leave positions unused, and the scheduler hears of that a step late. So a
    request's first chunk starts at `start`, and a later one wherever the engine has got to, which is no further.
    """

    request_id: str
    start: int
    count: int
    new_pages: list[list[int]]  # to append to the request's table for each cache group first; empty if there are none
    num_lookahead_slots: int = 0  # further positions, for drafted tokens


@dataclass(frozen=True, slots=True)
class ScheduledCheckpoint:
    """When a request reaches this position, in this step or a later one, copy its windows and states to this slot."""

    request_id: str
    position: int
    slot: int


@dataclass(frozen=True, slots=True)
class Transfer:
    """Consecutive full pages of one sequence, and the keys of their contents."""

    pages: list[int]
    keys: list[bytes]
    first: int = 0  # how many of the sequence's pages come before these


@dataclass(frozen=True, slots=True)
class SnapshotSave:
    """Gives the engine the key of the snapshot in a slot, so that the snapshot can outlive this scheduler."""

    slot: int
    key: bytes
    to_disk: bool


@dataclass(frozen=True, slots=True)
class SnapshotSearch:
    """Read into a slot the last snapshot on disk within a sequence's cached pages, unless a later one is in RAM."""

    slot: int
    keys: list[bytes | None]  # of its pages from the first; None for one whose snapshot is in RAM


@dataclass(frozen=True, slots=True)
class Fetch:
    """Brings pages from the cache tiers, and then perhaps a snapshot."""

    transfer: Transfer
    search: SnapshotSearch | None = None


@dataclass(frozen=True, slots=True)
class PageMove:
    """Copy a page of the paged groups, which is in no request's table, to a lower one."""

    source: int
    target: int


@dataclass(frozen=True, slots=True)
class Step:
    """Steps run, and are answered, in the order sent. `released` comes before `admitted`, and `chunks` may be empty."""

    step_id: int
    released: list[str]
    admitted: list[Admission]
    chunks: list[ScheduledChunk]
    checkpoints: list[ScheduledCheckpoint] = field(default_factory=list)
    spare_states: list[int] = field(default_factory=list)  # free state slots, for drafts and checkpoints
    # These start before the chunks, and overlap with them. A page is saved before anything later overwrites it.
    saves: list[Transfer] = field(default_factory=list)  # to the cache tiers
    snapshot_saves: list[SnapshotSave] = field(default_factory=list)
    fetches: list[Fetch] = field(default_factory=list)  # each gets a `Fetched`, in order
    moves: list[PageMove] = field(default_factory=list)  # these finish before the chunks
    # No page of the paged groups at or above this number holds anything or is named here. None promises nothing.
    num_used_pages: int | None = None
    # Those that its chunks are the first to need. On the link each is a message of its own, just ahead of the step.
    rows: list[ImageRows] = field(default_factory=list)


# Engine to scheduler


@dataclass(frozen=True, slots=True)
class CacheGroup:
    """What the cache manager needs to know of one of the backend's pools. Equal groups share their page numbers."""

    kind: CacheKind
    num_pages: int  # in a state group a page is one request's state, and is called a slot
    page_size: int  # in tokens, however many of them make an entry
    window: int = 0


@dataclass(frozen=True, slots=True)
class EngineReady:
    """Sent to a scheduler when it joins. The engine then knows no request, and its pages hold nothing."""

    num_pages: int  # this and `page_size` hold for every paged group
    page_size: int
    context_length: int  # the model's own
    vocab_size: int
    chunk_size: int  # most tokens in a step; never less than max_batch_size
    max_batch_size: int  # most requests in a step
    model_id: str = ""
    max_draft: int = 0  # most lookahead slots that a request could use
    has_tiers: bool = False
    has_disk: bool = False  # one of the tiers is the disk, which is the only one that keeps snapshots
    layout: PlacementReport | None = None
    groups: list[CacheGroup] = field(default_factory=list)
    num_snapshots: int = 0  # how many slots there are for snapshots in RAM
    snapshot_keys: list[bytes | None] = field(default_factory=list)  # by slot, of those that an earlier scheduler left
    # Pages below this number cost nothing to use, and those above displace cached experts. With None, none does.
    num_reserved_pages: int | None = None
    # From this many tokens on a step streams the experts through the GPU, which may take seconds whatever its length.
    min_streamed_tokens: int | None = None
    image_row_bytes: int = 0  # of the input of one image token; 0 if the model takes none
    needs_whole_spans: bool = False  # an image's tokens attend to later ones, so no chunk may end inside a span


@dataclass(slots=True)
class ChunkResult:
    """With `error` set, the pages that the chunk wrote hold garbage, and the request's later chunks fail too."""

    request_id: str
    tokens: list[int]
    scores: list[TokenScore] = field(default_factory=list)
    prompt_scores: list[TokenScore] = field(default_factory=list)  # of the scored tokens from start + 1 on
    error: str | None = None
    num_unused: int = 0  # of the chunk's positions, lookahead slots included


@dataclass(frozen=True, slots=True)
class StepResult:
    step_id: int
    results: list[ChunkResult]  # one for each of the step's chunks, in order
    seconds: float = 0.0  # spent running the step, not waiting behind another
    num_drafted: int = 0


@dataclass(frozen=True, slots=True)
class Fetched:
    """How many pages each tier supplied. Together they are the first of those that were asked for."""

    num_host_pages: int
    num_disk_pages: int
    snapshot_key: bytes | None = None  # if the search found one


@dataclass(frozen=True, slots=True)
class Profile:
    """Where the engine's time went since the last one. Sent about once a second while it works, and passed on."""

    attention_seconds: float = 0.0
    expert_seconds: float = 0.0  # computing the routed experts, wherever that happens
    hand_off_seconds: float = 0.0  # what having workers costs beyond their computing
    expert_bytes: int = 0  # of expert weights read
    expert_load: list[tuple[int, list[int]]] = field(default_factory=list)  # a layer, and each expert's tokens
    num_steps: int = 0
    step_seconds: float = 0.0  # all of it, the parts above included
    num_drafted: int = 0
    num_accepted: int = 0
    tiers: list[TierFill] = field(default_factory=list)
    indexer_seconds: float = 0.0  # the part of attention's that picks positions; only the cpu backend tells it apart
    # The cards' expert cache. A lookup is one token's choice of one expert, and a hit is one that a card held.
    expert_cache_hits: int = 0
    expert_cache_lookups: int = 0
    expert_cache_copied_bytes: int = 0  # to the cards, to refill slots


Message = (
    Submit
    | Cancel
    | ImageRows
    | RowsWanted
    | Serving
    | Loading
    | NotServing
    | Progress
    | Step
    | EngineReady
    | StepResult
    | Fetched
    | Profile
    | EncoderMessage
)

_KINDS = {kind.__name__: kind for kind in get_args(Message)}


@cache
def _adapter(name: str) -> TypeAdapter[Any]:
    """Built on first use: each takes milliseconds, and a process meets only some of the kinds."""
    return TypeAdapter(_KINDS[name])


class ProtocolError(UserError):
    """A peer sent something that this release cannot read."""


def encode(message: Message) -> bytes:
    name = type(message).__name__
    frame: bytes = msgpack.packb([PROTOCOL_VERSION, name, _adapter(name).dump_python(message)])
    return frame


def decode(frame: bytes) -> Message:
    try:
        version, name, fields = msgpack.unpackb(frame)
        if version != PROTOCOL_VERSION:
            raise ProtocolError(f"a peer speaks protocol version {version!r}, and this release {PROTOCOL_VERSION}")
        message: Message = _adapter(name).validate_python(fields)
    except (ValueError, TypeError, KeyError) as error:
        raise ProtocolError(f"a peer sent a malformed message: {error}") from error
    return message
