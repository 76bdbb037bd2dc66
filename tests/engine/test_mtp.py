"""The multi-token-prediction (MTP) layer, against the same layer built from transformers' parts."""

from itertools import pairwise

import numpy as np
import pytest

from engine.families.mtp import NoMtpLayer
from ktcore.errors import UserError
from tests.engine.gguf_files import convert
from tests.engine.rig import (
    BACKENDS,
    FLOAT_ERRORS,
    PROMPT,
    chunk_of,
    fitted,
    load,
    logits_in_chunks,
    open_path,
    pages_of,
    random_tokens,
    read_weights,
    write_weights,
)
from tests.tiny_models import save_tiny_predicting_model

FAMILIES = [
    *("deepseek_v3", "glm4_moe", "qwen3_next", "qwen3_5_moe_text", "glm_moe_dsa", "glm5_next"),
    *("deepseek_v4", "qwen4_exp_text"),
]
PAGES = [3, 0, 2, 1]
EDGES = [0, 21, 52, 53, 55]


@pytest.fixture(scope="module", params=["deepseek_v3", "glm4_moe"])
def saved(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    _, draft_logits = save_tiny_predicting_model(request.param, folder)
    return folder, draft_logits(PROMPT)


def step(backend, start, end, outputs=None):
    """The main logits and the drafts of some of PROMPT's rows, which follow another request's."""
    other, rows = random_tokens(4, seed=start), [3 + row for row in range(end - start)] if outputs is None else outputs
    chunks = [chunk_of(other[:3], 0, [7], state=1), chunk_of(PROMPT[start:end], start, PAGES, preceding=PROMPT[:start])]
    logits = [row.copy() for row in backend.run(fitted(backend, chunks), rows)]
    return logits, backend.predictor.predict(other[1:] + PROMPT[start + 1 : end + 1], rows)


def drafts_of(backend):
    return [draft for start, end in pairwise(EDGES) for draft in step(backend, start, end)[1]]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", ["safetensors", "gguf"])
@pytest.mark.parametrize("saved", FAMILIES, indirect=True)
def test_drafts_are_the_likeliest_tokens_of_the_plain_layer(saved, tmp_path, backend, kind):
    folder, expected = saved
    path = convert(folder).write(tmp_path / "model.gguf") if kind == "gguf" else folder
    drafts = drafts_of(load(path, backend, speculate="mtp"))
    shortfalls = expected.max(1) - expected[np.arange(len(expected)), drafts]
    assert shortfalls.max() <= FLOAT_ERRORS[backend] * np.abs(expected).max()
    assert len(set(drafts)) > 20, "or agreeing would be easy"


@pytest.mark.parametrize("kv_dtype", ["f16", "int8"])
def test_drafting_changes_no_bit_of_the_main_logits(saved, kv_dtype):
    plain, drafting = (load(saved[0], speculate=speculate, kv_dtype=kv_dtype) for speculate in ("off", "mtp"))
    assert plain.predictor is None and pages_of(drafting).nbytes == pages_of(plain).nbytes * 3 // 2
    logits = [row for start, end in pairwise(EDGES) for row in step(drafting, start, end)[0]]
    np.testing.assert_array_equal(logits, logits_in_chunks(plain, PROMPT[:-1], [0]))


@pytest.mark.parametrize("backend", BACKENDS)
def test_steps_without_drafts_fill_pages_that_carry_the_layer(saved, backend):
    first, second = (load(saved[0], backend, speculate="mtp") for _ in range(2))
    assert step(first, 0, 32, outputs=[]) == ([], [])
    page = np.empty(pages_of(first).nbytes, np.uint8)
    for number in PAGES[:2]:
        pages_of(first).read(number, page)
        pages_of(second).write(number, page)
    assert step(second, 32, 55)[1] == drafts_of(first)[32:]


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_damaged_prediction_layer_fails_no_run(saved, tmp_path, backend):
    contents = convert(saved[0])
    contents.tensors["blk.2.nextn.enorm.weight"][:] = np.nan
    loaded = load(contents.write(tmp_path / "model.gguf"), backend, speculate="mtp")
    logits, drafts = step(loaded, 0, 5)
    assert np.isfinite(logits).all() and all(loaded.finite_chunks()) and all(0 <= draft < 258 for draft in drafts)
    with pytest.raises(ValueError, match="8 rows, and there are 2 next tokens"):
        loaded.predictor.predict([1, 2], [])


def test_quantising_keeps_the_layer_in_a_file_of_its_own(saved, tmp_path):
    folder, expected = saved
    load(folder, quantize="q8_0", cache_dir=tmp_path)
    (main,) = tmp_path.glob("*.gguf")
    converted = main.stat().st_mtime_ns
    drafts = drafts_of(load(folder, quantize="q8_0", cache_dir=tmp_path, speculate="mtp"))
    assert main.stat().st_mtime_ns == converted and len(list(tmp_path.glob("*.gguf"))) == 2
    assert np.mean(drafts == expected.argmax(1)) > 0.5, "by chance it would be one in 258"


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_5_moe_text", "gpt_oss", "minimax_m2", "gemma4_text"])
def test_a_model_without_the_layer_is_refused(tiny, family):
    with pytest.raises(NoMtpLayer, match=r"--speculate mtp needs.*have none"):
        open_path(tiny(family).folder, speculate="mtp")


def test_a_dspark_drafter_is_refused_by_name(tiny):
    folder, _ = tiny("deepseek_v4")
    write_weights(folder, read_weights(folder) | {"mtp.0.main_proj.weight": np.ones((64, 192), "f4")})
    assert open_path(folder).description.prediction_layer is None
    with pytest.raises(NoMtpLayer, match="a DSpark drafter"):
        open_path(folder, speculate="mtp")


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda tensors: tensors.pop("blk.2.nextn.hnorm.weight"), "no tensor for blk.2.nextn_hnorm"),
        (lambda tensors: tensors.update({"blk.2.nextn.eh_proj.weight": np.ones((64, 64), "f4")}), "no two halves"),
    ],
)
def test_an_incomplete_layer_is_refused_only_when_it_is_asked_for(saved, tmp_path, change, complaint):
    contents = convert(saved[0])
    change(contents.tensors)
    path = contents.write(tmp_path / "model.gguf")
    assert open_path(path).description.prediction_layer is None
    with pytest.raises(UserError, match=complaint):
        open_path(path, speculate="mtp")
