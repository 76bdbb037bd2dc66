"""Tiny random models that read images, saved as Hugging Face folders, and what transformers makes of a prompt."""

import ast
import importlib.util
import io
import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import transformers
from PIL import Image

from tests.tiny_models import VOCAB_SIZE, _random_weight, _save_tokenizer, tiny_model

_HALVES = {"image_mean": [0.5, 0.5, 0.5], "image_std": [0.5, 0.5, 0.5]}
_SIZES = {"hidden_size": 32, "intermediate_size": 64, "patch_size": 4}


@dataclass(frozen=True)
class TinyVision:
    text_family: str  # in tests/tiny_models.py
    tokens: dict  # the special tokens, each with the key of the config that holds its id, if any
    marker: str  # what the chat template writes for an image
    processor_class: str
    image_processor: dict  # preprocessor_config.json
    tower: dict
    text: dict = field(default_factory=dict)
    outer: dict = field(default_factory=dict)

    @property
    def ids(self):
        return {token: VOCAB_SIZE + index for index, token in enumerate(self.tokens)}

    @property
    def placeholder(self):
        return next(iter(self.tokens))


def _qwen(text_family, sections, rotary_factor=None, **tower):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": sections, "mrope_interleaved": True}
    return TinyVision(
        text_family,
        {
            "<|image_pad|>": "image_token_id",
            "<|video_pad|>": "video_token_id",
            "<|vision_start|>": "vision_start_token_id",
            "<|vision_end|>": "vision_end_token_id",
        },
        "<|vision_start|><|image_pad|><|vision_end|>",
        "Qwen3VLProcessor",
        {
            **_HALVES,
            "image_processor_type": "Qwen2VLImageProcessor",
            "patch_size": 4,
            "size": {"shortest_edge": 4 * 64, "longest_edge": 64 * 64},
        },
        {**_SIZES, "depth": 2, "num_heads": 2, "out_hidden_size": 64, "num_position_embeddings": 36, **tower},
        {"rope_parameters": rope | ({"partial_rotary_factor": rotary_factor} if rotary_factor else {})},
    )


# By transformers' model type. The processors make 64 tokens of an image at most, but Gemma's, whose least is 70.
TINY_VISION = {
    "idefics3": TinyVision(
        "llama",
        {"<image>": "image_token_id", "<fake_token_around_image>": None, "<global-img>": None}
        | {f"<row_{row}_col_{column}>": None for row in (1, 2) for column in (1, 2)},
        "<image>",
        "Idefics3Processor",
        {
            **_HALVES,
            "image_processor_type": "Idefics3ImageProcessor",
            "size": {"longest_edge": 48},
            "max_image_size": {"longest_edge": 24},
        },
        {**_SIZES, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 24},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}},
        {"scale_factor": 2},
    ),
    "qwen3_5": _qwen("qwen3_5_text", [3, 3, 2], 0.5),
    "qwen3_5_moe": _qwen("qwen3_5_moe_text", [3, 3, 2], 0.5),
    "qwen4_exp": _qwen("qwen4_exp_text", [3, 3, 2], 0.5),
    "qwen3_vl_moe": _qwen("qwen3_moe", [6, 5, 5], depth=3, deepstack_visual_indexes=[0, 2]),
    "glm5_next": TinyVision(
        "glm5_next",
        {
            "<|image|>": "image_token_id",
            "<|begin_of_image|>": "image_start_token_id",
            "<|end_of_image|>": "image_end_token_id",
        },
        "<|begin_of_image|><|image|><|end_of_image|>",
        "Glm5NextProcessor",
        {
            "image_processor_type": "Glm5NextImageProcessor",
            "image_mean": [0.48, 0.46, 0.41],
            "image_std": [0.27, 0.26, 0.28],
            "patch_size": 4,
            "min_image_tokens": 4,
            "max_image_tokens": 64,
        },
        {
            **_SIZES,
            "depth": 2,
            "num_heads": 2,
            "out_hidden_size": 64,
            "projection_intermediate_size": 96,
            "swiglu_limit": 1.5,
        },
    ),
    "gemma4": TinyVision(
        "gemma4_text",
        {"<|image|>": "image_token_id", "<|image>": "boi_token_id", "<image|>": "eoi_token_id"},
        "<|image|>",
        "Gemma4Processor",
        {
            "image_processor_type": "Gemma4ImageProcessor",
            "image_mean": [0.0, 0.0, 0.0],
            "image_std": [1.0, 1.0, 1.0],
            "patch_size": 4,
            "max_soft_tokens": 70,
        },
        {
            **_SIZES,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "num_key_value_heads": 2,
            "head_dim": 16,
            "position_embedding_size": 256,
            "standardize": True,
        },
        {"use_bidirectional_attention": "vision", "pad_token_id": 0},
    ),
    "kimi_k25": TinyVision(
        "deepseek_v3",
        {
            "<|media_pad|>": "image_token_id",
            "<|media_begin|>": "vision_start_token_id",
            "<|media_content|>": None,
            "<|media_end|>": "vision_end_token_id",
        },
        "<|media_begin|>image<|media_content|><|media_pad|><|media_end|>\n",
        "Kimi_K25Processor",
        {**_HALVES, "image_processor_type": "Kimi_K25ImageProcessor", "patch_size": 4, "max_patches": 192},
        {**_SIZES, "num_hidden_layers": 3, "num_attention_heads": 2, "pos_emb_height": 6, "pos_emb_width": 6},
        outer={"projection_hidden_size": 32},
    ),
}


