"""How fast a model loads from a cold disk, against the disk's sequential rate and a plain copy, and its peak of memory.

python -m benchmarks.loading [MODEL ...] [--workers N] [--threads N] [--folder DIR]

With no model it writes two of random weights into the folder: a Q4_K_M GGUF at DeepSeek-V3's shapes, and an FP8
checkpoint at Qwen3-30B-A3B's. It evicts only the model's own files from the page cache, and needs RAM for twice their
size. The disk is read with O_DIRECT, 16 MiB at a time. The copy goes into fresh huge pages, as a load must.
The peak is what the processes have allocated plus the files' pages in the cache. It is sampled in a round of its own.
"""

import argparse
import ctypes
import itertools
import json
import math
import mmap
import multiprocessing
import os
import re
import statistics
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path

import numpy as np

from benchmarks import real_shapes
from benchmarks.peer import write_model
from benchmarks.sparse_peer import format_of
from engine.experts.client import ExpertWorkers
from engine.experts.daemon import Worker
from engine.model import open_model
from engine.model.lookups import is_lookup_table
from engine.placement.capacity import Capacity
from engine.startup.backend import load_backend
from engine.weights.formats import FLOAT_FORMATS
from engine.weights.random_rows import random_rows
from engine.weights.tensor import Tensor, stack_shape
from ktcore.files.identity import weight_files
from ktcore.files.locate import locate_model
from ktcore.hardware import usable_cores
from ktcore.settings import Settings

_READ_BYTES = 16 << 20
_SAMPLE_SECONDS = 0.01
_CAPACITY = Capacity(pages=1, tokens=1, outputs=1)

_Entries = dict[str, tuple[str, tuple[int, ...]]]  # the type and shape of each stored tensor


@dataclass(frozen=True)
class Load:
    seconds: float
    bytes_read: int  # from the disk
    peak_bytes: int  # 0 unless it was sampled


def write_gguf(path: Path, experts: int = 32, **sizes: int) -> Path:
    shapes = real_shapes.deepseek2(range(3, 5), experts, 4096, **sizes)
    formats = {name: format_of(shapes.architecture, name, shape[-1]) for name, shape in shapes.tensors.items()}
    tensors = {
        name: _repeated_rows("F32" if len(shape) == 1 else formats[name], *stack_shape(shape))
        for name, shape in shapes.tensors.items()
    }
    write_model(path, shapes.architecture, shapes.metadata, tensors)
    return path


def _repeated_rows(format: str, count: int, rows: int, columns: int) -> Tensor:
    some = random_rows(format, min(rows, 7 if format in FLOAT_FORMATS else 67), columns, np.random.default_rng(0))
    return Tensor(format, count, rows, columns, lambda _: some[np.arange(rows) % len(some)])


