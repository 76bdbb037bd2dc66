"""Keep web pages from driving a server that has no key.

A browser sends a page's requests to any address, this machine's included. It names the page in Origin on all but
plain reads. A page whose DNS name has been pointed at us (rebinding) counts as our own, so its Host gives it away.
"""

import ipaddress
import socket
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from gateway.dialects.failures import error_response
from gateway.errors import ApiError
from ktcore.settings import Settings

PROBE_PATHS = ("/health", "/metrics")

# Other schemes (app, tauri, vscode-webview) belong to programs that the user has installed.
_WEB_SCHEMES = ("http", "https", "ftp", "ipfs", "ipns", "")
_DESKTOP_ORIGINS = ("http://tauri.localhost", "https://tauri.localhost")
# Nobody can register a name under these.
_PRIVATE_SUFFIXES = (".localhost", ".local", ".internal", ".home.arpa", ".lan", ".svc")


class RefuseForeignPages:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._origins = {*settings.origin_list, *_DESKTOP_ORIGINS}
        self._hosts = {*settings.host_list, settings.host.lower(), socket.gethostname().lower()}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            refusal = None if scope["path"] in PROBE_PATHS else self._refusal(scope)
        except ValueError:
            refusal = ApiError(400, "The Host or Origin header is malformed")
        await (error_response(scope["path"], refusal) if refusal else self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> ApiError | None:
        headers = Headers(scope=scope)
        origin, host = headers.get("origin", "").lower(), urlsplit("//" + headers.get("host", "").lower())
        if origin and (origin in self._origins or "*" in self._origins):
            return None
        is_page = bool(origin) and urlsplit(origin).scheme in _WEB_SCHEMES
        if is_page and urlsplit(origin).netloc != host.netloc:
            return _forbidden(f"Pages from {origin}", "--allowed-origins", "origin_not_allowed")
        # A proxy passes on a public name too, but with its own port.
        address, port = scope["server"]
        is_direct_and_local = (host.port or 80) == port and ipaddress.ip_address(address).is_loopback
        if (is_page or is_direct_and_local) and not self._is_ours(host.hostname or ""):
            return _forbidden(f"Requests addressed to {host.hostname}", "--allowed-hosts", "host_not_allowed")
        return None

    def _is_ours(self, name: str) -> bool:
        if name in self._hosts or "*" in self._hosts or "." not in name or name.endswith(_PRIVATE_SUFFIXES):
            return True
        try:
            ipaddress.ip_address(name)
        except ValueError:
            return False
        return True


def _forbidden(who: str, flag: str, code: str) -> ApiError:
    return ApiError(403, f"{who} may not use a server that has no key. Start it with {flag} or --api-key.", code=code)
