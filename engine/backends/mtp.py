"""What every backend's predictor does first."""

from collections.abc import Sequence
from itertools import islice

from engine.backends.interface import Chunk


def check_next_tokens(rows: int, next_tokens: Sequence[int]) -> None:
    if len(next_tokens) != rows:
        raise ValueError(f"the last step had {rows} rows, and there are {len(next_tokens)} next tokens")


def with_next_tokens(chunks: Sequence[Chunk], next_tokens: Sequence[int]) -> list[Chunk]:
    """The same positions and pages, each holding the token that follows it."""
    check_next_tokens(sum(len(chunk.tokens) for chunk in chunks), next_tokens)
    remaining = iter(next_tokens)
    return [chunk._replace(tokens=list(islice(remaining, len(chunk.tokens)))) for chunk in chunks]