def write_float8(folder: Path, layers: int = 3, experts: int = 128) -> Path:
    """A file for each layer, in safetensors' own order: by type, so the scales lie apart from the codes."""
    hidden, inner, vocabulary = 2048, 768, 4096
    config = {
        **{"model_type": "qwen3_moe", "hidden_size": hidden, "moe_intermediate_size": inner, "vocab_size": vocabulary},
        **{"num_hidden_layers": layers, "num_experts": experts, "num_experts_per_tok": 8, "head_dim": 128},
        **{"num_attention_heads": 32, "num_key_value_heads": 4, "max_position_embeddings": 4096, "rms_norm_eps": 1e-6},
        "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    }
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    codes = {"self_attn.q_proj": (4096, hidden), "self_attn.o_proj": (hidden, 4096)}
    codes |= dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (512, hidden))
    for part, shape in {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}.items():
        codes |= {f"mlp.experts.{expert}.{part}_proj": shape for expert in range(experts)}
    floats: dict[str, tuple[int, ...]] = {"mlp.gate": (experts, hidden)}
    floats |= dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (hidden,))
    floats |= dict.fromkeys(("self_attn.q_norm", "self_attn.k_norm"), (128,))
    layer: _Entries = {f"{name}.weight": ("F8_E4M3", shape) for name, shape in codes.items()}
    layer |= {f"{name}.weight_scale_inv": ("F32", (a // 128, b // 128)) for name, (a, b) in codes.items()}
    layer |= {f"{name}.weight": ("BF16", shape) for name, shape in floats.items()}
    shards = [{f"model.layers.{index}.{name}": entry for name, entry in layer.items()} for index in range(layers)]
    shards[0] |= dict.fromkeys(("model.embed_tokens.weight", "lm_head.weight"), ("BF16", (vocabulary, hidden)))
    shards[0]["model.norm.weight"] = "BF16", (hidden,)
    files = [f"model-{index + 1:05}-of-{layers:05}.safetensors" for index in range(layers)]
    weight_map = {name: file for file, shard in zip(files, shards, strict=True) for name in shard}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    for file, shard in zip(files, shards, strict=True):
        _write_safetensors(folder / file, shard)
    return folder


def _write_safetensors(path: Path, tensors: _Entries) -> None:
    widths, header, end = {"F32": 4, "BF16": 2, "F8_E4M3": 1}, {}, 0
    for name, (dtype, shape) in sorted(tensors.items(), key=lambda item: (-widths[item[1][0]], item[0])):
        start, end = end, end + widths[dtype] * math.prod(shape)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    noise = np.random.default_rng(0).integers(0, 56, _READ_BYTES, np.uint8)  # small and finite in every type
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for start in range(0, end, len(noise)):
            file.write(noise[: end - start].data)


def evict(paths: Sequence[Path]) -> None:
    for path in paths:
        with path.open("rb") as file:
            os.fdatasync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def cached_bytes(paths: Sequence[Path]) -> int:
    """Right only for files that this user may write to."""
    pages = 0
    for path in paths:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapping:
            address = np.frombuffer(mapping, np.uint8).ctypes.data
            is_cached = np.zeros(-(-len(mapping) // mmap.PAGESIZE), np.uint8)
            ctypes.CDLL(None).mincore(*map(ctypes.c_void_p, (address, len(mapping), is_cached.ctypes.data)))
            pages += int(np.count_nonzero(is_cached & 1))
    return pages * mmap.PAGESIZE


def disk_rate(paths: Sequence[Path]) -> float:
    buffer, total, started = _huge_pages(_READ_BYTES), 0, time.perf_counter()
    for path in paths:
        with os.fdopen(os.open(path, os.O_RDONLY | os.O_DIRECT), "rb", buffering=0) as file:
            while (count := file.readinto(buffer)) == _READ_BYTES:
                total += count
            total += count or 0
    return total / (time.perf_counter() - started)


def copy_rate(nbytes: int, threads: int) -> float:
    source, target = (np.frombuffer(_huge_pages(nbytes), np.uint8) for _ in range(2))
    source.fill(1)
    with ThreadPoolExecutor(threads) as pool:
        started = time.perf_counter()
        list(pool.map(np.copyto, np.array_split(target, threads), np.array_split(source, threads)))
        return nbytes / (time.perf_counter() - started)


def _huge_pages(nbytes: int) -> mmap.mmap:
    memory = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def load(settings: Settings, *, is_sampled: bool = False) -> Load:
    """Runs the engine's load and each worker's in processes of their own, from when all have opened the model."""
    context, paths = multiprocessing.get_context("fork"), weight_files(locate_model(settings))
    pipes, processes = [], []
    for worker in (None, *range(settings.expert_workers)):
        ours, theirs = context.Pipe()
        processes.append(context.Process(target=_load_one, args=(settings, worker, theirs), daemon=True))
        processes[-1].start()
        theirs.close()
        pipes.append(ours)
    for pipe in pipes:
        pipe.recv()

    def allocated() -> int:
        return sum(_counter(process.pid, "status", "RssAnon") for process in processes) * 1024

    before, peak, started = allocated(), 0, time.perf_counter()
    for pipe in pipes:
        pipe.send("load")
    loading, bytes_read = list(pipes), 0
    while loading:
        finished = wait(loading, _SAMPLE_SECONDS if is_sampled else None)
        bytes_read += sum(pipe.recv() for pipe in loading if pipe in finished)
        loading = [pipe for pipe in loading if pipe not in finished]
        if is_sampled:
            peak = max(peak, cached_bytes(paths) + allocated() - before)
    seconds = time.perf_counter() - started
    for process in processes:
        process.kill()
        process.join()
    return Load(seconds, bytes_read, peak)


def _load_one(settings: Settings, worker: int | None, parent: Connection) -> None:
    model, before = open_model(settings, locate_model(settings)), _counter(os.getpid(), "io", "read_bytes")
    parent.send("opened")
    parent.recv()
    loaded: object
    if worker is None:
        workers = ExpertWorkers(settings, model, _CAPACITY.tokens) if settings.expert_workers else None
        loaded = load_backend(settings, model, _CAPACITY, workers)
    else:
        loaded = Worker(settings.model_copy(update={"worker_index": worker}), model)
    parent.send(_counter(os.getpid(), "io", "read_bytes") - before)
    parent.recv()
    del loaded


def _counter(pid: int | None, file: str, name: str) -> int:
    return int(re.findall(rf"^{name}:\s*(\d+)", Path(f"/proc/{pid}/{file}").read_text(), re.MULTILINE)[0])


def report(settings: Settings, threads: int, rounds: int) -> None:
    files = locate_model(settings)
    paths, tensors = weight_files(files), open_model(settings, files).tensors
    nbytes = sum(tensor.nbytes for tensor in {each for name, each in tensors.items() if not is_lookup_table(name)})
    stored = sum(path.stat().st_size for path in paths)
    evict(paths)
    sampled, rates = load(settings, is_sampled=True), []
    for _ in range(rounds):
        evict(paths)
        # A virtual machine's first use of a page also faults in its host, which only the first copy pays.
        disk, copy = disk_rate(paths), max(copy_rate(stored, threads) for _ in range(2))
        ours = stored / load(settings).seconds
        rates.append((disk, copy, ours, ours / min(disk, copy)))
    disk, copy, ours, share = map(statistics.median, zip(*rates, strict=True))
    print(
        f"{files.name}, {nbytes / 1e9:.1f} GB, {settings.expert_workers} workers: disk {disk / 1e9:.2f}, "
        f"copy {copy / 1e9:.2f}, load {ours / 1e9:.2f} GB/s, {share:.0%} of the slower; "
        f"peak {sampled.peak_bytes / nbytes:.2f} times the weights; files read {sampled.bytes_read / stored:.2f} times"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", type=Path)
    parser.add_argument("--workers", type=int, nargs="+", default=[0, 2])
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--folder", type=Path, default=Path(), help="on the disk that is to be measured")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as written, tempfile.TemporaryDirectory() as runtime_dir:
        models = options.models or [write_gguf(Path(written, "q4_k_m.gguf")), write_float8(Path(written, "fp8"))]
        for model, workers in itertools.product(models, options.workers):
            settings = Settings(
                model=str(model),
                backend="cpu",
                mmap="none",
                cpu_infer=max(options.threads, workers),
                expert_workers=workers,
                runtime_dir=Path(runtime_dir),
            )
            report(settings, options.threads, options.rounds)


if __name__ == "__main__":
    main()
