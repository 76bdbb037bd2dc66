"""Rows in place of ids: every family that reads images against transformers, given the rows of its own tower."""

from typing import NamedTuple

import numpy as np
import pytest
import torch

from ktcore.messages import ImageSpan
from tests.engine.rig import BACKENDS, FLOAT_ERRORS, assert_close, chunk_of, load, step_logits
from tests.tiny_vision import TINY_VISION, picture, reference_inputs, save_tiny_vision_model

PAGES = 16
CONTENT = ["Compare", picture(56, 24), "with", picture(24, 40, 1), "please."]


class Seen(NamedTuple):
    folder: object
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


@pytest.fixture(scope="module", params=TINY_VISION)
def seen(request, tmp_path_factory):
    return see(request.param, tmp_path_factory.mktemp(request.param))


def start(path, backend="cpu", **flags):
    return load(path, backend, pages=2 * PAGES, tokens=256, **flags)


def chunk_between(seen, first, end):
    chunk = chunk_of(seen.tokens[first:end], first, list(range(PAGES)), preceding=seen.tokens[:first])
    return chunk._replace(images=seen.images, image_rows=seen.rows)


def logits_of(backend, seen, starts):
    edges = zip(starts, [*starts[1:], len(seen.tokens)], strict=True)
    return np.concatenate([step_logits(backend, [chunk_between(seen, *each)])[0] for each in edges])


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_folder_matches_transformers(seen, backend):
    assert_close(logits_of(start(seen.folder, backend), seen, [0]), seen.expected, FLOAT_ERRORS[backend])
