"""The feed and the streamer on random experts, with workers that fill the ring from threads of this process."""

import os
import socket
from contextlib import ExitStack, closing, contextmanager
from unittest import mock

import numpy as np
import pytest
import torch

import cpp_ext
from benchmarks.random_weights import random_tensor
from benchmarks.stand_in import StandInCard
from engine.backends.cuda import driver
from engine.backends.cuda.expert_layer import ExpertTables
from engine.backends.cuda.feed import Feed
from engine.backends.cuda.matmul.torch_matmul import TorchMatmul
from engine.backends.cuda.streaming import Streamer, expert_bytes
from engine.experts.filling import FileReader, RingFiller, load_slice
from engine.experts.slicing import slice_experts
from engine.experts.staging import StagingRing
from engine.placement import stream_sizes
from engine.weights.gated import GatedBiases, GatedWeights
from engine.weights.native import NativeWeights
from engine.weights.tensor import from_array
from tests.cpp_ext.harness import normal

COUNT, HIDDEN, INNER, WORKERS = 12, 96, 64, 2
CPUS = sorted(os.sched_getaffinity(0))


def random_layer(format, seed):
    shapes = [(INNER, HIDDEN), (INNER, HIDDEN), (HIDDEN, INNER)]
    matrices = (random_tensor(format, COUNT, *shape, seed + part) for part, shape in enumerate(shapes))
    biases = (from_array(normal(COUNT, rows, seed=seed + part)) for part, (rows, _) in enumerate(shapes))
    return GatedWeights(*matrices, GatedBiases(*biases))


LAYERS = {0: random_layer("Q8_0", 0), 1: random_layer("MXFP4", 3), 2: random_layer("Q8_0", 6)}
SLOT_BYTES = stream_sizes.slot_bytes(LAYERS[0])


@pytest.fixture
def card(device):
    return StandInCard() if device.type == "cpu" else driver.Card(0)


