"""By default the MTP layer is loaded if the model has one that works and fits."""

import logging
import shutil

import pytest

from engine.placement.devices import CPU
from engine.placement.mtp_agreement import MtpAgreement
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
def planned(monkeypatch, caplog, tmp_path):
    """Also checks that a daemon which starts by itself decides the same."""
    caplog.set_level(logging.WARNING)
    monkeypatch.setattr(hardware, "missing_cuda_software", lambda: None)

    def planned(path, ram=ROOMY, cards=(), **flags):
        monkeypatch.setattr(hardware, "available_memory", lambda: ram)
        monkeypatch.setattr(hardware, "gpu_memory", lambda *_: list(cards))
        settings = Settings(model=str(path), runtime_dir=tmp_path, **flags)
        with MtpAgreement(settings, settings.engine_socket) as agreement:
            model = open_for_daemon(settings, files := locate_model(settings), agreement)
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


def test_on_a_card_the_layer_must_be_asked_for(planned, folder, caplog):
    caplog.set_level(logging.INFO)
    result = planned(folder, cards=[ROOMY])
    assert (result.backend, result.speculate) == ("cuda", "ngram")
    assert sum("--speculate mtp+ngram turns" in message for message in caplog.messages) == 1
    assert planned(folder, cards=[ROOMY], speculate="mtp+ngram").uses_mtp
    assert planned(folder, cards=[ROOMY], backend="cpu").uses_mtp


def test_a_layer_that_cannot_be_converted_is_left_out(planned, folder, tmp_path, caplog, monkeypatch):
    flags = {"quantize": "q8_0", "cache_dir": tmp_path / "cache"}
    planned(folder, speculate="ngram", **flags)
    show_plan(Settings(model=str(folder), **flags), [], ROOMY)
    assert not list(tmp_path.rglob("*-mtp.gguf"))
    with monkeypatch.context() as patch:
        full = shutil.disk_usage(tmp_path)._replace(free=0)
        patch.setattr(shutil, "disk_usage", lambda _: full)
        assert planned(folder, **flags).speculate == "ngram"
        assert "--quantize fails" in warnings_in(caplog)[0]
        with pytest.raises(UserError, match="--cache-dir"):
            planned(folder, speculate="mtp", **flags)
    assert planned(folder, **flags).speculate == "mtp+ngram"
    assert len(list(tmp_path.rglob("*-mtp.gguf"))) == 1


def test_daemons_follow_their_live_peers(folder, tmp_path, monkeypatch):
    settings = Settings(model=str(folder), backend="cpu", runtime_dir=tmp_path, max_batch_size=4)
    tight = needed(folder, "ngram", max_batch_size=4)
    engine, worker = (MtpAgreement(settings, path) for path in (settings.engine_socket, settings.worker_socket(0)))

    def takes_layer(daemon, ram):
        monkeypatch.setattr(hardware, "available_memory", lambda: ram)
        return bool(open_for_daemon(settings, locate_model(settings), daemon).description.prediction_layer)

    with worker, engine:
        assert not takes_layer(worker, tight) and not takes_layer(engine, ROOMY)
    (tmp_path / "experts-1.mtp").write_text("left out\n")  # as a crash leaves it
    with worker, engine:
        assert takes_layer(engine, ROOMY) and takes_layer(worker, tight)
        engine.close()
        assert not takes_layer(engine, tight)
    assert [path.name for path in tmp_path.iterdir()] == ["experts-1.mtp"]


def test_a_damaged_layer_is_left_out_with_a_warning(planned, folder, tmp_path, caplog):
    contents = convert(folder)
    del contents.tensors["blk.2.nextn.hnorm.weight"]
    assert planned(contents.write(tmp_path / "model.gguf")).speculate == "ngram"
    (warning,) = warnings_in(caplog)
    assert "cannot be used" in warning and "nextn_hnorm" in warning


def test_the_printed_plan_counts_the_layer(folder, capsys):
    show_plan(Settings(model=str(folder)), [], ROOMY)
    assert "2 layers and an MTP layer" in capsys.readouterr().out
