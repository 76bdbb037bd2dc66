"""By default the MTP layer is loaded if the model has one that works and fits."""

import logging

import pytest

from engine.placement.devices import CPU
from engine.placement.plan import Machine, make_plan
from engine.placement.preflight import open_for_daemon, preflight, resolve_settings
from ktcore import hardware
from ktcore.errors import UserError
from ktcore.files.locate import locate_model
from ktcore.settings import Settings
from ktserve.plan import show_plan
from tests.engine.gguf_files import convert
from tests.engine.rig import edit_config, open_path, warnings_in
from tests.tiny_models import save_tiny_predicting_model

ROOMY = 2**34


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mtp")
    save_tiny_predicting_model("deepseek_v3", folder)
    edit_config(folder, max_position_embeddings=32768)
    return folder


@pytest.fixture
def planned(monkeypatch, caplog):
    """Also checks that a daemon which starts by itself decides the same."""
    caplog.set_level(logging.WARNING)
    monkeypatch.setattr(hardware, "missing_cuda_software", lambda: None)

    def planned(path, ram=ROOMY, cards=(), **flags):
        monkeypatch.setattr(hardware, "available_memory", lambda: ram)
        monkeypatch.setattr(hardware, "gpu_memory", lambda *_: list(cards))
        settings = Settings(model=str(path), **flags)
        model = open_for_daemon(settings, files := locate_model(settings))
        caplog.clear()
        result = preflight(settings, files)
        assert bool(model.description.prediction_layer) == result.uses_mtp
        with caplog.at_level(logging.ERROR):
            assert resolve_settings(settings, model).speculate == result.speculate
        return result

    return planned


def needed(path, speculate, device=CPU, cards=(), **flags):
    plan = make_plan(open_path(path, speculate=speculate), Settings(**flags), Machine(ROOMY, cards))
    return plan.devices[device].needed(plan.pool_tokens)


def test_the_default_is_both_drafters_only_with_a_layer(planned, folder, tiny, caplog):
    assert planned(folder).speculate == "mtp+ngram"
    assert planned(tiny("deepseek_v3").folder).speculate == "ngram"
    assert warnings_in(caplog) == []


@pytest.mark.parametrize("speculate", ["off", "ngram", "mtp", "mtp+ngram"])
def test_a_choice_is_kept(planned, folder, speculate):
    assert planned(folder, speculate=speculate).speculate == speculate


def test_a_layer_that_does_not_fit_is_left_out_unless_it_is_asked_for(planned, folder, caplog):
    flags = {"cache_lens": 4096, "max_batch_size": 4, "mmap": "none"}
    ram = needed(folder, "mtp", **flags)
    assert planned(folder, ram, **flags).speculate == "mtp+ngram"
    assert planned(folder, ram - 1, **flags).speculate == "ngram"
    (warning,) = warnings_in(caplog)
    assert "with the MTP layer RAM is too small" in warning
    with pytest.raises(UserError, match="RAM is too small"):
        planned(folder, ram - 1, speculate="mtp", **flags)


def test_the_layer_pushes_no_weights_out_of_ram(planned, folder, tmp_path, caplog):
    path, flags = convert(folder).write(tmp_path / "model.gguf"), {"cache_lens": 64, "max_batch_size": 4}
    result = planned(path, needed(path, "mtp", **flags) - 1, **flags)
    assert (result.speculate, result.mmap) == ("ngram", "none")
    assert "would not fit in RAM" in warnings_in(caplog)[0]


def test_the_layer_takes_little_of_the_context(planned, folder, caplog):
    """It would be a third of this model's KV cache."""
    result = planned(folder, needed(folder, "ngram", max_batch_size=4), max_batch_size=4)
    assert result.speculate == "ngram" and f"shrink from {result.cache_lens} to" in warnings_in(caplog)[0]


def test_the_layer_never_drives_the_model_off_a_card(planned, folder):
    flags = {"cache_lens": 4096, "max_batch_size": 4, "chunk_size": 512}
    vram = needed(folder, "ngram", "cuda:0", [ROOMY], **flags)
    tight, roomy = (planned(folder, cards=[each], **flags) for each in (vram, ROOMY))
    assert [(each.backend, each.speculate) for each in (tight, roomy)] == [("cuda", "ngram"), ("cuda", "mtp+ngram")]


def test_a_damaged_layer_is_left_out_with_a_warning(planned, folder, tmp_path, caplog):
    contents = convert(folder)
    del contents.tensors["blk.2.nextn.hnorm.weight"]
    assert planned(contents.write(tmp_path / "model.gguf")).speculate == "ngram"
    (warning,) = warnings_in(caplog)
    assert "cannot be used" in warning and "nextn_hnorm" in warning


def test_the_printed_plan_counts_the_layer(folder, capsys):
    show_plan(Settings(model=str(folder)), [], ROOMY)
    assert "2 layers and an MTP layer" in capsys.readouterr().out
