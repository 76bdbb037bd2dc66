"""Plans for a full-size DeepSeek-R1, from its header alone."""

import re
from dataclasses import replace

import pytest
import yaml

from engine.model import open_model
from engine.placement.devices import CPU, place
from engine.placement.plan import Machine, make_plan
from engine.placement.rules import load_rules
from ktcore.errors import UserError
from ktcore.files.locate import locate_model
from ktcore.settings import Settings
from tests.engine.placement.full_size import HIDDEN, LAYERS, VOCABULARY, write_r1_header
from tests.engine.rig import open_path

GB = 2**30
ONE_CARD = Machine(512 * GB, [24 * GB])
TWO_CARDS = Machine(512 * GB, [24 * GB, 24 * GB])
CACHE_BYTES_PER_LAYER = 576 * 2
CONTEXT = 163840


@pytest.fixture(scope="module")
def header(tmp_path_factory):
    path = tmp_path_factory.mktemp("r1") / "r1.gguf"
    return path, write_r1_header(path)


@pytest.fixture(scope="module")
def r1(header):
    settings = Settings(model=str(header[0]))
    return open_model(settings, locate_model(settings), check_sizes=False)


@pytest.fixture(scope="module")
def bytes_of(header):
    return lambda pattern: sum(size for name, size in header[1].items() if re.search(pattern, name))


def rule(device, recursive=True, **match):
    return {"match": match, "replace": {"kwargs": {"generate_device": device}}, "recursive": recursive}


@pytest.fixture
def two_card_rules(tmp_path):
    rules = [
        rule("cpu", name="^model.embed_tokens"),
        rule("cuda:1", name=r"^model\.layers\.60\.mlp\.experts$", recursive=False),
        rule("cpu", name=r"\.mlp\.experts$", recursive=False),
        rule("cuda:0", **{"class": "modeling_deepseek_v3.MoEGate"}),
        rule("cuda:1", name=r"^model\.layers\.[3-6]\d\.|^model\.norm|^lm_head"),
    ]
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(rules))
    return tmp_path / "rules.yaml"


def test_the_experts_go_to_ram_and_the_rest_fits_one_card(r1, bytes_of):
    plan = make_plan(r1, Settings(), ONE_CARD)
    card = plan.devices["cuda:0"]
    assert (plan.shortfalls(), plan.mmap, plan.pool_tokens >= CONTEXT) == ([], "none", True)
    assert plan.devices[CPU].weights == {"routed experts": bytes_of("_exps")}
    key_halves_widened = LAYERS * 128 * 128 * 512 * 2 - bytes_of("attn_kv_b") // 2
    assert sum(card.weights.values()) == bytes_of("") - bytes_of("_exps") + key_halves_widened
    assert (card.cache_bytes_per_token, plan.devices[CPU].cache_bytes_per_token) == (LAYERS * CACHE_BYTES_PER_LAYER, 0)


