"""The reply of /infill. A stream is server-sent events, and a choice's last one has `stop` set."""

import functools
import time
import uuid
from collections.abc import Iterable, Sequence
from typing import Any

from gateway.dialects.common.schema import refuse_unless_neutral
from gateway.dialects.llama_server.request import InfillRequest
from gateway.dialects.openai.options import NEUTRAL_VALUES
from gateway.errors import ApiError, ContextOverflow
from gateway.events import Candidate, Choice, Event, Finish, Reply, ScoredToken, Text
from gateway.generation.job import Job
from gateway.http.body import validate
from gateway.http.exchange import Exchange
from gateway.json_encoding import Json, to_json

_NEUTRAL_VALUES = NEUTRAL_VALUES | {
    "lora": ([],),
    "mirostat": (0,),
    "dynatemp_range": (0,),
    "dry_multiplier": (0,),
    "xtc_probability": (0,),
    "top_n_sigma": (-1, 0),
    "post_sampling_probs": (False,),
}
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 503: "unavailable_error"}
_SHOWN_SETTINGS = ("seed", "temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty")


class InfillExchange(Exchange):
    schema = InfillRequest

    def __init__(self, fields: Json, model_name: str, reads_images: bool = False) -> None:
        self._options = validate(InfillRequest, fields)
        refuse_unless_neutral(fields, _NEUTRAL_VALUES)
        self.request = self._options.to_infill_request()
        self.streamed = self._options.stream
        self.id = f"infill-{uuid.uuid4().hex}"
        self._model_name = model_name
        self._arrived = time.monotonic()
        self._choices = [Choice() for _ in range(self.request.choices_per_prompt)]

    def prepared(self, jobs: Sequence[Job]) -> None:
        self._jobs = jobs

    def whole(self, reply: Reply) -> Json | list[Json]:
        results = [self._final(index, choice, choice.text, choice.scores) for index, choice in enumerate(reply.choices)]
        return results if len(results) > 1 else results[0]

    def frames(self, event: Event) -> str:
        if isinstance(event, Text):
            self._choices[event.choice].add(Text(event.choice, event.text, ()))
            return _data(self._piece(event.choice, event.text, event.scores))
        if isinstance(event, Finish):
            self._choices[event.choice].add(event)
            return _data(self._final(event.choice, self._choices[event.choice], "", ()))
        return ""

    def keep_alive(self) -> str:
        return ": keep-alive\n\n"

    def failure(self, error: ApiError) -> str:
        return _data(error_body(error))

    def _piece(self, index: int, text: str, scores: Iterable[ScoredToken]) -> Json:
        counts = self._jobs[index].detokenizer
        piece = {
            "index": index,
            "content": text,
            "tokens": [score.token for score in scores],
            "id_slot": 0,
            "stop": False,
            "tokens_predicted": counts.num_output_tokens,
            "tokens_evaluated": counts.num_prompt_tokens,
        }
        return piece | {"completion_probabilities": map(_scored, scores)} if self._options.n_probs and scores else piece

    def _final(self, index: int, choice: Choice, text: str, scores: Iterable[ScoredToken]) -> Json:
        job, wanted = self._jobs[index], self._options.response_fields
        counts = job.detokenizer
        stop_type = "limit" if choice.reason == "length" else "eos" if choice.stop_string is None else "word"
        result = self._piece(index, text, scores) | {
            "stop": True,
            "model": self._model_name,
            "generation_settings": self._settings(job),
            "has_new_line": "\n" in choice.text,
            "truncated": job.is_truncated,
            "stop_type": stop_type,
            "stopping_word": choice.stop_string or "",
            "tokens_cached": counts.num_prompt_tokens + max(0, counts.num_output_tokens - 1),
            "timings": self._timings(job, choice),
        }
        if not wanted or "prompt" in wanted:
            result["prompt"] = self._prompt_text
        return _selected(result, wanted) if wanted else result

    @functools.cached_property
    def _prompt_text(self) -> str:
        return self._jobs[0].detokenizer.prompt_text()

    def _settings(self, job: Job) -> Json:
        sampling = job.submit.sampling
        return {name: getattr(sampling, name) for name in _SHOWN_SETTINGS} | {
            "repeat_penalty": sampling.repetition_penalty,
            "n_predict": job.submit.max_tokens,
            "stop": self.request.stop_strings,
            "stream": self.streamed,
        }

    def _timings(self, job: Job, choice: Choice) -> Json:
        now, counts = time.monotonic(), job.detokenizer
        began = choice.began or now
        return {
            "cache_n": counts.num_cached_tokens,
            **_speed("prompt", counts.num_prompt_tokens - counts.num_cached_tokens, began - self._arrived),
            **_speed("predicted", counts.num_output_tokens, now - began),
        }


def error_body(error: ApiError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "server_error" if error.status >= 500 else "invalid_request_error")
    if isinstance(error, ContextOverflow):
        kind = "exceed_context_size_error"
    return {"error": {"code": error.status, "message": error.message, "type": kind}}


def _speed(phase: str, num_tokens: int, seconds: float) -> Json:
    return {
        f"{phase}_n": num_tokens,
        f"{phase}_ms": 1000 * seconds,
        f"{phase}_per_token_ms": 1000 * seconds / num_tokens if num_tokens else 0.0,
        f"{phase}_per_second": num_tokens / seconds if seconds else 0.0,
    }


def _selected(result: Json, paths: Sequence[str]) -> Json:
    """A path such as `timings/prompt_n` is the value's whole key. One that names nothing is left out."""
    selected = {}
    for path in paths:
        value: Any = result
        for key in path.split("/"):
            value = value.get(key) if isinstance(value, dict) else None
        if value is not None:
            selected[path] = value
    return selected


def _scored(score: ScoredToken) -> Json:
    return _candidate(score) | {"top_logprobs": [_candidate(other) for other in score.alternatives]}


def _candidate(token: Candidate | ScoredToken) -> Json:
    text = token.spelling.decode(errors="ignore")
    return {"id": token.token, "token": text, "bytes": list(token.spelling), "logprob": token.logprob}


def _data(body: Json) -> str:
    return f"data: {to_json(body)}\n\n"
