"""One choice of a request, ready to run."""

from dataclasses import dataclass

from gateway.generation.detokenizer import Detokenizer
from ktcore.messages import Submit


@dataclass(frozen=True)
class Job:
    submit: Submit
    detokenizer: Detokenizer
