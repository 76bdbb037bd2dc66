"""Who may use the routes: the API key on all but the probes and the page, and CORS for the origins that were named."""

import hashlib
import hmac
import secrets

from pydantic import SecretStr
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from gateway.dialects.failures import error_response
from gateway.errors import ApiError
from gateway.request import ApiKey
from gateway.server.origins import PROBE_PATHS, RefuseForeignPages
from gateway.web.page import ServePage
from ktcore.settings import Settings


def guard(app: ASGIApp, settings: Settings) -> ASGIApp:
    app = RequireApiKey(app, settings.api_key) if settings.api_key else RefuseForeignPages(app, settings)
    if settings.web:
        app = ServePage(app)
    if not settings.origin_list:
        return app
    # Outermost, since a preflight request carries no key, and a page must be able to read its 401.
    return CORSMiddleware(app, settings.origin_list, allow_methods=["*"], allow_headers=["*"], expose_headers=["*"])


class RequireApiKey:
    def __init__(self, app: ASGIApp, key: SecretStr) -> None:
        self._app = app
        self._key_digest = _digest(key.get_secret_value().encode(errors="surrogateescape"))
        self._key = ApiKey("", secrets.token_hex(8))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in PROBE_PATHS or any(self._is_key(offer) for offer in _offered_keys(scope)):
            scope["auth"] = self._key
            await self._app(scope, receive, send)
            return
        message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
        error = ApiError(401, message, code="invalid_api_key")
        await error_response(scope["path"], error, {"WWW-Authenticate": "Bearer"})(scope, receive, send)

    def _is_key(self, offer: bytes) -> bool:
        # Comparing digests hides the key's length as well as its bytes.
        return hmac.compare_digest(_digest(offer), self._key_digest)


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


def _offered_keys(scope: Scope) -> list[bytes]:
    offers = []
    for name, value in scope["headers"]:
        scheme, _, credentials = value.partition(b" ")
        if name == b"x-api-key":
            offers.append(value.strip())
        elif name == b"authorization" and scheme.lower() == b"bearer":
            offers.append(credentials.strip())
    return offers
