"""Routes that describe the served model, in OpenAI's, vLLM's and Ollama's terms. Any name reaches it."""

import time

from fastapi import APIRouter

from gateway.dialects.ollama.reply import timestamp
from gateway.generation.model import ServedModel
from gateway.json_encoding import Json
from gateway.link.scheduler_client import SchedulerClient

# Clients refuse an Ollama that is too old for them, so this is the release whose API we follow, not our own.
_OLLAMA_VERSION = "0.13.4"
_NEVER = "2200-01-01T00:00:00Z"


def openai_catalogue(model: ServedModel, scheduler: SchedulerClient) -> APIRouter:
    router = APIRouter()
    started = int(time.time())

    def entry() -> Json:
        context_length = scheduler.serving.context_length if scheduler.serving else None
        return {
            "id": model.name,
            "object": "model",
            "created": started,
            "owned_by": "ktserve",
            "max_model_len": context_length,
        }

    @router.get("/v1/models")
    async def list_models() -> Json:
        return {"object": "list", "data": [entry()]}

    @router.get("/v1/models/{name:path}")
    async def describe_model(name: str) -> Json:
        return entry()

    @router.get("/tokenizer_info")
    async def describe_tokenizer() -> Json:
        """lm-eval uses the server's tokenizer only if this answers."""
        vocabulary = model.vocabulary
        names = {"bos_token": vocabulary.bos, "eos_token": vocabulary.eos}
        return {name: vocabulary.special_text(token) or None for name, token in names.items()}

    return router


def ollama_catalogue(model: ServedModel, scheduler: SchedulerClient) -> APIRouter:
    router = APIRouter(prefix="/api")
    started = timestamp()

    @router.get("/version")
    async def ollama_version() -> Json:
        return {"version": _OLLAMA_VERSION}

    @router.get("/tags")
    async def list_tags() -> Json:
        return {"models": [_ollama_entry(model) | {"modified_at": started}]}

    @router.get("/ps")
    async def list_loaded() -> Json:
        if scheduler.serving is None:
            return {"models": []}
        loaded = {"expires_at": _NEVER, "context_length": scheduler.serving.context_length}
        return {"models": [_ollama_entry(model) | loaded]}

    @router.post("/show")
    async def show_model() -> Json:
        context_length = (await scheduler.wait_until_serving()).context_length
        return {
            "modified_at": started,
            "details": _details(model),
            "parameters": f"num_ctx {context_length}",
            "model_info": {
                "general.architecture": model.architecture,
                "general.basename": model.name,
                f"{model.architecture}.context_length": context_length,
            },
            "capabilities": ["completion", "tools", *(["thinking"] if model.can_think else [])],
        }

    return router


def _ollama_entry(model: ServedModel) -> Json:
    names = {"name": model.name, "model": model.name}
    return {**names, "digest": model.id, "size": model.weight_bytes, "details": _details(model)}


def _details(model: ServedModel) -> Json:
    unknown = ("parent_model", "format", "parameter_size", "quantization_level")  # typed clients need the keys
    return {"family": model.architecture, "families": [model.architecture], **dict.fromkeys(unknown, "")}
