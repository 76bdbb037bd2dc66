"""Perplexity with each type of KV cache, and optionally llama.cpp's on the same file and text.

python -m benchmarks.perplexity MODEL [--quantize q8_0] [--kv-dtype f16 int16 int8] [--text FILE]
python -m benchmarks.perplexity MODEL.gguf --kv-dtype f16 --llama-perplexity PATH

The text is cut into windows, and the second half of each is scored. To compare with llama.cpp, the model must be
one that adds no start token. The default text is the language reference that ships with Python.
"""

import argparse
import math
import re
import statistics
import subprocess
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

from engine.backends.interface import Chunk
from engine.model import open_model
from engine.placement.capacity import PAGE_SIZE, Capacity
from engine.startup.backend import load_backend
from ktcore.files.checkpoint import open_checkpoint
from ktcore.files.locate import locate_model
from ktcore.hardware import usable_cores
from ktcore.settings import Settings
from ktcore.vocabulary.load import load_vocabulary


def our_losses(settings: Settings, text: str, size: int, windows: int) -> list[float]:
    """For each window, the mean negative log probability of its scored tokens."""
    files, pages = locate_model(settings), list(range(-(-size // PAGE_SIZE)))
    gguf = files.gguf_shards[0] if files.gguf_shards else None
    tokens = load_vocabulary(gguf, open_checkpoint(files).metadata, files.folder).encode(text)
    if len(tokens) < size:
        raise SystemExit(f"the text has {len(tokens)} tokens, fewer than one window of {size}")
    backend = load_backend(settings, open_model(settings, files), Capacity(len(pages), size, 64), None)
    tables = [[0] if spec.kind == "state" else pages for spec in backend.pools]
    scored, losses = range(size // 2, size - 1), []
    for start in range(0, min(windows, len(tokens) // size) * size, size):
        window = tokens[start : start + size]
        rows = zip(scored, backend.run([Chunk(window, 0, tables)], scored), strict=True)
        scores = (backend.sampler.score(row, window[position + 1], 0) for position, row in rows)
        losses.append(-statistics.fmean(score.logprob for score in scores))
    return losses


def describe_change(losses: list[float], baseline: list[float]) -> str:
    """Windows are paired, so the standard error is of the change and not of the text."""
    changes = [ours - theirs for ours, theirs in zip(losses, baseline, strict=True)]
    error = f" ± {statistics.stdev(changes) / math.sqrt(len(changes)):.2%}" if len(changes) > 1 else ""
    return f"{math.expm1(statistics.fmean(changes)):+.2%}{error}"


def peer_perplexity(program: str, model: str, text: str, size: int, windows: int) -> float:
    with tempfile.NamedTemporaryFile("w") as file:
        file.write(text)
        file.flush()
        command = [program, "-m", model, "-f", file.name, "-c", str(size), "--chunks", str(windows), "--no-escape"]
        output = subprocess.check_output([*command, "-t", str(usable_cores())], stderr=subprocess.STDOUT, text=True)
    return float(re.findall(r"PPL = ([\d.]+)", output)[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--quantize", choices=["q8_0", "q4_0"])
    parser.add_argument("--kv-dtype", nargs="+", choices=["f16", "int16", "int8"], default=["f16", "int16", "int8"])
    parser.add_argument("--llama-perplexity")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--window", type=int, default=512, help="tokens in each")
    parser.add_argument("--windows", type=int, default=20)
    options = parser.parse_args()
    if options.window < 4 or options.windows < 1:
        parser.error("there must be at least one window, of at least 4 tokens")
    text = options.text.read_text() if options.text else "\n".join(topics.values())
    baseline: list[float] = []
    for kv_dtype in options.kv_dtype:
        flags = {"quantize": options.quantize, "kv_dtype": kv_dtype, "cpu_infer": usable_cores()}
        losses = our_losses(
            Settings(model=options.model, backend="cpu", **flags), text, options.window, options.windows
        )
        change = f"  against {options.kv_dtype[0]} {describe_change(losses, baseline)}" if baseline else ""
        print(f"{kv_dtype:5} {math.exp(statistics.fmean(losses)):.4f}{change}")
        baseline = baseline or losses
    if options.llama_perplexity:
        peer = peer_perplexity(options.llama_perplexity, options.model, text, options.window, options.windows)
        print(
            f"peer {peer:.4f}  {options.kv_dtype[0]} against it {math.exp(statistics.fmean(baseline)) / peer - 1:+.2%}"
        )


if __name__ == "__main__":
    main()
