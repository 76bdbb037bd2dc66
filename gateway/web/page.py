"""Serves the page's files. They hold no secret and a browser cannot send a key for them, so they need none."""

import hashlib
from pathlib import Path

from starlette.datastructures import Headers
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

_FOLDER = Path(__file__).parent / "static"
# Not from the system's table of types, which may lack JavaScript or be wrong about it.
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; "
    "trusted-types 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "Cross-Origin-Opener-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",  # a link's host name could carry a conversation away
    "Cache-Control": "no-cache",  # so that modules of two releases never meet
}


class ServePage:
    """Everything is read at start, so no request names a file, and an upgrade does not change a running server."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._files = {
            f"/web/{path.relative_to(_FOLDER)}": _load(path) for path in _FOLDER.rglob("*") if path.suffix in _TYPES
        }
        self._files["/web/"] = self._files["/web/index.html"]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._response(scope) or self._app)(scope, receive, send)

    def _response(self, scope: Scope) -> Response | None:
        if scope["method"] == "GET" and scope["path"] in ("/", "/web"):
            return RedirectResponse("web/")  # relative, like all of the page's addresses, for a proxy's prefix
        if scope["method"] not in ("GET", "HEAD") or (file := self._files.get(scope["path"])) is None:
            return None
        if file.headers["ETag"] in Headers(scope=scope).get("if-none-match", ""):
            return Response(status_code=304, headers=_HEADERS | {"ETag": file.headers["ETag"]})
        return file


def _load(path: Path) -> Response:
    content = path.read_bytes()
    tag = f'"{hashlib.sha256(content).hexdigest()[:32]}"'
    return Response(content, headers=_HEADERS | {"ETag": tag}, media_type=_TYPES[path.suffix])
