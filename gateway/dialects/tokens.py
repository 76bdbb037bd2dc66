"""Routes that only tokenize: vLLM's /tokenize and /detokenize, and Anthropic's count."""

from collections.abc import Sequence

from gateway.dialects.anthropic.request import MessagesPrompt
from gateway.dialects.common.schema import Many, Schema, refuse_unless_neutral
from gateway.dialects.openai.messages import ChatPrompt
from gateway.errors import bad_field
from gateway.generation.model import ServedModel
from gateway.generation.preparation import check_in_vocabulary, tokenize
from gateway.http.body import validate
from gateway.json_encoding import Json
from gateway.limits import MAX_DETOKENIZED_BYTES
from gateway.threads import in_slices
from ktcore.messages import Serving
from ktcore.vocabulary.vocabulary import Vocabulary


class TokenizeText(Schema):
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChat(ChatPrompt):
    return_token_strs: bool = False


class Detokenize(Schema):
    tokens: Many[int]


def tokenize_prompt(fields: Json, model: ServedModel, serving: Serving) -> Json:
    options: TokenizeText | TokenizeChat
    if fields.get("messages") is None:
        options = validate(TokenizeText, fields)
        tokens = tokenize(options.prompt, "prompt", model)
        if not options.add_special_tokens:
            tokens = _without_added_bos(tokens, options.prompt, model.vocabulary)
    else:
        options = validate(TokenizeChat, fields)
        refuse_unless_neutral(fields, {"chat_template": (), "add_special_tokens": (False,)})
        tokens = tokenize(options.to_conversation(), "messages", model)
    pieces = [model.vocabulary.special_text(token) for token in tokens] if options.return_token_strs else None
    return {"count": len(tokens), "max_model_len": serving.context_length, "tokens": tokens, "token_strs": pieces}


def detokenize(fields: Json, model: ServedModel, serving: Serving) -> Json:
    tokens = validate(Detokenize, fields).tokens
    check_in_vocabulary(tokens, "tokens", serving.vocab_size)
    vocabulary = model.vocabulary
    text = _spelled(tokens, vocabulary)
    adds_a_space = _spelled(vocabulary.encode("a"), vocabulary).endswith(" a")  # as SentencePiece does
    return {"prompt": text.removeprefix(" ") if adds_a_space else text}


def count_tokens(fields: Json, model: ServedModel, serving: Serving) -> Json:
    return {"input_tokens": len(tokenize(validate(MessagesPrompt, fields).to_conversation(), "messages", model))}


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
