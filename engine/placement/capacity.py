"""How large a backend's pools and buffers are."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from engine.speculation.drafters import MAX_DRAFT
from ktcore.description import CacheSpec, KvSpec, ModelDescription, StateSpec
from kvpool.table import count_window_pages

PAGE_SIZE = 16
WORKERS_CHUNK = 1024  # without streaming a longer step is hardly faster, and would hold others up for minutes
_SPARE_STATES = 4  # slots for checkpoints and drafts while the batch is full


@dataclass(frozen=True)
class Capacity:
    """The sizes that a backend allocates for. The scheduler keeps every step within them."""

    pages: int  # of each paged group
    tokens: int  # in a step
    outputs: int  # rows of logits computed at once
    requests: int = 1  # in a step
    reserved_pages: int | None = None  # the other pages share their VRAM with the expert cache; None if none does
    min_streamed_tokens: int | None = None  # in a step that streams the experts; None if none does
    scheduled_tokens: int | None = None  # the most that a step should have, if that is fewer than it can

    def pool_size(self, spec: CacheSpec) -> int:
        """The pages or slots in the pool of this spec's group."""
        if isinstance(spec, StateSpec):
            return self.requests + _SPARE_STATES
        if spec.window:
            return count_window_pages(spec.window, PAGE_SIZE, self.requests, self.tokens, MAX_DRAFT)
        return self.pages


def usable_chunk_size(description: ModelDescription, wanted: int) -> int:
    """Where an image's tokens attend to each other, a step must have room for all of them."""
    return max(wanted, description.images.least_chunk_size) if description.images else wanted


def page_size_for(specs: Iterable[CacheSpec]) -> int:
    """The tokens in a page of the paged groups, which must be a whole number of entries for each."""
    return math.lcm(PAGE_SIZE, *(spec.tokens_per_entry for spec in specs if isinstance(spec, KvSpec)))


def round_up_to_pages(tokens: int, specs: Iterable[CacheSpec]) -> int:
    page_size = page_size_for(specs)
    return math.ceil(tokens / page_size) * page_size


def entries_per_page(spec: KvSpec, specs: Iterable[CacheSpec]) -> int:
    """`specs` are all of the model's, since its paged groups share one page size."""
    return PAGE_SIZE if spec.window else page_size_for(specs) // spec.tokens_per_entry
