"""Compile grammars with llguidance, without letting one take down a daemon.

llguidance recurses over a schema and expands it without bound, and a stack overflow or a failed allocation in Rust
cannot be caught. So the gateway first compiles each grammar in a short-lived process with little stack, memory and
time: this module, run as a program. The engine then compiles it with room to spare.
"""

import json
import re
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from typing import NamedTuple

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

TRIAL_SECONDS = 5  # of CPU time
TRIAL_MEMORY_BYTES = 512 * 2**20
_TRIAL_STACK_BYTES = 16 * 2**20
STACK_BYTES = 4 * _TRIAL_STACK_BYTES  # for any other thread that compiles

# llguidance's defaults keep a mask under a few milliseconds, and fail a reply in its middle where a schema is wide.
# Here a slow mask holds up only its own request, so the limits are above what any grammar that compiles can need,
# unless it is highly ambiguous.
_LIMITS = LLParserLimits(
    max_items_in_row=1_000_000,
    step_max_items=20_000_000,
    initial_lexer_fuel=20_000_000,
    step_lexer_fuel=20_000_000,
    verbose_errors=False,
)
_SPECIAL_TOKEN = re.compile(r"<\[\d+\]>")
_DEATHS = {
    -signal.SIGSEGV: "its references or properties are chained too deeply",
    -signal.SIGABRT: f"compiling it takes more than {TRIAL_MEMORY_BYTES // 2**20} MiB",
    -signal.SIGXCPU: f"compiling it takes more than {TRIAL_SECONDS} seconds",
}


class Trial(NamedTuple):
    problem: str  # empty if the grammar compiles
    ignored: Sequence[str] = ()  # llguidance's words for what it does not enforce


class TooComplex(Exception):
    """One of the grammars went beyond the limits of a trial."""


def new_matcher(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    return LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS)


def try_grammars(grammars: Sequence[str]) -> list[Trial]:
    command = [sys.executable, "-P", "-m", __name__]
    done = subprocess.run(command, input=json.dumps(grammars), capture_output=True, text=True)
    if done.returncode in _DEATHS:
        raise TooComplex(_DEATHS[done.returncode])
    if done.returncode:
        raise RuntimeError(f"the trial of a grammar ended with status {done.returncode}: {done.stderr[-500:]}")
    return [Trial(*each) for each in json.loads(done.stdout)]


def _try_here(grammars: Sequence[str]) -> list[Trial]:
    """A model's tokenizer takes seconds to load, so bytes stand in for it, with one special token for all."""
    tokenizer = LLTokenizer("byte")
    trials = []
    for grammar in grammars:
        matcher = new_matcher(tokenizer, _SPECIAL_TOKEN.sub("<[256]>", grammar))
        if not matcher.is_error():
            matcher.compute_bitmask()
        problem = matcher.get_error().partition("\n")[0]
        problem = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", problem)
        trials.append(Trial(problem, matcher.get_grammar_warnings()))
    return trials


def _main() -> None:
    grammars = json.load(sys.stdin)
    limits = {resource.RLIMIT_CPU: TRIAL_SECONDS, resource.RLIMIT_DATA: TRIAL_MEMORY_BYTES, resource.RLIMIT_CORE: 0}
    for kind, most in limits.items():
        _, ceiling = resource.getrlimit(kind)
        resource.setrlimit(kind, (most if ceiling == resource.RLIM_INFINITY else min(most, ceiling), ceiling))
    threading.stack_size(_TRIAL_STACK_BYTES)
    threading.Thread(target=lambda: json.dump(_try_here(grammars), sys.stdout)).start()


if __name__ == "__main__":
    _main()
