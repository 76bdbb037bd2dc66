"""Open the HTTP port and check the TLS files, turning each fault into one clear line."""

import errno
import ipaddress
import logging
import math
import os
import socket
import ssl

from ktcore.daemon import LISTENER_VARIABLE
from ktcore.errors import UserError
from ktcore.settings import Settings

logger = logging.getLogger(__name__)


def listen(settings: Settings) -> socket.socket:
    inherited = os.environ.pop(LISTENER_VARIABLE, None)
    listener = socket.socket(fileno=int(inherited)) if inherited else open_port(settings.host, settings.port)
    if not settings.api_key and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        warning = "listening on %s with no --api-key: anyone who can reach this port can use the model"
        logger.warning(warning, settings.host)
    _drop_silent_peers(listener, settings.client_timeout)
    return listener


def _drop_silent_peers(listener: socket.socket, timeout: float) -> None:
    """The kernel then resets a connection whose client stops reading or vanishes, which frees its work."""
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(1000 * timeout))
    # While a plain reply is generated nothing is sent, so only probes can find that the client's machine has gone.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
        listener.setsockopt(socket.IPPROTO_TCP, option, math.ceil(timeout / 4))


def open_port(host: str, port: int) -> socket.socket:
    try:
        # IPv4 first: clients that are told "localhost" do not all try IPv6.
        family, _, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM), key=lambda a: a[0])
    except (OSError, ValueError) as error:
        raise UserError(f"--host {host!r} is not an address or a known name: {error}") from error
    try:
        return socket.create_server(address, family=family)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise UserError(f"port {port} is already in use on {host}; choose another with --port") from error
        cause = os.strerror(error.errno) if error.errno else error
        raise UserError(f"cannot listen on --host {host} --port {port}: {cause}") from error


def check_tls_files(settings: Settings) -> None:
    certificate, key = settings.ssl_certfile, settings.ssl_keyfile
    if certificate is None:
        if key is not None:
            raise UserError("--ssl-keyfile needs --ssl-certfile")
        return
    for flag, path in (("--ssl-certfile", certificate), ("--ssl-keyfile", key or certificate)):
        try:
            path.open("rb").close()
        except OSError as error:
            raise UserError(f"{flag} {path} cannot be read: {error.strerror}") from error

    def refuse_to_prompt() -> str:
        raise UserError(f"the private key in {key or certificate} needs a passphrase; supply one that does not")

    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, refuse_to_prompt)
    except ssl.SSLError as error:
        key_source = f"--ssl-keyfile {key}" if key else "that file, as there is no --ssl-keyfile"
        raise UserError(
            f"--ssl-certfile {certificate} must be a PEM certificate, with its own private key in {key_source}"
        ) from error
