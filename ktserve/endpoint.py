"""The gateway's address, as the supervisor checks it, polls it and shows it to the user."""

import http.client
import json
import shlex
import ssl
from collections.abc import Sequence

from gateway.server.listening import check_tls_files, open_port
from ktcore.files.text_encoders import text_encoder_kind
from ktcore.settings import Settings

_HEALTH_TIMEOUT_SECONDS = 1
_LOOPBACK_FOR_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_EXAMPLES: dict[str | None, tuple[str, dict[str, object]]] = {
    None: ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 64}),
    "embedder": ("/v1/embeddings", {"input": "Hello"}),
    "reranker": ("/v1/rerank", {"query": "A greeting", "documents": ["Hello", "Goodbye"]}),
}


def check_can_listen(settings: Settings) -> None:
    """Finds now what the gateway would find only after a download that may take hours."""
    open_port(settings.host, settings.port).close()
    check_tls_files(settings)


def is_healthy(settings: Settings) -> bool:
    connection = _connection(settings)
    try:
        connection.request("GET", "/health")
        return connection.getresponse().status == http.client.OK
    except (OSError, http.client.HTTPException):
        return False
    finally:
        connection.close()


def base_url(settings: Settings) -> str:
    host = _reachable_host(settings)
    return f"{'https' if settings.ssl_certfile else 'http'}://{f'[{host}]' if ':' in host else host}:{settings.port}"


def page_url(settings: Settings) -> str:
    return f"{base_url(settings)}/web/"


def ready_message(settings: Settings, others: Sequence[Settings] = ()) -> str:
    """`others` are the models after the first."""
    names = ", ".join(str(each.model_name) for each in (settings, *others))
    url = base_url(settings)
    page = f"Chat at {page_url(settings)}\n" if settings.web else ""
    advice = "Try it, with the key in $KT_API_KEY:" if settings.api_key else "Try it:"
    return f"Serving {names} at {url}\n{page}{advice}\n  {_curl_line(settings, url)}"


def _curl_line(settings: Settings, url: str) -> str:
    path, fields = _EXAMPLES[text_encoder_kind(settings)]
    body = {"model": settings.model_name, **fields}
    words = ["curl"]
    if settings.ssl_certfile:
        words.append("--insecure")  # a certificate names the public host, and seldom this address
    words += [shlex.quote(f"{url}{path}"), "-H 'Content-Type: application/json'"]
    if settings.api_key:
        words.append('-H "Authorization: Bearer $KT_API_KEY"')
    return " ".join([*words, "-d", shlex.quote(json.dumps(body))])


def _reachable_host(settings: Settings) -> str:
    return _LOOPBACK_FOR_WILDCARD.get(settings.host, settings.host)


def _connection(settings: Settings) -> http.client.HTTPConnection:
    host = _reachable_host(settings)
    if not settings.ssl_certfile:
        return http.client.HTTPConnection(host, settings.port, timeout=_HEALTH_TIMEOUT_SECONDS)
    # We are asking our own child, and send it nothing secret, so its certificate need not name this address.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    return http.client.HTTPSConnection(host, settings.port, timeout=_HEALTH_TIMEOUT_SECONDS, context=context)
