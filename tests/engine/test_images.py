"""Rows in place of ids: every family that reads images against transformers, given the rows of its own tower."""

import json
import shutil
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
import torch

from engine.backends.reference.operations import ReferenceOperations
from engine.model.decoder import Decoder
from engine.placement.preflight import resolve_settings
from gateway.generation.model import _vision_family
from ktcore.files.locate import locate_model
from ktcore.messages import ImageSpan
from ktcore.settings import Settings
from ktserve.launch import prepare_models
from tests.engine.gguf_files import convert
from tests.engine.rig import (
    BACKENDS,
    FLOAT_ERRORS,
    PROMPT,
    assert_close,
    assert_refused,
    chunk_of,
    edit_config,
    fitted,
    load,
    logits_in_chunks,
    open_path,
    read_weights,
    step_logits,
    warnings_in,
    write_weights,
)
from tests.tiny_mmproj import mmproj_of, write_mmproj
from tests.tiny_models import save_tiny_predicting_model
from tests.tiny_vision import TINY_VISION, picture, reference_inputs, save_tiny_vision_model

PAGES = 16
GEMMA = pytest.mark.parametrize("seen", ["gemma4"], indirect=True)
QWEN = pytest.mark.parametrize("seen", ["qwen3_vl_moe"], indirect=True)
CONTENT = ["Compare", picture(56, 24), "with", picture(24, 40, 1), "please."]


class Seen(NamedTuple):
    folder: Path
    tokens: list
    images: list
    rows: dict  # by the position of the first
    expected: np.ndarray


