"""OpenAI's /v1/embeddings, and Ollama's /api/embed and /api/embeddings."""

import base64
import time
import uuid
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import WithJsonSchema

from gateway.dialects.common.schema import Label, Positive, refuse_unless_neutral
from gateway.dialects.retrieval.exchange import EncoderExchange, Text, Truncating, usage_of
from gateway.errors import bad_field
from gateway.http.body import holds_only, validate
from gateway.json_encoding import Json
from gateway.limits import MAX_ENCODED_CHARACTERS, MAX_ENCODED_INPUTS
from gateway.link.encoder_client import Rows
from ktcore.encoder_messages import Embed

_ONE_INPUT = [{"type": "string"}, {"type": "array", "items": {"type": "integer", "minimum": 0}}]
_INPUTS = {"anyOf": [*_ONE_INPUT, {"type": "array", "items": {"anyOf": _ONE_INPUT}, "maxItems": MAX_ENCODED_INPUTS}]}
Inputs = Annotated[Any, WithJsonSchema(_INPUTS)]  # a union would report the errors of all its forms

_TOKEN_IDS = range(2**31)
_INPUT_TYPES: dict[str | None, Literal["query", "document"]] = {
    "query": "query",
    "search_query": "query",
    "document": "document",
    "search_document": "document",
    "passage": "document",
}
# vLLM's, llama.cpp's and Jina's ways to ask for other vectors than those that the model's files declare.
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "add_special_tokens": (True,),
    "embed_dtype": ("float32",),
    "endianness": ("native", "little"),
    "use_activation": (True,),
    "embd_normalize": (2,),
    "late_chunking": (False,),
    "truncation_side": ("right",),
}


class EmbeddingOptions(Truncating):
    dimensions: Positive | None = None
    prompt_name: Label | None = None
    input_type: Label | None = None


class EmbeddingRequest(EmbeddingOptions):
    input: Inputs
    encoding_format: Literal["float", "base64"] = "float"


class OllamaEmbedRequest(EmbeddingOptions):
    input: Inputs = ""


class OllamaEmbeddingsRequest(EmbeddingOptions):
    prompt: Text = ""


class _Embedding(EncoderExchange):
    schema: ClassVar[type[EmbeddingOptions]]
    kind = "embedder"
    param: ClassVar = "input"

    def __init__(self, fields: Json, model_name: str, width: int | None) -> None:
        options = self._options = validate(self.schema, fields)
        refuse_unless_neutral(fields, _NEUTRAL_VALUES)
        if width and (options.dimensions or 0) > width:
            raise bad_field("dimensions", f"this model's embeddings have only {width}")
        if options.input_type not in (None, *_INPUT_TYPES):
            raise bad_field("input_type", f"must be one of {', '.join(map(str, _INPUT_TYPES))}")
        given = getattr(options, self.param)
        is_list = isinstance(given, list) and not (given and type(given[0]) is int)
        inputs = self._inputs(given if is_list else [given], is_list)
        if options.prompt_name is not None and not holds_only(inputs, {str}):
            raise bad_field("prompt_name", "a prompt goes before a text, and not before token ids")
        input_type = _INPUT_TYPES.get(options.input_type)
        self.task = Embed(
            inputs, options.may_truncate, options.prompt_name, input_type, options.max_tokens, self.param, is_list
        )
        self.id, self.user, self._model_name = f"embd-{uuid.uuid4().hex}", options.user_name(), model_name
        self._arrived = time.monotonic_ns()

    def _inputs(self, given: list[Any], is_list: bool) -> list[str | list[int]]:
        if not 1 <= len(given) <= MAX_ENCODED_INPUTS:
            raise bad_field(self.param, f"must have from 1 to {MAX_ENCODED_INPUTS} items, and has {len(given)}")
        for index, each in enumerate(given):
            _check_input(each, f"{self.param}[{index}]" if is_list else self.param)
        return given

    def _vectors(self, rows: Rows) -> NDArray[np.float32]:
        """With `dimensions`, the start of each. If they all had unit length, they are given it again."""
        whole = rows.values
        cut = whole[:, : self._options.dimensions]
        if cut.shape == whole.shape or not np.allclose(np.linalg.norm(whole, axis=1), 1, atol=1e-4):
            return cut
        return _normalized(cut)


def _normalized(vectors: NDArray[np.float32]) -> NDArray[np.float32]:
    scaled: NDArray[np.float32] = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)
    return scaled


def _check_input(given: object, param: str) -> None:
    if isinstance(given, str):
        if len(given) > MAX_ENCODED_CHARACTERS:
            raise bad_field(param, f"a text may have {MAX_ENCODED_CHARACTERS} characters, and this has {len(given)}")
    elif not isinstance(given, list) or not given or not holds_only(given, {int}):
        raise bad_field(param, "must be a string, or a list of one or more token ids")
    elif min(given) not in _TOKEN_IDS or max(given) not in _TOKEN_IDS:
        raise bad_field(param, f"a token id must be from 0 to {_TOKEN_IDS[-1]}")


class EmbeddingExchange(_Embedding):
    schema = EmbeddingRequest
    _options: EmbeddingRequest

    def whole(self, rows: Rows) -> Json:
        data = (
            {"object": "embedding", "index": index, "embedding": self._encoded(vector)}
            for index, vector in enumerate(self._vectors(rows))
        )
        return {"id": self.id, "object": "list", "model": self._model_name, "data": data, "usage": usage_of(rows)}

    def _encoded(self, vector: NDArray[np.float32]) -> Any:
        if self._options.encoding_format == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return vector.tolist()


class OllamaEmbedExchange(_Embedding):
    schema: ClassVar[type[EmbeddingOptions]] = OllamaEmbedRequest

    def _inputs(self, given: list[Any], is_list: bool) -> list[str | list[int]]:
        """A request with no input asks Ollama to load the model."""
        return [] if given == ([] if is_list else [""]) else super()._inputs(given, is_list)

    def whole(self, rows: Rows) -> Json:
        """Ollama's clients count on unit length here, whatever the model, though not on its older route."""
        return {
            "model": self._model_name,
            "embeddings": (vector.tolist() for vector in _normalized(self._vectors(rows))),
            "total_duration": time.monotonic_ns() - self._arrived,
            "load_duration": 0,
            "prompt_eval_count": rows.num_tokens,
        }


class OllamaEmbeddingsExchange(OllamaEmbedExchange):
    schema = OllamaEmbeddingsRequest
    param: ClassVar = "prompt"

    def whole(self, rows: Rows) -> Json:
        return {"embedding": self._vectors(rows).ravel().tolist()}
