"""What the backend asks of the fused kernels."""

from typing import NamedTuple, Protocol

import torch

from engine.backends.cuda.attention.cache import LayerCache, Placed
from ktcore.description import Rope

# One program divides a step's choices and copies its rows, so a longer step is better served by the copy engines.
SIGNALLED_TOKENS = 256


class Norm(NamedTuple):
    """An RMSNorm of as many of a head's values as the weight has."""

    weight: torch.Tensor
    epsilon: float


class RopeRows(NamedTuple):
    """Queries or keys: heads that are normalised, if there is a norm, and then rotated from `offset` on."""

    values: torch.Tensor
    head_size: int
    offset: int
    norm: Norm | None


class MappedChannel(NamedTuple):
    """The workers' channel as a kernel reaches it: pinned host memory. `Channel` in cpp_ext describes each part."""

    inputs: torch.Tensor
    ids: torch.Tensor
    topk_weights: torch.Tensor
    sums: torch.Tensor
    submitted: torch.Tensor
    job: torch.Tensor
    lost: torch.Tensor
    finished: torch.Tensor


class Job(NamedTuple):
    """The rows that `submit` gave the workers. Their sums must be collected once, before the next `submit`."""

    channel: MappedChannel
    ticket: torch.Tensor  # on the card: whether there was anything to submit, and the job's number
    inputs: torch.Tensor
    most_polls: int = 2**62  # only a trial gives up, since a worker that is slow is not lost


class Sum(NamedTuple):
    """Rows that have yet to be added up, each with its factor. Without a job, the first factor is one."""

    terms: tuple[tuple[torch.Tensor, float], ...]
    job: Job | None = None
    job_factor: float = 1.0

    @classmethod
    def of(cls, *rows: torch.Tensor) -> "Sum":
        return cls(tuple((each, 1.0) for each in rows))

    @property
    def example(self) -> torch.Tensor:
        """Rows of the sum's shape, on its device."""
        return self.job.inputs if self.job else self.terms[0][0]

    def plus(self, other: "Sum", scale: float = 1.0) -> "Sum":
        """self + scale * other. At most one of the two has a job."""
        terms = (*self.terms, *((rows, scale * factor) for rows, factor in other.terms))
        return Sum(terms, other.job, scale * other.job_factor) if other.job else self._replace(terms=terms)


class Fused(Protocol):
    """Each method is one launch, and none waits for the device."""

    def rope_and_cache(
        self,
        queries: RopeRows,
        keys: RopeRows,
        values: torch.Tensor | None,
        rope: Rope,
        frequencies: torch.Tensor,
        positions: torch.Tensor,
        metadata: Placed,
        cache: LayerCache,
    ) -> torch.Tensor:
        """`Operations.rope_and_cache`, for a float16 cache. The frequencies and positions are those of `Rowwise.rope`.

        Queries for dense GQA come out as float16, to which its kernels would round them with launches of their own.
        """

    def add_and_norm(self, total: Sum, norm: Norm | None = None) -> tuple[torch.Tensor, torch.Tensor]:
        """Waits for the job, if any. Returns the sum, and its norm over whole rows or, with no norm, the sum again."""

    def divide(
        self, ids: torch.Tensor, is_real: torch.Tensor | None, places: torch.Tensor, load: torch.Tensor
    ) -> torch.Tensor:
        """Adds the real rows' choices to `load`, and returns those that have a place, with -1 for the rest."""

    def submit(
        self,
        ids: torch.Tensor,
        is_real: torch.Tensor | None,
        places: torch.Tensor,
        load: torch.Tensor,
        channel: MappedChannel,
        layer: int,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
    ) -> tuple[torch.Tensor, Job]:
        """`divide`, which also hands the choices that have no place to the workers. If all have one, no job starts."""
