"""What a load reads, and what it leaves in the page cache, on real files."""

import os
import threading

import numpy as np
import pytest

import cpp_ext
from benchmarks.loading import cached_bytes, evict, load, write_float8
from engine.model import open_model
from engine.weights import page_cache, read_ahead
from engine.weights.chunk_claims import ChunkClaims
from engine.weights.extents import Extent
from engine.weights.native import NativeWeights
from engine.weights.page_cache import CHUNK_BYTES, FileChunk, read_chunk
from engine.weights.read_ahead import ReadAhead
from engine.weights.stored import MappedFiles
from engine.weights.tensor import concatenate
from ktcore import hardware
from ktcore.files.identity import weight_files
from ktcore.files.locate import locate_model
from ktcore.files.tensor_entry import TensorEntry
from ktcore.settings import Settings
from tests.gateway.harness import wait_until

CHUNKS = 40
WINDOW = read_ahead.window_for(CHUNKS * CHUNK_BYTES) // CHUNK_BYTES


@pytest.fixture(scope="module")
def noise(tmp_path_factory):
    path = tmp_path_factory.mktemp("noise") / "weights"
    path.write_bytes(np.random.default_rng(0).bytes(CHUNKS * CHUNK_BYTES))
    yield path
    path.unlink()


def make_cold(paths):
    evict(paths)
    if cached_bytes(paths):
        pytest.skip("the temporary folder is in RAM")


@pytest.fixture
def cold(noise, monkeypatch):
    monkeypatch.setattr(hardware, "available_memory", lambda: 2**40)
    make_cold([noise])
    return noise


def batches(path, numbers=range(CHUNKS)):
    return [[Extent(path, number * CHUNK_BYTES, 1, CHUNK_BYTES)] for number in numbers]


def run(path, claims, numbers=range(CHUNKS), on_batch=lambda index: None):
    with ReadAhead(batches(path, numbers), claims) as reading:
        go_through(reading, len(numbers), on_batch)


def go_through(reading, count, on_batch=lambda index: None):
    for index in range(count):
        reading.wait_for(index)
        on_batch(index)
        reading.release(index)


def cached_chunks(path):
    """Sampling a cold file fetches a few pages."""
    return round(cached_bytes([path]) / CHUNK_BYTES)


def test_a_cold_file_is_read_ahead_and_dropped_behind(cold, tmp_path):
    seen = []
    run(cold, ChunkClaims(tmp_path), on_batch=lambda _: seen.append(cached_chunks(cold)))
    assert min(seen) >= 1 and max(seen) < CHUNKS / 2
    assert cached_chunks(cold) == 0


@pytest.mark.parametrize(("ram", "kept"), [(2**40, CHUNKS), (2 * CHUNKS * CHUNK_BYTES, 0)])
def test_a_file_that_was_cached_stays_so_while_ram_is_plentiful(cold, tmp_path, monkeypatch, ram, kept):
    monkeypatch.setattr(hardware, "available_memory", lambda: ram)
    cold.read_bytes()
    with cold.open("rb") as file:
        try:
            os.preadv(file.fileno(), [bytearray(1)], 0, os.RWF_NOWAIT)
        except OSError as error:
            pytest.skip(f"this file system cannot say what is cached: {error}")
    run(cold, ChunkClaims(tmp_path))
    assert cached_chunks(cold) == kept


def test_an_older_kernel_is_advised_to_read_a_whole_chunk(cold, monkeypatch):
    monkeypatch.setattr(page_cache, "_FAULTS_READ_HUGE_PAGES", False)
    read_chunk(FileChunk(cold, 3))
    wait_until(lambda: cached_bytes([cold]) == CHUNK_BYTES)


def test_the_parts_of_a_file_that_are_not_copied_are_left_alone(cold, tmp_path):
    """As are a table and the experts of --mmap."""
    for number in range(10, 30):
        read_chunk(FileChunk(cold, number))
    run(cold, ChunkClaims(tmp_path), [*range(10), *range(30, 40)])
    assert cached_chunks(cold) == 20


def test_a_chunk_is_dropped_by_the_last_daemon_that_needs_it(cold, tmp_path):
    with ReadAhead(batches(cold, range(5)), ChunkClaims(tmp_path)) as slower:
        run(cold, ChunkClaims(tmp_path))
        assert cached_chunks(cold) == 5
        go_through(slower, 5)
    assert cached_chunks(cold) == 0


