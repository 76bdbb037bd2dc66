"""When the gateway waits for a kt-encoder, and when a model with a tower does without one."""

import asyncio
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from gateway.generation.model_table import ModelEntry, ModelTable
from gateway.server.encoder_keeper import EncoderKeeper
from ktcore.encoder_lock import holding_encoder_lock
from ktcore.errors import UserError
from ktcore.flags import FlagParser
from ktcore.settings import Settings
from tests.tiny_text_encoders import write_embedder

LOADING_ENCODER = """
import sys
from ktcore.encoder_lock import holding_encoder_lock
from ktcore.settings import Settings
with holding_encoder_lock(Settings(runtime_dir=sys.argv[1])):
    print(flush=True)
    input()
"""


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def waits_for_encoder(folder, *words):
    models, _ = FlagParser("kt-gateway").parse_models([*map(str, words), "--runtime-dir", str(folder)])
    keeper, entry = EncoderKeeper(models[0]), ModelEntry("chat", SimpleNamespace(reads_images=True), None, None)
    for settings in models:
        keeper.adopt(settings)

    async def check():
        keeper.check(ModelTable([entry], keeper.entries))
        keeper.client.close()

    asyncio.run(check())
    return entry.reads_images


def test_only_settings_that_ask_for_an_encoder_make_it_wait(folder):
    (sections := folder / "settings").write_text(f"[chat]\nKT_MODEL={folder}\n[other]\nKT_MODEL={folder}/.\n")
    assert not waits_for_encoder(folder, folder)
    assert not waits_for_encoder(folder, "--settings-file", sections)
    assert waits_for_encoder(folder, folder, "--vision")
    assert waits_for_encoder(folder, folder, "--mmproj", folder / "mmproj.gguf")
    assert waits_for_encoder(folder, folder, write_embedder(folder / "embedder"))


def test_it_waits_under_the_supervisor(folder, monkeypatch):
    for name, value in Settings(model=str(folder)).to_variables().items():
        monkeypatch.setenv(name, value)
    assert waits_for_encoder(folder)


def test_an_encoder_that_began_to_load_first_counts_and_one_that_was_killed_does_not(folder):
    words = [sys.executable, "-c", LOADING_ENCODER, folder]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as encoder:
        encoder.stdout.readline()
        assert waits_for_encoder(folder, folder)
        with pytest.raises(UserError, match="another kt-encoder"), holding_encoder_lock(Settings(runtime_dir=folder)):
            pass
        encoder.kill()
    assert not waits_for_encoder(folder, folder)
