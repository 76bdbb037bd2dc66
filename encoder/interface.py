"""What the daemon needs of a vision tower, an embedder or a reranker.

The daemon owns the queue, the cache, the threads and the warm-up, and makes every call under `torch.inference_mode`.
Each method has a thread of its own, so `describe` may run during an `encode`, and `tokenize` during a `run`.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ktcore.encoder_messages import Embed, ImageRun, Rerank


class InputError(Exception):
    """A fault in a request's image or text. The client gets the message, as a 400."""

    def __init__(self, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class VisionTower(Protocol):
    @property
    def identity(self) -> bytes:
        """Differs whenever the weights or the processor's settings would give an image other rows."""

    def describe(self, image: bytes) -> tuple[list[int], list[ImageRun]]:
        """The tokens that replace the placeholder, and their runs. It refuses every image that `encode` would."""

    def encode(self, image: bytes) -> NDArray[np.float32]:
        """[rows, width], ready to replace the embedded tokens."""


@dataclass(frozen=True)
class TextInput:
    tokens: list[int]
    token_types: list[int] | None = None
    num_prompt_tokens: int = 0  # at its start, for a pooling that leaves them out


class TextEncoder(Protocol):
    """An embedder, which is asked only to `Embed`, or a reranker, which is asked only to `Rerank`."""

    @property
    def context_length(self) -> int: ...

    def tokenize(self, task: Embed | Rerank) -> Iterable[TextInput]:
        """One for each input or document. An iterator lets other clients take turns in a long task."""

    def run(self, batch: Sequence[TextInput]) -> NDArray[np.float32]:
        """[inputs, width]. A reranker's width is 1."""
