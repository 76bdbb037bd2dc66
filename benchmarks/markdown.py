"""What it costs the server to render a reply for the web page while the reply streams.

python -m benchmarks.markdown                              # CPU time for each update, with no server
python -m benchmarks.markdown --url http://127.0.0.1:10002  # also decode speed beside a page; the server needs --web
"""

import argparse
import inspect
import statistics
import textwrap
import threading
import time
from collections.abc import Callable, Iterator

import httpx

from gateway.web.markdown.rendering import render

_CHARACTERS_PER_SECOND = 120  # 30 tokens a second
_LEAST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS, _REST_FACTOR = 0.15, 3, 30  # the page's, in markdown/renderer.js
_CODE = "".join(inspect.getsource(textwrap).splitlines(keepends=True)[150:450])
_REPLIES = {
    "prose": ("Some **bold** text with `code`, and more words that go on for a while. " * 6 + "\n\n") * 12,
    "formulas": "The roots of $ax^2+bx+c$ are\n\n$$x=\\frac{-b\\pm\\sqrt{b^2-4ac}}{2a}$$\n\n" * 50,
    "a table of 60 rows": "| a | b | c |\n|-|-|-|\n" + "| one **x** | `two` | three words here |\n" * 60,
    "300 lines of Python": f"```python\n{_CODE}```",
}

Render = Callable[[str], tuple[int, float]]  # gives the settled lines and the CPU seconds


def _updates(reply: str, render_tail: Render) -> Iterator[tuple[float, float]]:
    """Asks as the page does. Yields each update's CPU time, and the pause after it."""
    settled, clock = 0, _LEAST_PAUSE_SECONDS
    while (end := round(clock * _CHARACTERS_PER_SECOND)) < len(reply):
        num_lines, seconds = render_tail(reply[settled:end].rstrip())
        settled += sum(map(len, reply[settled:].splitlines(keepends=True)[:num_lines]))
        clock += (pause := min(max(_LEAST_PAUSE_SECONDS, _REST_FACTOR * seconds), _LONGEST_PAUSE_SECONDS))
        yield seconds, pause


def _render_here(text: str) -> tuple[int, float]:
    started = time.process_time()
    return render(text)["settled_lines"], time.process_time() - started


def _decode_speed(http: httpx.Client, num_tokens: int, *, with_page: bool) -> float:
    """The page is at its most costly: near the end of a long block of code."""
    is_over = threading.Event()

    def be_a_page() -> None:
        while with_page and not is_over.is_set():
            [rendering] = http.post("/markdown", json={"texts": [_REPLIES["300 lines of Python"]]}).json()
            is_over.wait(max(_LEAST_PAUSE_SECONDS, _REST_FACTOR * rendering["cpu_seconds"]))

    (page := threading.Thread(target=be_a_page)).start()
    started = time.perf_counter()
    body = {"prompt": "Once", "max_tokens": num_tokens, "ignore_eos": True, "temperature": 0, "stream": True}
    try:
        http.post("/v1/completions", json=body).raise_for_status()
        return num_tokens / (time.perf_counter() - started)
    finally:
        is_over.set()
        page.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--url")
    parser.add_argument("--tokens", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    for name, reply in _REPLIES.items():
        render(reply)  # loads the lexer
        seconds, pauses = zip(*_updates(reply, _render_here), strict=True)
        costs = f"{1e3 * statistics.median(seconds):.2f} ms an update (at most {1e3 * max(seconds):.1f})"
        print(f"{name}: {costs}, {sum(seconds) / sum(pauses):.1%} of a core")
    if options.url:
        with httpx.Client(base_url=options.url, timeout=None) as http:
            _decode_speed(http, 8, with_page=True)  # starts the worker
            rounds = [
                [_decode_speed(http, options.tokens, with_page=is_on) for is_on in (False, True)]
                for _ in range(options.rounds)
            ]
        alone, beside = map(statistics.median, zip(*rounds, strict=True))
        ratio = statistics.median(with_page / without for without, with_page in rounds)
        print(f"decode: {alone:.1f} tokens/s alone, {beside:.1f} beside a page, ratio {ratio:.2f}")


if __name__ == "__main__":
    main()
