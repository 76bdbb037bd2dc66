"""/v1/completions."""

from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import WithJsonSchema

from gateway.dialects.common.schema import NumLogprobs, refuse_unless_neutral
from gateway.dialects.openai.options import NEUTRAL_VALUES, Options
from gateway.dialects.openai.reply import OpenAIExchange, token_label
from gateway.errors import bad_field, unsupported
from gateway.events import Choice, ChoiceEvent, ScoredToken, Text
from gateway.http.body import holds_only, validate
from gateway.json_encoding import Json
from gateway.limits import MAX_PROMPTS
from gateway.request import Infill, Prompt

_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = NEUTRAL_VALUES | {"tools": ([],), "functions": ([],)}
del _NEUTRAL_VALUES["suffix"]
_ONE_PROMPT = [{"type": "string"}, {"type": "array", "items": {"type": "integer", "minimum": 0}}]
_PROMPTS = {"anyOf": [*_ONE_PROMPT, {"type": "array", "items": {"anyOf": _ONE_PROMPT}, "maxItems": MAX_PROMPTS}]}


class CompletionRequest(Options):
    prompt: Annotated[Any, WithJsonSchema(_PROMPTS)]  # a union would report the errors of all its forms
    suffix: str = ""  # the text after the reply, for fill in the middle
    logprobs: NumLogprobs | None = None


class CompletionExchange(OpenAIExchange):
    schema = CompletionRequest
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, fields: Json, model_name: str, reads_images: bool = False) -> None:
        if fields.get("logprobs") is False:  # clients that share their options with chat send this
            fields = fields | {"logprobs": None}
        options = validate(CompletionRequest, fields)
        refuse_unless_neutral(fields, _NEUTRAL_VALUES)
        if options.suffix and options.echo and options.logprobs is not None:
            raise unsupported("echo", "scoring a prompt that has a suffix", "leave out echo or logprobs")
        prompts: list[Prompt] = [
            Infill(each, options.suffix) if options.suffix else each for each in _prompts(options.prompt)
        ]
        self.request = options.to_request(prompts, "prompt", options.logprobs)
        self._begin(options, model_name)

    def _whole_choice(self, choice: Choice) -> Json:
        return {"text": choice.text, "logprobs": self._logprobs(choice.scores)}

    def _streamed_choice(self, event: ChoiceEvent) -> Json:
        if isinstance(event, Text):
            return {"text": event.text, "logprobs": self._logprobs(event.scores)}
        return {"text": "", "logprobs": None}

    def _logprobs(self, scores: Iterable[ScoredToken]) -> Json | None:
        if self.request.num_logprobs is None:
            return None
        return {
            "tokens": map(token_label, scores),
            "token_logprobs": (score.logprob for score in scores),
            "top_logprobs": map(_top_logprobs, scores),
            "text_offset": (score.offset for score in scores),
        }


def _top_logprobs(score: ScoredToken) -> dict[str, float] | None:
    """The alternatives and, as OpenAI has it, the token itself. Of two with one label, the likelier stays."""
    if score.logprob is None:
        return None
    top: dict[str, float] = {}
    for other in score.alternatives:
        top.setdefault(token_label(other), other.logprob)
    top.setdefault(token_label(score), score.logprob)
    return top


def _prompts(given: Any) -> list[str | list[int]]:
    if _is_prompt(given):
        return [given]
    if not isinstance(given, list) or not all(_is_prompt(item) for item in given):
        raise bad_field("prompt", "must be a string, a list of token ids, or a list of either")
    if len(given) > MAX_PROMPTS:
        raise bad_field("prompt", f"a request may hold {MAX_PROMPTS} prompts, and this one has {len(given)}")
    return given


def _is_prompt(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and holds_only(value, {int}))
