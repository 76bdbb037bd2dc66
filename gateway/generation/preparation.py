"""Render, tokenize, count and check a request. Whatever can be wrong with it is found here.

This takes time in proportion to the prompt, so it runs off the event loop.
"""

import functools
import hashlib
import itertools
import secrets
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from gateway.chat.json_schema import JsonSchema
from gateway.errors import ContextOverflow, bad_field
from gateway.generation.defaults import Defaults
from gateway.generation.detokenizer import Detokenizer
from gateway.generation.fim import FimEncoder
from gateway.generation.images import RequestImages, expand_placeholders
from gateway.generation.job import Job
from gateway.generation.model import ServedModel
from gateway.generation.plan import BANNED, plan_chat, plan_completion
from gateway.json_encoding import to_json
from gateway.limits import MAX_SUBMITTED_TOKENS
from gateway.request import Conversation, GenerationRequest, Infill, Prompt
from gateway.threads import in_slices, off_loop
from ktcore.messages import ImageSpan, Sampling, Serving, Submit, Thought

Value = TypeVar("Value")

# Below this, dividing logits by the temperature could overflow, and the pick is the greedy one anyway.
_GREEDY_TEMPERATURE = 1e-5
_SLICE_CHARACTERS = 2**18
MAX_COUNTED_TOKENS = 2**21
_INFILL_REPLY_SHARE = 1 / 4  # the most of the context that a truncated prompt gives up to its reply
_SCHEMA_WEIGHT = 16  # a byte of a schema that is compiled counts as this many of a prompt


class _Tokenized(NamedTuple):
    tokens: list[int]
    thought: Thought | None = None
    spans: Sequence[ImageSpan] = ()


async def prepare_off_loop(
    request: GenerationRequest,
    size: int,
    model: ServedModel,
    serving: Serving,
    client: tuple[str, ...] = (),
    images: RequestImages | None = None,
) -> list[Job]:
    """`size` is that of the request as it was sent or stored, in bytes, without its images."""
    size += sum(len(prompt.suffix) for prompt in request.prompts[1:] if isinstance(prompt, Infill))  # it is sent once
    if schemas := _enforced_schemas(request):
        size += _SCHEMA_WEIGHT * await off_loop(size, lambda: len(to_json(schemas)))
    work = functools.partial(prepare, request, model, serving, images)
    return await off_loop(size, work, compiles_grammar=bool(schemas), client=client)


def _enforced_schemas(request: GenerationRequest) -> list[JsonSchema]:
    schemas = [] if request.answer_schema is None else [request.answer_schema]
    for prompt in request.prompts:
        if isinstance(prompt, Conversation) and (schemas or prompt.tool_choice == "required"):
            schemas += [tool.parameters or {} for tool in prompt.tools]
    return schemas


def prepare(
    request: GenerationRequest, model: ServedModel, serving: Serving, images: RequestImages | None = None
) -> list[Job]:
    """One job for each choice."""
    stop_tokens = _stop_tokens(request, model, serving.vocab_size)
    sampling = _sampling(request, model.defaults, serving.vocab_size)
    cap = _either(request.max_tokens, _either(model.defaults.max_tokens, serving.context_length))
    completion = functools.cache(lambda: plan_completion(request, sampling, model))
    fim = functools.cache(lambda: _fim_encoder(request, model, serving.context_length))
    jobs: list[Job] = []
    num_submitted = 0
    for prompt in request.prompts:
        thought, is_truncated = None, False
        spans: Sequence[ImageSpan] = ()
        if isinstance(prompt, Infill):
            tokens, is_truncated = _read_infill(prompt, fim(), serving.context_length, cap)
        else:
            tokens, thought, spans = _read_prompt(
                prompt, request.prompt_field, model, serving.context_length, request.answer_schema, images
            )
        stops = sorted({*stop_tokens, *_fim_ends(request, prompt, tokens, model, serving.vocab_size)})
        _check_prompt(tokens, request.prompt_field, serving, needs_room=cap > 0)
        num_submitted += len(tokens) * request.choices_per_prompt
        if num_submitted > MAX_SUBMITTED_TOKENS:
            problem = f"counted once for each choice, a request's prompts may have {MAX_SUBMITTED_TOKENS} tokens"
            raise bad_field(request.prompt_field, problem)
        plan = (
            plan_chat(request, prompt, thought, sampling, model) if isinstance(prompt, Conversation) else completion()
        )
        room = serving.context_length - len(tokens)
        limit = _limit_in_words(request, model.defaults, room, serving.context_length)
        for seed in _seeds(request):
            submit = Submit(
                request_id=uuid.uuid4().hex,
                prompt=tokens,
                sampling=replace(plan.sampling, seed=seed),
                max_tokens=min(cap, room),
                stop_tokens=stops,
                score_prompt=request.echo and request.num_logprobs is not None,
                cache_salt=request.cache_salt,
                images=list(spans),
            )
            detokenizer = Detokenizer(len(jobs), request, submit, model.vocabulary, plan.form, limit)
            jobs.append(Job(submit, detokenizer, is_truncated, images.rows if images else None))
    return jobs