def tiny_vision_model(family: str, **tower_overrides):
    """Its language model is that of tests/tiny_models.py, with the tokens for images added."""
    tiny = TINY_VISION[family]
    text = tiny_model(tiny.text_family, vocab_size=VOCAB_SIZE + len(tiny.tokens), **tiny.text)
    text_config = text.config.get_text_config().to_dict()
    if family == "qwen3_vl_moe":
        text_config |= {"model_type": "qwen3_vl_moe_text"}
    config = transformers.AutoConfig.for_model(
        family,
        text_config=text_config,
        vision_config=tiny.tower | tower_overrides,
        tie_word_embeddings=text_config.get("tie_word_embeddings", False),
        **{key: tiny.ids[token] for token, key in tiny.tokens.items() if key},
        **tiny.outer,
    )
    options = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
    model = transformers.AutoModelForImageTextToText.from_config(config, **options)
    generator = torch.Generator().manual_seed(7)
    for name, weight in model.state_dict().items():
        if name.endswith(("put_min", "put_max")):
            weight.fill_(1.5 if name.endswith("max") else -1.5)
        elif weight.is_floating_point():
            shape = (len(weight), weight[0].numel()) if weight.ndim > 3 else weight.shape  # a convolution is a matrix
            weight.copy_(_random_weight(name, shape, generator).view_as(weight))
    model.get_decoder().load_state_dict(text.get_decoder().state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    return model.eval().requires_grad_(False)


def save_tiny_vision_model(family: str, folder: Path, **tower_overrides):
    """Returns the float32 model that was saved. Its chat template takes a message's content as text or as parts."""
    tiny, model = TINY_VISION[family], tiny_vision_model(family, **tower_overrides)
    model.save_pretrained(folder)
    _save_tokenizer(folder)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    tokenizer.add_tokens(list(tiny.tokens), special_tokens=True)
    tokenizer.chat_template = (
        "{{ bos_token }}{% for message in messages %}{{ message.role }}: "
        "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content or [] %}"
        "{% if part.type == 'image' %}{{ " + json.dumps(tiny.marker) + " }}{% else %}{{ part.text }}{% endif %}"
        "{% endfor %}{% endif %}{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
    )
    tokenizer.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(tiny.image_processor))
    return model


def picture(width: int, height: int, seed: int = 0) -> Image.Image:
    """Blotches of colour, so that every patch differs from the others."""
    coarse = np.random.default_rng(seed).integers(0, 256, (height // 4 + 1, width // 4 + 1, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def encoded(image: Image.Image, kind: str = "PNG", **options) -> bytes:
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def reference_inputs(family: str, folder: Path, content: list) -> dict:
    """The arguments of transformers' model for one user message, whose parts are strings and PIL images.

    A whole processor cannot be made without torchvision, which its video half needs, so we call its parts.
    """
    tiny, tokenizer = TINY_VISION[family], transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    images = [part for part in content if not isinstance(part, str)]
    parts = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in content]
    messages = [{"role": "user", "content": parts}]
    first, *rest = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True).split(
        tiny.placeholder
    )
    inputs = reference_pixels(family, images)
    text = first + "".join(reference_expansion(family, inputs, index) + after for index, after in enumerate(rest))
    ids = torch.tensor([tokenizer.encode(text, add_special_tokens=False)])
    inputs = {key: value for key, value in inputs.items() if key.startswith(("pixel_", "image_"))}
    if family not in ("idefics3", "kimi_k25"):
        inputs["mm_token_type_ids"] = (ids == tiny.ids[tiny.placeholder]).int()
    return inputs | {"input_ids": ids}


def reference_pixels(family: str, images: list) -> dict:
    settings = TINY_VISION[family].image_processor
    if family == "kimi_k25":
        return _kimi_pixels(images, settings["patch_size"], settings["max_patches"])
    processor = getattr(transformers, settings["image_processor_type"] + "Pil")(**json.loads(json.dumps(settings)))
    options = {"return_row_col_info": True} if family == "idefics3" else {}
    return dict(processor(images, return_tensors="pt", **options))


def reference_expansion(family: str, pixels: dict, index: int) -> str:
    """The text that transformers' processor puts in place of an image's placeholder."""
    tiny = TINY_VISION[family]
    processor = SimpleNamespace(
        image_processor=SimpleNamespace(merge_size=2),
        image_token=tiny.placeholder,
        boi_token="<|image>",
        eoi_token="<image|>",
        fake_image_token="<fake_token_around_image>",
        global_image_tag="<global-img>",
        image_seq_len=9,
    )
    return getattr(transformers, tiny.processor_class).replace_image_token(processor, pixels, index)


def _kimi_pixels(images, patch_size, max_patches):
    """transformers' module needs torchvision even to be imported, so its rule for sizes is taken from its source."""
    source = Path(importlib.util.find_spec("transformers.models.kimi_k25.image_processing_kimi_k25").origin)
    rule = [node for node in ast.parse(source.read_text()).body if getattr(node, "name", "") == "navit_resize"]
    exec(compile(ast.Module(rule, []), source, "exec"), scope := {"math": math})
    patches, grids = [], []
    for image in images:
        size, padded = scope["navit_resize"](image.height, image.width, patch_size, 2, max_patches, 512)
        canvas = Image.new("RGB", padded[::-1])
        canvas.paste(image.resize(size[::-1], Image.Resampling.BICUBIC))
        values = torch.tensor(np.array(canvas)) / 127.5 - 1
        cut = values.unfold(0, patch_size, patch_size).unfold(1, patch_size, patch_size)
        patches.append(cut.flatten(0, 1))
        grids.append([1, *cut.shape[:2]])
    return {"pixel_values": torch.cat(patches), "image_grid_thw": torch.tensor(grids)}
