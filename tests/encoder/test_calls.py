"""The gateway's client and the encoder's service over a real socket, with models whose work a test can hold."""

import asyncio
import contextlib
import tempfile
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

from encoder.calls import CallServer
from encoder.interface import InputError, TextInput
from encoder.service import Service
from gateway.errors import ApiError
from gateway.link.encoder_client import EncoderClient
from ktcore.encoder_messages import Embed, EncoderReady, ImageRun
from ktcore.link import Listener
from ktcore.settings import Settings

WIDTH = 1024
ROW_BYTES = 4 * WIDTH


def rows_of(image):
    """An image has a row for each of its bytes."""
    return np.random.default_rng(list(image)).random((len(image), WIDTH), np.float32)


class Tower:
    """An image that starts with `slow` runs torch modules until `may_finish` is set."""

    identity = b"first"

    def __init__(self):
        self.may_finish = threading.Event()
        self.started, self.finished = [], []

    def describe(self, image):
        if image == b"broken":
            raise InputError("it is cut off")
        return [7] * len(image), [ImageRun(0, len(image), 0, (1, len(image)))]

    def encode(self, image):
        self.started.append(image)
        while image.startswith(b"slow") and not self.may_finish.wait(0.002):
            torch.nn.Identity()(torch.zeros(1))
        self.finished.append(image)
        return rows_of(image) * (np.nan if image == b"nan" else 1)


class Embedder:
    context_length = 4096

    def __init__(self):
        self.batches = []

    def tokenize(self, task):
        return (TextInput(list(text.encode())) for text in task.inputs)

    def run(self, batch):
        self.batches.append([len(each.tokens) for each in batch])
        return np.array([[len(each.tokens), each.tokens[0]] for each in batch], np.float32)


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.002)


class Rig:
    def __init__(self, folder):
        self.settings = Settings(runtime_dir=folder)
        self.tower, self.embedder = Tower(), Embedder()
        self.client = self.new_client()

    def new_client(self, **settings):
        client = EncoderClient(self.settings.model_copy(update=settings), {"v": "tower", "e": "embedder"})
        client.connect()
        return client

    async def start(self, cache_bytes=2**20):
        service = Service(cache_bytes)
        await service.add_tower("v", self.tower, "cpu")
        await service.add_text_encoder("e", "embedder", self.embedder, "cpu")
        for record in (self.tower.started, self.tower.finished, self.embedder.batches):
            record.clear()
        self._listener = Listener(self.settings.encoder_socket)
        server = CallServer(service, self._listener, EncoderReady(service.models))
        self._server = asyncio.create_task(server.run(lambda: None))
        await until(lambda: self.client.outage is None)

    async def stop(self):
        self._server.cancel()
        await asyncio.wait([self._server])
        self._listener.close()
        await until(lambda: self.client.outage)

    async def ask(self, image, *client):
        """Returns once the encoder has the call, which a later call's answer proves."""
        digest = (await self.client.describe("v", image)).digest
        task = asyncio.create_task(self.client.encode("v", image, digest, client))
        await asyncio.sleep(0)
        await self.round_trip()
        return task

    async def round_trip(self):
        with contextlib.suppress(ApiError):
            await self.client.describe("v", b"broken")

    def count(self, name, **labels):
        samples = (sample for family in self.client.metrics.collect() for sample in family.samples)
        return sum(each.value for each in samples if each.name == name and labels.items() <= each.labels.items())


def with_rig(test):
    async def run():
        with tempfile.TemporaryDirectory() as folder:
            rig = Rig(Path(folder))
            await rig.start()
            try:
                await test(rig)
            finally:
                rig.tower.may_finish.set()
                rig.client.close()
                await rig.stop()

    return lambda: asyncio.run(run())


@with_rig
async def test_rows_of_several_slices_arrive_whole(rig):
    image = bytes(range(250)) * 5
    assert np.array_equal(await (await rig.ask(image)), rows_of(image))
    assert rig.count("ktserve:encoder_tokens_total") == len(image)


@with_rig
async def test_a_bad_image_is_the_clients_fault_and_bad_rows_are_ours(rig):
    with pytest.raises(ApiError, match="it is cut off") as refusal:
        await rig.client.describe("v", b"broken")
    with pytest.raises(ApiError, match="NaN") as failure:
        await (await rig.ask(b"nan"))
    assert (refusal.value.status, failure.value.status) == (400, 500)


@with_rig
async def test_layouts_and_texts_do_not_wait_behind_an_image(rig):
    slow = await rig.ask(b"slow")
    assert (await rig.client.describe("v", b"abc")).tokens == [7, 7, 7]
    assert (await rig.client.run("e", Embed(["ab"]))).values.tolist() == [[2, ord("a")]]
    assert not slow.done()
    slow.cancel()


