"""The one request that every dialect is translated to."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON, as the model wrote it or the client sent it, and so possibly broken


@dataclass(frozen=True)
class Image:
    source: str = field(repr=False)  # base64, a data URL or a URL, as the client sent it
    param: str  # where the request has it, for error messages
    position: int = 0  # it stands before this character of its message's content


@dataclass(frozen=True)
class Message:
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    name: str | None = None
    reasoning: str = ""  # an assistant's
    tool_calls: Sequence[ToolCall] = ()  # an assistant's
    tool_call_id: str | None = None  # the call that a tool message answers
    images: Sequence[Image] = ()  # in order

    def pieces(self) -> Iterator[str | Image]:
        """The images, and the text around them."""
        done = 0
        for image in self.images:
            yield from filter(None, (self.content[done : image.position], image))
            done = image.position
        yield from filter(None, [self.content[done:]])


def with_content(message: Message, pieces: Iterable[str | Image]) -> Message:
    """A line break parts two texts. What parts an image from its neighbours is for the chat template to say."""
    texts: list[str] = []
    images: list[Image] = []
    length, gap = 0, ""
    for piece in pieces:
        if isinstance(piece, Image):
            images.append(replace(piece, position=length))
            gap = ""
        else:
            texts += gap, piece
            length += len(gap) + len(piece)
            gap = "\n"
    return replace(message, content="".join(texts), images=tuple(images))


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: Mapping[str, Any] | None = None  # a JSON schema
    is_deferred: bool = False  # it may be called, but it is left out of the prompt's list of tools


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    required_tool: str | None = None  # with "required": the one tool to call
    allowed_tools: frozenset[str] | None = None  # only these may be called, yet all stay in the prompt
    parallel_tool_calls: bool = True
    continues_last: bool = False  # the reply goes on with the last message, which is the assistant's
    invites_reply: bool = True  # the prompt ends by opening the assistant's turn; only /tokenize turns this off
    thinking: bool | None = None  # for templates that can turn reasoning on or off
    reasoning_effort: str | None = None
    template_options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class SourceFile:
    name: str
    text: str


@dataclass(frozen=True)
class Infill:
    """Fill in the middle (FIM): the reply is what belongs between the prefix and the suffix."""

    prefix: str | list[int]
    suffix: str
    # These two are for editors, which send text, and as much of it as they have.
    other_files: Sequence[SourceFile] = ()  # the oldest first
    may_truncate: bool = False  # what does not fit the context is left out, and not refused


Prompt = Conversation | Infill | str | list[int]


@dataclass(frozen=True)
class LineLimits:
    """These end a completion at the edge of a line."""

    indent: int = 0  # at a line that starts with fewer spaces and tabs
    seconds: float | None = None  # at the first line break that comes this long after the first token


@dataclass(frozen=True)
class GenerationRequest:
    """An option that is None takes the server's default."""

    prompts: Sequence[Prompt]
    prompt_field: str  # what the dialect calls them, for error messages
    choices_per_prompt: int = 1  # the first prompt's choices come first
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    stop_strings: Sequence[str] = ()
    stop_tokens: Sequence[int] = ()
    ignore_eos: bool = False
    line_limits: LineLimits | None = None
    num_logprobs: int | None = None  # alternatives to score beside each token; None scores nothing
    echo: bool = False  # the choice starts with its prompt
    answer_schema: Mapping[str, Any] | None = None  # a JSON schema; {"type": "object"} for any object
    reasoning_budget: int | None = None
    cache_salt: str = ""
    user: str = ""  # the person behind the request, in the client's own words
    priority: int = 0  # lower is sooner


def images_of(prompts: Sequence[Prompt]) -> list[Image]:
    conversations = (prompt for prompt in prompts if isinstance(prompt, Conversation))
    return [image for each in conversations for message in each.messages for image in message.images]


def num_answered_images(prompts: Sequence[Prompt]) -> int:
    """How many of `images_of(prompts)`, from the first, the model has replied to in an earlier turn."""
    if not isinstance(conversation := prompts[0], Conversation):
        return 0
    messages = conversation.messages[: len(conversation.messages) - conversation.continues_last]
    num_answered = max((index + 1 for index, each in enumerate(messages) if each.role == "assistant"), default=0)
    return sum(len(message.images) for message in messages[:num_answered])


@dataclass(frozen=True)
class ApiKey:
    """What is known of an accepted key. It holds nothing from which the key could be found."""

    name: str  # "" for a key that has none
    id: str  # differs from key to key, and lasts as long as the gateway's process
    most_urgent_priority: int = 0  # the lowest `priority` that its requests may have


@dataclass(frozen=True)
class Caller:
    """Who asked."""

    reply_id: str  # the id that the client sees
    address: str
    route: str
    user_agent: str
    arrived: float  # by `time.monotonic`
    key: ApiKey | None = None  # None on a server with no keys
    model: str = ""  # on a server with several, once the request has been routed
    # Counts bytes that were fetched or recalled for the request as if its body had them. It may raise a 429.
    hold_bytes: Callable[[int], None] = field(default=lambda count: None, repr=False, compare=False)

    @property
    def key_name(self) -> str:
        """The owner of what the request stores and caches. Unnamed keys and a server with no keys share one."""
        return self.key.name if self.key else ""
