"""`ktserve bench`'s workloads on ktserve and on a peer's server, turn about.

python -m benchmarks.server_peer MODEL.gguf -- PATH/llama-server -m MODEL.gguf -t 2 -np 8 -c 40960 -fa on

The peer's command gets `--port N` appended. With `--depth N` the workload is an agent's instead: both servers read that
many random tokens, and each round then adds a tool's result to them and writes a reply.
"""

import argparse
import json
import random
import shlex
import statistics
import subprocess

from benchmarks.serving import KTSERVE, started, timed_post

_RESULT_TOKENS, _REPLY_TOKENS = 256, 32
_TOKENS = range(67, 93)  # few enough for any vocabulary, and letters in a byte-level one, so that a reply is text


def speeds(url: str) -> dict[str, float]:
    command = [*KTSERVE, "bench", "--url", url, "--rounds", "1", "--json", "--log-level", "warning"]
    workloads = json.loads(subprocess.check_output(command))["workloads"]
    return {name: figures["tokens_per_second"] for name, figures in workloads.items()}


def _seconds(url: str, prompt: list[int], max_tokens: int) -> float:
    sampling = {"ignore_eos": True, "temperature": 5, "logit_bias": dict.fromkeys(_TOKENS, 100)}
    return timed_post(f"{url}/v1/completions", {"prompt": prompt, "max_tokens": max_tokens, **sampling})[1]


def turn_speeds(url: str, prompt: list[int]) -> dict[str, float]:
    """The server has seen all but the prompt's last tool result."""
    reading, before_first_token = _seconds(url, prompt, 1), _seconds(url, prompt, 1)
    writing = _seconds(url, prompt, 1 + _REPLY_TOKENS) - before_first_token
    return {"prefill": _RESULT_TOKENS / reading, "decode": _REPLY_TOKENS / writing}


def race_at_depth(urls: tuple[str, str], depth: int, rounds: int) -> None:
    prompt = random.Random(0).choices(_TOKENS, k=depth + rounds * _RESULT_TOKENS)
    report([[{"history": depth / _seconds(url, prompt[:depth], 1)} for url in urls]])
    ends = range(depth + _RESULT_TOKENS, len(prompt) + 1, _RESULT_TOKENS)
    report([[turn_speeds(url, prompt[:end]) for url in urls] for end in ends])


def report(rounds: list[list[dict[str, float]]]) -> None:
    for name in rounds[0][0]:
        pairs = [(our[name], their[name]) for our, their in rounds]
        our_speed, their_speed = map(statistics.median, zip(*pairs, strict=True))
        ratio = statistics.median(our / their for our, their in pairs)
        print(f"{name:13} ours {our_speed:6.1f}  peer {their_speed:6.1f} tokens/s  ratio {ratio:.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--depth", type=int, default=0)
    parser.add_argument("--flags", default="", help="for ktserve: --flags='--kv-dtype int8'")
    parser.add_argument("model")
    parser.add_argument("peer", nargs="+")
    options = parser.parse_args()
    pool = str(16384 + options.depth)
    command = [*KTSERVE, "run", options.model, "--cache-lens", pool, "--speculate", "off", *shlex.split(options.flags)]
    with started(command) as ours, started(options.peer) as peer:
        if options.depth:
            race_at_depth((ours, peer), options.depth, options.rounds)
        else:
            report([[speeds(ours), speeds(peer)] for _ in range(options.rounds)])


if __name__ == "__main__":
    main()
