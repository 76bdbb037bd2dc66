"""With --web, the port opens before the model is downloaded or converted, so that the page can show both."""

import contextlib
import socket
import threading
from collections.abc import Iterator

from gateway.server.listening import open_port
from ktcore.settings import Settings
from ktserve.endpoint import page_url

# Connections wait in the port's backlog meanwhile. A model that is at hand is planned sooner, and needs no stand-in.
_PATIENCE_SECONDS = 2


@contextlib.contextmanager
def showing_progress(settings: Settings) -> Iterator[socket.socket | None]:
    """Yields the listening socket, if there is one. It stays open for the gateway, so the port never closes."""
    if not settings.web:
        yield None
        return
    listener, is_over = open_port(settings.host, settings.port), threading.Event()
    print(f"Watch it load at {page_url(settings)}#live", flush=True)
    thread = threading.Thread(target=_stand_in, args=(settings, listener, is_over), name="stand-in", daemon=True)
    thread.start()
    try:
        yield listener
    finally:
        is_over.set()
        thread.join()


def _stand_in(settings: Settings, listener: socket.socket, is_over: threading.Event) -> None:
    if not is_over.wait(_PATIENCE_SECONDS):
        from gateway.server.stand_in import serve_stand_in

        serve_stand_in(settings, listener, is_over)
