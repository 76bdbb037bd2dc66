"""The request of /infill. It shares most of its options with /v1/completions."""
# ruff: noqa: RUF012  (pydantic copies defaults)

from dataclasses import replace
from typing import Annotated, Any

from pydantic import AliasChoices, BeforeValidator, Field

from gateway import limits
from gateway.dialects.common.schema import Count, Integer, Label, Many, NumLogprobs, Positive, Schema
from gateway.dialects.openai.options import Bias, Options, TokenKey
from gateway.request import GenerationRequest, Infill, LineLimits, SourceFile

_MAX_NAMES = 256  # of samplers, or of the reply's fields
# For each sampler: its names, the last being its letter in the form "kpt", and the options that turn it off.
_SAMPLERS: dict[tuple[str, ...], dict[str, Any]] = {
    ("top_k", "top-k", "k"): {"top_k": 0},
    ("top_p", "top-p", "nucleus", "p"): {"top_p": 1.0},
    ("min_p", "min-p", "m"): {"min_p": 0.0},
    ("temperature", "temp", "t"): {"temperature": 1.0},
    ("penalties", "e"): {"repetition_penalty": 1.0, "presence_penalty": 0.0},
}
# llama.cpp's infill sampler keeps only the few likeliest tokens. Of two, it drops one that is under half as likely.
_INFILL_NAMES, _INFILL_MIN_P = {"infill", "i"}, 0.5


def _as_names(given: object) -> object:
    return list(given[: _MAX_NAMES + 1]) if isinstance(given, str) else given


def _as_biases(given: object) -> object:
    """llama-server also takes a list of pairs, and `false` for a token that is never picked."""
    if isinstance(given, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in given):
        given = {str(token): bias for token, bias in given}
    if not isinstance(given, dict):
        return given
    return {token: -100 if bias is False else bias for token, bias in given.items()}


_Names = Annotated[Many[Label], Field(max_length=_MAX_NAMES)]


class ExtraChunk(Schema):
    text: str
    filename: Label = "tmp"


class InfillRequest(Options):
    input_prefix: str
    input_suffix: str
    input_extra: Annotated[Many[ExtraChunk], Field(max_length=limits.MAX_OTHER_FILES)] = []
    prompt: str = ""  # the cursor's line, up to the cursor
    n: Annotated[Positive, Field(le=limits.MAX_CHOICES_PER_PROMPT, validation_alias=AliasChoices("n_cmpl", "n"))] = 1
    n_predict: Integer = -1
    n_indent: Count = 0
    t_max_predict_ms: float = 0
    n_probs: NumLogprobs = 0
    return_tokens: bool = False
    samplers: Annotated[_Names, BeforeValidator(_as_names, str | list[str])] | None = None
    logit_bias: Annotated[dict[TokenKey, Bias], BeforeValidator(_as_biases)] = Field(
        default={}, max_length=limits.MAX_LOGIT_BIASES
    )
    response_fields: _Names = []

    def to_infill_request(self) -> GenerationRequest:
        files = [SourceFile(chunk.filename, chunk.text) for chunk in self.input_extra]
        prompt = Infill(self.input_prefix + self.prompt, self.input_suffix, files, may_truncate=True)
        num_logprobs = self.n_probs if self.n_probs or self.return_tokens else None  # scores carry the tokens' ids
        request = self.to_request([prompt], "input_prefix", num_logprobs)
        seconds = self.t_max_predict_ms / 1000 if self.t_max_predict_ms > 0 else None
        return replace(
            request,
            max_tokens=self.n_predict if self.n_predict >= 0 else request.max_tokens,
            line_limits=LineLimits(self.n_indent, seconds),
            echo=False,
            **{name: value for name, value in self._sampler_defaults().items() if getattr(request, name) is None},
        )

    def _sampler_defaults(self) -> dict[str, Any]:
        """A sampler that the list leaves out does not get the server's default."""
        if self.samplers is None:
            return {}
        listed = set(self.samplers)
        off = {
            key: value for names, keys in _SAMPLERS.items() if listed.isdisjoint(names) for key, value in keys.items()
        }
        return off | {"min_p": _INFILL_MIN_P} if listed & _INFILL_NAMES else off
