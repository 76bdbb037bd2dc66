"""What the engine asks of a backend. What the decoder asks of it is in `engine/model/operations.py`."""

from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple, Protocol, TypeVar, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from engine.model import operations
from engine.placement import capacity
from engine.placement.capacity import Capacity
from engine.sampling.sampler import RowQuery, Sampled, Sampler
from engine.weights.formats import Floats
from ktcore.description import CacheSpec
from ktcore.messages import ImageSpan, Profile

# Release 0.1 had these here.
Operations, Projection, DeltaWeights = operations.Operations, operations.Projection, operations.DeltaWeights
PAGE_SIZE = capacity.PAGE_SIZE

Logits = TypeVar("Logits")  # one row of them, wherever the backend keeps it


class Chunk(NamedTuple):
    """A scheduled chunk as a backend computes it: with its tokens, drafts included, and its whole tables."""

    tokens: list[int]
    start: int  # the position of the first
    # One for each cache group. A table of pages covers every position up to the last. In a window's, a page with no
    # position that these tokens attend to may be another request's by now, and is never read. A state's table is one
    # slot, the same in every group, with the state before the first token. At position 0 the state is zero instead.
    tables: Sequence[Sequence[int]]
    # Pairs (n, slot) in rising n: every state after the first n tokens is written to that slot. No slot is named twice,
    # and one of them may be the chunk's own. Nothing else is written.
    kept_states: Sequence[tuple[int, int]] = ()
    preceding: Sequence[int] = ()  # the tokens before the first, up to `MAX_PRECEDING` of them, for n-gram lookups
    images: Sequence[ImageSpan] = ()  # all of the request's, in order, since earlier ones move M-RoPE's positions
    # Runs of image rows, by the position of their first. They cover the chunk's image tokens, and may reach beyond it.
    image_rows: Mapping[int, Floats] = MappingProxyType({})


class Pages(Protocol):
    """A cache group's pages or slots, as bytes. Another thread may call these during a step on other pages."""

    @property
    def nbytes(self) -> int:
        """Of one page, over all the group's layers."""

    @property
    def identity(self) -> str:
        """Whatever about this backend changes a page's layout or its bits."""

    def read(self, page: int, out: NDArray[np.uint8]) -> None: ...

    def write(self, page: int, source: NDArray[np.uint8]) -> None:
        """Any step that starts after this returns sees the page."""

    def move(self, source: int, target: int) -> None:
        """`write` of what `read` gives, without leaving the device."""


class MtpPredictor(Protocol):
    """The multi-token-prediction (MTP) layer. It keeps its own keys and values, in the step's pages."""

    def predict(self, next_tokens: Sequence[int], outputs: Sequence[int]) -> list[int]:
        """Given the token after each row of the step just run, the likeliest token after that, for some rows.

        Call it once after every step, even for no rows, since later drafts attend to what it stores.
        """

    def chain(self, chunks: Sequence[Chunk], sources: Sequence[int]) -> list[int]:
        """One draft deeper, for chunks of one token: a draft, at the position after the row that gave it.

        `sources` says which of the last call's results each draft was. The layer reads the hidden state that it had
        there, in place of the model's. That call had at most the capacity's outputs, and no step has run since.
        """


class Backend(Protocol[Logits]):
    """Owns the loaded weights and the cache pools, and computes steps. One thread runs them, one at a time."""

    @property
    def capacity(self) -> Capacity: ...

    @property
    def sampler(self) -> Sampler[Logits]: ...

    @property
    def pools(self) -> Mapping[CacheSpec, Pages]:
        """One for each cache group, in their order."""

    @property
    def weight_bytes(self) -> Mapping[str, Mapping[str, int]]:
        """What each device holds, by the weights' role."""

    @property
    def predictor(self) -> MtpPredictor | None:
        """There is one exactly if the model's MTP layer was loaded."""

    def reserve_pages(self, num_pages: int) -> None:
        """Until the next call, the paged groups use only their first `num_pages` pages, and the rest may be lost.

        It comes before anything else of every step, so an unchanged number must cost next to nothing. On return any
        thread may read and write those pages. Nothing touches the others meanwhile. Before the first call, only the
        capacity's reserved pages are used.
        """

    def run(self, chunks: Sequence[Chunk], outputs: Sequence[int]) -> Iterator[Logits]:
        """Computes a step, and yields the logits of the given rows. Each is valid until the next is asked for."""

    def finite_chunks(self) -> Sequence[bool]:
        """For each chunk of the step just run, whether its keys and values are all finite, and so fit to be shared.

        The MTP layer's do not count: they can spoil only drafts.
        """

    def take_profile(self) -> Profile:
        """The figures on attention, experts and hand-off since the last call."""


@runtime_checkable
class AsyncBackend(Protocol):
    """A backend whose device runs a step while the engine's thread goes on. These replace `Backend.run`.

    A step is `launch`, `sample`, `overlap`, perhaps `prepare`, and `wait`, in that order. Only `wait` blocks, and the
    device idles from its return to the end of the next `launch`.
    """

    def launch(self, chunks: Sequence[Chunk], outputs: Sequence[int]) -> None: ...

    def sample(self, queries: Sequence[RowQuery]) -> None:
        """Queues the sampling of all the step's outputs behind it."""

    def overlap(self) -> None:
        """Does the backend's own work on the host, while the device is busy."""

    def can_prepare(self, num_tokens: int) -> bool:
        """Whether `prepare` is of use for a step this long."""

    def prepare(self, guesses: Sequence[Sequence[Chunk]]) -> None:
        """Gets ready for each of these next steps, likeliest first, so that launching one takes little time.

        Their tokens do not matter. A page table is recognised as the same list, which may only have been appended to.
        """

    def is_done(self) -> bool:
        """Whether the device has run all that `launch` and `sample` have queued."""

    def wait(self) -> list[Sampled]:
        """The answer to each query."""

    def abandon(self) -> None:
        """Waits for whatever is queued, and drops it. The engine calls it before it frees anything on its way out."""
