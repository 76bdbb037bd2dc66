"""Get the bytes of a request's images, from base64 or from the hosts that the operator lists. No file is ever read."""

import asyncio
import binascii
import functools
import logging
import re
from collections.abc import Callable, Sequence
from urllib.parse import unquote

import httpx2

from gateway import limits
from gateway.errors import ApiError
from gateway.request import Image
from gateway.threads import off_loop

logger = logging.getLogger(__name__)

_SCHEME = re.compile(r"\s*([a-z][a-z0-9+.-]{0,30}):", re.IGNORECASE)
_DATA_HEADER = re.compile(r"\s*data:[^,]{0,1024},", re.IGNORECASE)
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_DECODING_SPEEDUP = 16  # over tokenizing, by which the pools of threads go
_MAX_CONNECTIONS = 8  # for one request
_DEFAULT_PORTS = {"http": 80, "https": 443}
# A compressed body could unpack to any size, and image files are compressed already.
_HEADERS = {"accept": "image/png, image/jpeg, image/webp, image/gif", "accept-encoding": "identity"}
_SEND_BASE64 = "send the image as base64"


class _Unreadable(Exception):
    """Says why, in words that hold nothing of the image."""


class _TooManyBytes(_Unreadable):
    """No one image is at fault."""


def image_error(images: Sequence[Image], index: int, reason: str, status: int = 400) -> ApiError:
    """At the words "Could not process image", Claude Code takes the image out of its conversation."""
    param = images[index].param
    message = f"{param}: Could not process image {index + 1} of {len(images)}: {reason}"
    return ApiError(status, message, param=param, code="invalid_image" if status == 400 else None)


