"""The tower of Kimi-K2.5, MoonViT."""

import math
from types import SimpleNamespace
from typing import Any

import torch
from PIL import Image
from transformers.image_processing_backends import PilBackend
from transformers.models.kimi_k25.configuration_kimi_k25 import Kimi_K25VisionConfig
from transformers.models.kimi_k25.modeling_kimi_k25 import Kimi_K25MultimodalProjection, Kimi_K25VisionModel

from encoder.vision.family import Expansion, Family, tower_config
from encoder.vision.weights import Weights, in_layers, renamed
from ktcore.files.vision import VisionFiles

# Moonshot's files have their own names for transformers' settings and tensors.
_PUBLISHED_KEYS = {
    **{f"vt_{key}": key for key in ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")},
    **{f"init_pos_emb_{axis}": f"pos_emb_{axis}" for axis in ("height", "width", "time")},
}
_POSITIONS = "vision_tower.patch_embed.pos_emb.position_embeddings"
_BLOCK_PARTS = ("norm1", "attn.qkv", "attn.proj", "norm2", "mlp.fc1", "mlp.fc2")
_PUBLISHED_BLOCK = dict(zip(("norm0", "wqkv", "wo", "norm1", "mlp.fc0", "mlp.fc1"), _BLOCK_PARTS, strict=True))
_MMPROJ_BLOCK = dict(zip(("ln1", "attn_qkv", "attn_out", "ln2", "ffn_up", "ffn_down"), _BLOCK_PARTS, strict=True))
_PUBLISHED_NAMES = {
    "vision_tower.patch_embed.pos_emb.weight": _POSITIONS,
    **in_layers("vision_tower.encoder.blocks", "vision_tower.layers", _PUBLISHED_BLOCK),
    "vision_tower.encoder": "vision_tower",
    "mm_projector.proj.0": "mm_projector.in_proj",
    "mm_projector.proj.2": "mm_projector.out_proj",
}
_MMPROJ_NAMES = {
    "v.patch_embd": "vision_tower.patch_embed.proj",
    "v.position_embd.weight": _POSITIONS,
    **in_layers("v.blk", "vision_tower.layers", _MMPROJ_BLOCK),
    "v.post_ln": "vision_tower.final_layernorm",
    "mm.input_norm": "mm_projector.pre_norm",
    "mm.1": "mm_projector.in_proj",
    "mm.2": "mm_projector.out_proj",
}
# The order of a head's queries and keys, by RoPE's (f)requency, the image's (a)xis and the (p)art of a rotated pair.
_PUBLISHED_ORDER, _MMPROJ_ORDER, _OWN_ORDER = "fap", "afp", "pfa"


class Kimi(Family):
    """transformers' image processor for it needs torchvision, so its sizes are worked out here, in `_sizes`."""

    def __init__(self, files: VisionFiles, max_tokens: int) -> None:
        super().__init__(files, max_tokens)
        settings = self._mmproj_config() if files.metadata else files.config["vision_config"]
        config = tower_config(Kimi_K25VisionConfig, {_PUBLISHED_KEYS.get(key, key): settings[key] for key in settings})
        whole: Any = SimpleNamespace(
            vision_config=config,
            text_config=SimpleNamespace(hidden_size=self.text_width()),
            projection_hidden_size=config.hidden_size,
            projection_layer_norm_eps=files.config.get("projection_layer_norm_eps")
            or settings.get("projector_ln_eps", 1e-5),
        )
        self.vision_tower = Kimi_K25VisionModel(config)
        self.mm_projector = Kimi_K25MultimodalProjection(whole)  # type: ignore[no-untyped-call]
        self._patch: int = config.patch_size
        self._token_side: int = config.patch_size * config.merge_kernel_size[0]
        self._read_processor(max_tokens)

    def _read_processor(self, max_tokens: int) -> None:
        settings = self.processor_settings()
        settings = settings.get("media_proc_cfg", {}) | settings
        own = settings.get("in_patch_limit") or settings.get("max_patches", 16384)
        max_pixels = self.stated("image_max_pixels", own * self._patch**2)
        self._max_patches = max_pixels // self._patch**2
        # The model's own limit is counted before the padding, so its images may have a row and a column more.
        self._max_tokens = max_tokens if max_tokens * self._token_side**2 < max_pixels else math.inf
        longest = settings.get("patch_limit_on_one_side") or settings.get("size", {}).get("max_height", 512)
        self._max_side = longest * self._patch
        statistics = {key: settings.get(key, [0.5] * 3) for key in ("image_mean", "image_std")}
        self.processor = PilBackend(do_rescale=True, do_normalize=True, **statistics)

    def _mmproj_config(self) -> dict[str, Any]:
        height, width, _ = self.shape_of("v.position_embd.weight")
        return self.mmproj_sizes() | {
            "pos_emb_height": height,
            "pos_emb_width": width,
            "merge_kernel_size": [self.stated("projector.scale_factor", 2)] * 2,
            "projector_ln_eps": self.stated("attention.layer_norm_epsilon"),
        }

    def from_folder(self, weights: Weights) -> Weights:
        return self._split_qkv(renamed(weights, _PUBLISHED_NAMES), _PUBLISHED_ORDER)

    def from_mmproj(self, weights: Weights) -> Weights:
        return self._split_qkv(renamed(weights, _MMPROJ_NAMES), _MMPROJ_ORDER)

    def _split_qkv(self, weights: Weights, order: str) -> Weights:
        heads = self.vision_tower.config.num_attention_heads
        for name in [name for name in weights if ".qkv." in name]:
            for part, values in zip("qkv", weights.pop(name).chunk(3), strict=True):
                if part != "v":
                    by_head = torch.unflatten(values, 0, (heads, *(-1 if axis == "f" else 2 for axis in order)))
                    values = torch.einsum(f"h{order}...->h{_OWN_ORDER}...", by_head).flatten(0, 3)
                weights[name.replace(".qkv.", f".{part}_proj.")] = values
        return weights

    def _sizes(self, height: int, width: int) -> tuple[tuple[int, int], tuple[int, int]]:
        """The image's height and width once it has been shrunk to the limits, and the tokens that then cover it."""
        patches = max(height // self._patch, 1) * max(width // self._patch, 1)
        scale = min(1, math.sqrt(self._max_patches / patches), self._max_side / max(height, width))
        while True:
            size = max(int(height * scale), 1), max(int(width * scale), 1)
            rows, columns = (math.ceil(side / self._token_side) for side in size)
            if rows * columns <= self._max_tokens:
                return size, (rows, columns)
            scale *= 0.99

    def expand(self, height: int, width: int) -> Expansion:
        return Expansion(self.files.family.placeholder, [self._sizes(height, width)[1]])

    def forward(self, image: Image.Image) -> torch.Tensor:
        (height, width), (rows, columns) = self._sizes(image.height, image.width)
        canvas = Image.new("RGB", (columns * self._token_side, rows * self._token_side), "black")
        canvas.paste(image.resize((width, height), Image.Resampling.BICUBIC))
        pixels = self.preprocess(canvas).pixel_values[0]
        patches = pixels.unfold(1, self._patch, self._patch).unfold(2, self._patch, self._patch).movedim(0, 2)
        grid = torch.tensor([[1, *patches.shape[:2]]], device=pixels.device)
        output: torch.Tensor = self.mm_projector(self.vision_tower(patches.flatten(0, 1), grid).pooler_output)
        return output.squeeze(1)
