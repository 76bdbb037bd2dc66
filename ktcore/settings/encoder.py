"""Where kt-encoder runs vision towers, embedders and rerankers."""

from typing import Annotated, Literal

from pydantic import Field

from ktcore.settings.batching import Size
from ktcore.settings.group import IGNORE_CASE, Group, UserPath


class EncoderSettings(Group):
    """Images, embeddings and reranking"""

    vision: bool = Field(True, description="read images if the model can; --no-vision serves only its text")
    mmproj: UserPath | None = Field(
        None, description="a GGUF model's vision tower (default: the mmproj file beside the model or on the hub)"
    )
    image_max_tokens: int = Field(
        4096, ge=16, description="shrink an image to about this many tokens, if the model's own limit is higher"
    )
    encoder_device: Annotated[Literal["auto", "cpu", "cuda"], IGNORE_CASE] = Field(
        "auto", description="where a vision tower, embedder or reranker runs; auto is the first card if it has room"
    )
    encoder_threads: int | None = Field(
        None,
        ge=1,
        description="the number of CPU threads for vision towers, embedders and rerankers (default: one per core)",
    )
    image_cache: Size = Field(2**30, ge=0, description="RAM for encoded images, which later turns reuse (default: 1GB)")
