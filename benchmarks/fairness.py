"""A chat's time to first token beside two heavy clients, their throughput, and a lone long prompt's speed.

python -m benchmarks.fairness MODEL.gguf [--against OTHER/bin/ktserve]

One heavy client sends a batch of many prompts in one request, and the other sends long prompts one after another. With
`--against`, that command serves the same model with the same flags, and the two servers take turns.
"""

import argparse
import contextlib
import random
import shlex
import statistics
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import httpx

from benchmarks.serving import KTSERVE, started, timed_post

_TOKENS = range(67, 93)  # few enough for any vocabulary
_BATCH_PROMPT_TOKENS, _BATCH_REPLY_TOKENS = 32, 32
_CHAT_PROMPT_TOKENS, _CHAT_REPLY_TOKENS = 24, 2
_NUM_LONG_PROMPTS = 2
_SECONDS_BETWEEN_CHATS = 1.0  # on average


class _Round(NamedTuple):
    waits_beside_both: list[float]
    throughput: float  # tokens of prompt and reply a second, of all three clients
    lone_speed: float
    waits_beside_prompt: list[float]


class _Traffic:
    """One round's requests. Both servers get the same ones, and no two prompts share a page."""

    def __init__(self, url: str, seed: int, num_prompts: int, long_tokens: int) -> None:
        self._url = f"{url}/v1/completions"
        self._random = random.Random(seed)
        self._num_prompts = num_prompts
        self._long_tokens = long_tokens

    def run(self) -> _Round:
        batch = [self._prompt(_BATCH_PROMPT_TOKENS) for _ in range(self._num_prompts)]
        lone, interrupted, *long = (self._prompt(self._long_tokens) for _ in range(2 + _NUM_LONG_PROMPTS))
        lone_speed = len(lone) / timed_post(self._url, _body("reader", [lone], 1))[1]
        with ThreadPoolExecutor(2) as pool:
            waits_beside_prompt = self._chat_during([pool.submit(self._complete, "reader", [interrupted], 1)])
            began = time.perf_counter()
            jobs = [
                pool.submit(self._complete, "batch", batch, _BATCH_REPLY_TOKENS),
                pool.submit(lambda: sum(self._complete("reader", [prompt], 1) for prompt in long)),
            ]
            waits = self._chat_during(jobs)
            seconds = time.perf_counter() - began
        num_tokens = sum(job.result() for job in jobs) + len(waits) * (_CHAT_PROMPT_TOKENS + _CHAT_REPLY_TOKENS)
        return _Round(waits, num_tokens / seconds, lone_speed, waits_beside_prompt)

    def _prompt(self, length: int) -> list[int]:
        return self._random.choices(_TOKENS, k=length)

    def _complete(self, user: str, prompts: list[list[int]], max_tokens: int) -> int:
        """Returns the tokens of prompt and reply."""
        reply, _ = timed_post(self._url, _body(user, prompts, max_tokens))
        return int(reply["usage"]["total_tokens"])

    def _chat_during(self, jobs: list[Future[int]]) -> list[float]:
        """Each chat's seconds to its first token. Random pauses make chats arrive at any point of a step."""
        waits = []
        with httpx.Client(timeout=3600, trust_env=False) as client:
            while wait(jobs, timeout=_SECONDS_BETWEEN_CHATS * self._random.uniform(0.5, 1.5)).not_done:
                body = _body("chat", [self._prompt(_CHAT_PROMPT_TOKENS)], _CHAT_REPLY_TOKENS)
                sent = time.perf_counter()
                with client.stream("POST", self._url, json=body | {"stream": True, "logprobs": 0}) as reply:
                    lines = reply.raise_for_status().iter_lines()
                    times = [time.perf_counter() for line in lines if line.startswith("data: ")]
                waits.append(times[0] - sent)
        for job in jobs:
            job.result()
        return waits


def _body(user: str, prompts: list[list[int]], max_tokens: int) -> dict[str, Any]:
    return {"prompt": prompts, "max_tokens": max_tokens, "user": user, "temperature": 0, "ignore_eos": True}


def _describe_waits(waits: list[float]) -> str:
    if not waits:
        return "no chat was sent in time"
    return f"median {statistics.median(waits):.2f} s, worst {max(waits):.2f} s, of {len(waits)}"


def _describe_ratios(ratios: list[float]) -> str:
    return f"median {statistics.median(ratios):.3f}, of {' '.join(f'{ratio:.2f}' for ratio in ratios)}"


def report(results: dict[str, list[_Round]]) -> None:
    for name, rounds in results.items():
        print(name)
        print(f"  First token beside both   {_describe_waits([s for each in rounds for s in each.waits_beside_both])}")
        print(
            f"  Beside one long prompt    {_describe_waits([s for each in rounds for s in each.waits_beside_prompt])}"
        )
        print(f"  Total throughput          {statistics.median(each.throughput for each in rounds):.1f} tokens/s")
        print(f"  A lone long prompt        {statistics.median(each.lone_speed for each in rounds):.1f} tokens/s")
    if len(results) == 2:
        pairs = list(zip(*results.values(), strict=True))
        print("Ours over theirs")
        print(f"  Total throughput          {_describe_ratios([a.throughput / b.throughput for a, b in pairs])}")
        print(f"  A lone long prompt        {_describe_ratios([a.lone_speed / b.lone_speed for a, b in pairs])}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--against", help="another ktserve command")
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--prompts", type=int, default=96, help="in the batch")
    parser.add_argument("--long-tokens", type=int, default=3000)
    parser.add_argument("--flags", default="", help="for both servers: --flags='--max-batch-size 4'")
    options = parser.parse_args()
    commands = {"ours": KTSERVE} | ({"theirs": shlex.split(options.against)} if options.against else {})
    flags = ["run", options.model, "--cache-lens", "16384", "--speculate", "off", *shlex.split(options.flags)]
    results: dict[str, list[_Round]] = {name: [] for name in commands}
    with contextlib.ExitStack() as stack:
        urls = {name: stack.enter_context(started([*command, *flags])) for name, command in commands.items()}
        for seed in range(options.rounds):
            for name in reversed(urls) if seed % 2 else urls:
                results[name].append(_Traffic(urls[name], seed, options.prompts, options.long_tokens).run())
    report(results)


if __name__ == "__main__":
    main()
