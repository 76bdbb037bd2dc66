"""What n-gram drafts cost on free prose. A reply with them and one without take turns step by step, on one backend.

python -m benchmarks.draft_cost MODEL

Between whole replies a shared machine drifts by far more than that cost.
"""

import statistics
import sys

from benchmarks.decoding import TOPICS
from engine.model import open_model
from engine.placement.capacity import Capacity
from engine.speculation.drafters import MAX_DRAFT
from engine.startup.backend import load_backend
from engine.step.runner import StepRunner
from gateway.dialects.tokens import TokenizeChat
from gateway.generation.model import load_model
from gateway.generation.preparation import tokenize
from ktcore.files.locate import locate_model
from ktcore.hardware import usable_cores
from ktcore.messages import Admission, Sampling, ScheduledChunk, Step
from ktcore.settings import Settings

_REPLY_TOKENS, _PAGES = 256, 32


class _Reply:
    def __init__(self, runner: StepRunner, prompt: list[int], pages: range) -> None:
        runner.run(
            Step(0, [], [Admission("", prompt, Sampling())], [ScheduledChunk("", 0, len(prompt), [list(pages)])])
        )
        self._runner = runner
        self.num_tokens = self.num_drafted = 0
        self.seconds = 0.0

    def step(self) -> None:
        outcome = self._runner.run(Step(0, [], [], [ScheduledChunk("", 0, 1, [], MAX_DRAFT)]))
        self.num_tokens += len(outcome.results[0].tokens)
        self.num_drafted += outcome.num_drafted
        self.seconds += outcome.seconds


def main() -> None:
    settings = Settings(model=sys.argv[1], backend="cpu", cpu_infer=usable_cores())
    backend = load_backend(settings, open_model(settings, locate_model(settings)), Capacity(2 * _PAGES, 256, 32), None)
    plain_runner, drafting_runner = (StepRunner(backend, speculate=mode) for mode in ("off", "ngram"))
    served, ratios = load_model(settings), []
    for topic in TOPICS:
        chat = TokenizeChat.model_validate(
            {"messages": [{"role": "user", "content": f"Write a long essay about {topic}."}]}
        )
        prompt = tokenize(chat.to_conversation(), "messages", served)
        plain = _Reply(plain_runner, prompt, range(_PAGES))
        drafting = _Reply(drafting_runner, prompt, range(_PAGES, 2 * _PAGES))
        while (behind := min(plain, drafting, key=lambda reply: reply.num_tokens)).num_tokens < _REPLY_TOKENS:
            behind.step()
        ratios.append(drafting.num_tokens / drafting.seconds / (plain.num_tokens / plain.seconds))
        print(f"{topic:24} {drafting.num_drafted:3} tokens drafted, speed {ratios[-1]:.3f} of plain")
    print(f"median {statistics.median(ratios):.3f}")


if __name__ == "__main__":
    main()
