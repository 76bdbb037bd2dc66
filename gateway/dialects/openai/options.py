"""The request fields that OpenAI's chat and completions share, with vLLM's common additions."""

from collections.abc import Sequence
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from gateway import limits
from gateway.dialects.common.schema import (
    ANY_OBJECT,
    Borrowed,
    Count,
    Integer,
    JsonSchema,
    Label,
    Many,
    OrUnset,
    Penalty,
    Positive,
    Probability,
    RepetitionPenalty,
    Schema,
    Sharing,
    StopStrings,
    Temperature,
    TopK,
)
from gateway.errors import bad_field, unsupported
from gateway.json_encoding import Json
from gateway.request import GenerationRequest, Prompt

NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "use_beam_search": (False,),
    "typical_p": (1,),
    "min_tokens": (0,),
    "allowed_token_ids": (),
    "bad_words": ([],),
    "suffix": ("",),
    "prompt_logprobs": (),
    "truncate_prompt_tokens": (),
    "include_stop_str_in_output": (False,),
    "skip_special_tokens": (True,),
    "web_search_options": (),
    "structured_outputs": ({},),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
    "json_schema": (),
    "grammar": ("",),
    "modalities": (["text"], []),
    "audio": (),
    "documents": ([],),
    "chat_template": (),
}

TokenKey = Annotated[str, Field(pattern=r"^[0-9]{1,10}$")]
Bias = Annotated[float, Field(ge=-100, le=100)]


class StreamOptions(Schema):
    include_usage: bool = False


class NamedSchema(Schema):
    definition: JsonSchema = Field(ANY_OBJECT, alias="schema")


class ResponseFormat(Schema):
    """Chat nests the schema under `json_schema`. Responses, and llama.cpp's clients, put it beside the type."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None
    definition: JsonSchema | None = Field(None, alias="schema")

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None and self.definition is None:
            raise ValueError("the type is json_schema, but no schema is given")
        return self

    def answer_schema(self) -> Json | None:
        if self.type == "text":
            return None
        if self.json_schema is not None:
            return self.json_schema.definition
        return ANY_OBJECT if self.definition is None else self.definition


class Options(Sharing):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    n: Annotated[Positive, Field(le=limits.MAX_CHOICES_PER_PROMPT)] = 1
    best_of: Positive | None = None
    temperature: Temperature | None = None
    top_p: Probability | None = None
    top_k: TopK | None = None
    min_p: Probability | None = None
    repetition_penalty: RepetitionPenalty | None = None
    repeat_penalty: Borrowed[RepetitionPenalty] = None  # llama-server's name
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty = 0.0
    logit_bias: dict[TokenKey, Bias] = Field(default={}, max_length=limits.MAX_LOGIT_BIASES)
    seed: OrUnset[Integer] = None
    stop: StopStrings = Field(default=[])
    stop_token_ids: Many[int] = Field(default=[], max_length=limits.MAX_STOP_TOKENS)
    ignore_eos: bool = False
    echo: bool = False
    max_tokens: OrUnset[Count] = None
    max_completion_tokens: OrUnset[Positive] = None
    response_format: ResponseFormat = Field(default_factory=ResponseFormat)
    cache_salt: Label = ""

    def to_request(self, prompts: Sequence[Prompt], prompt_field: str, num_logprobs: int | None) -> GenerationRequest:
        if self.best_of not in (None, 1, self.n):
            raise unsupported("best_of", "picking among hidden choices", "set it to n or leave it out")
        if (count := self.n * len(prompts)) > limits.MAX_CHOICES:
            raise bad_field("n", f"a request may have {limits.MAX_CHOICES} choices in all, and this one has {count}")
        return GenerationRequest(
            prompts=prompts,
            prompt_field=prompt_field,
            choices_per_prompt=self.n,
            max_tokens=self.max_completion_tokens or self.max_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty or self.repeat_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias={int(token): bias for token, bias in self.logit_bias.items()},
            seed=self.seed,
            stop_strings=self.stop,
            stop_tokens=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
            num_logprobs=num_logprobs,
            echo=self.echo,
            answer_schema=self.response_format.answer_schema(),
            cache_salt=self.cache_salt,
            user=self.user_name(),
            priority=self.priority or 0,
        )
