"""Writes a synthetic GGUF, and runs it on the cpu backend and on llama.cpp by turns."""

import argparse
import json
import random
import shlex
import signal
import statistics
import subprocess
import time
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import gguf
import numpy as np

from benchmarks.expert_layer import alternate
from engine.backends.interface import Backend, Chunk
from engine.model import open_model
from engine.model.lookups import MAX_PRECEDING
from engine.placement.capacity import PAGE_SIZE, Capacity, page_size_for
from engine.startup.backend import load_backend
from engine.weights.tensor import Tensor
from ktcore.description import CacheSpec
from ktcore.files.locate import locate_model
from ktcore.hardware import usable_cores
from ktcore.settings import Settings

DECODE_TOKENS = 32
_REPEATS = 2  # each side's figure for a round is its best of these


def peer_parser(description: str | None, *, needs_peer: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--llama-bench", required=needs_peer, help="the path of a native build")
    parser.add_argument("--peer-flags", default="", help="for llama-bench, each with one value: --peer-flags='-fa off'")
    parser.add_argument("--isa")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--decode-rounds", type=int, help="by default --rounds; these are shorter, and so noisier")
    return parser


def write_header(
    path: Path,
    architecture: str,
    metadata: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
    aliases: Collection[str] = (),
) -> gguf.GGUFWriter:
    """Keys lack the architecture's prefix, and names lack ".weight". The file stays open for the tensors' data.

    A tensor in `aliases` takes no room, and so has the bytes of the next one. llama.cpp refuses such a file.
    """
    writer, types = gguf.GGUFWriter(path, architecture), gguf.GGUFValueType
    for key, value in {"attention.layer_norm_rms_epsilon": 1e-6, **metadata}.items():
        if isinstance(value, np.ndarray):
            writer.add_key_value(f"{architecture}.{key}", value.tolist(), types.ARRAY, types[value.dtype.name.upper()])
        else:
            kind = types.UINT32 if type(value) is int else types.get_type(value)
            writer.add_key_value(f"{architecture}.{key}", value, kind)
    writer.add_tokenizer_model("none")
    for name, tensor in tensors.items():
        shape = (tensor.count, tensor.rows, tensor.nbytes // (tensor.count * tensor.rows))
        stored = name if name.endswith((".bias", ".ssm_a")) else f"{name}.weight"
        room = 0 if name in aliases else tensor.nbytes
        writer.add_tensor_info(stored, shape, np.dtype(np.uint8), room, gguf.GGMLQuantizationType[tensor.format])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    return writer


def write_model(
    path: Path,
    architecture: str,
    metadata: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
    aliases: Collection[str] = (),
) -> None:
    writer = write_header(path, architecture, metadata, tensors, aliases)
    for name, tensor in tensors.items():
        matrices = [] if name in aliases else [tensor.read(matrix) for matrix in range(tensor.count)]
        writer.write_tensor_data(np.array(matrices, np.uint8))
    writer.close()


def chunk_of(backend: Backend[Any], text: list[int], start: int, count: int, slots: tuple[int, int]) -> Chunk:
    """Of a backend's only sequence. It reads the states in the first slot, and writes them to the second."""
    end = start + count

    def pages(spec: CacheSpec) -> list[int]:
        page_size = PAGE_SIZE if spec.kind == "window" else page_size_for(backend.pools)
        pool_size = backend.capacity.pool_size(spec)
        return [index % pool_size for index in range(-(-end // page_size))]

    tables = [[slots[0]] if spec.kind == "state" else pages(spec) for spec in backend.pools]
    return Chunk(text[start:end], start, tables, [(count, slots[1])], text[max(start - MAX_PRECEDING, 0) : start])


class OurBackend:
    """The cpu backend with one sequence of random tokens. Each timed run goes on from its end and leaves it as it was.

    State slot 0 holds the state at that end, and runs write to slot 1. A window's pool is a ring, which has room for
    the window and one step.
    """

    def __init__(
        self,
        path: Path,
        options: argparse.Namespace,
        prompt_tokens: int,
        max_depth: int = 0,
        *,
        scores_every_row: bool = False,
    ) -> None:
        settings = Settings(gguf_path=str(path), cpu_infer=options.threads, cpu_isa=options.isa)
        model = open_model(settings, locate_model(settings))
        page_size = page_size_for(model.description.cache_groups)
        tokens = max(prompt_tokens, DECODE_TOKENS)
        capacity = Capacity(-(-(max_depth + tokens) // page_size), tokens, tokens if scores_every_row else 1)
        self.backend = load_backend(settings, model, capacity, None)
        self._random, self._vocabulary = random.Random(0), range(model.description.vocab_size)
        self._tokens: list[int] = []

    @property
    def depth(self) -> int:
        return len(self._tokens)

    def fill(self, depth: int) -> None:
        """Lengthens the sequence to this many tokens."""
        while count := min(depth - self.depth, self.backend.capacity.tokens):
            start = self.depth
            self._tokens += self._random.choices(self._vocabulary, k=count)
            next(self.backend.run([chunk_of(self.backend, self._tokens, start, count, slots=(0, 0))], [count - 1]))

    def run(self, steps: int, step_size: int) -> float:
        """Tokens per second."""
        text, depth = self._tokens + self._random.choices(self._vocabulary, k=steps * step_size), self.depth
        starts = range(depth, len(text), step_size)
        chunks = [chunk_of(self.backend, text, start, step_size, (int(start > depth), 1)) for start in starts]
        outputs = list(range(step_size))[-self.backend.capacity.outputs :]
        start = time.perf_counter()
        for chunk in chunks:
            logits = next(self.backend.run([chunk], outputs))
        seconds = time.perf_counter() - start
        if not self.backend.sampler.is_finite(logits):
            raise SystemExit("the logits are not finite, so the speed would mean nothing")
        return steps * step_size / seconds

    def speed(self, steps: int, step_size: int) -> float:
        return max(self.run(steps, step_size) for _ in range(_REPEATS))


class LlamaBench:
    """One llama-bench for all the rounds, since it computes a depth only once in its life. It is stopped between turns.

    Its tests come in a fixed order: at each depth, every round of prefill and then every round of decode. It sleeps
    for a second before each, so it is stopped before its clock starts.
    """

    def __init__(self, path: Path, options: argparse.Namespace, prompt_tokens: int, depths: Sequence[int]) -> None:
        prompts, decodes = [prompt_tokens] * options.rounds, [DECODE_TOKENS] * (options.decode_rounds or options.rounds)
        lists = {"-p": prompts, "-n": decodes, "-d": depths}
        self._command = [
            *(options.llama_bench, "-m", str(path), "-t", str(options.threads), *shlex.split(options.peer_flags)),
            *(word for flag, values in lists.items() for word in (flag, ",".join(map(str, values)))),
            *("-r", str(_REPEATS), "--no-warmup", "--delay", "1", "-o", "jsonl"),
        ]
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()

    def speed(self, depth: int, prompt_tokens: int) -> float:
        """Runs the next test, which has to be at this depth, with a prompt of this size or, for decode, of none."""
        self._process = self._process or subprocess.Popen(self._command, stdout=subprocess.PIPE)
        assert self._process.stdout
        self._process.send_signal(signal.SIGCONT)
        line = self._process.stdout.readline()
        self._process.send_signal(signal.SIGSTOP)
        if not line:
            raise SystemExit(f"llama-bench ended early: {shlex.join(self._command)}")
        report = json.loads(line)
        if (report["n_depth"], report["n_prompt"]) != (depth, prompt_tokens):
            raise SystemExit("llama-bench ran its tests in another order: give each of --peer-flags only one value")
        return float(max(report["samples_ts"]))


def compare(path: Path, options: argparse.Namespace, prompt_tokens: int, titles: tuple[str, str]) -> None:
    """Compares at the start of a context. The titles are for decode and for a prompt that we take in one step."""
    with LlamaBench(path, options, prompt_tokens, depths=[0]) as peer:
        compare_at(OurBackend(path, options, prompt_tokens), peer, options, prompt_tokens, titles)


def compare_at(
    ours: OurBackend, peer: LlamaBench, options: argparse.Namespace, prompt_tokens: int, titles: tuple[str, str]
) -> None:
    """Prints a line for prefill and one for decode, at the depth that our sequence has reached."""
    for title, workload, prompt in ((titles[1], (1, prompt_tokens), prompt_tokens), (titles[0], (DECODE_TOKENS, 1), 0)):
        our_speed = partial(ours.speed, *workload)
        rounds = options.rounds if prompt else options.decode_rounds or options.rounds
        if options.llama_bench:
            figures = alternate(our_speed, partial(peer.speed, ours.depth, prompt), rounds)
            print("{:22} ours {:6.1f}  peer {:6.1f} tokens/s  ratio {:.2f}".format(title, *figures), flush=True)
        else:
            speed = statistics.median(our_speed() for _ in range(rounds))
            print(f"{title:22} ours {speed:6.1f} tokens/s", flush=True)
