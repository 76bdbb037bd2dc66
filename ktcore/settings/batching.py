"""The sizes of steps and of the cache, and what a step guesses ahead."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field
from pydantic_core import PydanticCustomError

from ktcore.errors import UserError
from ktcore.hardware import parse_size
from ktcore.settings.group import IGNORE_CASE, Group, UserPath


def read_size(value: object) -> object:
    if not isinstance(value, str):
        return value
    # A small bare number is a forgotten unit. Large ones are how a size reaches the daemons.
    if value.isdecimal() and not 0 < int(value) < 1024:
        return int(value)
    try:
        return parse_size(value)
    except UserError:
        raise PydanticCustomError("size", "should be a size such as 64GB or 512MB") from None


Size = Annotated[int, BeforeValidator(read_size)]


class BatchingSettings(Group):
    """Batching and caches"""

    cache_lens: int | None = Field(
        None,
        ge=16,
        description="tokens in the KV pool that all requests share, which also limits the context "
        "(default: chosen at start)",
    )
    chunk_size: int | None = Field(
        None, ge=1, description="the most tokens that one step computes (default: chosen at start)"
    )
    max_batch_size: int | None = Field(
        None, ge=1, description="the most requests that run at once (default: chosen at start)"
    )
    stream_gap_ms: int = Field(
        500,
        ge=0,
        description="the longest gap between a stream's tokens that other requests' prompts may cause; 0 for no limit",
    )
    kv_dtype: Annotated[Literal["auto", "f16", "int16", "int8"], IGNORE_CASE] = Field(
        "auto",
        description="the KV cache's number format; auto is int16 on the CPU and f16 on a GPU, which does not support "
        "int16",
    )
    host_cache: Size = Field(
        0, ge=0, description="RAM for cached prompts that the KV pool has no room for, such as 32GB"
    )
    state_cache: Size | None = Field(
        None, ge=0, description="RAM for snapshots of recurrent state and sliding windows (default: up to 4GB)"
    )
    disk_cache: UserPath | None = Field(None, description="a folder that keeps cached prompts across restarts")
    disk_cache_size: Size = Field(64 * 2**30, gt=0, description="the disk cache's size limit (default: 64GB)")
    speculate: Annotated[Literal["auto", "off", "ngram", "mtp", "mtp+ngram"], IGNORE_CASE] = Field(
        "auto",
        description="the source of draft tokens for speculative decoding; auto is ngram, plus mtp on the CPU if the "
        "model has an MTP layer that fits",
    )

    @property
    def uses_mtp(self) -> bool:
        """Whether the MTP layer must be loaded. The plan turns "auto" into "mtp+ngram" or "ngram"."""
        return self.speculate in ("mtp", "mtp+ngram")

    @property
    def cpu_kv_dtype(self) -> Literal["f16", "int16", "int8"]:
        return "int16" if self.kv_dtype == "auto" else self.kv_dtype

    @property
    def card_kv_dtype(self) -> Literal["f16", "int8"]:
        """A card's kernels have no int16 cache, and the plan refuses to give them one."""
        return "int8" if self.kv_dtype == "int8" else "f16"
