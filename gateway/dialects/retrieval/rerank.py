"""/v1/rerank, as the clients of Cohere, Jina, vLLM, llama.cpp and Hugging Face's TEI send it."""

import uuid
from typing import Annotated

import numpy as np
from pydantic import AliasChoices, Field

from gateway.dialects.common.schema import Integer, Many, Schema, or_string, refuse_unless_neutral
from gateway.dialects.retrieval.exchange import EncoderExchange, Text, TokenLimit, Truncating, usage_of
from gateway.http.body import validate
from gateway.json_encoding import Json
from gateway.limits import MAX_ENCODED_INPUTS
from gateway.link.encoder_client import Rows
from ktcore.encoder_messages import Rerank

_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "rank_fields": (["text"], []),
    "max_chunks_per_doc": (1,),
    "instruction": ("",),
    "use_activation": (True,),
    "raw_scores": (False,),
    "truncation_side": ("right",),
}


class Document(Schema):
    text: Text


class RerankRequest(Truncating):
    query: Text
    documents: Many[Annotated[Document, or_string(Document, "text")]] = Field(
        min_length=1, max_length=MAX_ENCODED_INPUTS, validation_alias=AliasChoices("documents", "texts")
    )
    top_n: Integer = Field(0, ge=-1, validation_alias=AliasChoices("top_n", "top_k"))  # below 1, all of them
    return_documents: bool = True
    return_text: bool = False  # TEI's, which calls the documents `texts`
    max_tokens_per_doc: TokenLimit | None = None  # Cohere's


class RerankExchange(EncoderExchange):
    schema = RerankRequest
    kind = "reranker"

    def __init__(self, fields: Json, model_name: str, width: int | None) -> None:
        if fields.get("max_tokens_per_doc") == 0:  # vLLM's default
            fields = fields | {"max_tokens_per_doc": None}
        options = self._options = validate(RerankRequest, fields)
        refuse_unless_neutral(fields, _NEUTRAL_VALUES)
        self._is_tei = fields.get("documents") is None
        param = "texts" if self._is_tei else "documents"
        texts, per_document = [document.text for document in options.documents], options.max_tokens_per_doc
        may_truncate = options.may_truncate or per_document is not None
        per_document = None if per_document == -1 else per_document
        self.task = Rerank(options.query, texts, may_truncate, options.max_tokens, per_document, param)
        self.id, self.user, self._model_name = f"rerank-{uuid.uuid4().hex}", options.user_name(), model_name

    def whole(self, rows: Rows) -> Json | list[Json]:
        scores, top_n = rows.values[:, 0], self._options.top_n
        ranked = np.argsort(-scores, kind="stable")[: top_n if top_n > 0 else None].tolist()
        if self._is_tei:
            return [self._tei_result(index, float(scores[index])) for index in ranked]
        results = (self._result(index, float(scores[index])) for index in ranked)
        return {"id": self.id, "object": "list", "model": self._model_name, "results": results, "usage": usage_of(rows)}

    def _result(self, index: int, score: float) -> Json:
        result: Json = {"index": index, "relevance_score": score}
        if self._options.return_documents:
            result["document"] = {"text": self._options.documents[index].text}
        return result

    def _tei_result(self, index: int, score: float) -> Json:
        text = {"text": self._options.documents[index].text} if self._options.return_text else {}
        return {"index": index, "score": score, **text}
