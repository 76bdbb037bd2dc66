"""One choice of a request, ready to run."""

from dataclasses import dataclass

from gateway.generation.detokenizer import Detokenizer
from gateway.link.row_feed import RowSource
from ktcore.messages import Submit


@dataclass(frozen=True)
class Job:
    submit: Submit
    detokenizer: Detokenizer
    is_truncated: bool = False  # the prompt lost what did not fit the context, as the request allows
    row_source: RowSource | None = None  # for the digests in `submit.images`