def tokenize(
    prompt: Conversation | str | list[int],
    field: str,
    model: ServedModel,
    context_length: int | None = None,
    images: RequestImages | None = None,
) -> list[int]:
    """The tokens that the model would be given. Without `context_length`, a prompt need not fit the context."""
    return _read_prompt(prompt, field, model, context_length, images=images).tokens


def _read_prompt(
    prompt: Conversation | str | list[int],
    field: str,
    model: ServedModel,
    context_length: int | None,
    answer_schema: JsonSchema | None = None,
    images: RequestImages | None = None,
) -> _Tokenized:
    """Only a conversation has images. In a raw prompt a placeholder is a token like any other."""
    if isinstance(prompt, list):
        return _Tokenized(prompt)
    if isinstance(prompt, Conversation):
        prompt = images.with_unreadable_noted(prompt) if images else prompt
        chat = model.chat_template.render(prompt, answer_schema, model.control_patterns)
        slices = (model.vocabulary.encode_chat(*chat.between(*span)) for span in _whole_slices(chat.text))
        _refuse_if_hopeless(slices, field, context_length)
        tokens = model.vocabulary.encode_chat(chat.text, chat.plain)
        if images is None:
            return _Tokenized(tokens, chat.thought)
        tokens, spans = expand_placeholders(tokens, model.placeholder, chat.images, images.layouts, field)
        return _Tokenized(tokens, chat.thought, spans)
    slices = (model.vocabulary.encode(prompt[start:end]) for start, end in _whole_slices(prompt))
    _refuse_if_hopeless(slices, field, context_length)
    return _Tokenized(model.vocabulary.encode(prompt))


def _fim_encoder(request: GenerationRequest, model: ServedModel, context_length: int) -> FimEncoder:
    """Refuses a text that is far too long. Thousands of prompts may share the suffix, so each text is counted once."""
    encoder = FimEncoder(model.vocabulary)
    whole = [prompt for prompt in request.prompts if isinstance(prompt, Infill) and not prompt.may_truncate]
    for text in {text for prompt in whole for text in (prompt.prefix, prompt.suffix) if isinstance(text, str)}:
        slices = (model.vocabulary.encode_plain(text[start:end]) for start, end in _whole_slices(text))
        _refuse_if_hopeless(slices, request.prompt_field, context_length)
    return encoder


def _read_infill(prompt: Infill, fim: FimEncoder, context_length: int, max_tokens: int) -> tuple[list[int], bool]:
    """The tokens, and whether some of the text was left out."""
    if prompt.may_truncate:
        return fim.fitted(prompt, context_length - min(max_tokens, int(context_length * _INFILL_REPLY_SHARE)))
    return fim.whole(prompt), False


def _fim_ends(
    request: GenerationRequest, prompt: Prompt, tokens: list[int], model: ServedModel, vocab_size: int
) -> list[int]:
    """Many editors write the markers into a raw prompt themselves, so this goes by the tokens."""
    fim = model.vocabulary.fim
    if fim is None or request.ignore_eos or isinstance(prompt, Conversation) or fim.suffix not in tokens:
        return []
    return [token for token in fim.ends if token < vocab_size]


