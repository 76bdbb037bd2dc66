"""The one log line of each request, as logfmt: `name=value`, with any value but a plain word as a JSON string."""

import json
import logging
import re
import time
from collections.abc import Mapping, Sequence

from gateway.errors import ApiError
from gateway.events import Usage
from gateway.observability.stats import ChoiceStats
from gateway.request import Caller

logger = logging.getLogger(__name__)

CLIENT_LEFT = "the client left"

_PLAIN_WORD = re.compile(r"[\w./:-]+", re.ASCII)
_MAX_VALUE_LENGTH = 300


def log_generation(
    caller: Caller,
    usage: Usage,
    choices: Sequence[ChoiceStats],
    ending: str | ApiError,
    prompts: Sequence[str] = (),
) -> None:
    counts = {
        "choices": len(choices),
        "prompt_tokens": usage.prompt_tokens,
        "cached_tokens": usage.cached_tokens,
        "output_tokens": usage.completion_tokens,
        "reasoning_tokens": usage.reasoning_tokens,
    }
    _log(caller, counts | _timings(choices, caller.arrived), ending, prompts)


def log_encoding(caller: Caller, num_inputs: int, num_tokens: int, texts: Sequence[str] = ()) -> None:
    """For embeddings or a ranking."""
    _log(caller, {"inputs": num_inputs, "prompt_tokens": num_tokens}, "done", texts)


def log_refusal(caller: Caller, ending: str | ApiError) -> None:
    """For a request that ended before it reached the scheduler."""
    _log(caller, {}, ending, ())


def _log(caller: Caller, figures: Mapping[str, object], ending: str | ApiError, prompts: Sequence[str]) -> None:
    fields = {
        "id": caller.reply_id,
        "client": caller.address,
        **({"key_name": caller.key_name} if caller.key_name else {}),
        "agent": caller.user_agent,
        "route": caller.route,
        **({"model": caller.model} if caller.model else {}),
        **figures,
        "total_s": f"{time.monotonic() - caller.arrived:.3f}",
        "ended": _describe(ending) if isinstance(ending, ApiError) else ending,
    }
    words = [f"{name}={_quote(str(value)[:_MAX_VALUE_LENGTH])}" for name, value in fields.items()]
    words += [f"prompt={_quote(prompt)}" for prompt in prompts]
    is_our_fault = isinstance(ending, ApiError) and ending.status >= 500
    logger.log(logging.WARNING if is_our_fault else logging.INFO, "%s", " ".join(words))


def _describe(error: ApiError) -> str:
    if error.status >= 500:
        return f"error {error.status}: {error.message}"
    # The message of a client's mistake may quote its prompt.
    return " ".join(filter(None, [f"error {error.status}", error.code, error.param]))


def _timings(choices: Sequence[ChoiceStats], arrived: float) -> dict[str, str]:
    """Only those that the request got far enough to have."""
    started = [choice for choice in choices if choice.start is not None]
    if not started:
        return {}
    admitted_at = min(choice.admitted_at for choice in started)
    first_token_at = min(choice.first_token_at for choice in started)
    timings = {
        "queue_s": f"{admitted_at - started[0].submitted_at:.3f}",
        "first_token_s": f"{first_token_at - arrived:.3f}",
    }
    num_read = sum(len(choice.submit.prompt) - choice.num_cached_tokens for choice in started)
    if (seconds := max(choice.first_token_at for choice in started) - admitted_at) > 0:
        timings["prefill_tok_s"] = f"{num_read / seconds:.1f}"
    num_decoded = sum(len(choice.output) - 1 for choice in started if choice.output)
    if num_decoded and (seconds := max(choice.last_token_at for choice in started) - first_token_at) > 0:
        timings["decode_tok_s"] = f"{num_decoded / seconds:.1f}"
    return timings


def _quote(value: str) -> str:
    """The result is printable ASCII, so no client can start a line or a field, or drive a terminal."""
    return value if _PLAIN_WORD.fullmatch(value) else json.dumps(value)
