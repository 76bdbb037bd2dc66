"""The tower of Gemma-4, which scales every image to about the same number of tokens."""

from types import SimpleNamespace
from typing import Any

import torch
from PIL import Image
from transformers.models.gemma4.configuration_gemma4 import Gemma4VisionConfig
from transformers.models.gemma4.image_processing_pil_gemma4 import (
    Gemma4ImageProcessorPil,
    get_aspect_ratio_preserving_size,
)
from transformers.models.gemma4.modeling_gemma4 import Gemma4MultimodalEmbedder, Gemma4VisionModel

from encoder.vision.family import Expansion, Family, tower_config
from encoder.vision.weights import Weights, in_layers, renamed
from ktcore.files.vision import VisionFiles, gemma_token_budget

_MATRICES = {
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    "attn_out": "self_attn.o_proj",
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
}
_BLOCK_NAMES = {
    **{f"{old}.weight": f"{new}.linear.weight" for old, new in _MATRICES.items()},
    **_MATRICES,  # the bounds at which their inputs and outputs are clipped
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ln1": "input_layernorm",
    "attn_post_norm": "post_attention_layernorm",
    "ln2": "pre_feedforward_layernorm",
    "ffn_post_norm": "post_feedforward_layernorm",
}
_NAMES = {
    "v.patch_embd": "vision_tower.patch_embedder.input_proj",
    "v.position_embd.weight": "vision_tower.patch_embedder.position_embedding_table",
    **in_layers("v.blk", "vision_tower.encoder.layers", _BLOCK_NAMES),
    "v.std_bias": "vision_tower.std_bias",
    "v.std_scale": "vision_tower.std_scale",
    "mm.input_projection": "embed_vision.embedding_projection",
}


class Gemma(Family):
    def __init__(self, files: VisionFiles, max_tokens: int) -> None:
        super().__init__(files, max_tokens)
        settings = self._mmproj_config() if files.metadata else files.config["vision_config"]
        config = tower_config(Gemma4VisionConfig, settings)
        text_config: Any = SimpleNamespace(hidden_size=self.text_width())
        self.vision_tower = Gemma4VisionModel(config)
        self.embed_vision = Gemma4MultimodalEmbedder(config, text_config)
        patches = {"patch_size": config.patch_size, "pooling_kernel_size": config.pooling_kernel_size}
        budget: dict[str, Any] = {"max_soft_tokens": gemma_token_budget(files, max_tokens)}
        self.processor = Gemma4ImageProcessorPil(**self.processor_settings() | patches | budget)

    def _mmproj_config(self) -> dict[str, Any]:
        head_size = self.shape_of("v.blk.0.attn_q_norm.weight")[0]
        return self.mmproj_sizes() | {
            "head_dim": head_size,
            "num_key_value_heads": self.shape_of("v.blk.0.attn_k.weight")[0] // head_size,
            "rms_norm_eps": self.stated("attention.layer_norm_epsilon"),
            "pooling_kernel_size": self.stated("projector.scale_factor", 3),
            "position_embedding_size": self.shape_of("v.position_embd.weight")[1],
            "use_clipped_linears": "v.blk.0.attn_q.input_max" in self.files.tensors,
            "standardize": "v.std_bias" in self.files.tensors,
        }

    def from_mmproj(self, weights: Weights) -> Weights:
        """The converter makes a convolution of the patches' matrix, and a vector of each scalar."""
        weights["v.patch_embd.weight"] = weights["v.patch_embd.weight"].permute(0, 2, 3, 1).flatten(1)
        scalars = {name: values.squeeze() for name, values in weights.items() if name.endswith(("_min", "_max"))}
        return renamed(weights | scalars, _NAMES)

    def expand(self, height: int, width: int) -> Expansion:
        patch, pool = self.processor.patch_size, self.processor.pooling_kernel_size
        max_patches = self.processor.max_soft_tokens * pool**2
        height, width = get_aspect_ratio_preserving_size(height, width, patch, max_patches, pool)
        grid = height // (patch * pool), width // (patch * pool)
        return Expansion(f"<|image>{self.files.family.placeholder}<image|>", [grid])

    def forward(self, image: Image.Image) -> torch.Tensor:
        inputs = self.preprocess(image)
        # The processor pads for the sake of batches. Without the padding, attention needs no mask.
        count = int(inputs.num_soft_tokens_per_image[0]) * self.processor.pooling_kernel_size**2
        output = self.vision_tower(inputs.pixel_values[:, :count], inputs.image_position_ids[:, :count])
        rows: torch.Tensor = self.embed_vision(output.last_hidden_state)
        return rows
