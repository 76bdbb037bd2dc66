"""Talks to an OpenAI-compatible server, and turns each way in which that fails into one clear line."""

import contextlib
import http.client
import json
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from ktcore.errors import UserError

Json = dict[str, Any]

_LISTING_SECONDS = 10
_LONGEST_QUOTE = 400
_LONGEST_ERROR_BYTES = 2**16
_REFUSALS = (400, 404, 405, 413, 422, 501)


class Refused(UserError):
    """The server will not take this request, but might take another."""


class Silence(UserError):
    """The server sent nothing in the time allowed."""


class ApiClient:
    def __init__(self, url: str, api_key: str | None) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.username or parts.port == 0:
                raise ValueError
        except ValueError:
            raise UserError("--url should look like http://127.0.0.1:10002") from None
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise UserError("--api-key has characters that an HTTP header cannot carry")
        self._kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        self._address = parts.netloc
        self._prefix = parts.path.rstrip("/") or "/v1"
        self._headers = {"Content-Type": "application/json"}
        self._headers |= {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self.url = f"{parts.scheme}://{self._address}{self._prefix}"

    def list_models(self) -> list[Json]:
        with self.exchange("/models", None, _LISTING_SECONDS) as response:
            return [model for model in json.load(response)["data"] if model["id"]]

    def choose_model(self, name: str | None) -> Json:
        try:
            models = self.list_models()
        except Refused:
            models = []
        if name:
            return next((model for model in models if model["id"] == name), {"id": name})
        # Our own server gives its first model to a request that names none. Another's order may mean nothing.
        if len(models) != 1 and not (models and models[0].get("owned_by") == "ktserve"):
            names = ", ".join(str(model["id"]) for model in models[:10]) or "no model"
            raise UserError(f"{self.url}/models lists {names}; check --url, or choose with --model-name")
        return models[0]

    @contextlib.contextmanager
    def exchange(self, route: str, body: Json | None, patience: float) -> Iterator[http.client.HTTPResponse]:
        url = self.url + route
        try:
            with contextlib.closing(self._kind(self._address, timeout=patience)) as connection:
                method, content = ("POST", json.dumps(body)) if body else ("GET", None)
                connection.request(method, self._prefix + route, content, self._headers)
                with connection.getresponse() as response:
                    _check_status(response, url)
                    yield response
        except TimeoutError:
            raise Silence(f"{url} did not answer within {patience:g} s") from None
        except (OSError, http.client.HTTPException) as error:
            raise UserError(f"cannot read {url}: {getattr(error, 'strerror', None) or repr(error)}") from error
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise UserError(f"{url} does not answer as the OpenAI API does") from error


def _check_status(response: http.client.HTTPResponse, url: str) -> None:
    if response.status in (401, 403):
        raise UserError(f"{url} answered {response.status}; give its key in KT_API_KEY or with --api-key")
    if response.status != 200:
        quote = _explanation(response.read(_LONGEST_ERROR_BYTES).decode(errors="replace"))
        raise (Refused if response.status in _REFUSALS else UserError)(f"{url} answered {response.status}: {quote}")


def raise_failure(chunk: Json) -> None:
    if chunk.get("error"):
        raise UserError(f"the server failed in mid-reply: {_explanation(json.dumps(chunk))}")


def _explanation(body: str) -> str:
    with contextlib.suppress(ValueError, LookupError, TypeError):
        body = str(json.loads(body)["error"]["message"])
    return body[:_LONGEST_QUOTE]
