"""Each family's tower against transformers, from a folder and from an mmproj file, and then through the engine."""

import json
import shutil
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from encoder.interface import InputError
from encoder.vision.load import load_tower
from ktcore.errors import UserError
from ktcore.files.locate import locate_model
from ktcore.messages import ImageSpan
from ktcore.settings import Settings
from ktcore.vocabulary.load import load_vocabulary
from tests.engine.gguf_files import convert
from tests.engine.rig import FLOAT32_ERROR, FLOAT_ERRORS, assert_close, chunk_of, load, step_logits
from tests.tiny_mmproj import mmproj_of, write_mmproj
from tests.tiny_vision import (
    TINY_VISION,
    encoded,
    picture,
    reference_inputs,
    reference_pixels,
    save_tiny_vision_model,
)

TOWERS = ("idefics3", "qwen3_vl_moe", "glm5_next", "gemma4", "kimi_k25")  # a model for each family of towers
WIDE, TALL = picture(56, 24), picture(90, 170, 1)  # the second is larger than the processors' limits
PAGES = 16


class Saved(NamedTuple):
    family: str
    folder: Path
    model: Any
    gguf: Path  # with its mmproj beside it. It has no tokenizer

    def flags(self, kind):
        return (
            {"model": str(self.gguf), "model_path": str(self.folder)} if kind == "gguf" else {"model": str(self.folder)}
        )

    def rows_of(self, image):
        pixels = reference_pixels(self.family, [image])
        output = self.model.get_image_features(**{key: pixels[key] for key in pixels if key.startswith(("pix", "ima"))})
        return torch.cat([each[0] for each in (output.pooler_output, *output.get("deepstack_features", ()))], 1).numpy()


def save(family, root, **tower_overrides):
    torch.set_num_threads(1)
    model = save_tiny_vision_model(family, root / "folder", **tower_overrides)
    write_mmproj(root / "mmproj-F32.gguf", *mmproj_of(root / "folder"))
    return Saved(family, root / "folder", model, convert(root / "folder").write(root / "model.gguf"))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda family: save(family, tmp_path_factory.mktemp(family)))


def tower_of(**flags):
    settings = Settings(**flags)
    return load_tower(settings, locate_model(settings), "cpu")


def tower_with(tiny, tmp_path, metadata, tensors, kind="F32"):
    return tower_of(**tiny.flags("gguf"), mmproj=write_mmproj(tmp_path / f"{kind}.gguf", metadata, tensors, kind))


def assert_encodes_like_transformers(tower, tiny):
    assert_close(tower.encode(encoded(TALL)), tiny.rows_of(TALL), FLOAT32_ERROR)


def edit_json(path, change):
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


def prompt_of(tiny, tower):
    """The tokens, the spans and the rows by position, put together as the gateway and the scheduler do."""
    marker, vocabulary = TINY_VISION[tiny.family].marker, load_vocabulary(None, {}, tiny.folder)
    placeholder = vocabulary.added_tokens[TINY_VISION[tiny.family].placeholder]
    tokens, spans, rows, images = [], [], {}, [encoded(WIDE), encoded(TALL)]
    for token in vocabulary.encode_chat(f"<s>user: Compare{marker}with{marker}please.</s>assistant: "):
        if token != placeholder:
            tokens.append(token)
            continue
        (own, runs), values = tower.describe(images[0]), tower.encode(images.pop(0))
        for run in runs:
            spans.append(ImageSpan(len(tokens) + run.offset, run.length, b"", run.first_row, run.grid))
            rows[spans[-1].start] = values[run.first_row : run.first_row + run.length]
        tokens += own
    return tokens, spans, rows


