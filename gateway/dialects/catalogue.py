"""Routes that describe the served models, in OpenAI's, vLLM's and Ollama's terms."""

import time

from fastapi import APIRouter, Request
from starlette.requests import ClientDisconnect

from gateway.dialects.ollama.reply import timestamp
from gateway.errors import ApiError, unavailable
from gateway.generation.model import ServedModel
from gateway.generation.model_table import EncoderEntry, ModelEntry, ModelTable
from gateway.http.body import parse_object, read_body
from gateway.json_encoding import Json
from gateway.threads import off_loop

# Clients refuse an Ollama that is too old for them, so this is the release whose API we follow, not our own.
_OLLAMA_VERSION = "0.13.4"
_NEVER = "2200-01-01T00:00:00Z"


def openai_catalogue(models: ModelTable) -> APIRouter:
    router = APIRouter()
    started = int(time.time())

    def describe(entry: ModelEntry | EncoderEntry) -> Json:
        return {
            "id": entry.name,
            "object": "model",
            "created": started,
            "owned_by": "ktserve",
            "max_model_len": entry.context_length,
        }

    @router.get("/v1/models")
    async def list_models() -> Json:
        return {"object": "list", "data": [describe(entry) for entry in models.all]}

    @router.get("/v1/models/{name:path}")
    async def describe_model(name: str) -> Json:
        return describe(models.find_any(name))

    @router.get("/tokenizer_info")
    async def describe_tokenizer(model: str = "") -> Json:
        """lm-eval uses the server's tokenizer only if this answers."""
        entry = models.find(model)
        if entry.model is None:
            raise unavailable(str(entry.scheduler.outage))
        vocabulary = entry.model.vocabulary
        names = {"bos_token": vocabulary.bos, "eos_token": vocabulary.eos}
        return {name: vocabulary.special_text(token) or None for name, token in names.items()}

    return router


def ollama_catalogue(models: ModelTable) -> APIRouter:
    router = APIRouter(prefix="/api")
    started = timestamp()

    @router.get("/version")
    async def ollama_version() -> Json:
        return {"version": _OLLAMA_VERSION}

    @router.get("/tags")
    async def list_tags() -> Json:
        return {"models": [_ollama_entry(entry) | {"modified_at": started} for entry in models.all]}

    @router.get("/ps")
    async def list_loaded() -> Json:
        loaded = [
            _ollama_entry(entry) | {"expires_at": _NEVER, "context_length": entry.context_length}
            for entry in models.all
            if entry.context_length
        ]
        return {"models": loaded}

    @router.post("/show")
    async def show_model(request: Request) -> Json:
        entry = models.find_any(await _name_to_show(request) if len(models.all) > 1 else None)
        if isinstance(entry, EncoderEntry):
            entry.require_serving()
            architecture, capabilities = entry.architecture, ["embedding"] if entry.kind == "embedder" else []
        else:
            model = (await entry.wait_until_serving())[0].model
            architecture, capabilities = model.architecture, _capabilities(model, entry.reads_images)
        return {
            "modified_at": started,
            "details": _details(architecture),
            "parameters": f"num_ctx {entry.context_length}",
            "model_info": {
                "general.architecture": architecture,
                "general.basename": entry.name,
                f"{architecture}.context_length": entry.context_length,
            },
            "capabilities": capabilities,
        }

    return router


async def _name_to_show(request: Request) -> object:
    try:
        body = await read_body(request)
    except ClientDisconnect:
        raise ApiError(400, "The request ended early") from None
    fields = await off_loop(len(body), lambda: parse_object(body or b"{}"))
    return fields.get("model") or fields.get("name")  # the latter is from older clients


def _ollama_entry(entry: ModelEntry | EncoderEntry) -> Json:
    model = entry if isinstance(entry, EncoderEntry) else entry.model
    digest, size, architecture = (model.id, model.weight_bytes, model.architecture) if model else ("", 0, "")
    return {"name": entry.name, "model": entry.name, "digest": digest, "size": size, "details": _details(architecture)}


def _capabilities(model: ServedModel, reads_images: bool) -> list[str]:
    optional = {"insert": model.vocabulary.fim is not None, "thinking": model.can_think, "vision": reads_images}
    return ["completion", "tools", *(name for name, holds in optional.items() if holds)]


def _details(family: str) -> Json:
    unknown = ("parent_model", "format", "parameter_size", "quantization_level")  # typed clients need the keys
    return {"family": family, "families": [family], **dict.fromkeys(unknown, "")}