def _limit_in_words(request: GenerationRequest, defaults: Defaults, room: int, context_length: int) -> str:
    if request.max_tokens is not None and request.max_tokens <= room:
        return f"the request's limit of {request.max_tokens} tokens"
    if request.max_tokens is None and defaults.max_tokens is not None and defaults.max_tokens <= room:
        return f"--max-new-tokens ({defaults.max_tokens})"
    return f"the end of the context ({context_length} tokens)"


def _whole_slices(text: str) -> Iterable[tuple[int, int]]:
    return itertools.pairwise(range(0, len(text), _SLICE_CHARACTERS))


def _refuse_if_hopeless(slices: Iterable[list[int]], field: str, context_length: int | None) -> None:
    """Tokenizing takes some hundred bytes of memory per character, so a huge text is first counted in slices."""
    count = 0
    for tokens in slices:
        count += len(tokens)
        if context_length is None:
            if count > MAX_COUNTED_TOKENS:
                raise bad_field(
                    field, f"the text has more than {MAX_COUNTED_TOKENS} tokens, which is too many to count"
                )
        elif count > 2 * context_length:  # far more than cutting words at the slices' ends could explain
            raise ContextOverflow(field, context_length, count, counted_all=False)


def _check_prompt(tokens: list[int], field: str, serving: Serving, needs_room: bool) -> None:
    if not tokens:
        raise bad_field(field, "the prompt is empty")
    if len(tokens) + needs_room > serving.context_length:
        raise ContextOverflow(field, serving.context_length, len(tokens))
    check_in_vocabulary(tokens, field, serving.vocab_size)


def check_in_vocabulary(tokens: Sequence[int], field: str, vocab_size: int) -> None:
    for token in (extreme(part) for part in in_slices(tokens) for extreme in (min, max)):
        if not 0 <= token < vocab_size:
            raise bad_field(field, f"token id {token} is outside the vocabulary, which has {vocab_size} tokens")


def _stop_tokens(request: GenerationRequest, model: ServedModel, vocab_size: int) -> list[int]:
    check_in_vocabulary(request.stop_tokens, "stop_token_ids", vocab_size)
    # Control tokens never appear in the text, so a stop string that names one must stop on the token.
    controls, names = model.vocabulary.control_tokens, set(request.stop_strings)
    if any(isinstance(prompt, Conversation) for prompt in request.prompts):
        names -= set(model.syntax.thought_marks)  # these would end the reply in its reasoning
    named = [controls[name] for name in names if name in controls]
    ends = () if request.ignore_eos else model.vocabulary.end_tokens
    return sorted(token for token in {*request.stop_tokens, *named, *ends} if token < vocab_size)


def _sampling(request: GenerationRequest, defaults: Defaults, vocab_size: int) -> Sampling:
    check_in_vocabulary(list(request.logit_bias), "logit_bias", vocab_size)
    temperature = _either(request.temperature, defaults.temperature)
    top_p = _either(request.top_p, defaults.top_p)
    top_k = _either(request.top_k, defaults.top_k)
    biases = {token: BANNED for token in defaults.suppress_tokens if token < vocab_size} | dict(request.logit_bias)
    return Sampling(
        temperature=0.0 if temperature < _GREEDY_TEMPERATURE or top_p == 0 else temperature,
        top_p=top_p or 1.0,
        top_k=top_k if 0 < top_k < vocab_size else 0,
        repetition_penalty=_either(request.repetition_penalty, defaults.repetition_penalty),
        num_logprobs=None if request.num_logprobs is None else min(request.num_logprobs, vocab_size),
        min_p=_either(request.min_p, defaults.min_p),
        presence_penalty=_either(request.presence_penalty, defaults.presence_penalty),
        frequency_penalty=request.frequency_penalty,
        logit_bias=sorted((token, float(bias)) for token, bias in biases.items() if bias),
    )


def _seeds(request: GenerationRequest) -> list[int]:
    """One for each of a prompt's choices. Hashing keeps a later choice from repeating the next seed's first one."""
    first = _either(request.seed, secrets.randbits(64)) % 2**64
    digests = (hashlib.sha256(f"{first} {choice}".encode()).digest() for choice in range(1, request.choices_per_prompt))
    return [first, *(int.from_bytes(digest[:8], "big") for digest in digests)]


def _either(given: Value | None, default: Value) -> Value:
    return default if given is None else given
