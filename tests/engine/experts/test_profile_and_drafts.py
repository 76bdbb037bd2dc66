"""What the cpu backend reports and drafts is the same with real kt-experts processes as without."""

from contextlib import closing

from engine.backends.interface import Chunk
from engine.experts.client import ExpertWorkers
from engine.placement.capacity import Capacity
from engine.startup.backend import load_backend
from tests.engine.experts.test_workers import logits, running_workers
from tests.engine.rig import PROMPT, load, open_path, pages_of
from tests.tiny_models import save_tiny_predicting_model

ROWS = list(range(12))


def draft_and_profile(backend):
    list(backend.run([Chunk(PROMPT[:12], 0, [[0]])], ROWS))
    return backend.predictor.predict(PROMPT[1:13], ROWS), backend.take_profile()


def test_workers_serve_the_prediction_layer_and_report_their_costs(tmp_path):
    """They load it by default, as an engine does."""
    save_tiny_predicting_model("deepseek_v3", tmp_path)
    alone, model = load(tmp_path, speculate="mtp"), open_path(tmp_path, speculate="mtp")
    expected_drafts, expected = draft_and_profile(alone)
    with running_workers(tmp_path, 2) as (settings, _), closing(ExpertWorkers(settings, model, 16)) as workers:
        workers.connect()
        backend = load_backend(settings, model, Capacity(1, 16, 16), workers)
        drafts, profile = draft_and_profile(backend)

    assert drafts == expected_drafts
    assert [layer for layer, _ in profile.expert_load] == [1, 2]
    assert (profile.expert_load, profile.expert_bytes) == (expected.expert_load, expected.expert_bytes)
    assert profile.attention_seconds > 0 and profile.expert_seconds > 0 and profile.hand_off_seconds > 0
    assert backend.take_profile().expert_seconds == 0
    assert pages_of(backend).identity != pages_of(alone).identity


def test_workers_with_the_layer_serve_an_engine_without_it(tmp_path):
    save_tiny_predicting_model("deepseek_v3", tmp_path)
    with running_workers(tmp_path, 1) as (settings, _):
        with_layer, without = (logits(settings.model_copy(update={"speculate": each})) for each in ("mtp", "off"))
        assert (settings.runtime_dir / "experts-0.mtp").read_text() == "loaded\n"
    assert (with_layer == without).all()