@with_rig
async def test_keys_and_then_their_users_take_turns(rig):
    asks = [(b"slow", "a", "x"), (b"ax1", "a", "x"), (b"ax2", "a", "x"), (b"ay", "a", "y"), (b"b1", "b"), (b"b2", "b")]
    tasks = [await rig.ask(*each) for each in asks]
    rig.tower.may_finish.set()
    await asyncio.gather(*tasks)
    assert rig.tower.finished == [b"slow", b"b1", b"ay", b"b2", b"ax1", b"ax2"]


@with_rig
async def test_an_image_is_encoded_once_for_all_who_ask_even_if_the_first_leaves(rig):
    first, second = [await rig.ask(b"slow") for _ in range(2)]
    first.cancel()
    await rig.round_trip()
    rig.tower.may_finish.set()
    assert np.array_equal(await second, await (await rig.ask(b"slow")))
    assert rig.tower.started == [b"slow"]


@with_rig
async def test_the_cache_drops_the_least_recently_used_and_nothing_for_an_image_too_large(rig):
    await rig.stop()
    await rig.start(cache_bytes=2 * ROW_BYTES)
    for image in (b"a", b"b", b"a", b"c", b"big", b"a", b"c", b"b"):
        await (await rig.ask(image))
    assert rig.tower.started == [b"a", b"b", b"c", b"big", b"b"]
    assert rig.count("ktserve:encoder_calls_total", task="encode", outcome="cached") == 3


@pytest.mark.parametrize("gateway_leaves", [False, True])
def test_work_that_nobody_waits_for_is_dropped_even_halfway(gateway_leaves):
    @with_rig
    async def check(rig):
        tasks = [await rig.ask(b"slow"), await rig.ask(b"slow too")]
        await until(lambda: rig.tower.started)
        if gateway_leaves:
            rig.client.close()
            rig.client = rig.new_client()
            await until(lambda: rig.client.outage is None)
        for task in reversed(tasks):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await (await rig.ask(b"next"))
        assert rig.tower.finished == [b"next"]

    check()


@with_rig
async def test_texts_are_batched_by_length_and_answered_in_their_order(rig):
    texts = ["a" * 3, "b" * 1000, "c" * 3000, "d" * 900, "e" * 2]
    rows = await rig.client.run("e", Embed(texts))
    assert rows.values.tolist() == [[len(text), ord(text[0])] for text in texts]
    assert rows.num_tokens == 4905 and rig.embedder.batches == [[3000], [1000, 900], [3, 2]]


@with_rig
async def test_a_restart_loses_no_call_and_an_old_image_needs_no_encoder(rig):
    running, layout = await rig.ask(b"slow"), await rig.client.describe("v", b"slow")
    await rig.stop()
    assert await rig.client.describe("v", b"slow") == layout
    new = asyncio.create_task(rig.client.run("e", Embed(["a"])))
    rig.tower.may_finish.set()
    await rig.start()
    assert np.array_equal(await running, rows_of(b"slow")) and (await new).num_tokens == 1
    assert rig.count("ktserve:restarts_total", model_name="v") == 1


@with_rig
async def test_an_input_that_keeps_killing_the_encoder_fails_alone(rig):
    poison, innocent = await rig.ask(b"slow"), await rig.ask(b"fine")
    for _ in range(3):
        await until(lambda: rig.tower.started == [b"slow"])
        await rig.stop()
        await rig.start()
    with pytest.raises(ApiError, match="stopped 3 times"):
        await poison
    assert np.array_equal(await innocent, rows_of(b"fine"))


@with_rig
async def test_rows_of_a_replaced_tower_are_never_given_for_an_old_layout(rig):
    old = await rig.client.describe("v", b"abc")
    await rig.stop()
    rig.tower.identity = b"second"
    await rig.start()
    assert (await rig.client.describe("v", b"abc")).digest != old.digest
    with pytest.raises(ApiError, match="has been replaced"):
        await rig.client.encode("v", b"abc", old.digest)


@with_rig
async def test_a_call_gives_up_on_a_restart_that_makes_no_progress(rig):
    rig.client.close()
    rig.client = rig.new_client(recovery_timeout=0.05)
    await until(lambda: rig.client.outage is None)
    await rig.stop()
    with pytest.raises(ApiError, match=r"kt-encoder has stopped.*--recovery-timeout") as failure:
        await rig.client.run("e", Embed(["a"]))
    assert failure.value.status == 503 and rig.client.num_open == 0
    await rig.start()


@with_rig
async def test_a_model_that_the_encoder_left_out_is_not_healthy_unless_it_can_serve_text(rig):
    for name, kind in (("other", "embedder"), ("blind", "tower")):
        rig.client.metrics.add_model(name, kind)
    rig.client.require_serving("e")
    with pytest.raises(ApiError, match="has not loaded it"):
        rig.client.require_serving("other")
    with pytest.raises(ApiError, match="has not loaded it") as failure:
        await rig.client.run("other", Embed(["a"]))
    assert failure.value.status == 503
    assert rig.client.why_text_only("blind") and not rig.client.why_text_only("v")
    assert [rig.count("ktserve:healthy", model_name=name) for name in ("e", "v", "other", "blind")] == [1, 1, 0, 1]
