"""The tower of Qwen3-VL. Qwen3.5 to 3.8 have the same one, without its deepstack outputs."""

from typing import Any

import torch
from PIL import Image
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil, smart_resize
from transformers.models.qwen3_vl.configuration_qwen3_vl import Qwen3VLVisionConfig
from transformers.models.qwen3_vl.modeling_qwen3_vl import Qwen3VLVisionModel

from encoder.vision.family import Expansion, Family, tower_config
from encoder.vision.weights import Weights, in_layers, renamed
from ktcore.files.mmproj_file import deepstack_layers
from ktcore.files.vision import VisionFiles

_PUBLISHED_TOKENS = (64, 16384)  # the least and the most for an image, which an mmproj seldom states
_MAX_ASPECT_RATIO = 200
BLOCK_NAMES = {"ln1": "norm1", "attn_qkv": "attn.qkv", "attn_out": "attn.proj", "ln2": "norm2"}
_NAMES = {
    "v.patch_embd": "visual.patch_embed.proj",
    "v.position_embd": "visual.pos_embed",
    **in_layers("v.blk", "visual.blocks", BLOCK_NAMES | {"ffn_up": "mlp.linear_fc1", "ffn_down": "mlp.linear_fc2"}),
    "v.post_ln": "visual.merger.norm",
    "mm.0": "visual.merger.linear_fc1",
    "mm.2": "visual.merger.linear_fc2",
}
_DEEPSTACK_NAMES = {"norm": "norm", "fc1": "linear_fc1", "fc2": "linear_fc2"}


class Qwen(Family):
    def __init__(self, files: VisionFiles, max_tokens: int) -> None:
        super().__init__(files, max_tokens)
        config = tower_config(Qwen3VLVisionConfig, self._mmproj_config() if files.metadata else self._folder_config())
        self.visual = Qwen3VLVisionModel(config)
        self._token_side: int = config.patch_size * config.spatial_merge_size
        area = self._token_side**2
        least, most = (tokens * area for tokens in _PUBLISHED_TOKENS)
        settings = self.processor_settings(size={"shortest_edge": least, "longest_edge": most})
        self.processor = Qwen2VLImageProcessorPil(**settings | patch_settings(config))
        size = self.processor.size  # despite their names, its two edges are areas
        size.shortest_edge = self.stated("image_min_pixels", size.shortest_edge)
        size.longest_edge = self.stated("image_max_pixels", size.longest_edge)
        if size.longest_edge > max_tokens * area:
            size.longest_edge = max_tokens * area
            size.shortest_edge = min(size.shortest_edge, size.longest_edge // 4)  # it is rounded up on both sides
        # A strip is at least one token high, so a longer one than this would have too many.
        self.max_aspect_ratio = min(_MAX_ASPECT_RATIO, max_tokens)

    def _folder_config(self) -> dict[str, Any]:
        has_deepstack = self.files.config["model_type"].startswith("qwen3_vl")
        return dict(self.files.config["vision_config"]) | ({} if has_deepstack else {"deepstack_visual_indexes": []})

    def _mmproj_config(self) -> dict[str, Any]:
        return self.mmproj_sizes() | {
            "spatial_merge_size": self.stated("spatial_merge_size", 2),
            "out_hidden_size": self.stated("projection_dim"),
            "num_position_embeddings": self.shape_of("v.position_embd.weight")[0],
            "deepstack_visual_indexes": deepstack_layers(self.files.metadata),
        }

    def from_mmproj(self, weights: Weights) -> Weights:
        deepstack = {
            f"v.deepstack.{layer}.{old}": f"visual.deepstack_merger_list.{index}.{new}"
            for index, layer in enumerate(deepstack_layers(self.files.metadata))
            for old, new in _DEEPSTACK_NAMES.items()
        }
        return renamed(join_frames(weights), _NAMES | deepstack)

    def expand(self, height: int, width: int) -> Expansion:
        side, size = self._token_side, self.processor.size
        height, width = smart_resize(height, width, side, size.shortest_edge, size.longest_edge)
        return Expansion(self.files.family.placeholder, [(height // side, width // side)])

    def forward(self, image: Image.Image) -> torch.Tensor:
        inputs = self.preprocess(image)
        output = self.visual(inputs.pixel_values, inputs.image_grid_thw)
        return torch.cat([output.pooler_output, *output.deepstack_features], dim=1)


def patch_settings(config: Any) -> dict[str, Any]:
    """The processor must cut an image as the tower reads it."""
    return {
        "patch_size": config.patch_size,
        "temporal_patch_size": config.temporal_patch_size,
        "merge_size": config.spatial_merge_size,
    }


def join_frames(weights: Weights) -> Weights:
    """The converter cuts the convolution over two frames of video into one for each."""
    frames = [weights.pop(name) for name in ("v.patch_embd.weight", "v.patch_embd.weight.1")]
    return weights | {"v.patch_embd.weight": torch.stack(frames, dim=2)}