class ImageReader:
    """Reads one request's images, and owns the count of their bytes.

    A client sends its whole history with every request, so refusing an old image, such as one whose URL has expired,
    would end the conversation. The first `num_answered` are therefore left out if they cannot be read.
    """

    def __init__(
        self,
        images: Sequence[Image],
        allowed_hosts: Sequence[str],
        num_answered: int = 0,
        hold_bytes: Callable[[int], None] = lambda count: None,
    ) -> None:
        self._images = images
        self._allowed_hosts = allowed_hosts
        self._num_answered = num_answered
        self._hold_bytes = hold_bytes
        self._num_bytes = 0
        self._has_warned = False

    async def read(self) -> list[bytes | None]:
        """Nothing is fetched until all that can be checked without the network has been."""
        sources: dict[int, bytes | httpx2.URL] = {}
        for index, image in enumerate(self._images):
            try:
                sources[index] = await self._decoded_or_url(image.source)
            except _Unreadable as reason:
                self.give_up(index, reason)
        # Each with the first image that has it. New images go first, so old hosts that stall cannot use up their time.
        urls: dict[httpx2.URL, int] = {}
        for index in sorted(sources, key=lambda index: index < self._num_answered):
            if isinstance(source := sources[index], httpx2.URL):
                urls.setdefault(source, index)
        fetched = await self._fetch_all(urls) if urls else {}
        found = map(sources.get, range(len(self._images)))
        return [fetched.get(each) if isinstance(each, httpx2.URL) else each for each in found]

    def give_up(self, index: int, reason: Exception | str) -> None:
        """Refuses the request, unless the image is an old one."""
        error = image_error(self._images, index, str(reason))
        if index >= self._num_answered or isinstance(reason, _TooManyBytes):
            raise error from None
        if not self._has_warned:
            logger.warning("leaving unreadable images out of a history, the first being %s", error.message)
        self._has_warned = True

    async def _decoded_or_url(self, source: str) -> bytes | httpx2.URL:
        scheme = match[1].lower() if (match := _SCHEME.match(source)) else "data"
        if scheme in _DEFAULT_PORTS:
            return self._checked(source.strip())
        if scheme != "data":
            raise _Unreadable(f"only http and https URLs are fetched, and local paths are never read; {_SEND_BASE64}")
        content = await off_loop(len(source) // _DECODING_SPEEDUP, functools.partial(_decode, source))
        self._count(len(content), len(content))
        return content

    def _count(self, num_new: int, file_size: int) -> None:
        if file_size > limits.MAX_IMAGE_BYTES:
            raise _Unreadable(f"it is larger than {limits.MAX_IMAGE_BYTES} bytes")
        self._num_bytes += num_new
        if self._num_bytes > limits.MAX_TOTAL_IMAGE_BYTES:
            raise _TooManyBytes(f"with it, the request's images are larger than {limits.MAX_TOTAL_IMAGE_BYTES} bytes")

    def _checked(self, address: str | httpx2.URL, subject: str = "its URL names") -> httpx2.URL:
        """The URL is parsed once, by the library that will connect to it."""
        try:
            url = httpx2.URL(address)
            host = url.raw_host.decode("ascii")
        except (httpx2.InvalidURL, ValueError):
            raise _Unreadable("its URL is not valid") from None
        if url.scheme not in _DEFAULT_PORTS or not host or not 0 < (port := _port_of(url)) < 2**16:
            raise _Unreadable(f"{subject} no http or https host")
        host = f"[{host}]" if ":" in host else host
        if not any(_is_match(pattern, host, port) for pattern in self._allowed_hosts):
            raise _Unreadable(f"{subject} {host[:255]!r}, which is not in --allowed-media-domains; {_SEND_BASE64}")
        return url

    async def _fetch_all(self, urls: dict[httpx2.URL, int]) -> dict[httpx2.URL, bytes]:
        deadline = asyncio.get_running_loop().time() + limits.MAX_FETCH_SECONDS
        fetched: dict[httpx2.URL, bytes] = {}
        waiting = iter(urls.items())

        async def fetch_in_turn(client: httpx2.AsyncClient) -> None:
            for url, index in waiting:
                try:
                    fetched[url] = await self._fetch(client, url, deadline)
                except _Unreadable as reason:
                    self.give_up(index, reason)

        # Making a client may read the system's certificates.
        async with await off_loop(0, lambda: httpx2.AsyncClient(headers=_HEADERS, timeout=None)) as client:
            try:
                async with asyncio.TaskGroup() as group:
                    for _ in range(_MAX_CONNECTIONS):
                        group.create_task(fetch_in_turn(client))
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from None
        return fetched

    async def _fetch(self, client: httpx2.AsyncClient, url: httpx2.URL, deadline: float) -> bytes:
        try:
            async with asyncio.timeout_at(deadline):
                for _ in range(limits.MAX_REDIRECTS + 1):
                    async with client.stream("GET", url, follow_redirects=False) as response:
                        if response.next_request is None:
                            return await self._download(response)
                        url = self._checked(response.next_request.url, "its URL redirects to")
        except TimeoutError:
            raise _Unreadable(f"its URL was not fetched within {limits.MAX_FETCH_SECONDS} seconds") from None
        except (httpx2.HTTPError, httpx2.InvalidURL, ValueError) as error:  # their text may quote the host's reply
            raise _Unreadable(f"its URL could not be fetched ({type(error).__name__})") from None
        raise _Unreadable(f"its URL redirects more than {limits.MAX_REDIRECTS} times")

    async def _download(self, response: httpx2.Response) -> bytes:
        if response.status_code != 200:
            raise _Unreadable(f"its URL answered with status {response.status_code}")
        if (declared := response.headers.get("content-length", "")).isdecimal():
            self._count(0, int(declared))
        content = bytearray()
        async for chunk in response.aiter_raw():
            self._count(len(chunk), len(content) + len(chunk))
            self._hold_bytes(len(chunk))
            content += chunk
        return await off_loop(len(content) // _DECODING_SPEEDUP, lambda: bytes(content))


def _port_of(url: httpx2.URL) -> int:
    return _DEFAULT_PORTS[url.scheme] if url.port is None else url.port


def _is_match(pattern: str, host: str, port: int) -> bool:
    name = pattern.removesuffix(f":{port}")
    return name in ("*", host) or (name.startswith("*.") and host.endswith(name[1:]))


def _decode(source: str) -> bytes:
    """Takes a data URL of any media type, line breaks, the URL-safe alphabet, percent escapes and missing padding."""
    text = source[header.end() :] if (header := _DATA_HEADER.match(source)) else source
    letters = (unquote(text) if "%" in text else text).encode().translate(_FROM_URL_SAFE, b" \t\r\n").rstrip(b"=")
    if not letters:
        raise _Unreadable(f"it holds neither data nor a URL, and the server keeps no files; {_SEND_BASE64}")
    try:
        return binascii.a2b_base64(letters + b"=" * (-len(letters) % 4), strict_mode=True)
    except binascii.Error:
        hint = "" if header else ", and local paths are never read"
        raise _Unreadable(f"it is not valid base64{hint}") from None