def see(family, folder):
    torch.set_num_threads(1)
    model, inputs = save_tiny_vision_model(family, folder), reference_inputs(family, folder, CONTENT)
    given = {}
    with model.get_decoder().register_forward_pre_hook(lambda _, __, kwargs: given.update(kwargs), with_kwargs=True):
        expected = model(**inputs).logits[0].numpy()
    tokens, tiny = inputs["input_ids"][0].numpy(), TINY_VISION[family]
    is_image = tokens == tiny.ids[tiny.placeholder]
    parts = [given["inputs_embeds"][0, is_image], *(given.get("deepstack_visual_embeds") or ())]
    runs = np.flatnonzero(np.diff(is_image, prepend=False, append=False)).reshape(-1, 2).tolist()
    grids = [(1, end - start) for start, end in runs]
    if "image_grid_thw" in inputs:
        grids = [(rows // 2, columns // 2) for _, rows, columns in inputs["image_grid_thw"].tolist()]
    images = [ImageSpan(start, end - start, b"", 0, grid) for (start, end), grid in zip(runs, grids, strict=True)]
    pieces = torch.cat(parts, 1).split([image.length for image in images])
    rows = {image.start: piece.numpy() for image, piece in zip(images, pieces, strict=True)}
    return Seen(folder, tokens.tolist(), images, rows, expected)


@pytest.fixture(scope="module")
def _families_seen():
    return {}


@pytest.fixture(params=TINY_VISION)
def seen(request, _families_seen, tmp_path_factory):
    if request.param not in _families_seen:
        _families_seen[request.param] = see(request.param, tmp_path_factory.mktemp(request.param))
    return _families_seen[request.param]


def with_any_tower():
    """For files that have none, since the engine never reads the tower."""
    return mock.patch("engine.model.loader.find_vision", return_value=SimpleNamespace(source="mmproj", processor={}))


def text_config_of(folder):
    return json.loads((folder / "config.json").read_text())["text_config"]


def start(path, backend="cpu", **flags):
    return load(path, backend, pages=2 * PAGES, tokens=256, **flags)


def chunk_between(seen, first, end):
    chunk = chunk_of(seen.tokens[first:end], first, list(range(PAGES)), preceding=seen.tokens[:first])
    return chunk._replace(images=seen.images, image_rows=seen.rows)


def logits_of(backend, seen, starts):
    edges = pairwise([*starts, len(seen.tokens)])
    return np.concatenate([step_logits(backend, [chunk_between(seen, *each)])[0] for each in edges])


def usable_starts(seen, starts):
    """Without those inside an image, if the model must compute each image whole."""
    whole = seen.images if open_path(seen.folder).description.needs_whole_spans else []
    return [first for first in starts if not any(image.start < first < image.end for image in whole)]


def assert_runs_like_transformers(path, seen):
    """In chunks of 13 tokens, and then with three steps of decode."""
    starts = usable_starts(seen, [*range(0, len(seen.tokens) - 3, 13), *range(len(seen.tokens) - 3, len(seen.tokens))])
    for backend in BACKENDS:
        assert_close(logits_of(start(path, backend), seen, starts), seen.expected, FLOAT_ERRORS[backend])


def test_safetensors_match_transformers(seen, caplog):
    assert len(seen.images) >= 2
    assert_runs_like_transformers(seen.folder, seen)
    assert not warnings_in(caplog)


def test_gguf_matches_transformers(seen, tmp_path, caplog):
    with with_any_tower():
        assert_runs_like_transformers(convert(seen.folder).write(tmp_path / "model.gguf"), seen)
    assert not warnings_in(caplog)


def test_the_dense_qwen3_vl_and_the_other_name_for_a_ggufs_sections(tmp_path):
    with mock.patch.dict(TINY_VISION, qwen3_vl=replace(TINY_VISION["qwen3_vl_moe"], text_family="qwen3")):
        dense = see("qwen3_vl", tmp_path)
    assert_runs_like_transformers(tmp_path, dense)
    edit_config(tmp_path, text_config=text_config_of(tmp_path) | {"model_type": "qwen3_vl_text"})
    contents = convert(tmp_path)
    contents.metadata["rope.mrope_section"] = contents.metadata.pop("rope.dimension_sections")[:3]
    with with_any_tower():
        assert_runs_like_transformers(contents.write(tmp_path / "model.gguf"), dense)


@pytest.mark.parametrize("kv_dtype", ["int16", "f16"])
def test_no_bit_depends_on_the_chunks_or_the_threads(seen, kv_dtype):
    whole = logits_of(start(seen.folder, kv_dtype=kv_dtype), seen, [0])
    backend = start(seen.folder, kv_dtype=kv_dtype, threads=2)
    for size in (1, 7):
        starts = usable_starts(seen, range(0, len(seen.tokens), size))
        np.testing.assert_array_equal(logits_of(backend, seen, starts), whole)


def test_no_bit_depends_on_the_other_requests_in_a_step(seen):
    backend = start(seen.folder)
    chunks = [chunk_of(PROMPT[:9], 0, [PAGES], state=1), chunk_between(seen, 0, len(seen.tokens))]
    for together, chunk in zip(step_logits(backend, chunks), chunks, strict=True):
        np.testing.assert_array_equal(together, step_logits(backend, [chunk])[0])


def test_a_tower_changes_no_bit_of_text_and_costs_nothing_when_it_is_off(seen):
    backend = start(seen.folder)
    logits_of(backend, seen, [0])  # which leaves image rows in the buffers
    with mock.patch("engine.model.loader.find_vision", return_value=None):
        plain, model = start(seen.folder), open_path(seen.folder)
    np.testing.assert_array_equal(*(logits_in_chunks(each, PROMPT, [0, 21, 55]) for each in (backend, plain)))
    lookups = Decoder(model, ReferenceOperations()).lookups
    assert not [lookup for lookup in lookups if "image" in type(lookup).__module__]


def test_the_decoder_lists_every_lookup_that_a_step_asks_for(seen):
    """The cuda backend allocates for those alone."""
    look_up = ReferenceOperations.look_up
    with mock.patch.object(ReferenceOperations, "look_up", autospec=True, side_effect=look_up) as spy:
        backend = start(seen.folder, "reference")
        step_logits(backend, [chunk_between(seen, 0, 2)])
    assert {call.args[1] for call in spy.call_args_list} == set(backend._decoder.lookups)


@GEMMA
def test_a_chunk_may_start_inside_an_image_that_is_computed_whole(seen):
    """As it does after a prefix hit there."""
    backend, (image, _) = start(seen.folder), seen.images
    whole = logits_of(backend, seen, [0])
    np.testing.assert_array_equal(logits_of(backend, seen, [image.start + 30]), whole[image.start + 30 :])
    with pytest.raises(ValueError, match="ends inside an image"):
        step_logits(backend, [chunk_between(seen, 0, image.end - 1)])


@GEMMA
@pytest.mark.parametrize("sizes", [{}, {"cache_lens": 256, "max_batch_size": 2, "cpu_infer": 1, "mmap": "none"}])
def test_a_chunk_size_below_the_largest_whole_image_is_raised(seen, sizes, caplog):
    settings = Settings(model=str(seen.folder), backend="cpu", chunk_size=16, **sizes)
    assert resolve_settings(settings, open_path(seen.folder)).chunk_size == 70
    assert any("--chunk-size 70 in place of 16" in warning for warning in warnings_in(caplog))


@QWEN
def test_rows_may_come_in_any_pieces_but_none_may_be_missing(seen):
    backend, chunk = start(seen.folder), chunk_between(seen, 0, len(seen.tokens))
    pieces = {first + at: rows[at : at + 4] for first, rows in seen.rows.items() for at in range(0, len(rows), 4)}
    np.testing.assert_array_equal(
        step_logits(backend, [chunk._replace(image_rows=pieces)]), step_logits(backend, [chunk])
    )
    del pieces[seen.images[1].start + 4]
    with pytest.raises(ValueError, match="rows it was not given"):
        step_logits(backend, [chunk._replace(image_rows=pieces)])


@QWEN
def test_qwen_stores_its_experts_transposed(seen, tmp_path):
    """The experts are cut to an inner size of 48, so that no matrix is square."""
    weights, logits = read_weights(seen.folder), []
    for name in [name for name in weights if "experts" in name]:
        weights[name] = weights[name][..., :48] if "down" in name else weights[name][:, :96]
    for is_turned in (False, True):
        folder = shutil.copytree(seen.folder, tmp_path / str(is_turned))
        turned = {name: values.swapaxes(1, 2) for name, values in weights.items() if is_turned and "experts" in name}
        write_weights(folder, weights | turned)
        logits.append(logits_of(start(folder), seen, [0]))
    np.testing.assert_array_equal(*logits)


@QWEN
@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ({"mrope_section": [8, 8]}, "must have three counts"),
        ({"mrope_section": "6, 5, 5"}, "must be a list of whole numbers"),
        ({"mrope_interleaved": False}, "mrope_interleaved is False"),
    ],
)
def test_a_model_with_another_mrope_serves_text(seen, tmp_path, setting, cause):
    folder = shutil.copytree(seen.folder, tmp_path / "model")
    text = text_config_of(folder)
    edit_config(folder, text_config=text | {"rope_parameters": text["rope_parameters"] | setting})
    model = open_path(folder)
    assert cause in model.text_only_notice
    assert model.description == open_path(folder, vision=False).description


