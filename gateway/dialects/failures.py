"""An error in the shape that the route's clients read."""

from collections.abc import Mapping

from starlette.responses import Response

from gateway.dialects.anthropic import reply as anthropic
from gateway.dialects.llama_server import reply as llama_server
from gateway.dialects.ollama import reply as ollama
from gateway.dialects.openai import reply as openai
from gateway.errors import ApiError
from gateway.json_encoding import Json, to_json


def error_response(path: str, error: ApiError, headers: Mapping[str, str] | None = None) -> Response:
    retry = {} if error.retry_after is None else {"Retry-After": str(error.retry_after)}
    return Response(to_json(_body(path, error)), error.status, {**retry, **(headers or {})}, "application/json")


def _body(path: str, error: ApiError) -> Json:
    if path.startswith("/v1/messages"):
        return anthropic.error_body(error)
    if path.startswith("/api/"):
        return ollama.error_body(error)
    if path == "/infill":
        return llama_server.error_body(error)
    return openai.error_body(error)
