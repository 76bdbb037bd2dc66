"""The last check before the engine. A gateway checks first, but the engine serves everyone and trusts its steps."""

import math

from ktcore.messages import EngineReady, Sampling, Serving, Submit
from scheduler.request import Request

_LARGEST_OFFSET = 1e6  # far beyond any use, and far below what could overflow a logit


def find_fault(request: Request, limits: Serving) -> str | None:
    """Why this request cannot run, if it cannot."""
    prompt, sampling = request.submit.prompt, request.submit.sampling
    if not prompt:
        return "the prompt is empty"
    if request.max_tokens < 0:
        return "max_tokens is negative"
    if len(request.tokens) - len(prompt) >= max(request.max_tokens, 1):
        return "the reply so far is already max_tokens long"
    if len(prompt) + request.max_tokens > limits.context_length:
        return (
            f"a prompt of {len(prompt)} tokens and a reply of {request.max_tokens} "
            f"exceed the context of {limits.context_length}"
        )
    for token in (min(request.tokens), max(request.tokens), *(token for token, _ in sampling.logit_bias)):
        if not 0 <= token < limits.vocab_size:
            return f"token id {token} is outside the vocabulary of {limits.vocab_size}"
    return _find_sampling_fault(sampling)


def find_image_fault(submit: Submit, engine: EngineReady) -> str | None:
    if submit.images and not engine.image_row_bytes:
        return "this model takes no images"
    end = 0
    for span in submit.images:
        if not end <= span.start < span.end <= len(submit.prompt) or span.first_row < 0 or min(span.grid) < 1:
            return f"the image at position {span.start} is malformed, out of order or outside the prompt"
        if engine.needs_whole_spans and span.length > engine.chunk_size:
            return f"an image of {span.length} tokens must fit in a step of {engine.chunk_size} (--chunk-size)"
        end = span.end
    return None


def _find_sampling_fault(sampling: Sampling) -> str | None:
    # Each test says what is allowed, so that NaN fails it.
    is_valid = {
        "temperature": 0 <= sampling.temperature < math.inf,
        "top_p": 0 <= sampling.top_p <= 1,
        "top_k": sampling.top_k >= 0,
        "repetition_penalty": 0 < sampling.repetition_penalty < math.inf,
        "min_p": 0 <= sampling.min_p <= 1,
        "presence_penalty": abs(sampling.presence_penalty) <= _LARGEST_OFFSET,
        "frequency_penalty": abs(sampling.frequency_penalty) <= _LARGEST_OFFSET,
        "logit_bias": all(abs(amount) <= _LARGEST_OFFSET for _, amount in sampling.logit_bias),
        "seed": 0 <= sampling.seed < 2**64,
        "num_logprobs": (sampling.num_logprobs or 0) >= 0,
    }
    return next((f"{name} is out of range" for name, valid in is_valid.items() if not valid), None)
