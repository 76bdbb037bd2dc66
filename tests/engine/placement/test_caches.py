"""The plan's figures for each kind of cache, against what a backend holds, and the rules for the newer modules."""

from dataclasses import replace

import pytest
import yaml

from engine.placement.capacity import PAGE_SIZE, Capacity
from engine.placement.devices import CPU, place
from engine.placement.modules import module_tree
from engine.placement.plan import Machine, make_plan
from engine.placement.rules import load_rules
from engine.placement.working_memory import RESERVE_BYTES
from ktcore.settings import Settings
from ktserve.cli import parse_plan
from ktserve.plan import show_plan
from tests.engine.rig import BACKENDS, load, open_path
from tests.tiny_models import SPARSE_FAMILIES, save_tiny_predicting_model, tiny_model

GB = 2**30


def assert_plan_matches_backend(folder, backend, **flags):
    model, loaded = open_path(folder, **flags), load(folder, backend, **flags)
    settings = Settings(backend=backend, chunk_size=64, max_batch_size=3, **flags)
    ram = make_plan(model, settings, Machine(4 * GB)).devices[CPU]
    capacity, nbytes = Capacity(1, 64, 1, requests=3), dict.fromkeys(["paged", "window", "state"], 0)
    for spec, pool in loaded.pools.items():
        nbytes[spec.kind] += pool.nbytes * capacity.pool_size(spec)
    assert [ram.cache_bytes_per_token * PAGE_SIZE, ram.window_bytes, ram.state_bytes] == list(nbytes.values())
    return ram


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kv_dtype", ["auto", "f16", "int8"])
@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_next", "gpt_oss", "deepseek_v4", "qwen4_exp_text"])
def test_each_cache_is_planned_at_its_real_size(tiny, family, backend, kv_dtype):
    assert_plan_matches_backend(tiny(family).folder, backend, kv_dtype=kv_dtype)


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_5_moe_text"])
def test_the_prediction_layer_is_planned(tmp_path, family):
    save_tiny_predicting_model(family, tmp_path)
    ram, model = assert_plan_matches_backend(tmp_path, "cpu", speculate="mtp"), open_path(tmp_path, speculate="mtp")
    assert sum(ram.weights.values()) == sum(tensor.nbytes for tensor in model.tensors.values())
    assert ram.weights["prediction"] == 4 * (3 * 64 + 2 * 64 * 64)
    assert len(place(model, [GB]).caches) == len(model.description.layers) + 1


@pytest.fixture
def large_states(tiny):
    """A slot is 64 MB, about Qwen3.5-35B-A3B's."""
    model = open_path(tiny("qwen3_next").folder)
    recurrent, attention, _ = model.description.layers
    recurrent = replace(recurrent, mixer=replace(recurrent.mixer, value_heads=32, key_size=512, value_size=512))
    return replace(model, description=replace(model.description, layers=(recurrent, attention, recurrent)))


@pytest.mark.parametrize(("memory", "batch"), [(24, 32), (8, 16), (5, 8), (2, 4)])
def test_the_default_batch_keeps_its_states_affordable(large_states, memory, batch):
    for machine in (Machine(memory * GB), Machine(64 * GB, [memory * GB + RESERVE_BYTES])):
        plan = make_plan(large_states, Settings(), machine)
        assert (plan.max_batch_size, plan.shortfalls()) == (batch, [])


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [({"max_batch_size": 256}, "--max-batch-size from 256"), ({"state_cache": "8GB"}, "--state-cache")],
)
def test_what_was_asked_for_and_does_not_fit_is_named(large_states, flags, remedy):
    (shortfall,) = make_plan(large_states, Settings(**flags), Machine(8 * GB)).shortfalls()
    assert shortfall.endswith(f"lower {remedy}")


def test_experts_that_cannot_stay_in_their_files_are_not_told_to(tiny):
    (shortfall,) = make_plan(open_path(tiny("gpt_oss").folder), Settings(), Machine(GB // 2)).shortfalls()
    assert shortfall.endswith("use a GGUF")


def test_a_model_with_no_full_attention_has_a_plan(tiny):
    model = open_path(tiny("gpt_oss", layer_types=["sliding_attention"] * 3).folder)
    assert make_plan(model, Settings(), Machine(4 * GB)).shortfalls() == []


@pytest.mark.parametrize(("family", "row"), [("qwen3_next", "recurrent state"), ("gpt_oss", "sliding windows")])
def test_the_table_shows_them(tiny, capsys, family, row):
    show_plan(*parse_plan([str(tiny(family).folder), "--gpus", "24GB", "--ram", "64GB", "--state-cache", "2GB"]))
    text = capsys.readouterr().out
    assert f"{row}, 32 requests" in text
    assert ["snapshots", "2.0", "GB", "-"] in [line.split() for line in text.splitlines()]


@pytest.mark.parametrize(
    "family", ["qwen3_next", "qwen3_5_moe_text", "gpt_oss", "minimax_m2", "gemma4_text", *SPARSE_FAMILIES]
)
def test_modules_have_the_paths_that_transformers_gives_them(tiny, family):
    def paths(module):
        return {module.path}.union(*map(paths, module.children))

    oracle = tiny_model(family)
    theirs = {path.replace(".language_model", "") for path in (*dict(oracle.named_modules()), *oracle.state_dict())}
    # transformers renames MiniMax's block and fuses M3's projections as it loads; rule files have the published names.
    theirs |= {path.replace("gate_up_proj", part) for path in theirs for part in ("gate_proj", "up_proj")}
    ours = {path.replace("block_sparse_moe", "mlp") for path in paths(module_tree(open_path(tiny(family).folder)))}
    assert ours <= theirs


def test_a_rule_moves_a_delta_net_with_its_state(tiny, tmp_path):
    match = {"name": r"layers\.2\.", "class": "modeling_qwen3_next.Qwen3NextGatedDeltaNet"}
    rule = {"match": match, "replace": {"kwargs": {"generate_device": "cuda:1"}}}
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump([rule]))
    placement = place(open_path(tiny("qwen3_next").folder), [GB, GB], load_rules(tmp_path / "rules.yaml"))
    assert (placement.caches, placement.tensors["blk.2.ssm_conv1d"]) == (["cuda:0", "cuda:0", "cuda:1"], "cuda:1")


@pytest.mark.parametrize(
    ("family", "is_expanded"), [("deepseek_v3", True), ("deepseek_v32", False), ("gpt_oss", False)]
)
def test_expanded_mla_is_planned_only_where_it_runs(tiny, family, is_expanded):
    model = open_path(tiny(family).folder)
    plain, expanding = (
        make_plan(model, Settings(backend="cpu", expand_mla=flag), Machine(4 * GB)).devices[CPU].working_bytes
        for flag in (False, True)
    )
    assert (expanding > plain) == is_expanded
