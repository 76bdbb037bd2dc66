import pytest
from safetensors import safe_open

from tests.engine.cuda.whole import started, two_cards, workers_for
from tests.tiny_models import save_tiny_model


@pytest.mark.slow
def test_the_live_view_is_told_what_the_cards_hold(tmp_path):
    config = save_tiny_model("mixtral", tmp_path).config
    with safe_open(tmp_path / "model.safetensors", "numpy") as file:
        sizes = {name: file.get_tensor(name).nbytes for name in file.offset_keys()}
    experts = sum(size for name, size in sizes.items() if ".experts." in name)
    with workers_for(tmp_path) as (settings, _), started(settings, two_cards(), gpu_experts=3) as backend:
        weights = dict(backend.weight_bytes)
    assert weights.pop("cpu") == {"routed experts": experts}
    assert sorted(weights) == ["cuda:0", "cuda:1"]
    assert (
        sum(card.pop("copies of busy experts") for card in weights.values()) == experts * 3 // config.num_local_experts
    )
    assert sum(sum(card.values()) for card in weights.values()) == sum(sizes.values()) - experts
