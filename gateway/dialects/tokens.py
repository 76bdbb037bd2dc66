"""Routes that only tokenize: vLLM's /tokenize and /detokenize, and Anthropic's count."""

from collections.abc import Callable, Sequence

from gateway.dialects.anthropic.request import MessagesPrompt
from gateway.dialects.common.schema import Many, Schema, refuse_unless_neutral
from gateway.dialects.openai.messages import ChatPrompt
from gateway.errors import bad_field
from gateway.generation.preparation import check_in_vocabulary, tokenize
from gateway.http.body import validate
from gateway.http.routing import Routed
from gateway.json_encoding import Json, to_json
from gateway.limits import MAX_DETOKENIZED_BYTES
from gateway.request import Caller, Conversation, GenerationRequest
from gateway.threads import BYTES_PER_TOKEN, in_slices, off_loop
from ktcore.vocabulary.vocabulary import Vocabulary


class TokenizeText(Schema):
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChat(ChatPrompt):
    return_token_strs: bool = False


class Detokenize(Schema):
    tokens: Many[int]


async def tokenize_prompt(routed: Routed, caller: Caller) -> str:
    vocabulary = routed.generator.model.vocabulary
    options, prompt = await off_loop(routed.body_size, lambda: _read_tokenize(routed))

    def reply(tokens: list[int]) -> Json:
        if isinstance(options, TokenizeText) and not options.add_special_tokens:
            tokens = _without_added_bos(tokens, options.prompt, vocabulary)
        pieces = [vocabulary.special_text(token) for token in tokens] if options.return_token_strs else None
        context_length = routed.serving.context_length
        return {"count": len(tokens), "max_model_len": context_length, "tokens": tokens, "token_strs": pieces}

    return await _with_tokens(prompt, reply, routed, caller)


async def detokenize(routed: Routed, caller: Caller) -> str:
    def reply() -> str:
        tokens = validate(Detokenize, routed.fields()).tokens
        check_in_vocabulary(tokens, "tokens", routed.serving.vocab_size)
        vocabulary = routed.generator.model.vocabulary
        text = _spelled(tokens, vocabulary)
        adds_a_space = _spelled(vocabulary.encode("a"), vocabulary).endswith(" a")  # as SentencePiece does
        return to_json({"prompt": text.removeprefix(" ") if adds_a_space else text})

    return await off_loop(routed.body_size, reply)


async def count_tokens(routed: Routed, caller: Caller) -> str:
    def read() -> Conversation:
        return validate(MessagesPrompt, routed.fields(), routed.generator.reads_images).to_conversation()

    conversation = await off_loop(routed.body_size, read)
    return await _with_tokens(conversation, lambda tokens: {"input_tokens": len(tokens)}, routed, caller)


def _read_tokenize(routed: Routed) -> tuple[TokenizeText | TokenizeChat, Conversation | str]:
    fields = routed.fields()
    if fields.get("messages") is None:
        text = validate(TokenizeText, fields)
        return text, text.prompt
    chat = validate(TokenizeChat, fields, routed.generator.reads_images)
    refuse_unless_neutral(fields, {"chat_template": (), "add_special_tokens": (False,)})
    return chat, chat.to_conversation()


async def _with_tokens(
    prompt: Conversation | str, reply: Callable[[list[int]], Json], routed: Routed, caller: Caller
) -> str:
    generator, field = routed.generator, "prompt" if isinstance(prompt, str) else "messages"
    request = GenerationRequest([prompt], field)
    size = routed.size_without_images(request)
    images = await generator.describe_images(request, caller)
    size += BYTES_PER_TOKEN * images.num_tokens if images else 0
    return await off_loop(size, lambda: to_json(reply(tokenize(prompt, field, generator.model, images=images))))


def _without_added_bos(tokens: list[int], text: str, vocabulary: Vocabulary) -> list[int]:
    is_added = tokens[:1] == [vocabulary.bos] and not text.startswith(vocabulary.special_text(vocabulary.bos))
    return tokens[1:] if is_added else tokens


def _spelled(tokens: Sequence[int], vocabulary: Vocabulary) -> str:
    spelling = bytearray()
    for part in in_slices(tokens):
        spelling += b"".join(map(vocabulary.token_bytes, part))
        if len(spelling) > MAX_DETOKENIZED_BYTES:
            raise bad_field("tokens", f"their text is longer than {MAX_DETOKENIZED_BYTES} bytes")
    return spelling.decode(errors="replace")
