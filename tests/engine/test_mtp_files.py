"""An MTP layer in a file of its own, as llama.cpp's converter writes it, is the layer that the oracle computes."""

from contextlib import closing
from functools import cache

import numpy as np
import pytest

from engine.experts.client import ExpertWorkers
from engine.placement.plan import CPU, Machine, make_plan
from engine.startup import cache_tiers
from engine.startup.backend import load_backend
from engine.startup.loading import loading
from ktcore.files.locate import locate_model
from ktcore.settings import Settings
from tests.engine.experts.test_workers import running_workers
from tests.engine.gguf_files import convert
from tests.engine.rig import FLOAT_ERRORS, PROMPT, RigCapacity, assert_refused, load, open_path
from tests.engine.test_mtp import drafts_of
from tests.tiny_models import save_tiny_predicting_model


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """Gives a family's model and its MTP layer as two GGUFs that are not written yet, and the layer's logits."""

    @cache
    def save(family):
        folder = tmp_path_factory.mktemp(family)
        return folder, save_tiny_predicting_model(family, folder)[1](PROMPT)

    def split(family):
        folder, expected = save(family)
        whole = convert(folder)
        return whole.without_mtp(), whole.only_mtp(), expected

    return split


def write(folder, model, layer, type_of=lambda name: "F32"):
    layer.write(folder / "mtp-m-F32.gguf", type_of)
    return model.write(folder / "m-F32.gguf")


def assert_drafts(backend, expected):
    drafts = drafts_of(backend)
    shortfalls = expected.max(1) - expected[np.arange(len(expected)), drafts]
    assert shortfalls.max() <= FLOAT_ERRORS["cpu"] * np.abs(expected).max()
    assert len(set(drafts)) > 20, "or agreeing would be easy"


@pytest.mark.parametrize(
    "family", ["deepseek_v32", "deepseek_v4", "glm4_moe_lite", "glm5_next", "qwen3_5_text", "qwen4_exp_text"]
)
def test_drafts_come_from_the_file_beside_the_model(converted, tmp_path, family):
    model, layer, expected = converted(family)
    write(tmp_path, model, layer)
    assert_drafts(load(tmp_path, speculate="mtp"), expected)


def test_an_early_qwen_file_with_no_embedding_and_no_ratio_for_its_indexer(converted, tmp_path):
    model, layer, expected = converted("qwen4_exp_text")
    del layer.tensors["token_embd.weight"], layer.tensors["output.weight"]
    layer.metadata |= {"nextn_shared_target_tensors": True, "attention.compress_ratios": [0, 4, 0]}
    assert_drafts(load(write(tmp_path, model, layer), speculate="mtp"), expected)


@pytest.mark.parametrize("mmap", ["none", "all"])
def test_a_quantised_projection_acts_on_each_stream(converted, tmp_path, mmap):
    model, layer, expected = converted("deepseek_v4")
    path = write(tmp_path, model, layer, lambda name: "Q8_0" if "eh_proj" in name else "F32")
    assert np.mean(drafts_of(load(path, speculate="mtp", mmap=mmap)) == expected.argmax(1)) > 0.8


def test_the_plan_counts_the_layer_and_not_the_files_copies(converted, tmp_path):
    model, layer, _ = converted("deepseek_v4")
    path, sizes = write(tmp_path, model, layer), []
    for speculate in ("ngram", "mtp"):
        plan = make_plan(open_path(path, speculate=speculate), Settings(speculate=speculate), Machine(2**33))
        sizes.append(sum(plan.devices[CPU].weights.values()))
    own = sum(values.nbytes for name, values in layer.tensors.items() if name.startswith(("blk.", "output_hc")))
    assert sizes[1] - sizes[0] == own + 3 * 64 * 64 * 4  # three more streams have the hidden state's projection


def test_workers_load_its_experts(converted, tmp_path, monkeypatch):
    monkeypatch.setenv("KT_SPECULATE", "mtp")
    model, layer, expected = converted("deepseek_v4")
    path = write(tmp_path, model, layer)
    opened = open_path(path)
    with running_workers(path, 2) as (settings, _), closing(ExpertWorkers(settings, opened, 64)) as workers:
        workers.connect()
        assert_drafts(load_backend(settings, opened, RigCapacity(8, 64, 16), workers), expected)


def test_another_layers_pages_are_kept_apart_on_disk(converted, tmp_path):
    model, layer, _ = converted("glm4_moe_lite")
    path = write(tmp_path, model, layer)
    layer.tensors["blk.2.nextn.enorm.weight"] *= 2
    other = layer.write(tmp_path / "other.gguf")

    def identity(speculate, **flags):
        settings = Settings(model=str(path), backend="cpu", cpu_infer=1, speculate=speculate, **flags)
        with loading(settings, files := locate_model(settings)) as loaded:
            return cache_tiers._identity(loaded, files)

    assert identity("mtp") == identity("auto") != identity("mtp", mtp_path=other)
    assert identity("ngram") == identity("ngram", mtp_path=other)


def test_bad_files_are_refused_with_their_names(converted, tmp_path):
    model, layer, _ = converted("deepseek_v4")
    del layer.tensors["output_hc_fn.weight"]
    path, mtp = write(tmp_path, model, layer), tmp_path / "mtp-m-F32.gguf"
    assert_refused(mtp, "holds only an MTP layer")
    assert_refused(path, f"with {mtp}: .* no tensor for blk.3.nextn_output_hc_fn", speculate="mtp")
    mtp.write_bytes(mtp.read_bytes()[:-1000])
    assert_refused(tmp_path, f"{mtp} is truncated", speculate="mtp")
    assert open_path(path, speculate="auto").description.prediction_layer is None
