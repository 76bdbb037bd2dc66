"""Writes a synthetic GGUF, and runs it on the cpu backend and on llama.cpp by turns."""

import argparse
import json
import subprocess
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from benchmarks.expert_layer import alternate
from engine.backends.interface import Backend, Chunk
from engine.model import open_model
from engine.placement.capacity import PAGE_SIZE, Capacity
from engine.startup.backend import load_backend
from engine.weights.tensor import Tensor
from ktcore.files.locate import locate_model
from ktcore.hardware import usable_cores
from ktcore.settings import Settings

_DECODE_TOKENS = 32
_REPEATS = 2  # each side's figure for a round is its best of these


def peer_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--llama-bench", required=True, help="the path of a native build")
    parser.add_argument("--isa")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=3)
    return parser


def write_model(path: Path, architecture: str, metadata: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    """Keys lack the architecture's prefix, and tensors have the engine's names."""
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in metadata.items():
        kind = gguf.GGUFValueType.UINT32 if isinstance(value, int) else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"{architecture}.{key}", value, kind)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_tokenizer_model("none")
    for name, tensor in tensors.items():
        shape = (tensor.count, tensor.rows, tensor.nbytes // (tensor.count * tensor.rows))
        stored = name if name.endswith((".bias", ".ssm_a")) else f"{name}.weight"
        writer.add_tensor_info(
            stored, shape, np.dtype(np.uint8), tensor.nbytes, gguf.GGMLQuantizationType[tensor.format]
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for tensor in tensors.values():
        writer.write_tensor_data(np.stack([tensor.read(matrix) for matrix in range(tensor.count)]))
    writer.close()


def compare(path: Path, options: argparse.Namespace, prompt_tokens: int, titles: tuple[str, str]) -> None:
    """Prints a line for decode, and one for a prompt that we take in one step."""
    settings = Settings(gguf_path=str(path), cpu_infer=options.threads, cpu_isa=options.isa)
    model = open_model(settings, locate_model(settings))
    pages = -(-max(prompt_tokens, _DECODE_TOKENS) // PAGE_SIZE)
    capacity = Capacity(pages, prompt_tokens, 1)
    ours = partial(_our_speed, load_backend(settings, model, capacity, None), model.description.vocab_size)
    peer = partial(_peer_speed, [options.llama_bench, "-m", str(path), "-t", str(options.threads)])
    decode = partial(ours, _DECODE_TOKENS, 1), partial(peer, 0, _DECODE_TOKENS)
    prefill = partial(ours, 1, prompt_tokens), partial(peer, prompt_tokens, 0)
    for title, sides in zip(titles, (decode, prefill), strict=True):
        figures = alternate(*sides, options.rounds)
        print("{:22} ours {:6.1f}  peer {:6.1f} tokens/s  ratio {:.2f}".format(title, *figures), flush=True)


def _our_speed(backend: Backend[Any], vocab_size: int, steps: int, step_size: int) -> float:
    pages, seconds = list(range(backend.capacity.pages)), []
    tables = [[0] if spec.kind == "state" else pages for spec in backend.pools]
    for tokens in np.random.default_rng().integers(0, vocab_size, (_REPEATS, steps, step_size)).tolist():
        start = time.perf_counter()
        for step in range(steps):
            chunk = Chunk(tokens[step], step * step_size, tables, [(step_size, 0)])
            logits = next(backend.run([chunk], [step_size - 1]))
        seconds.append(time.perf_counter() - start)
        if not backend.sampler.is_finite(logits):
            raise SystemExit("the logits are not finite, so the speed would mean nothing")
    return steps * step_size / min(seconds)


def _peer_speed(command: list[str], prompt_tokens: int, decoded_tokens: int) -> float:
    workload = ["-p", str(prompt_tokens), "-n", str(decoded_tokens), "-r", str(_REPEATS), "-o", "json"]
    report = subprocess.run([*command, *workload], capture_output=True, check=True).stdout
    return float(max(json.loads(report)[0]["samples_ts"]))
