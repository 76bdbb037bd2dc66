"""The server that `ktserve bench` or `ktserve chat` starts for a MODEL. As a module, this file is its supervisor."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial

from ktcore.daemon import SUPERVISOR_PIPE_VARIABLE, run_daemon
from ktcore.errors import UserError
from ktcore.settings import Settings, variable_name
from ktserve import endpoint
from ktserve.supervisor import daemons_for, supervise

_HOST = "127.0.0.1"
_POLL_SECONDS = 0.05


def on_loopback(settings: Settings) -> Settings:
    """Only we talk to this server, in text, so it needs no TLS, page, store or encoder. Any free port will do."""
    update: dict[str, object] = {"host": _HOST, "ssl_certfile": None, "ssl_keyfile": None}
    update |= {"web": False, "store": False, "vision": False, "mmproj": None}
    with socket.create_server((_HOST, 0)) as probe:
        return settings.model_copy(update=update | {"port": probe.getsockname()[1]})


@contextlib.contextmanager
def running_server(settings: Settings, log: int | None = None) -> Iterator[str]:
    """Yields the URL of a healthy server. It stops when this context ends, or this process does.

    `log` is a descriptor for its messages, which otherwise go to our standard error.
    """
    read_end, write_end = os.pipe()
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, write_end)
        stack.callback(os.close, read_end)
        server = stack.enter_context(
            subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                env=_environment(settings) | {SUPERVISOR_PIPE_VARIABLE: str(read_end)},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,  # ours is for the report or the chat
                stderr=log,
                pass_fds=[read_end],
                start_new_session=True,  # Ctrl-C is for us, and we then stop it
            )
        )
        stack.callback(server.wait)
        stack.callback(server.terminate)
        while not endpoint.is_healthy(settings):
            if server.poll() is not None:
                raise UserError("the server stopped before it was ready")
            time.sleep(_POLL_SECONDS)
        yield f"http://{_HOST}:{settings.port}"


def _environment(settings: Settings) -> dict[str, str]:
    """Defaults are left out, since the supervisor makes a fresh runtime folder only if none is given."""
    ours = {variable_name(name) for name in Settings.model_fields}
    given = {variable_name(name) for name in settings.model_fields_set}
    inherited = {name: value for name, value in os.environ.items() if name.upper() not in ours}
    return inherited | {name: value for name, value in settings.to_variables().items() if name in given}


def _serve(settings: Settings) -> None:
    sys.exit(supervise(daemons_for(settings), settings, partial(endpoint.is_healthy, settings), greeting=""))


if __name__ == "__main__":
    run_daemon("ktserve", _serve)
