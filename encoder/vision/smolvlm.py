"""The tower of SmolVLM, which is Idefics3's. It reads an image as square tiles, and then once more as a whole."""

import math
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers.models.idefics3.configuration_idefics3 import Idefics3VisionConfig
from transformers.models.idefics3.image_processing_pil_idefics3 import (
    Idefics3ImageProcessorPil,
    get_resize_output_image_size,
)
from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector, Idefics3VisionTransformer

from encoder.vision.family import Expansion, Family, tower_config
from encoder.vision.weights import Weights, in_layers, renamed
from ktcore.files.vision import VisionFiles

_EDGE = "<fake_token_around_image>"
_PUBLISHED_TILES_ON_A_SIDE = 4  # for early mmproj files, which do not state it
_BLOCK_NAMES = {
    "ln1": "layer_norm1",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "out")},
    "ln2": "layer_norm2",
}
_NAMES = {
    "v.patch_embd": "vision_model.embeddings.patch_embedding",
    "v.position_embd": "vision_model.embeddings.position_embedding",
    **in_layers("v.blk", "vision_model.encoder.layers", _BLOCK_NAMES),
    "v.post_ln": "vision_model.post_layernorm",
    "mm.model.fc": "connector.modality_projection.proj",
}


class SmolVlm(Family):
    def __init__(self, files: VisionFiles, max_tokens: int) -> None:
        super().__init__(files, max_tokens)
        settings = self._mmproj_config() if files.metadata else files.config["vision_config"]
        config = tower_config(Idefics3VisionConfig, settings)
        scale = self.stated("projector.scale_factor", files.config.get("scale_factor", 2))
        text_config = SimpleNamespace(hidden_size=self.text_width())
        self.vision_model = Idefics3VisionTransformer(config)
        self.connector = Idefics3Connector(  # type: ignore[no-untyped-call]
            SimpleNamespace(vision_config=config, text_config=text_config, scale_factor=scale)
        )
        self._tile: int = config.image_size
        self._tokens_on_a_side: int = config.image_size // config.patch_size // scale
        settings = self.processor_settings(size={"longest_edge": _PUBLISHED_TILES_ON_A_SIDE * self._tile})
        settings["max_image_size"] = {"longest_edge": self._tile}
        self.processor = Idefics3ImageProcessorPil(**settings)
        most_on_a_side = max(math.isqrt(max(max_tokens // self._tokens_on_a_side**2 - 1, 0)), 1)
        longest = self.stated("preproc_image_size", self.processor.size.longest_edge)
        self.processor.size.longest_edge = min(longest, most_on_a_side * self._tile)

    def _mmproj_config(self) -> dict[str, Any]:
        return self.mmproj_sizes() | {
            "image_size": self.stated("image_size"),
            "layer_norm_eps": self.stated("attention.layer_norm_epsilon"),
        }

    def from_mmproj(self, weights: Weights) -> Weights:
        """The converter at first mixed up the names of the two matrices, and such files are still published."""
        is_swapped = self.shape_of("v.blk.0.ffn_down.weight")[1] == self.stated("embedding_length")
        first, second = ("ffn_down", "ffn_up") if is_swapped else ("ffn_up", "ffn_down")
        matrices = in_layers("v.blk", "vision_model.encoder.layers", {first: "mlp.fc1", second: "mlp.fc2"})
        return renamed(weights, _NAMES | matrices)

    def _count_tiles(self, height: int, width: int) -> tuple[int, int]:
        """The processor's own count of its tiles is wrong if its longest edge is not a whole number of them."""
        if not self.processor.do_image_splitting:
            return 1, 1
        if self.processor.do_resize:
            shape_only = np.broadcast_to(0, (height, width))
            height, width = get_resize_output_image_size(shape_only, self.processor.size.longest_edge)
        along, ratio = math.ceil(max(height, width) / self._tile), width / height
        if width >= height:
            return math.ceil(int(along * self._tile / ratio) / self._tile), along
        return along, math.ceil(int(along * self._tile * ratio) / self._tile)

    def expand(self, height: int, width: int) -> Expansion:
        (rows, columns), image = self._count_tiles(height, width), self.files.family.placeholder
        text = f"{_EDGE}<global-img>{image}{_EDGE}"
        if rows * columns > 1:
            lines = (
                "".join(f"{_EDGE}<row_{row}_col_{column}>{image}" for column in range(1, columns + 1))
                for row in range(1, rows + 1)
            )
            text = "\n".join(lines) + "\n\n" + text
        return Expansion(text, [(self._tokens_on_a_side, self._tokens_on_a_side)] * text.count(image))

    def forward(self, image: Image.Image) -> torch.Tensor:
        # One tile at a time, so that the activations stay in the CPU's caches.
        tiles = self.preprocess(image).pixel_values[0]
        return torch.cat([self.connector(self.vision_model(tile[None]).last_hidden_state)[0] for tile in tiles])
