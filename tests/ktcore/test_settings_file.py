import os
from pathlib import Path

import pytest

from ktcore.errors import UserError
from ktcore.flags import FlagParser

CLEAN = "# café\nKT_MODEL=/models/my model\n\nKT_PORT=8000\nKT_API_KEY=a#b$c=\n"


@pytest.fixture
def parse(tmp_path):
    def parse(content, *flags):
        path = tmp_path / "ktserve.conf"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return FlagParser("ktserve").parse(["--settings-file", str(path), *map(str, flags)])[0]

    return parse


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("cp1252"),
        "export KT_MODEL=\"/models/my model\"\n  KT_PORT = 8000  # ours\nKT_API_KEY='a#b$c='\nKT_HOST=",
        "model=“/models/my model”\n--port=8000\nkt_api_key=a#b$c=\n",
    ],
)
def test_every_way_to_save_it_reads_alike(parse, content):
    settings = parse(content)
    assert (settings.model, settings.port, settings.host) == ("/models/my model", 8000, "127.0.0.1")
    assert settings.api_key.get_secret_value() == "a#b$c="


def test_flags_beat_variables_which_beat_the_file(parse, monkeypatch):
    monkeypatch.setenv("KT_PORT", "2")
    monkeypatch.setenv("KT_TOP_K", "2")
    settings = parse("KT_PORT=1\nKT_TOP_K=1\nKT_CHUNK_SIZE=1", "--port", 3)
    assert (settings.port, settings.top_k, settings.chunk_size) == (3, 2, 1)
    assert "KT_SETTINGS_FILE" not in settings.to_variables()


def test_home_and_the_libraries_variables(parse, monkeypatch):
    monkeypatch.setattr(os, "environ", {"HOME": "/home/me", "HF_TOKEN": "mine"})
    settings = parse("KT_CACHE_DIR=$HOME/cache\nHF_HOME=${HOME}/hub\nHF_TOKEN=other")
    assert settings.cache_dir == Path("/home/me/cache")
    assert (os.environ["HF_HOME"], os.environ["HF_TOKEN"]) == ("/home/me/hub", "mine")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("\n\nKT_CACHE_LEN=1", "line 3: unknown setting KT_CACHE_LEN; did you mean KT_CACHE_LENS"),
        ("KT_CTX_SIZE=1", "unknown setting KT_CTX_SIZE; KT_CACHE_LENS sets the context"),
        ("# x\r\nKT_PORT=many", "line 2: KT_PORT should be a valid integer, not 'many'"),
        ("KT_API_KEY: hush", "line 1: expected NAME=VALUE"),
        ('KT_API_KEY="hush\nKT_MODEL=m"', "line 1: expected NAME=VALUE"),
        ("hush", "line 1: expected NAME=VALUE"),
        ("KT_API_KEY=hush\nKT_API_KEY_FILE=/key", "not both"),
        ("KT_ALLOWED_ORIGINS=example.com", r"KT_ALLOWED_ORIGINS should be \* or a list"),
        ("KT_ENGINE_URL=http://box:1", "KT_ENGINE_URL should be like tcp://"),
        (b"GGUF\0\0", "is not text"),
        pytest.param("#" * 2**21, "is larger than", id="huge"),
    ],
)
def test_a_mistake_is_placed_and_no_key_is_quoted(parse, content, words):
    with pytest.raises(UserError, match=words) as error:
        parse(content)
    assert "hush" not in str(error.value)


def test_the_key_may_come_from_a_file_which_must_hold_one(parse, tmp_path):
    path = tmp_path / "key"
    with pytest.raises(UserError, match="cannot be read"):
        parse("", "--api-key-file", path)
    path.write_bytes("secret \r\n".encode("utf-8-sig"))
    assert parse("KT_API_KEY=old", "--api-key-file", path).api_key.get_secret_value() == "secret"
    assert parse(f"KT_API_KEY_FILE={path}", "--api-key", "new").api_key.get_secret_value() == "new"
    path.write_text("\n")
    with pytest.raises(UserError, match="holds no key"):
        parse("", "--api-key-file", path)
