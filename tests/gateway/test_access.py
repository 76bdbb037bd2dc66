"""The API key, TLS and the listening address."""

import shutil
import socket
import ssl
import subprocess

import pytest

from gateway.server.listening import check_tls_files, listen
from ktcore.errors import UserError
from ktcore.settings import Settings
from tests.gateway.harness import chat_body, running_gateway
from tests.ports import free_port

KEY = "open-sesame"


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    if not shutil.which("openssl"):
        pytest.skip("making a certificate needs the openssl program")
    folder = tmp_path_factory.mktemp("tls")
    curve = "-pkeyopt ec_paramgen_curve:P-256"
    for command in (
        f"genpkey -algorithm EC {curve} -out key",
        f"genpkey -algorithm EC {curve} -out other-key",
        "pkey -in key -aes256 -passout pass:secret -out locked-key",
        "req -x509 -key key -subj /CN=test -addext subjectAltName=IP:127.0.0.1 -out certificate",
    ):
        subprocess.run(["openssl", *command.split()], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture(scope="module")
def guarded(model_folder, pem):
    trust = ssl.create_default_context(cafile=pem / "certificate")
    settings = {"ssl_certfile": pem / "certificate", "ssl_keyfile": pem / "key", "api_key": KEY, "log_level": "debug"}
    settings |= {"model_name": 'R1:"q4"', "max_new_tokens": 3, "temperature": 0.25}
    with running_gateway(model_folder, tls=trust, **settings) as gateway, gateway.scheduled() as scheduler:
        yield gateway, scheduler
        assert KEY not in gateway.log_path.read_text()


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Authorization": f"Bearer {KEY}"}, 200),
        ({"Authorization": f"bearer  {KEY}"}, 200),
        ({"x-api-key": KEY, "Authorization": "Bearer placeholder"}, 200),
        ({}, 401),
        ({"Authorization": KEY}, 401),
        ({"Authorization": f"Basic {KEY}"}, 401),
        ({"Authorization": f"Bearer {KEY[:-1]}"}, 401),
        ({"x-api-key": "sésame".encode()}, 401),
    ],
)
def test_key_is_checked(guarded, headers, status):
    gateway, _ = guarded
    assert gateway.http.get("/v1/models", headers=headers).status_code == status


def test_only_the_probes_are_open(guarded):
    gateway, _ = guarded
    assert [gateway.http.get(path).status_code for path in ("/health", "/metrics", "/unknown")] == [200, 200, 401]
    refused = gateway.http.post("/v1/chat/completions", json=chat_body())
    assert (refused.json()["error"]["code"], refused.headers["www-authenticate"]) == ("invalid_api_key", "Bearer")


def test_settings_supply_the_name_and_defaults(guarded):
    gateway, scheduler = guarded
    reply = gateway.http.post("/v1/chat/completions", json=chat_body(), headers={"x-api-key": KEY}).json()
    assert (reply["model"], reply["choices"][0]["message"]["content"]) == ('R1:"q4"', "Hel")
    sampling = scheduler.next_submit().sampling
    assert (sampling.temperature, sampling.top_k) == (0.25, 7)

    gateway.http.post("/v1/chat/completions", json=chat_body(max_tokens=50), headers={"x-api-key": KEY})
    assert scheduler.next_submit().max_tokens == 50


@pytest.mark.parametrize(
    ("certificate", "key", "words"),
    [
        (None, "key", "needs --ssl-certfile"),
        ("absent", "key", "--ssl-certfile .*absent cannot be read"),
        ("certificate", "absent", "--ssl-keyfile .*absent cannot be read"),
        ("certificate", None, "no --ssl-keyfile"),
        ("certificate", "other-key", "its own private key in --ssl-keyfile .*other-key"),
        ("key", "certificate", "must be a PEM certificate"),
        ("certificate", "locked-key", "locked-key needs a passphrase"),
    ],
)
def test_bad_tls_files_are_named(pem, certificate, key, words):
    with pytest.raises(UserError, match=words):
        check_tls_files(Settings(ssl_certfile=certificate and pem / certificate, ssl_keyfile=key and pem / key))


def test_unusable_host_is_named():
    with pytest.raises(UserError, match=r"--host 'a\.\.b'"):
        listen(Settings(host="a..b"))


@pytest.mark.parametrize(
    ("host", "key", "warns"), [("0.0.0.0", None, True), ("0.0.0.0", KEY, False), ("localhost", None, False)]
)
def test_warning_when_open_to_the_network(monkeypatch, caplog, host, key, warns):
    def bind_without_listening(address, family):
        bound = socket.socket(family)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(address)
        return bound

    settings = Settings(host=host, port=free_port(), api_key=key)
    monkeypatch.setattr(socket, "create_server", bind_without_listening)
    listen(settings).close()
    assert ("no --api-key" in caplog.text) == warns
