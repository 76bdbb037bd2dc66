"""Answer a request for embeddings or a ranking, for as long as its client is there."""

from dataclasses import replace

import numpy as np
from fastapi import APIRouter, Request, Response
from starlette.types import Send

from gateway.dialects.retrieval.embeddings import EmbeddingExchange, OllamaEmbeddingsExchange, OllamaEmbedExchange
from gateway.dialects.retrieval.exchange import EncoderExchange
from gateway.dialects.retrieval.rerank import RerankExchange
from gateway.generation.model_table import EncoderEntry, ModelTable
from gateway.generation.sharing import client_named
from gateway.http.body import parse_object
from gateway.http.responding import WatchedResponse, caller_of, logging_refusal, send_pieces
from gateway.json_encoding import json_pieces
from gateway.link.encoder_client import Rows
from gateway.observability.request_log import log_encoding
from gateway.request import Caller
from gateway.threads import off_loop
from ktcore.encoder_messages import Rerank

ENCODER_DIALECTS: dict[str, type[EncoderExchange]] = {
    "/v1/embeddings": EmbeddingExchange,
    "/api/embed": OllamaEmbedExchange,
    "/api/embeddings": OllamaEmbeddingsExchange,
    **dict.fromkeys(["/v1/rerank", "/v2/rerank", "/rerank", "/v1/reranking", "/reranking"], RerankExchange),
}
_NUMBERS_PER_PIECE = 4096  # writing these as JSON takes a few milliseconds


def encoder_routes(models: ModelTable) -> APIRouter:
    router = APIRouter()

    def add(path: str, dialect: type[EncoderExchange]) -> None:
        @router.post(path)
        async def encode() -> Response:
            return EncoderResponse(dialect, models)

    for path, dialect in ENCODER_DIALECTS.items():
        add(path, dialect)
    return router


class EncoderResponse(WatchedResponse):
    def __init__(self, dialect: type[EncoderExchange], models: ModelTable) -> None:
        super().__init__()
        self._dialect = dialect
        self._models = models

    async def _answer(self, body: bytes, request: Request, send: Send) -> None:
        caller = caller_of(request)
        with logging_refusal(caller):
            entry, exchange = await off_loop(len(body), lambda: self._translate(body))
        caller = self._models.logged(replace(caller, reply_id=exchange.id), entry.name)
        with logging_refusal(caller):
            rows = await _run(entry, exchange, caller)
        _account(entry, exchange, caller, rows.num_tokens)
        rows_per_piece = min(max(1, _NUMBERS_PER_PIECE // rows.values.shape[1]), 64)
        pieces = await off_loop(rows.values.size, lambda: json_pieces(exchange.whole(rows), rows_per_piece))
        await send_pieces(pieces, send)

    def _translate(self, body: bytes) -> tuple[EncoderEntry, EncoderExchange]:
        fields = parse_object(body)
        entry = self._models.find_encoder(fields.get("model"), self._dialect.kind)
        info = entry.encoder.info(entry.name)
        return entry, self._dialect(fields, entry.name, info.width if info else None)


async def _run(entry: EncoderEntry, exchange: EncoderExchange, caller: Caller) -> Rows:
    if exchange.inputs:
        return await entry.encoder.run(entry.name, exchange.task, client_named(exchange.user, caller))
    entry.require_serving()
    return Rows(np.empty((0, 1), np.float32), 0)


def _account(entry: EncoderEntry, exchange: EncoderExchange, caller: Caller, num_tokens: int) -> None:
    query = [exchange.task.query] if isinstance(exchange.task, Rerank) else []
    texts = [*query, *map(str, exchange.inputs)] if entry.encoder.settings.log_prompts else []
    log_encoding(caller, len(exchange.inputs), num_tokens, texts)
    if caller.key:
        entry.encoder.metrics.record_usage(entry.name, caller.key.name, num_tokens)