@pytest.mark.parametrize("kind", ["folder", "gguf"])
@pytest.mark.parametrize("family", TINY_VISION)
def test_the_logits_for_two_images_match_transformers(saved, family, kind):
    tiny = saved(family)
    inputs = reference_inputs(family, tiny.folder, ["Compare", WIDE, "with", TALL, "please."])
    flags = tiny.flags(kind)
    tokens, spans, rows = prompt_of(tiny, tower_of(**flags))
    assert tokens == inputs["input_ids"][0].tolist()

    edges = [*range(0, len(tokens), 13), len(tokens)]
    inside = [edge for edge in edges if any(span.start < edge < span.end for span in spans)]
    assert inside
    if family == "gemma4":  # an image's tokens attend to each other, so one chunk must hold them
        edges = [edge for edge in edges if edge not in inside]
    backend, logits = load(flags.pop("model"), pages=PAGES + 1, tokens=128, **flags), []
    for start, end in pairwise(edges):
        chunk = chunk_of(tokens[start:end], start, list(range(PAGES)), preceding=tokens[:start])
        logits += step_logits(backend, [chunk._replace(images=spans, image_rows=rows)])
    assert_close(np.concatenate(logits), tiny.model(**inputs).logits[0].numpy(), FLOAT_ERRORS["cpu"])


@pytest.mark.parametrize("family", TOWERS)
def test_the_rows_match_transformers_and_have_the_same_bits_from_either_file(saved, family):
    first, second = (tower_of(**saved(family).flags(kind)) for kind in ("folder", "gguf"))
    assert_encodes_like_transformers(first, saved(family))
    np.testing.assert_array_equal(first.encode(encoded(WIDE)), second.encode(encoded(WIDE)))


@pytest.mark.parametrize("max_tokens", [20, 4096])
@pytest.mark.parametrize("family", TOWERS)
def test_any_size_has_as_many_rows_as_its_layout_and_no_more_than_the_limit(saved, family, max_tokens):
    tower = tower_of(**saved(family).flags("folder"), image_max_tokens=max_tokens)
    sizes = [(1, 1), (3, 3), (5000, 1), (2, 3000), *np.random.default_rng(0).integers(1, 200, (6, 2)).tolist()]
    for image in (encoded(picture(*size)) for size in sizes):
        (tokens, runs), rows = tower.describe(image), tower.encode(image)
        assert np.isfinite(rows).all()
        assert len(rows) == sum(run.length for run in runs) == tokens.count(tokens[runs[0].offset])
        assert len(rows) <= (70 if family == "gemma4" else max_tokens)


def test_describing_finds_a_cut_off_image(saved):
    with pytest.raises(InputError, match="cut off"):
        tower_of(**saved("idefics3").flags("folder")).describe(encoded(TALL)[:-500])


@pytest.mark.parametrize(
    ("family", "grid"),
    [("idefics3", None), ("glm5_next", None), ("kimi_k25", None), ("qwen3_vl_moe", (21, 11)), ("gemma4", (22, 12))],
)
def test_an_mmproj_needs_no_processor_file(saved, family, grid, tmp_path):
    """Qwen's and Gemma's state no limits, so those of the published models hold."""
    tiny = saved(family)
    shutil.copytree(tiny.folder, tmp_path / "tokenizer", ignore=shutil.ignore_patterns("preprocessor*", "config.json"))
    tower = tower_of(model=str(tiny.gguf), model_path=str(tmp_path / "tokenizer"))
    if grid:
        assert tower.describe(encoded(TALL))[1][0].grid == grid
    else:
        assert_encodes_like_transformers(tower, tiny)


@pytest.mark.parametrize("kind", ["F16", "BF16", "Q8_0", "Q4_0"])
def test_a_quantised_mmproj_is_the_tower_of_its_rounded_weights(saved, kind, tmp_path):
    tiny = saved("qwen3_vl_moe")
    metadata, tensors = mmproj_of(tiny.folder)
    tower = tower_with(tiny, tmp_path, metadata, tensors, kind)
    stored = gguf.GGUFReader(tmp_path / f"{kind}.gguf").tensors
    rounded = {each.name: gguf.dequantize(each.data, each.tensor_type) for each in stored}
    expected = tower_with(tiny, tmp_path, metadata, rounded).encode(encoded(WIDE))
    np.testing.assert_array_equal(tower.encode(encoded(WIDE)), expected)


