import asyncio
import base64
import random
from urllib.parse import quote

import pytest
from starlette.requests import Request

from gateway import limits
from gateway.errors import ApiError
from gateway.generation.image_sources import ImageReader, _is_match
from gateway.http import body
from gateway.http.responding import caller_of
from gateway.request import Image
from ktcore.settings import Settings
from tests.gateway.image_host import image_host

FILE = b"\xff\xd8\xff" + random.Random(0).randbytes(301)  # as a JPEG's does, its base64 starts like a path
LETTERS = base64.b64encode(FILE).decode()


@pytest.fixture
def host(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with image_host(FILE) as server:
        yield server


def read(*sources, hosts=("127.0.0.1",), **options):
    images = [Image(source, f"images[{index}]") for index, source in enumerate(sources)]
    return asyncio.run(ImageReader(images, hosts, **options).read())


def refusal(*sources, **options):
    with pytest.raises(ApiError) as caught:
        read(*sources, **options)
    assert caught.value.status == 400 and LETTERS[:20] not in caught.value.message
    return caught.value.message


@pytest.mark.parametrize("header", ["", "data:image/png;base64,", " DATA:text/plain;charset=utf-8;base64, ", "data:,"])
def test_base64_is_read_as_people_send_it(header):
    wrapped = base64.encodebytes(FILE).decode()
    forms = [LETTERS, LETTERS.rstrip("="), wrapped, wrapped.replace("\n", "\r\n"), quote(LETTERS, safe="")]
    forms += [base64.urlsafe_b64encode(FILE).decode(), f"{LETTERS}= \n"]
    assert read(*(header + form for form in forms)) == [FILE] * len(forms)


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("", "neither data nor a URL"),
        ("data:image/png;base64,", "neither data nor a URL"),
        (f"data:image/png;base64,{LETTERS[:40]}…", "not valid base64"),
        (f"b'{LETTERS}'", "not valid base64"),
        ("http://", "no http or https host"),
        ("http://127.0.0.1:port/", "not valid"),
        ("http://127.0.0.1:99999/", "no http or https host"),
    ],
)
def test_a_refusal_says_which_image_and_why(source, reason):
    message = refusal(LETTERS, source, LETTERS)
    assert message.startswith("images[1]: Could not process image 2 of 3: ") and reason in message


def test_a_local_file_is_never_read(tmp_path, host):
    path = tmp_path / "picture.jpg"
    path.write_bytes(FILE)
    for source in (str(path), path.as_uri()):
        assert "local paths are never read" in refusal(source)
    assert "Could not process image 1" in refusal(f"{host.url}/to?{path.as_uri()}")


def test_a_listed_host_is_asked_once_for_each_url(host):
    assert read(f"{host.url}/a", LETTERS, f" {host.url}/a\n", f"{host.url}/to?/b") == [FILE] * 4
    assert sorted(host.asked) == ["/a", "/b", "/to?/b"]


@pytest.mark.parametrize("hosts", [[], ["localhost"], ["127.0.0.1:1"]])
def test_no_other_host_is_asked(host, hosts):
    for url in (host.url, host.url.replace("//", "//localhost@")):
        assert "'127.0.0.1', which is not in --allowed-media-domains" in refusal(f"{url}/a", hosts=hosts)
    assert not host.asked


def test_a_redirect_is_checked_like_the_first_url(host):
    assert "redirects to 'localhost'" in refusal(f"{host.url}/to?http://localhost:{host.server_port}/a")
    assert len(host.asked) == 1


def test_nothing_is_fetched_for_a_request_that_fails_anyway(host):
    assert "image 2" in refusal(f"{host.url}/a", "?") and not host.asked


@pytest.mark.parametrize(
    ("path", "reason"),
    [
        ("/gone", "status 404"),
        ("/loop", "redirects more than 5 times"),
        ("/huge", f"larger than {limits.MAX_IMAGE_BYTES} bytes"),
        ("/endless", f"larger than {limits.MAX_IMAGE_BYTES} bytes"),
    ],
)
def test_a_host_that_misbehaves_is_a_400(host, path, reason):
    message = refusal(f"{host.url}/a", host.url + path)
    assert "image 2 of 2" in message and reason in message


def test_a_host_that_stalls_is_given_up(host, monkeypatch):
    monkeypatch.setattr(limits, "MAX_FETCH_SECONDS", 0.2)
    assert "not fetched within 0.2 seconds" in refusal(f"{host.url}/stalls")


def test_a_host_that_does_not_speak_tls_is_a_400(host):
    assert "could not be fetched (ConnectError)" in refusal(host.url.replace("http", "https"))


def test_the_limits_on_bytes_count_fetched_images_too(host, monkeypatch):
    monkeypatch.setattr(limits, "MAX_TOTAL_IMAGE_BYTES", 2 * len(FILE))
    assert read(LETTERS, host.url) == [FILE] * 2
    assert "image 3 of 3: with it, the request's images are larger" in refusal(LETTERS, LETTERS, host.url)
    monkeypatch.setattr(limits, "MAX_IMAGE_BYTES", len(FILE) - 1)
    assert "it is larger than" in refusal(LETTERS)


def test_old_images_that_cannot_be_had_are_left_out(host, monkeypatch):
    gone, unlisted = f"{host.url}/gone", f"http://localhost:{host.server_port}/a"
    assert read(gone, "?", unlisted, host.url, LETTERS, num_answered=4) == [None, None, None, FILE, FILE]
    assert "image 2 of 2: its URL answered with status 404" in refusal(gone, gone, num_answered=1)
    monkeypatch.setattr(limits, "MAX_TOTAL_IMAGE_BYTES", len(FILE))
    assert "the request's images are larger" in refusal(LETTERS, LETTERS, num_answered=2)


def test_fetched_bytes_count_among_the_open_bodies(host, monkeypatch):
    monkeypatch.setattr(body, "SMALL_BODY_BYTES", 0)
    monkeypatch.setattr(body, "MAX_OPEN_BODY_BYTES", len(FILE))

    async def fetch(scope, receive, send):
        images = [Image(host.url + path, path) for path in scope["paths"]]
        assert all(await ImageReader(images, ["127.0.0.1"], 2, caller_of(Request(scope)).hold_bytes).read())

    def ask(*paths):
        asyncio.run(app({"type": "http", "path": "/", "headers": [], "paths": paths}, None, None))

    app = body.LimitOpenBodies(fetch)
    with pytest.raises(ApiError) as caught:
        ask("/a", "/b")
    assert caught.value.status == 429
    ask("/a")  # the refused request's bytes were given back


def test_the_list_takes_names_wildcards_and_ports():
    patterns = Settings(allowed_media_domains='["A.example", "*.b.example", "c:9000", "[::1]"]').media_host_list

    def is_listed(name, port=443):
        return any(_is_match(pattern, name, port) for pattern in patterns)

    assert is_listed("a.example", 8080) and is_listed("x.y.b.example") and is_listed("c", 9000) and is_listed("[::1]")
    assert not any(map(is_listed, ["x.a.example", "a.example.org", "b.example", "xb.example", "c"]))
    assert Settings(allowed_media_domains="[::1]").media_host_list == ["[::1]"]
