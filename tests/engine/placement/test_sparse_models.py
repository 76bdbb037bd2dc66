"""Plans for a full-size Qwen3.8-Flash-Next and DeepSeek-V4-Flash, from their headers alone."""

import re

import pytest
import yaml

from engine.model import open_model
from engine.placement.devices import CPU, count_weight_bytes, place
from engine.placement.plan import Machine, make_plan
from engine.placement.preflight import resolve_settings
from engine.placement.rules import load_rules
from ktcore.files.locate import locate_model
from ktcore.settings import Settings
from ktserve.cli import parse_plan
from ktserve.plan import show_plan
from tests.engine.placement.full_size import write_flash_next_header, write_v4_flash_header

GB = 2**30


class Header:
    def __init__(self, path, write):
        self.path, self._sizes, settings = path, write(path), Settings(model=str(path))
        self.model = open_model(settings, locate_model(settings), check_sizes=False)

    def bytes_of(self, pattern):
        return sum(size for name, size in self._sizes.items() if re.search(pattern, name))


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return Header(tmp_path_factory.mktemp("qwen") / "qwen.gguf", write_flash_next_header)


@pytest.fixture(scope="module")
def v4(tmp_path_factory):
    return Header(tmp_path_factory.mktemp("v4") / "v4.gguf", write_v4_flash_header)


def test_flash_next_fits_a_12_gb_card_and_64_gb_of_ram(qwen):
    assert qwen.bytes_of("") == pytest.approx(72_546_461_344, rel=1e-3)  # the published files, and more than the RAM
    plan = make_plan(qwen.model, Settings(), Machine(60 * GB, [11 * GB]))  # what such a machine has free
    card = plan.devices["cuda:0"]
    assert (plan.shortfalls(), plan.mmap, plan.bytes_in_files) == ([], "none", 0)
    assert plan.bytes_on_disk == qwen.bytes_of("per_layer_token_embd")
    assert plan.devices[CPU].weights == {"routed experts": qwen.bytes_of("_exps")}
    assert card.weights["indexers"] == qwen.bytes_of("indexer")
    assert card.weights["hyper-connections"] == qwen.bytes_of("hc_")
    assert card.weights["n-gram layers"] == qwen.bytes_of(r"\.ple_")
    # Two heads of keys and of values, and one index key for four tokens.
    assert card.cache_bytes_per_token == 12 * 2 * (2 * 2 * 256 + 128 // 4)
    assert plan.pool_tokens >= 131072 and plan.chunk_size >= 2048


def test_v4_flash_fits_a_24_gb_card_and_192_gb_of_ram(v4):
    plan = make_plan(v4.model, Settings(), Machine(184 * GB, [23 * GB]))
    assert (plan.shortfalls(), plan.mmap, plan.chunk_size) == ([], "none", 4096)
    assert plan.pool_tokens >= 2**20
    in_ram = {"routed experts": v4.bytes_of("_exps"), "routers": v4.bytes_of("tid2eid")}
    assert plan.devices[CPU].weights == in_ram
    assert plan.devices["cuda:0"].cache_bytes_per_token == 2 * (21 * (512 + 128) // 4 + 20 * 512 // 128)


@pytest.mark.parametrize("flags", [{"mmap": "none"}, {"mmap": "all"}, {"backend": "reference"}])
def test_the_ngram_table_is_never_counted_as_ram(qwen, flags):
    plan, table = make_plan(qwen.model, Settings(**flags), Machine(64 * GB)), qwen.bytes_of("per_layer_token_embd")
    assert "n-gram table" not in plan.devices[CPU].weights
    assert plan.bytes_on_disk == table
    assert plan.bytes_in_files <= qwen.bytes_of("") - table
    assert "n-gram table" not in count_weight_bytes(qwen.model, place(qwen.model, []))[CPU]


def test_a_token_reads_sixteen_rows_of_the_ngram_table(qwen):
    plan = make_plan(qwen.model, Settings(), Machine(64 * GB, [12 * GB]))
    assert plan.bytes_read_per_token[CPU] == qwen.bytes_of("_exps") * 10 // 512 + 16 * 160 * 18 // 32


def test_the_table_shows_the_ngrams_on_disk(qwen, capsys):
    show_plan(*parse_plan([str(qwen.path), "--gpus", "12GB", "--ram", "64GB"]))
    lines = capsys.readouterr().out.splitlines()
    rows = {title: cells for title, *cells in (re.split(r"\s{2,}", line.strip()) for line in lines)}
    assert (rows["RAM"], rows["n-gram table"]) == (["cuda:0", "disk"], ["-", "-", "26.8 GB"])


def test_the_pool_is_whole_pages_of_128_tokens(v4):
    machine, sizes = Machine(192 * GB, [12 * GB]), {"chunk_size": 512, "max_batch_size": 4}
    assert make_plan(v4.model, Settings(cache_lens=1000), machine).pool_tokens == 1024
    given = Settings(backend="cpu", cache_lens=1000, cpu_infer=1, mmap="all", **sizes)
    assert resolve_settings(given, v4.model).cache_lens == 1024
    (shortfall,) = make_plan(v4.model, Settings(cache_lens=2**20, **sizes), machine).shortfalls()
    suggested = int(re.search(r"lower --cache-lens from \d+ to (\d+)", shortfall)[1])
    assert not make_plan(v4.model, Settings(cache_lens=suggested, **sizes), machine).shortfalls()
    assert make_plan(v4.model, Settings(cache_lens=suggested + 1, **sizes), machine).shortfalls()


def test_rules_cannot_part_a_cache_from_what_works_on_it_or_put_a_lookup_table_on_a_card(qwen, v4, tmp_path):
    rules = [({"class": "torch.nn.Linear"}, "cuda:0"), ({"name": r"\.experts$"}, "cpu"), ({"name": ".*"}, "cuda:1")]
    entries = [{"match": match, "replace": {"kwargs": {"generate_device": device}}} for match, device in rules]
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(entries))
    for header, expected in (
        (qwen, {"1.ple_table": CPU, "1.ple_conv1d": "cuda:1", "3.indexer_k": "cuda:1", "3.attn_q": "cuda:0"}),
        (v4, {"0.ffn_gate_tid2eid": CPU, "2.attn_compressor_ape": "cuda:1", "2.hc_ffn_fn": "cuda:1"}),
    ):
        placement = place(header.model, [GB, GB], load_rules(tmp_path / "rules.yaml"))
        assert set(placement.caches) == {"cuda:1"}
        assert {name: placement.tensors[f"blk.{name}"] for name in expected} == expected