def test_gemmas_clipped_matrices_are_read_and_its_audio_tower_is_not(tmp_path):
    tiny = save("gemma4", tmp_path, use_clipped_linears=True)
    metadata, tensors = mmproj_of(tiny.folder)
    tensors |= dict.fromkeys(("a.blk.0.attn_q.weight", "mm.a.input_projection.weight"), np.ones((2, 2), np.float32))
    assert_encodes_like_transformers(tower_with(tiny, tmp_path, metadata, tensors), tiny)
    assert_encodes_like_transformers(tower_of(**tiny.flags("folder")), tiny)


def test_early_smolvlm_files_have_up_and_down_swapped(saved, tmp_path):
    metadata, tensors = mmproj_of(saved("idefics3").folder)
    swapped = {
        name.replace("ffn_up", "ffn_down") if "ffn_up" in name else name.replace("ffn_down", "ffn_up"): values
        for name, values in tensors.items()
    }
    assert_encodes_like_transformers(tower_with(saved("idefics3"), tmp_path, metadata, swapped), saved("idefics3"))


def test_kimi_is_read_with_moonshots_settings_and_with_transformers_tensor_names(saved, tmp_path):
    tiny = saved("kimi_k25")
    folder = shutil.copytree(tiny.folder, tmp_path / "copy")
    save_file(tiny.model.state_dict(), folder / "model.safetensors")
    tower = {"vt_hidden_size": 32, "vt_intermediate_size": 64, "vt_num_hidden_layers": 3, "vt_num_attention_heads": 2}
    tower |= {"patch_size": 4, "init_pos_emb_height": 6, "init_pos_emb_width": 6}
    tower |= {"_attn_implementation": "flash_attention_2"}
    edit_json(folder / "config.json", lambda config: config | {"vision_config": tower})
    edit_json(folder / "preprocessor_config.json", lambda _: {"media_proc_cfg": {"in_patch_limit": 192}})
    assert_encodes_like_transformers(tower_of(model=str(folder)), tiny)


@pytest.mark.parametrize(
    ("keys", "changes", "cause"),
    [
        ({}, {"v.post_ln.bias": None}, "lacks the tensor 'visual.merger.norm.bias'"),
        ({}, {"v.pre_ln.bias": np.ones(32, np.float32)}, "unknown tensor 'v.pre_ln.bias'"),
        ({"clip.vision.feed_forward_length": 96}, {}, r"shape \[64, 32\], where its settings need \[96, 32\]"),
        ({"clip.vision.block_count": None}, {}, "lacks 'clip.vision.block_count'"),
        ({"clip.vision.patch_size": "four"}, {}, "settings that cannot be used"),
    ],
)
def test_a_faulty_mmproj_is_refused_with_the_cause(saved, tmp_path, keys, changes, cause):
    tiny = saved("qwen3_vl_moe")
    metadata, tensors = (
        {name: value for name, value in (own | edits).items() if value is not None}
        for own, edits in zip(mmproj_of(tiny.folder), (keys, changes), strict=True)
    )
    with pytest.raises(UserError, match=cause):
        tower_with(tiny, tmp_path, metadata, tensors)


def test_the_identity_follows_the_weights_and_the_settings_and_not_the_path(saved, tmp_path):
    tiny = saved("qwen3_vl_moe")
    metadata, tensors = mmproj_of(tiny.folder)
    identity = tower_of(**tiny.flags("gguf")).identity
    assert tower_with(tiny, tmp_path, metadata, tensors).identity == identity
    others = [
        tower_of(**tiny.flags("gguf"), image_max_tokens=20),
        tower_with(tiny, tmp_path, metadata | {"clip.vision.image_mean": [0.4] * 3}, tensors),
        tower_with(tiny, tmp_path, metadata, tensors | {"mm.2.bias": tensors["mm.2.bias"] + 1}),
    ]
    assert len({identity, *(tower.identity for tower in others)}) == 4
