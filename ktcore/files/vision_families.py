"""The vision towers that kt-encoder can run, and the language models that each one goes with."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class VisionFamily:
    projector: str  # llama.cpp's name for it, in an mmproj file
    model_types: tuple[str, ...]  # in config.json
    architectures: tuple[str, ...]  # of the language model's GGUF
    modules: tuple[str, ...]  # how the names of its safetensors start, after any "model."
    placeholder: str  # the one token that stands for an image in a rendered prompt, and that its layout replaces
    marker: str  # all that the publisher's chat template writes for an image


QWEN = VisionFamily(
    "qwen3vl_merger",
    ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "qwen4_exp"),
    ("qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe", "qwen4exp"),
    ("visual.",),
    "<|image_pad|>",
    "<|vision_start|><|image_pad|><|vision_end|>",
)
GLM = VisionFamily(
    "glm5v", ("glm5_next",), ("glm5-next",), ("visual.",), "<|image|>", "<|begin_of_image|><|image|><|end_of_image|>"
)
GEMMA = VisionFamily("gemma4v", ("gemma4",), ("gemma4",), ("vision_tower.", "embed_vision."), "<|image|>", "<|image|>")
KIMI = VisionFamily(
    "kimik25",
    ("kimi_k25",),
    ("deepseek2",),
    ("vision_tower.", "mm_projector."),
    "<|media_pad|>",
    "<|media_begin|>image<|media_content|><|media_pad|><|media_end|>\n",
)
SMOLVLM = VisionFamily("idefics3", ("idefics3",), ("llama",), ("vision_model.", "connector."), "<image>", "<image>")

VISION_FAMILIES = (QWEN, GLM, GEMMA, KIMI, SMOLVLM)


def family_of_config(config: Mapping[str, Any]) -> VisionFamily | None:
    return next((family for family in VISION_FAMILIES if config.get("model_type") in family.model_types), None)
