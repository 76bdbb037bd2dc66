"""Who can reach the server, and how its processes find and wait for each other."""

import os
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, SecretStr

from ktcore.errors import UserError
from ktcore.settings.group import IGNORE_CASE, Group, UserPath


def _default_runtime_dir() -> Path:
    # After `su`, the variable still names the previous user's folder.
    session_dir = os.environ.get("XDG_RUNTIME_DIR", "")
    return Path(session_dir if os.access(session_dir, os.W_OK) else tempfile.gettempdir()) / f"ktserve-{os.getuid()}"


def _items(listing: str | None) -> list[str]:
    """Takes vLLM's JSON lists too. The brackets of an IPv6 address stay."""
    words = re.sub(r"""^\[(?![\da-f]*:[\da-f]*:)(.*)\]$""", r"\1", (listing or "").lower())
    return [item.rstrip("/") for item in re.findall(r"""[^\s,"']+""", words)]


def _each_matches(pattern: str, example: str) -> AfterValidator:
    def check(listing: str) -> str:
        if not all(item == "*" or re.fullmatch(pattern, item) for item in _items(listing)):
            raise ValueError(f"should be * or a list such as {example}")
        return listing

    return AfterValidator(check)


def _tcp_url(url: str) -> str:
    match = re.fullmatch(r"(?:tcp://)?((?:[\w.-]+|\[[\da-f:]+\]):(\d{1,5}))/?", url, re.IGNORECASE)
    if not match or not 0 < int(match[2]) < 2**16:
        raise ValueError("should be like tcp://10.0.0.5:10003")
    return f"tcp://{match[1]}"


_Origins = Annotated[str, _each_matches(r"[a-z][\w+.-]*://[^/*]+", "https://chat.example.com,http://localhost:3000")]
_Hosts = Annotated[str, _each_matches(r"[\w.-]+", "llm.example.com,gpu.example.com")]
_MediaHosts = Annotated[
    str,
    _each_matches(r"(?a)((\*\.)?[\w.-]+|\[[\da-f:.]+\])(:\d{1,5})?", "images.example.com,*.example.org,minio:9000"),
]
_TcpUrl = Annotated[str, AfterValidator(_tcp_url)]


@dataclass(frozen=True)
class TcpAddress:
    url: str
    key_file: Path


class ServiceSettings(Group):
    """Serving"""

    settings_file: UserPath | None = Field(
        None, description="a file of KT_NAME=VALUE lines, which flags and environment variables override"
    )
    host: str = Field("127.0.0.1", description="the address to listen on")
    port: int = Field(10002, ge=1, le=65535, description="the port to listen on")
    api_key: SecretStr | None = Field(
        None,
        description="the key that clients must send; set KT_API_KEY instead to keep it out of ps and the shell's "
        "history",
    )
    api_key_file: UserPath | None = Field(
        None, description="a file of API keys, each on a line as `KEY  # name`; SIGHUP reads it again"
    )
    share_prefix_cache: bool = Field(False, description="let API keys of different names share cached prefixes")
    web: bool = Field(False, description="serve a chat page, with a live view of the server, at /web/")
    allowed_origins: _Origins | None = Field(
        None, description="the origins whose web pages may call the server, or * for all"
    )
    allowed_hosts: _Hosts | None = Field(
        None, description="the public DNS names that a server with no API key answers to"
    )
    allowed_media_domains: _MediaHosts | None = Field(
        None, description="the hosts from which image URLs may be fetched, or * for all (default: none)"
    )
    ssl_keyfile: UserPath | None = Field(None, description="the unencrypted PEM key for HTTPS")
    ssl_certfile: UserPath | None = Field(None, description="the PEM certificate for HTTPS")

    max_queue: int = Field(
        4096, ge=1, description="the most generations that may be running or waiting; further requests get a 429"
    )
    recovery_timeout: float = Field(
        60, ge=0, description="seconds that a request waits for a restart that makes no progress"
    )
    step_timeout: float = Field(300, gt=0, description="seconds without progress after which a daemon counts as hung")
    drain_timeout: float = Field(30, ge=0, description="seconds that open requests get to finish after SIGTERM")
    client_timeout: float = Field(
        60, ge=1, le=86400, description="seconds after which a client that neither sends nor reads is dropped"
    )

    scheduler_url: _TcpUrl | None = Field(
        None, description="the scheduler's address, as tcp://HOST:PORT, if it is on another machine"
    )
    engine_url: _TcpUrl | None = Field(
        None, description="the engine's address, as tcp://HOST:PORT, if it is on another machine"
    )
    link_key_file: UserPath | None = Field(
        None, description="the keys that encrypt links between machines, made by `ktserve keys FILE`"
    )

    runtime_dir: UserPath = Field(
        default_factory=_default_runtime_dir, description="a private folder for sockets (default: in $XDG_RUNTIME_DIR)"
    )
    log_level: Annotated[Literal["debug", "info", "warning", "error"], IGNORE_CASE] = Field(
        "info", description="the lowest level of message that is logged"
    )
    log_prompts: bool = Field(False, description="write each request's prompt to the log")

    @property
    def origin_list(self) -> list[str]:
        return _items(self.allowed_origins)

    @property
    def host_list(self) -> list[str]:
        return _items(self.allowed_hosts)

    @property
    def media_host_list(self) -> list[str]:
        return _items(self.allowed_media_domains)

    @property
    def scheduler_socket(self) -> Path:
        return self.runtime_dir / "scheduler.sock"

    @property
    def engine_socket(self) -> Path:
        return self.runtime_dir / "engine.sock"

    @property
    def loading_socket(self) -> Path:
        return self.runtime_dir / "loading.sock"

    @property
    def encoder_socket(self) -> Path:
        return self.runtime_dir / "encoder.sock"

    @property
    def encoder_loading_socket(self) -> Path:
        return self.runtime_dir / "encoder-l.sock"  # no longer than the scheduler's, whose length is checked

    @property
    def scheduler_address(self) -> Path | TcpAddress:
        return self._tcp_address(self.scheduler_url) if self.scheduler_url else self.scheduler_socket

    @property
    def engine_address(self) -> Path | TcpAddress:
        return self._tcp_address(self.engine_url) if self.engine_url else self.engine_socket

    def notify_socket(self, index: int) -> Path:
        return self.runtime_dir / f"notify-{index}.sock"

    def worker_socket(self, index: int) -> Path:
        return self.runtime_dir / f"experts-{index}.sock"

    def _tcp_address(self, url: str) -> TcpAddress:
        if self.link_key_file is None:
            raise UserError(f"a link over TCP ({url}) needs --link-key-file; make one with `ktserve keys FILE`")
        return TcpAddress(url, self.link_key_file)
