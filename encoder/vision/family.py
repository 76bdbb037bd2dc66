"""What each family of towers provides, and the settings that most of them read alike."""

import abc
import copy
from typing import Any, NamedTuple

import torch
from PIL import Image

from encoder.vision.weights import Weights
from ktcore.files.vision import VisionFiles

Grid = tuple[int, int]  # rows and columns of tokens


class Expansion(NamedTuple):
    """What takes the place of an image's placeholder in a prompt."""

    text: str  # with one placeholder for each run of rows
    grids: list[Grid]  # of each run


class Family(torch.nn.Module, abc.ABC):
    """Owns transformers' modules, under the names that they have in the whole model, and the image processor.

    The constructor reads only settings, from config.json or else from the mmproj file, and leaves the weights empty.
    It lowers the processor's own limit on an image's tokens to `max_tokens`.
    """

    processor: Any
    max_aspect_ratio: int | None = None  # that the processor takes

    def __init__(self, files: VisionFiles, max_tokens: int) -> None:
        super().__init__()
        self.files = files

    def from_folder(self, weights: Weights) -> Weights:
        """Gives the tensors the modules' names and layout."""
        return weights

    @abc.abstractmethod
    def from_mmproj(self, weights: Weights) -> Weights:
        """Undoes what llama.cpp's converter did to the tensors."""

    @abc.abstractmethod
    def expand(self, height: int, width: int) -> Expansion:
        """For an image of this size, without touching its pixels."""

    @abc.abstractmethod
    def forward(self, image: Image.Image) -> torch.Tensor:
        """The rows of all its runs."""

    def preprocess(self, image: Image.Image) -> Any:
        return self.processor([image], return_tensors="pt").to(next(self.parameters()).device)

    def stated(self, key: str, default: Any = None) -> Any:
        """One of the mmproj's settings. With no default it is required."""
        key = f"clip.vision.{key}"
        return self.files.metadata[key] if default is None else self.files.metadata.get(key, default)

    def shape_of(self, tensor: str) -> tuple[int, ...]:
        return self.files.tensors[tensor].shape

    def text_width(self) -> int:
        """The language model's hidden size."""
        config = self.files.config
        return int(config["text_config"]["hidden_size"] if config else self.stated("projection_dim"))

    def mmproj_sizes(self) -> dict[str, Any]:
        return {
            "hidden_size": self.stated("embedding_length"),
            "intermediate_size": self.stated("feed_forward_length"),
            "num_hidden_layers": self.stated("block_count"),
            "num_attention_heads": self.stated("attention.head_count"),
            "patch_size": self.stated("patch_size"),
        }

    def processor_settings(self, **defaults: Any) -> dict[str, Any]:
        """An mmproj states only some. The rest come from --model-path's folder, and else from `defaults`."""
        settings = copy.deepcopy(dict(self.files.processor))
        if not self.files.metadata:
            return settings
        return defaults | settings | {key: self.stated(key) for key in ("image_mean", "image_std")}


def tower_config(config_class: Any, settings: dict[str, Any]) -> Any:
    """SDPA never holds a whole matrix of scores, so the tower's memory grows only in step with the patches."""
    config = config_class(**{key: value for key, value in settings.items() if key != "model_type"})
    config._attn_implementation = "sdpa"
    return config