def test_a_token_reads_its_own_experts_and_one_row_of_the_embedding(r1, bytes_of):
    plan = make_plan(r1, Settings(), ONE_CARD)
    unread_rows = bytes_of("token_embd") // VOCABULARY * (VOCABULARY - 1)
    on_card = sum(plan.devices["cuda:0"].weights.values()) - unread_rows
    assert plan.bytes_read_per_token == {CPU: bytes_of("_exps") * 8 // 256, "cuda:0": on_card}


def test_rules_share_the_layers_between_two_cards(r1, bytes_of, two_card_rules):
    plan = make_plan(r1, Settings(), TWO_CARDS, load_rules(two_card_rules))
    ram, first, second = plan.devices.values()
    last_experts = bytes_of(r"blk\.60\..*_exps")
    assert plan.shortfalls() == []
    assert ram.weights == {"embedding": bytes_of("token_embd"), "routed experts": bytes_of("_exps") - last_experts}
    assert second.weights["routed experts"] == last_experts
    assert second.weights["output"] == bytes_of("^output")
    assert second.weights["shared experts"] == bytes_of(r"blk\.[3-6]\d\..*_shexp")
    assert second.weights["routers"] == bytes_of(r"blk\.[3-6]\d\.ffn_norm")  # the gates went by their class
    assert [card.cache_bytes_per_token / CACHE_BYTES_PER_LAYER for card in (first, second)] == [30, 31]


def test_too_few_cards_are_refused_and_none_means_the_cpu(r1, two_card_rules):
    settings, rules = Settings(optimize_config_path=two_card_rules), load_rules(two_card_rules)
    with pytest.raises(UserError, match=r"rules\.yaml places layers on 2 GPUs.* has 1; .*--optimize-config-path"):
        make_plan(r1, settings, ONE_CARD, rules)
    assert make_plan(r1, settings, Machine(512 * GB), rules) == make_plan(r1, Settings(), Machine(512 * GB))


@pytest.mark.parametrize(("ram", "mmap"), [(512, "none"), (64, "experts"), (8, "all")])
def test_weights_stay_in_their_files_only_as_far_as_ram_demands(r1, bytes_of, ram, mmap):
    plan = make_plan(r1, Settings(), Machine(ram * GB))
    in_files = {"none": 0, "experts": bytes_of("_exps"), "all": bytes_of("") - bytes_of("attn_kv_b") // 2}
    assert (plan.mmap, plan.bytes_in_files, plan.shortfalls()) == (mmap, in_files[mmap], [])


@pytest.mark.parametrize(
    ("flags", "machine", "message"),
    [
        ({"mmap": "none"}, Machine(64 * GB), "RAM is too small: it has 64.0 GB free .*; leave out --mmap none"),
        ({"backend": "reference"}, Machine(512 * GB), "; use --backend cpu"),
        ({"chunk_size": 10**6}, Machine(64 * GB), "; lower --chunk-size"),
        ({"gpu_experts": "64"}, ONE_CARD, "cuda:0 is too small.*; lower --gpu-experts"),
        ({}, Machine(GB), "; free some memory"),
        ({}, Machine(512 * GB, [8 * GB]), "cuda:0 is too small.*--optimize-config-path"),
    ],
)
def test_a_refusal_names_a_change_that_would_help(r1, flags, machine, message):
    (shortfall,) = make_plan(r1, Settings(**flags), machine).shortfalls()
    assert re.search(message, shortfall)


def test_rearranged_experts_too_large_for_ram_are_not_told_to_use_the_file_mapping(r1):
    float8 = {name: replace(t, format="F8_128", is_mapped=False) for name, t in r1.tensors.items() if "_exps" in name}
    (shortfall,) = make_plan(replace(r1, tensors=r1.tensors | float8), Settings(), Machine(512 * GB)).shortfalls()
    assert "use a GGUF" in shortfall
    assert "--mmap" not in shortfall


@pytest.mark.parametrize("machine", [ONE_CARD, Machine(400 * GB)])
def test_the_suggested_pool_is_the_largest_that_fits(r1, machine):
    (shortfall,) = make_plan(r1, Settings(cache_lens=10**6), machine).shortfalls()
    suggested = int(re.search(r"lower --cache-lens from 1000000 to (\d+)", shortfall)[1])
    assert not make_plan(r1, Settings(cache_lens=suggested), machine).shortfalls()
    assert make_plan(r1, Settings(cache_lens=suggested + 1), machine).shortfalls()


def test_the_logits_of_a_large_batch_are_counted(r1):
    plans = [make_plan(r1, Settings(max_batch_size=size, chunk_size=512), Machine(512 * GB)) for size in (32, 512)]
    few, many = (plan.devices[CPU].working_bytes for plan in plans)
    assert many - few == 480 * VOCABULARY * 4


def test_tied_embeddings_count_once_and_at_their_converted_size(tiny, tmp_path):
    model = open_path(tiny("llama", tie_word_embeddings=True).folder, quantize="q8_0", cache_dir=tmp_path / "cache")
    weights = make_plan(model, Settings(), Machine(GB)).devices[CPU].weights
    assert weights["embedding"] + weights["output"] == 258 * 2 * 34 + 64 * 4
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize("gpus", [[24, 24], [48, 16], [2, 24, 24, 24]])
def test_cards_get_consecutive_layers_in_proportion_to_their_memory(r1, gpus):
    plan = make_plan(r1, Settings(), Machine(512 * GB, [size * GB for size in gpus]))
    held = [sum(plan.devices[f"cuda:{index}"].weights.values()) for index in range(len(gpus))]
    used = [size if size > 2 else 0 for size in gpus]  # the smallest only drives a screen
    assert [size / sum(held) for size in held] == pytest.approx([size / sum(used) for size in used], abs=1 / LAYERS)
    caches = place(r1, gpus).caches
    assert (plan.shortfalls(), caches) == ([], sorted(caches))


@pytest.mark.parametrize(
    ("gpus", "flags", "chunk_size"),
    [
        ([], {}, 512),
        ([24], {}, 4096),
        ([80], {}, 8192),
        ([80], {"stream_experts": "off"}, 1024),
        ([80], {"chunk_size": 100}, 100),
        ([16], {"cache_lens": 16384}, 4096),
    ],
)
def test_a_card_takes_a_chunk_for_streaming_where_that_costs_no_context(r1, gpus, flags, chunk_size):
    plan = make_plan(r1, Settings(**flags), Machine(512 * GB, [size * GB for size in gpus]))
    assert (plan.chunk_size, plan.shortfalls()) == (chunk_size, [])
    assert plan.pool_tokens >= flags.get("cache_lens", CONTEXT)


@pytest.mark.parametrize("vram", [14, 16, 20])
def test_a_card_without_room_for_both_gives_the_chunk_at_most_a_quarter_of_the_pool(r1, vram):
    plan, least = (make_plan(r1, Settings(chunk_size=size), Machine(512 * GB, [vram * GB])) for size in (None, 512))
    assert 0.75 * least.pool_tokens <= plan.pool_tokens < CONTEXT
    assert (plan.chunk_size == 4096) == (vram == 20)


def test_streaming_needs_a_ring_and_a_channel_but_no_second_copy_of_the_experts(r1, bytes_of):
    plan = make_plan(r1, Settings(chunk_size=4096, expert_workers=2), Machine(372 * GB, [24 * GB]))
    ram = plan.devices[CPU]
    assert (plan.mmap, plan.shortfalls(), ram.staging_bytes) == ("none", [], 256 * 2**20)
    # The inputs, and each worker's sums.
    assert ram.channel_bytes == pytest.approx(3 * 4096 * HIDDEN * 4, rel=0.01)
    assert ram.needed(CONTEXT) == bytes_of("_exps") + ram.working_bytes + ram.staging_bytes + ram.channel_bytes


def test_the_expert_cache_has_the_pool_s_vram_while_the_context_is_short(r1, bytes_of):
    plan = make_plan(r1, Settings(), ONE_CARD)
    card, cache = plan.devices["cuda:0"], plan.expert_cache
    largest, smallest = cache.largest["cuda:0"], cache.smallest["cuda:0"]
    assert 0.9 * card.spare < largest.nbytes + card.pool_bytes(cache.reserved_tokens) <= card.spare
    assert smallest.nbytes + card.pool_bytes(plan.pool_tokens) <= card.spare
    assert largest.nbytes / largest.num_experts == pytest.approx(bytes_of("_exps") / cache.num_experts, rel=0.02)


@pytest.mark.parametrize(("flags", "num_experts"), [({"gpu_experts": "2"}, 2 * 58), ({"gpu_experts": "0"}, 0)])
def test_a_cache_of_a_given_size_shares_nothing(r1, flags, num_experts):
    cache = make_plan(r1, Settings(**flags), ONE_CARD).expert_cache
    assert cache.largest == cache.smallest and cache.largest["cuda:0"].num_experts == num_experts


def test_no_workers_puts_the_experts_on_the_card(r1):
    (shortfall,) = make_plan(r1, Settings(expert_workers=0), ONE_CARD).shortfalls()
    assert re.match("cuda:0 is too small.*leave out --expert-workers 0", shortfall)
