"""Time to first token with an image, on ktserve and on a peer's server, turn about.

python -m benchmarks.images MODEL.gguf -- PATH/llama-server -m MODEL.gguf --mmproj MMPROJ.gguf -t 2 -np 2 -c 8192

Each round sends a new image, and then the next turn of that conversation. Last, a new image is sent while another
reply streams, to find that stream's longest gap. The peer's command gets `--port N` appended, and may be left out.
"""

import argparse
import base64
import contextlib
import io
import itertools
import shlex
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx
import numpy as np
from PIL import Image

from benchmarks.serving import KTSERVE, started, timed_post

_TOKENS_BEFORE_IMAGE = 20
_STREAM = {"prompt": "Once upon a time", "max_tokens": 3000, "ignore_eos": True, "temperature": 0, "stream": True}

Message = dict[str, Any]


def about_image(size: tuple[int, int], seed: int) -> Message:
    blotches, file = np.random.default_rng(seed).integers(0, 256, (8, 8, 3), np.uint8), io.BytesIO()
    Image.fromarray(blotches).resize(size).save(file, "PNG")
    image = {"url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"}
    return {"role": "user", "content": [{"type": "image_url", "image_url": image}, {"type": "text", "text": "What?"}]}


def first_token(url: str, messages: list[Message]) -> tuple[int, float]:
    """The prompt's tokens, and the seconds."""
    reply, seconds = timed_post(f"{url}/v1/chat/completions", {"messages": messages, "max_tokens": 1})
    return reply["usage"]["prompt_tokens"], seconds


def two_turns(url: str, question: Message) -> dict[str, float]:
    num_tokens, new = first_token(url, [question])
    later = [{"role": "assistant", "content": "Colours."}, {"role": "user", "content": "Which ones?"}]
    return {"prompt tokens": num_tokens, "new image, s": new, "next turn, s": first_token(url, [question, *later])[1]}


def beside_a_stream(url: str, question: Message) -> dict[str, float]:
    is_flowing, is_over = threading.Event(), threading.Event()

    def stream() -> list[float]:
        gaps: list[float] = []
        with contextlib.ExitStack() as stack:
            stack.callback(is_flowing.set)  # even if it fails
            while True:
                with httpx.stream(
                    "POST", f"{url}/v1/completions", json=_STREAM, timeout=3600, trust_env=False
                ) as reply:
                    times = (
                        time.perf_counter() for line in reply.raise_for_status().iter_lines() if line[:5] == "data:"
                    )
                    for before, now in itertools.pairwise(times):
                        gaps.append(now - before)
                        if len(gaps) == _TOKENS_BEFORE_IMAGE:
                            is_flowing.set()
                        if is_over.is_set():
                            return gaps

    with ThreadPoolExecutor(1) as pool:
        streaming = pool.submit(stream)
        is_flowing.wait()
        try:
            seconds = first_token(url, [question])[1]
        finally:
            is_over.set()
        gaps = streaming.result()
    return {
        "new image beside a stream, s": seconds,
        "the stream's usual gap, s": statistics.median(gaps[:_TOKENS_BEFORE_IMAGE]),
        "its mean gap meanwhile, s": statistics.mean(gaps[_TOKENS_BEFORE_IMAGE:]),
        "its worst gap meanwhile, s": max(gaps[_TOKENS_BEFORE_IMAGE:]),
    }


def report(rounds: list[list[dict[str, float]]]) -> None:
    for name in rounds[0][0]:
        medians = [statistics.median(each[name] for each in server) for server in zip(*rounds, strict=True)]
        columns = (f"{who} {median:8.3f}" for who, median in zip(("ours", "peer"), medians, strict=False))
        print(f"{name:30}", *columns, sep="  ", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--size", type=int, nargs=2, default=(512, 128), metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--flags", default="", help="for ktserve: --flags='--encoder-threads 1'")
    parser.add_argument("--no-stream", action="store_true", help="leave out the last part")
    parser.add_argument("model")
    parser.add_argument("peer", nargs="*")
    options = parser.parse_intermixed_args()
    ours = [*KTSERVE, "run", options.model, "--cache-lens", "8192", "--speculate", "off", *shlex.split(options.flags)]
    *questions, last = (about_image(tuple(options.size), seed) for seed in range(options.rounds + 1))
    with contextlib.ExitStack() as stack:
        urls = [stack.enter_context(started(command)) for command in (ours, options.peer) if command]
        if questions:
            report([[two_turns(url, question) for url in urls] for question in questions])
        if not options.no_stream:
            report([[beside_a_stream(url, last) for url in urls]])


if __name__ == "__main__":
    main()
