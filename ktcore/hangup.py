"""SIGHUP, which has two meanings: from an operator it asks for a reload, and from a closing terminal for a stop.

The signal does not say which it is. So a SIGHUP stops the process only if its terminal goes at about the same time.
A server that was disowned, and lost its terminal long ago, still reloads.
"""

import logging
import math
import os
import queue
import signal
import threading
import time
from collections.abc import Callable

logger = logging.getLogger(__name__)

_LOOK_SECONDS = 0.25
# The shell passes SIGHUP on to its jobs either before or after the terminal has gone.
_SAME_EVENT_SECONDS = 3.0


def _reload_nothing() -> None:
    logger.warning("SIGHUP has no effect here: it makes a gateway that is serving read --api-key-file again")


_reload: Callable[[], None] = _reload_nothing
_hangups: queue.SimpleQueue[float] = queue.SimpleQueue()  # their times; a signal handler may safely add to this kind
_listener: threading.Thread | None = None


def listen(stop_signal: int | None = None) -> None:
    """For the rest of the process's life. When the terminal closes, the main thread gets `stop_signal`, if any."""
    global _listener
    if _listener is not None:
        return
    is_under_nohup = signal.signal(signal.SIGHUP, lambda *_: _hangups.put(time.monotonic())) == signal.SIG_IGN
    watches_terminal = stop_signal is not None and not is_under_nohup and _has_terminal()
    arguments = [stop_signal if watches_terminal else None]
    _listener = threading.Thread(target=_serve, args=arguments, name="hangup", daemon=True)
    _listener.start()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])  # `ktserve run` starts its daemons with it blocked


def reload_with(action: Callable[[], None]) -> None:
    """`action` runs at each SIGHUP, on a thread of its own."""
    global _reload
    _reload = action
    listen()


def _serve(stop_signal: int | None) -> None:
    if stop_signal and _serve_until_terminal_goes():
        logger.warning("the terminal has closed, so the server is stopping; start it with nohup to keep it running")
        signal.pthread_kill(threading.main_thread().ident or 0, stop_signal)
    while True:
        _hangups.get()
        _reload()


def _serve_until_terminal_goes() -> bool:
    """True if it goes with a SIGHUP."""
    last_hangup = -math.inf
    while _has_terminal():
        if (hangup := _next_hangup(_LOOK_SECONDS)) is not None:
            last_hangup = hangup
            if _has_terminal():
                _reload()
    return time.monotonic() - last_hangup < _SAME_EVENT_SECONDS or _next_hangup(_SAME_EVENT_SECONDS) is not None


def _next_hangup(seconds: float) -> float | None:
    try:
        return _hangups.get(timeout=seconds)
    except queue.Empty:
        return None


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NOCTTY | os.O_NONBLOCK))
    except OSError:
        return False
    return True
