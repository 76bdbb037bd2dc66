"""The tower of GLM-5.3-Flash, which descends from Qwen's."""

from typing import Any

import torch
from PIL import Image
from transformers.models.glm5_next.configuration_glm5_next import Glm5NextVisionConfig
from transformers.models.glm5_next.image_processing_pil_glm5_next import Glm5NextImageProcessorPil, smart_resize
from transformers.models.glm5_next.modeling_glm5_next import Glm5NextVisionModel

from encoder.vision.family import Expansion, Family, tower_config
from encoder.vision.qwen import BLOCK_NAMES, join_frames, patch_settings
from encoder.vision.weights import Weights, in_layers, renamed
from ktcore.files.vision import VisionFiles

_GATED = ("gate", "up", "down")
_NAMES = {
    "v.patch_embd": "visual.patch_embed.proj",
    **in_layers("v.blk", "visual.blocks", BLOCK_NAMES | {"attn_q_norm": "attn.q_norm", "attn_k_norm": "attn.k_norm"}),
    **in_layers("v.blk", "visual.blocks", {f"ffn_{part}": f"mlp.{part}_proj" for part in _GATED}),
    "v.post_ln": "visual.post_layernorm",
    "mm.patch_merger": "visual.downsample",
    "mm.model.fc": "visual.merger.proj",
    "mm.post_norm": "visual.merger.post_projection_norm",
    **{f"mm.{part}": f"visual.merger.{part}_proj" for part in _GATED},
}


class Glm(Family):
    def __init__(self, files: VisionFiles, max_tokens: int) -> None:
        super().__init__(files, max_tokens)
        settings = self._mmproj_config() if files.metadata else files.config["vision_config"]
        config = tower_config(Glm5NextVisionConfig, settings)
        self.visual = Glm5NextVisionModel(config)
        self._token_side: int = config.patch_size * config.spatial_merge_size
        self.processor = Glm5NextImageProcessorPil(**self.processor_settings() | patch_settings(config))
        area = self._token_side**2
        least = self.stated("image_min_pixels", self.processor.min_image_tokens * area) // area
        most = self.stated("image_max_pixels", self.processor.max_image_tokens * area) // area
        self.processor.min_image_tokens, self.processor.max_image_tokens = min(least, max_tokens), min(most, max_tokens)

    def _mmproj_config(self) -> dict[str, Any]:
        return self.mmproj_sizes() | {
            "hidden_act": "gelu" if self.files.metadata.get("clip.use_gelu") else "silu",
            "attention_bias": "v.blk.0.attn_qkv.bias" in self.files.tensors,
            "rms_norm_eps": self.stated("attention.layer_norm_epsilon"),
            "spatial_merge_size": self.stated("spatial_merge_size", 2),
            "out_hidden_size": self.stated("projection_dim"),
            "projection_intermediate_size": self.shape_of("mm.up.weight")[0],
            "swiglu_limit": self.stated("swiglu_clamp", Glm5NextVisionConfig.swiglu_limit),
        }

    def from_mmproj(self, weights: Weights) -> Weights:
        return renamed(join_frames(weights), _NAMES)

    def expand(self, height: int, width: int) -> Expansion:
        side, frames = self._token_side, self.processor.temporal_patch_size
        least, most = self.processor.min_image_tokens, self.processor.max_image_tokens
        height, width = smart_resize(frames, height, width, frames, side, least, most)
        return Expansion(self.files.family.placeholder, [(height // side, width // side)])

    def forward(self, image: Image.Image) -> torch.Tensor:
        inputs = self.preprocess(image)
        rows: torch.Tensor = self.visual(inputs.pixel_values, inputs.image_grid_thw).pooler_output
        return rows