@contextmanager
def fed(card, in_memory=LAYERS, in_files=LAYERS):
    """The ring has room for a few experts, and ends in the middle of one."""
    with closing(StagingRing(9 * SLOT_BYTES // 2, WORKERS)) as ring:
        for worker in range(WORKERS):
            device = cpp_ext.Device(2, cpp_ext.instruction_sets()[0])
            parts = {index: slice_experts(weights, worker, WORKERS) for index, weights in in_memory.items()}
            slices = {
                index: [load_slice(NativeWeights(device), part, from_file=False) for part in each]
                for index, each in parts.items()
            }
            reader = FileReader(in_files, worker, WORKERS, 1, CPUS)
            with ring.handing_over(worker) as descriptors:
                RingFiller(device, CPUS, LAYERS, slices, reader).start(*descriptors)
        yield Feed(ring, LAYERS, card)


def assert_fetches(feed, card, num_transfers):
    """All are asked for at once. Some have neighbouring slots, and some scattered ones."""
    random, transfers = np.random.default_rng(0), []
    for number in range(num_transfers):
        layer, experts = number % len(LAYERS), random.permutation(COUNT)[: 1 + number % 7]
        places = random.permutation(len(experts)) if number % 2 else np.arange(len(experts))
        offsets = (places * stream_sizes.slot_bytes(LAYERS[layer])).tolist()
        arena = torch.zeros(len(experts) * SLOT_BYTES, dtype=torch.uint8, device=card.device)
        transfers.append((feed.fetch(card, layer, experts, arena, offsets, card.record_event()), experts, offsets))
    for transfer, experts, offsets in transfers:
        feed.wait_until(lambda transfer=transfer: transfer.is_done)
        weights, arrived = LAYERS[transfer.layer], transfer.arena.cpu().numpy()
        for expert, offset in zip(experts, offsets, strict=True):
            for tensor, start in zip(weights, stream_sizes.matrix_offsets(weights), strict=False):
                expected = tensor.read(expert).reshape(-1)
                assert np.array_equal(arrived[offset + start :][: len(expected)], expected)


@pytest.mark.parametrize("pieces_per_ring", [2, 8])
def test_transfers_of_any_size_share_the_ring_and_read_no_file(card, pieces_per_ring, monkeypatch, caplog):
    monkeypatch.setattr("engine.backends.cuda.feed._PIECES_PER_RING", pieces_per_ring)
    with fed(card, in_files={}) as feed:
        assert feed.check()
        assert_fetches(feed, card, 25)
    assert caplog.messages == []


def test_wrong_bytes_from_the_workers_memory_make_them_read_the_files(caplog):
    card, wrong = StandInCard(), LAYERS | {1: random_layer("MXFP4", 9)}
    with fed(card, in_memory=wrong) as feed:
        assert feed.check()
        assert_fetches(feed, card, 4)
    (warning,) = caplog.messages
    assert "from the model's files" in warning
    with fed(card, wrong, wrong) as feed:
        assert not feed.check()


def test_a_silent_worker_blocks_nobody_and_a_dead_one_is_reported():
    card, arena = StandInCard(), torch.zeros(COUNT * SLOT_BYTES, dtype=torch.uint8)
    with closing(StagingRing(2000 * SLOT_BYTES, 1)) as ring:
        with ring.handing_over(0) as (_, descriptor):
            worker = socket.fromfd(descriptor, socket.AF_UNIX, socket.SOCK_SEQPACKET)
        feed = Feed(ring, LAYERS, card)
        transfers = [feed.fetch(card, 0, [3], arena, [0], card.record_event()) for _ in range(2000)]
        feed.poll()
        assert not any(transfer.is_done for transfer in transfers)
        worker.close()
        with pytest.raises(cpp_ext.WorkerLost, match="worker 0 has died"):
            feed.drain()


@contextmanager
def without_files():
    with ExitStack() as stack:
        for weights in LAYERS.values():
            for tensor in (*weights, *weights.biases):
                stack.enter_context(mock.patch.dict(vars(tensor), read=None))
        yield


def expected_sum(weights, x, ids, shares):
    total = np.zeros(x.shape)
    for token, choice in zip(*np.nonzero(ids >= 0), strict=True):
        expert = ids[token, choice]
        gate, up, down = (tensor.floats(expert).astype(float) for tensor in weights)
        gate_bias, up_bias, down_bias = (bias.floats()[expert] for bias in weights.biases)
        gates = gate @ x[token] + gate_bias
        inner = gates * (1 + np.tanh(gates / 2)) / 2 * (up @ x[token] + up_bias)
        total[token] += shares[token, choice] * (down @ inner + down_bias)
    return total


@contextmanager
def streaming(card, monkeypatch, spare=0):
    """A buffer has room for two experts, or three of the smaller ones. The card holds experts 4 and 9."""
    monkeypatch.setattr(stream_sizes, "_BUFFER_BYTES", 2 * SLOT_BYTES)
    layers = ExpertTables(card, LAYERS).layers
    for layer in layers.values():
        layer.host_places[[4, 9]] = 0
    with fed(card) as feed:
        streamer = Streamer(feed, layers)
        assert streamer.grow(card, spare) == (4 * 2 * SLOT_BYTES if spare else 0)
        yield streamer, feed
        feed.drain()


def assert_streams(streamer, card, index, experts=(2, 3, 5, 6, 8, 10, 11)):
    ids = np.random.default_rng(index).permutation(np.resize(np.int32([-1, *experts]), 27)).reshape(9, 3)
    inputs = normal(9, HIDDEN, seed=index), ids, normal(9, 3, seed=index)
    expected = expected_sum(LAYERS[index], *inputs)
    with without_files():
        total = streamer.run(TorchMatmul(), index, *(torch.from_numpy(each).to(card.device) for each in inputs))
    np.testing.assert_allclose(total.cpu(), expected, rtol=0, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize(("prefetched", "spare"), [([], 0), ([0, 1, 2], 0), ([0, 2], 2**30)])
def test_a_streamed_layer_adds_up_the_experts_that_are_not_held(card, prefetched, spare, monkeypatch):
    with streaming(card, monkeypatch, spare) as (streamer, _):
        streamer.begin(prefetched)  # as if this step then failed
        for _ in range(2):
            streamer.begin(prefetched)
            for index in LAYERS:
                assert_streams(streamer, card, index)


def test_the_experts_that_were_busy_in_the_last_step_are_prefetched_first(card, monkeypatch):
    with streaming(card, monkeypatch) as (streamer, feed):
        for num_in_vain in (4, 0):
            streamer.nbytes = 0
            streamer.begin([0])
            feed.drain()
            assert_streams(streamer, card, 0, [6, 7, 8, 10, 11])
            assert streamer.nbytes == (5 + num_in_vain) * expert_bytes(LAYERS[0])


def test_prefetched_experts_that_nobody_chose_are_dropped_unless_they_are_in_the_ring(monkeypatch):
    """Attention takes no time here, so the ring has only the first four."""
    card = StandInCard()
    with streaming(card, monkeypatch, spare=2**30) as (streamer, feed):
        streamer.begin([0])
        with mock.patch.object(StandInCard, "record_event", lambda _: mock.Mock(query=lambda: True)):
            assert_streams(streamer, card, 0, [1, 6, 11])
        feed.drain()
        assert (card.copies_aside, streamer.nbytes) == (6, 6 * expert_bytes(LAYERS[0]))


@pytest.mark.parametrize(("spare_gb", "buffers"), [(-1, 2), (0.5, 2), (2, 4), (11, 8), (80, 8)])
def test_the_memory_that_streaming_takes_for_deepseek(spare_gb, buffers):
    shapes = [(2048, 7168), (2048, 7168), (7168, 2048)]
    layers = [GatedWeights(*(random_tensor("Q4_K", 256, *shape) for shape in shapes))]
    assert (stream_sizes.ring_bytes(layers), stream_sizes.buffer_bytes(layers)) == (2**28, 5 * 3 * 2048 * 28 * 144)
    assert stream_sizes.count_buffers(layers, int(spare_gb * 2**30)) == buffers