@pytest.mark.parametrize(("key", "value"), [("rope.dimension_sections", [4, 2, 2, 0]), ("n_deepstack_layers", 1)])
def test_a_setting_for_images_that_the_family_lacks_leaves_it_with_text(tiny, tmp_path, key, value):
    contents = convert(tiny("llama").folder)
    contents.metadata[key] = value
    path = contents.write(tmp_path / "model.gguf")
    assert open_path(path).text_only_notice is None
    with with_any_tower():
        model = open_path(path)
    assert key in model.text_only_notice and model.description.images is None


@QWEN
def test_an_mmproj_that_is_cut_short_leaves_every_daemon_with_text(seen, tmp_path, caplog):
    settings = Settings(model=str(convert(seen.folder).write(tmp_path / "model.gguf")), backend="cpu")
    write_mmproj(mmproj := tmp_path / "mmproj-F32.gguf", *mmproj_of(seen.folder))
    assert prepare_models([settings])[0].vision
    mmproj.write_bytes(mmproj.read_bytes()[:-1000])
    [prepared] = prepare_models([settings])
    assert not prepared.vision and prepared.mmproj is None
    assert (
        len([each for each in warnings_in(caplog) if each.startswith("serving text only") and str(mmproj) in each]) == 1
    )
    assert _vision_family(locate_model(settings), mock.Mock()) is None


@QWEN
def test_a_fault_of_the_text_model_is_still_refused(seen, tmp_path):
    folder = shutil.copytree(seen.folder, tmp_path / "model")
    edit_config(folder, text_config=text_config_of(folder) | {"hidden_act": "relu"})
    assert_refused(folder, "the activation 'relu' is not supported")


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_mtp_layer_reads_the_row_of_the_next_position(tmp_path, backend):
    """Rows that are the prompt's own embeddings must give the drafts that its ids do."""
    model, _ = save_tiny_predicting_model("deepseek_v3", tmp_path)
    with with_any_tower():
        drafting = start(tmp_path, backend, speculate="mtp")

    def drafts(tokens, **images):
        results = []
        for first, end in pairwise([0, 10, 25, 55]):
            rows = list(range(end - first))
            list(
                drafting.run(
                    fitted(drafting, [chunk_of(tokens[first:end], first, [0, 1, 2, 3])._replace(**images)]), rows
                )
            )
            results += drafting.predictor.predict(tokens[first + 1 : end + 1], rows)
        return results

    rows = model.get_input_embeddings().weight[PROMPT[10:40]].numpy()
    hidden = [*PROMPT[:10], *[0] * 30, *PROMPT[40:]]
    assert drafts(hidden, images=[ImageSpan(10, 30, b"", 0, (5, 6))], image_rows={10: rows}) == drafts(PROMPT)
    assert drafts(hidden) != drafts(PROMPT)