def test_a_worker_waits_for_one_that_is_late_or_behind(cold, tmp_path):
    done = [0, 0]
    leads = []

    def work(worker):
        def count(index):
            done[worker] = index
            if worker:
                threading.Event().wait(0.002)
                leads.append(done[0] - index)

        run(cold, claims[worker], on_batch=count)

    claims = [ChunkClaims(tmp_path, worker, 2) for worker in range(2)]
    early = threading.Thread(target=work, args=(0,))
    early.start()
    early.join(0.2)
    work(1)
    early.join()
    assert max(leads) <= WINDOW + 1
    assert cached_chunks(cold) == 0


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_worker_that_is_missing_or_frozen_does_not_stop_another(cold, tmp_path, monkeypatch, is_frozen):
    monkeypatch.setattr(read_ahead, "_PATIENCE_SECONDS", 0.05)
    other, seen = ChunkClaims(tmp_path, 1, 2), []
    if is_frozen:
        other.claim(FileChunk(cold, number) for number in range(CHUNKS))
    run(cold, ChunkClaims(tmp_path, 0, 2), on_batch=seen.append)
    assert (len(seen), cached_chunks(cold)) == (CHUNKS, CHUNKS * is_frozen)


@pytest.mark.parametrize("workers", [0, 2])
def test_an_fp8_checkpoint_is_read_once_and_never_held_twice(tmp_path, workers):
    folder = write_float8(tmp_path / "model", layers=2, experts=24)
    settings = Settings(
        model=str(folder), backend="cpu", mmap="none", cpu_infer=2, expert_workers=workers, runtime_dir=tmp_path
    )
    files = locate_model(settings)
    paths, weights = weight_files(files), sum(each.nbytes for each in open_model(settings, files).tensors.values())
    make_cold(paths)
    loaded = load(settings, is_sampled=True)
    # The smallest windows, and the chunks that the engine shares with the workers, count for much in so small a model.
    assert loaded.bytes_read < 1.25 * weights
    assert weights < loaded.peak_bytes < 1.5 * weights
    assert cached_bytes(paths) < 0.1 * weights
    for path in paths:
        path.unlink()


def stored(path, format, shape, offset=96):
    return MappedFiles().tensor("weight", TensorEntry(path=path, dtype=format, shape=shape, offset=offset, nbytes=0))


def test_tensors_that_are_cut_into_pieces_and_batches_arrive_whole(noise, tmp_path):
    large, small = stored(noise, "Q8_0", (2, 2501, 4096)), stored(noise, "F16", (70, 33, 20), offset=CHUNK_BYTES - 64)
    tensors = [large, large.take_rows(1, 2501, 2).take_columns(64, 4096), small, small.transpose()]
    tensors += [concatenate([small, small]), small.join_rows().split_rows(35)]
    device, counts = cpp_ext.Device(2, cpp_ext.instruction_sets()[0]), []
    weights = NativeWeights(device, counts.append)
    with weights.deferring(ChunkClaims(tmp_path)):
        loaded = [weights.matrices(tensor, from_file=False) for tensor in tensors]
    assert len(counts) > len(tensors) and sum(counts) == sum(tensor.nbytes for tensor in tensors)
    for tensor, matrices in zip(tensors, loaded, strict=True):
        expected = np.stack([tensor.read(matrix) for matrix in range(tensor.count)])
        cpp_ext.unpack(device, [(matrices, range(tensor.count), out := np.zeros_like(expected))], caller_helps=True)
        assert np.array_equal(out, expected)


def test_extents_follow_a_tensor_through_its_cuts(noise):
    tensor = stored(noise, "F32", (4, 10, 10))
    assert tensor.take_matrices(1, 4, 2).take_rows(2, 6).extents(1) == [Extent(noise, 96 + 1200 + 80, 4, 40)]
    assert tensor.take_matrices(1, 2).split_rows(2).extents(1) == [Extent(noise, 96 + 400 + 200, 5, 40)]
    assert tensor.transpose().take_rows(2, 6).extents(1) == [Extent(noise, 96 + 400, 1, 400)]


@pytest.mark.parametrize(
    ("resident", "matrix", "first_row", "rows", "message"),
    [
        (True, 2, 0, 32, "no such matrix"),
        (True, 0, 8, 24, "whole strips"),
        (True, 0, 0, 33, "whole strips"),
        (True, 0, 32, 32, "whole strips"),
        (False, 0, 0, 40, "stay in their file"),
    ],
)
def test_a_part_that_does_not_fit_is_refused(resident, matrix, first_row, rows, message):
    device = cpp_ext.Device(1, "portable")
    matrices = cpp_ext.Matrices(device, "Q8_0", 2, 40, 32, resident)
    with pytest.raises(ValueError, match=message):
        cpp_ext.Matrices.load_parts(device, [(matrices, matrix, first_row, np.zeros((rows, 34), np.uint8))])
