"""What the encoder does with a model that cannot be loaded, and with work that is stuck."""

import asyncio
import contextlib
import shutil
import tempfile
import threading

import pytest
import torch
from safetensors.torch import load_file, save_file

from encoder.lanes import Lane
from encoder.startup import load_and_serve
from gateway.errors import ApiError
from gateway.link.encoder_client import EncoderClient
from ktcore.encoder_models import find_encoder_model
from ktcore.errors import UserError
from ktcore.settings import Settings
from tests.encoder.test_calls import until
from tests.tiny_text_encoders import write_embedder
from tests.tiny_vision import encoded, picture, save_tiny_vision_model


def damage(folder):
    weights = load_file(folder / "model.safetensors")
    save_file({name: each * torch.nan for name, each in weights.items()}, folder / "model.safetensors")


@contextlib.contextmanager
def encoder_of(*folders):
    with tempfile.TemporaryDirectory() as runtime_dir:
        threads = torch.get_num_threads()  # which the encoder sets for this whole process
        settings = [Settings(model=str(each), runtime_dir=runtime_dir, encoder_threads=threads) for each in folders]
        models = list(map(find_encoder_model, settings))
        yield settings[0], load_and_serve(settings[0], models, {model.name: "cpu" for model in models})


def test_a_damaged_tower_leaves_its_model_with_text_and_the_others_with_images(tmp_path, caplog):
    save_tiny_vision_model("idefics3", tmp_path / "good")
    damage(shutil.copytree(tmp_path / "good", tmp_path / "bad"))

    async def check(settings, serving):
        server, client, image = asyncio.create_task(serving), EncoderClient(settings, {}), encoded(picture(20, 20))
        client.connect()
        await until(lambda: client.ready or server.done())
        assert (await client.describe("good", image)).runs
        with pytest.raises(ApiError, match=r"cannot read images: .*NaN") as refusal:
            await client.describe("bad", image)
        assert refusal.value.status == 400 and "bad serves text only" in caplog.text
        client.close()

    with encoder_of(tmp_path / "bad", tmp_path / "good") as (settings, serving):
        asyncio.run(check(settings, serving))


def test_a_damaged_embedder_is_found_before_any_request(tmp_path):
    damage(write_embedder(tmp_path / "bad"))
    with encoder_of(tmp_path / "bad") as (_, serving), pytest.raises(UserError, match=r"^bad: .*(NaN|not finite)"):
        asyncio.run(serving)


def test_only_reaching_another_module_counts_as_progress():
    lane, steps, reached = Lane("test"), threading.Semaphore(0), []

    def work():
        for number in range(2):
            reached.append(torch.nn.Identity()(number))
            steps.acquire(timeout=60)

    async def check():
        running = asyncio.create_task(lane.run((), work))
        for count in (1, 2):
            await until(lambda count=count: len(reached) == count)
            assert [lane.has_advanced(), lane.has_advanced()] == [True, False]
            steps.release()
        await running
        assert lane.has_advanced()

    asyncio.run(check())
