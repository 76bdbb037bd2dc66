"""Who may use the routes: an API key on all but the probes and the page, and CORS for the origins that were named."""

from collections.abc import Sequence

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from gateway.dialects.failures import error_response
from gateway.errors import ApiError
from gateway.observability.encoder_metrics import EncoderMetrics
from gateway.observability.metrics import Metrics
from gateway.server.keyring import Keyring
from gateway.server.origins import PROBE_PATHS, RefuseForeignPages
from gateway.web.page import ServePage
from ktcore import hangup
from ktcore.settings import Settings


def guard(app: ASGIApp, settings: Settings, metrics: Sequence[Metrics | EncoderMetrics] = ()) -> ASGIApp:
    keys = Keyring(settings, metrics)
    hangup.reload_with(keys.reload)
    app = RequireApiKey(app, keys) if keys else RefuseForeignPages(app, settings)
    if settings.web:
        app = ServePage(app)
    if not settings.origin_list:
        return app
    # Outermost, since a preflight request carries no key, and a page must be able to read its 401.
    return CORSMiddleware(app, settings.origin_list, allow_methods=["*"], allow_headers=["*"], expose_headers=["*"])


class RequireApiKey:
    """Leaves the request's `ApiKey` in `scope["auth"]`."""

    def __init__(self, app: ASGIApp, keys: Keyring) -> None:
        self._app = app
        self._keys = keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["auth"] = next(filter(None, map(self._keys.find, _offered_keys(scope))), None)
        if scope["auth"] or scope["path"] in PROBE_PATHS:
            await self._app(scope, receive, send)
            return
        message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
        error = ApiError(401, message, code="invalid_api_key")
        await error_response(scope["path"], error, {"WWW-Authenticate": "Bearer"})(scope, receive, send)


def _offered_keys(scope: Scope) -> list[bytes]:
    offers = []
    for name, value in scope["headers"]:
        scheme, _, credentials = value.partition(b" ")
        if name == b"x-api-key":
            offers.append(value.strip())
        elif name == b"authorization" and scheme.lower() == b"bearer":
            offers.append(credentials.strip())
    return offers
