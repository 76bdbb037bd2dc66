"""The routes."""

import functools
from collections.abc import Awaitable, Callable
from importlib.metadata import version

from fastapi import APIRouter, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, ProcessCollector
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from gateway.dialects import tokens
from gateway.dialects.anthropic.reply import MessagesExchange
from gateway.dialects.anthropic.request import MessagesPrompt
from gateway.dialects.assistants.routes import add_assistant_routes
from gateway.dialects.assistants.runs import Runs
from gateway.dialects.catalogue import ollama_catalogue, openai_catalogue
from gateway.dialects.failures import error_response
from gateway.dialects.llama_server.reply import InfillExchange
from gateway.dialects.ollama.reply import OllamaChatExchange, OllamaGenerateExchange
from gateway.dialects.openai.chat import ChatExchange
from gateway.dialects.openai.completions import CompletionExchange
from gateway.dialects.responses.reply import ResponsesExchange
from gateway.dialects.responses.stored import StoredResponsesExchange, add_response_routes
from gateway.dialects.retrieval.routes import ENCODER_DIALECTS, encoder_routes
from gateway.errors import ApiError, internal_failure
from gateway.generation.model import ServedModel
from gateway.generation.model_table import ModelEntry, ModelTable
from gateway.http.body import LimitOpenBodies, read_body
from gateway.http.exchange import Exchange
from gateway.http.responding import Dialect, GenerationResponse, caller_of
from gateway.http.routing import Routed, body_limit, route
from gateway.http.store_routes import Routes
from gateway.json_encoding import to_json
from gateway.link.scheduler_client import SchedulerClient
from gateway.observability.metrics import Metrics, joint_exposition
from gateway.request import Caller
from gateway.server.openapi import describe
from gateway.store.database import Store
from gateway.web.chats import add_chat_routes
from gateway.web.renderer import markdown_routes
from gateway.web.status import status_routes

Endpoint = Callable[[Request], Awaitable[Response]]
Query = Callable[[Routed, Caller], Awaitable[str]]

_DIALECTS: dict[str, type[Exchange]] = {
    "/v1/chat/completions": ChatExchange,
    "/v1/completions": CompletionExchange,
    "/v1/responses": ResponsesExchange,
    "/v1/messages": MessagesExchange,
    "/api/chat": OllamaChatExchange,
    "/api/generate": OllamaGenerateExchange,
    "/infill": InfillExchange,
}
_QUERIES: dict[str, tuple[Query, list[type[BaseModel]]]] = {
    "/tokenize": (tokens.tokenize_prompt, [tokens.TokenizeText, tokens.TokenizeChat]),
    "/detokenize": (tokens.detokenize, [tokens.Detokenize]),
    "/v1/messages/count_tokens": (tokens.count_tokens, [MessagesPrompt]),
}


def create_app(model: ServedModel, scheduler: SchedulerClient, metrics: Metrics, store: Store) -> FastAPI:
    """The app for one model."""
    return create_app_for(
        ModelTable([ModelEntry(model.name, model, scheduler, metrics)]), store, web=scheduler.settings.web
    )


def create_app_for(models: ModelTable, store: Store, *, web: bool) -> FastAPI:
    app = FastAPI(openapi_url=None)
    for path, dialect in _DIALECTS.items():
        opener = functools.partial(StoredResponsesExchange, store=store) if dialect is ResponsesExchange else dialect
        app.add_api_route(path, _generation_endpoint(opener, models), methods=["POST"])
    for path, (query, _) in _QUERIES.items():
        app.add_api_route(path, _query_endpoint(query, models), methods=["POST"])
    app.include_router(encoder_routes(models))
    app.include_router(_probe_routes(models))
    if web:
        app.include_router(status_routes(models))
        app.include_router(markdown_routes())
    app.include_router(openai_catalogue(models))
    app.include_router(ollama_catalogue(models))
    stored = _stored_routes(store, models)
    app.include_router(stored.router)
    _add_description(app, stored)
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, _report_error)
    app.add_middleware(LimitOpenBodies)
    return app


def _generation_endpoint(dialect: Dialect, models: ModelTable) -> Endpoint:
    async def generate(request: Request) -> Response:
        return GenerationResponse(dialect, models)

    return generate


def _query_endpoint(query: Query, models: ModelTable) -> Endpoint:
    async def answer(request: Request) -> Response:
        try:
            body = await read_body(request, body_limit(models))
        except ClientDisconnect:
            return Response(status_code=400)
        reply = await query(await route(body, models), caller_of(request))
        return Response(reply, media_type="application/json")

    return answer


def _stored_routes(store: Store, models: ModelTable) -> Routes:
    routes = Routes(store)
    add_chat_routes(routes)
    add_response_routes(routes)
    Runs(store, models).add_routes(routes)  # first, or /v1/threads/runs would name a thread
    add_assistant_routes(routes, models)
    return routes


def _probe_routes(models: ModelTable) -> APIRouter:
    router, installed = APIRouter(), version("ktserve")

    @router.head("/", include_in_schema=False)  # Ollama's command line asks this before anything else
    @router.head("/health", include_in_schema=False)
    @router.get("/health")
    async def health(model: str = "") -> dict[str, str]:
        """200 while a request for each of the models would succeed, or for the one that `model` names."""
        for entry in [models.find_any(model)] if model else models.all:
            try:
                entry.require_serving()
            except ApiError as error:
                if len(models.all) > 1:
                    error.message = f"{entry.name}: {error.message}"
                raise
        return {"status": "ok"}

    @router.get("/version")
    async def our_version() -> dict[str, str]:
        return {"version": installed}

    @router.get("/metrics", response_class=Response)
    async def scrape() -> Response:
        sources = [entry.metrics for entry in models]
        process = [] if sources else [ProcessCollector(registry=None)]
        encoder = [models.encoder.metrics] if models.encoder else []
        return Response(joint_exposition([*sources, *process, *encoder]), media_type=CONTENT_TYPE_LATEST)

    return router


def _add_description(app: FastAPI, stored: Routes) -> None:
    bodies = {path: [dialect.schema] for path, dialect in (_DIALECTS | ENCODER_DIALECTS).items()}
    bodies |= {path: forms for path, (_, forms) in _QUERIES.items()} | stored.bodies
    document = functools.cache(lambda: to_json(describe(app, bodies)))

    @app.get("/openapi.json", include_in_schema=False)
    def openapi() -> Response:
        return Response(document(), media_type="application/json")


async def _report_error(request: Request, error: Exception) -> Response:
    if isinstance(error, ApiError):
        # Its frames hold the request and lead back to the error, so only a full collection would free them.
        error.__traceback__ = None
        return error_response(request.scope["path"], error)
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {request.scope['path']}"
        return error_response(request.scope["path"], ApiError(error.status_code, message), error.headers)
    return error_response(request.scope["path"], internal_failure())
