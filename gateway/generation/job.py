"""One choice of a request, ready to run."""

from dataclasses import dataclass

from gateway.generation.detokenizer import Detokenizer
from ktcore.messages import Submit


@dataclass(frozen=True)
class Job:
    submit: Submit
    detokenizer: Detokenizer
    is_truncated: bool = False  # the prompt lost what did not fit the context, as the request allows
