"""Which model to serve."""

import os
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from ktcore.settings.group import IGNORE_CASE, Group, UserPath


def _default_cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ktserve"


class ModelSettings(Group):
    """The model"""

    model: str | None = Field(None, description="a hub name, a safetensors folder, or a GGUF file or folder")
    gguf_path: str | None = Field(None, description="GGUF weights: a file, any shard, a folder, or org/repo:QUANT")
    model_path: str | None = Field(
        None, description="a Hugging Face folder or hub name; with GGUF weights it supplies the config and tokenizer"
    )
    mtp_path: UserPath | None = Field(
        None,
        description="a separate GGUF with the multi-token-prediction (MTP) layer "
        "(default: an mtp-*.gguf that is named after the model)",
    )
    model_name: str | None = Field(
        None, description="the name that the API reports (default: the file, folder or hub name)"
    )
    quantize: Annotated[Literal["q8_0", "q4_0"] | None, IGNORE_CASE] = Field(
        None, description="convert a safetensors model to this format, and keep the result for later starts"
    )
    cache_dir: UserPath = Field(
        default_factory=_default_cache_dir,
        description="where --quantize keeps its results (default: ktserve in $XDG_CACHE_HOME or ~/.cache)",
    )
