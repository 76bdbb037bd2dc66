"""An embedder's throughput beside sentence-transformers', and a query's time alone and beside another client's batch.

python -m benchmarks.embeddings [MODEL]
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from benchmarks.server_peer import report
from benchmarks.serving import KTSERVE, started, timed_post

_SENTENCE = "the kettle boils water while a cat sleeps on the sofa in Paris"
_QUERY = {"input": "Which city is the French capital?", "user": "reader"}


def _passages(count: int) -> list[str]:
    draw = random.Random(0)
    return [" ".join(draw.choices(_SENTENCE.split(), k=draw.randint(10, 200))) for _ in range(count)]


def _library(model: str, threads: int) -> Callable[[list[str]], float]:
    """Returns a function that gives the seconds which sentence-transformers takes over some passages."""
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(threads)
    embedder = SentenceTransformer(model, device="cpu")
    embedder.encode(_passages(4))

    def seconds(passages: list[str]) -> float:
        began = time.perf_counter()
        embedder.encode(passages)
        return time.perf_counter() - began

    return seconds


def _waits_beside(url: str, batch: dict[str, object]) -> list[float]:
    draw, waits = random.Random(0), list[float]()
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(timed_post, url, batch)
        while not (waits and job.done()):
            time.sleep(draw.uniform(0.05, 0.25))  # so that queries arrive at any point of a forward pass
            waits.append(timed_post(url, _QUERY)[1])
        job.result()
    return waits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--passages", type=int, default=256)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    passages, library_seconds = _passages(options.passages), _library(options.model, options.threads)
    batch: dict[str, object] = {"input": passages, "truncate": True, "encoding_format": "base64", "user": "indexer"}
    flags = ["--encoder-device", "cpu", "--encoder-threads", str(options.threads)]
    with started([*KTSERVE, "run", options.model, *flags]) as server:
        url = f"{server}/v1/embeddings"
        alone = [timed_post(url, _QUERY)[1] for _ in range(20)]
        num_tokens = timed_post(url, batch)[0]["usage"]["total_tokens"]
        rounds = [(timed_post(url, batch)[1], library_seconds(passages)) for _ in range(options.rounds)]
        beside = _waits_beside(url, batch)
    report([[{"embedding": num_tokens / seconds} for seconds in pair] for pair in rounds])
    print(f"A query alone             median {statistics.median(alone) * 1000:.0f} ms")
    print(
        f"A query beside the batch  median {statistics.median(beside) * 1000:.0f} ms, most {max(beside) * 1000:.0f} ms"
    )


if __name__ == "__main__":
    main()
