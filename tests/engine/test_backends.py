"""What a backend offers beside logits: its pages, its profile, and whether a chunk was finite."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cpp_ext
from engine.backends.interface import Chunk
from engine.placement.capacity import PAGE_SIZE
from ktcore.description import KvSpec
from tests.engine.gguf_files import convert
from tests.engine.rig import (
    BACKENDS,
    FLOAT16_CACHE_ERROR,
    FLOAT32_ERROR,
    PROMPT,
    chunk_of,
    copy_pages,
    load,
    logits_in_chunks,
    open_path,
    pages_of,
    random_tokens,
    step_logits,
)

POISON = 257
every_backend = pytest.mark.parametrize("backend", BACKENDS)
every_attention = pytest.mark.parametrize("family", ["qwen2_moe", "deepseek_v3"])
every_cache_type = pytest.mark.parametrize("kv_dtype", ["f16", "int16", "int8"])


def read_page(backend, number):
    page = np.empty(pages_of(backend).nbytes, np.uint8)
    pages_of(backend).read(number, page)
    return page


@every_backend
@every_attention
@every_cache_type
def test_pages_carry_a_prefix_to_other_pages_of_another_backend(tiny, backend, family, kv_dtype):
    folder = tiny(family).folder
    first, second = (load(folder, backend, kv_dtype=kv_dtype) for _ in range(2))
    expected = logits_in_chunks(first, PROMPT, [0, 32])[32:]
    for source, target in ((0, 6), (1, 3)):
        pages_of(second).write(target, np.frombuffer(read_page(first, source).tobytes(), np.uint8))  # read-only
    np.testing.assert_array_equal(step_logits(second, [chunk_of(PROMPT[32:], 32, [6, 3, 0, 1])])[0], expected)
    assert pages_of(first).identity == pages_of(second).identity


@every_backend
@every_cache_type
@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_next"])
def test_the_pools_carry_a_sequence_to_another_backend(tiny, backend, family, kv_dtype):
    folder = tiny(family).folder
    first, second = (load(folder, backend, kv_dtype=kv_dtype) for _ in range(2))
    step_logits(first, [chunk_of(PROMPT[:48], 0, [0, 1, 2])])
    # The first window page is behind the window, and stays behind.
    copy_pages(first, second, {"paged": {0: 6, 1: 3, 2: 5}, "window": {2: 4, 3: 6}, "state": {0: 2}})
    expected = step_logits(first, [chunk_of(PROMPT[48:], 48, [0, 1, 2, 3])])[0]
    assert np.isfinite(expected).all()
    np.testing.assert_array_equal(step_logits(second, [chunk_of(PROMPT[48:], 48, [6, 3, 5, 0], 2)])[0], expected)


@every_cache_type
@pytest.mark.parametrize("family", ["qwen2_moe", "gpt_oss", "qwen3_next"])
def test_each_pool_is_the_stated_size_of_its_own_layers(tiny, family, kv_dtype):
    folder = tiny(family).folder
    backend, description = load(folder, kv_dtype=kv_dtype), open_path(folder).description
    assert list(backend.pools) == list(description.cache_groups)
    for spec, layers in description.cache_groups.items():
        each = 4 * spec.size if spec.kind == "state" else PAGE_SIZE * spec.bytes_per_entry(kv_dtype)
        assert backend.pools[spec].nbytes == len(layers) * each


def test_pages_are_copied_while_steps_run_on_others(tiny):
    backend = load(tiny("deepseek_v3").folder)
    expected, page = logits_in_chunks(backend, PROMPT, [0]), read_page(backend, 0)

    def copy(_):
        pages_of(backend).write(4, page)
        return np.array_equal(read_page(backend, 4), page)

    with ThreadPoolExecutor(1) as pool:
        copies = pool.map(copy, range(500))
        for _ in range(20):
            np.testing.assert_array_equal(logits_in_chunks(backend, PROMPT, [0], [3, 5, 6, 7]), expected)
        assert all(copies)


@every_backend
def test_a_bad_page_or_buffer_is_refused(tiny, backend):
    pages = pages_of(load(tiny("qwen2_moe").folder, backend))
    for copy in (pages.read, pages.write):
        for number in (-1, 8):
            with pytest.raises(ValueError, match="outside the cache"):
                copy(number, np.zeros(pages.nbytes, np.uint8))
        with pytest.raises(ValueError, match="size of a page"):
            copy(0, np.zeros(pages.nbytes - 1, np.uint8))


def test_whatever_changes_the_bits_changes_the_identity(tiny):
    folder = tiny("qwen2_moe").folder
    variants = [{"cpu_isa": isa} for isa in cpp_ext.instruction_sets()]
    variants += [{"kv_dtype": "int8"}, {"kv_dtype": "f16"}, {"expand_mla": True}]
    variants += [{"backend": "reference"}, {"backend": "reference", "kv_dtype": "int8"}]
    assert len({pages_of(load(folder, **flags)).identity for flags in variants}) == len(variants)


@every_cache_type
def test_the_stated_bytes_per_token_are_those_of_a_page(kv_dtype):
    for shape in (KvSpec(8, 128, 128), KvSpec(3, 24, 24), KvSpec(1, 576, 512, latent=True)):
        cache = cpp_ext.KvCache(
            0,
            1,
            shape.heads,
            shape.key_size,
            shape.value_size,
            shape.latent,
            ["f16", "int8", "int16"].index(kv_dtype),
            0,
        )
        assert cpp_ext.Pages([cache]).nbytes == PAGE_SIZE * shape.bytes_per_entry(kv_dtype)
    assert shape.bytes_per_entry("int8") / shape.bytes_per_entry("f16") == 17 / 32


@every_attention
def test_an_int8_cache_moves_the_logits_as_far_as_it_does_on_the_reference(tiny, family):
    folder, expected = tiny(family)
    cpu, reference = (logits_in_chunks(load(folder, name, kv_dtype="int8"), PROMPT, [0, 21]) for name in BACKENDS[::-1])

    def typical_gap(ours, theirs):
        """A median, since rounding may tip a router's near tie."""
        return np.median(np.abs(ours - theirs).max(axis=1))

    # A key and a value in each of two layers are each off by at most half a code.
    assert FLOAT32_ERROR < typical_gap(reference, expected) / np.abs(expected).max() <= 2 * 2 * 0.5 / 127
    assert typical_gap(cpu, reference) < typical_gap(reference, expected) / 4


def test_expanded_mla_gives_the_model_s_logits_by_another_rounding(tiny):
    folder, expected = tiny("deepseek_v3")
    absorbed, expanded = (logits_in_chunks(load(folder, expand_mla=flag), PROMPT, [0]) for flag in (False, True))
    assert not np.array_equal(absorbed, expanded)
    assert np.abs(expanded - expected).max() <= FLOAT16_CACHE_ERROR * np.abs(expected).max()


@every_attention
def test_an_int8_cache_gives_the_same_bits_in_any_chunks_and_pages(tiny, family):
    folder, tokens = tiny(family).folder, random_tokens(300)  # attention splits its work at 256
    alone = logits_in_chunks(load(folder, kv_dtype="int8", pages=19, tokens=300), tokens, [0])
    backend = load(folder, kv_dtype="int8", pages=19, threads=3)
    for starts, pages in ((range(0, 300, 37), list(range(19))), (range(300), list(range(19))[::-1])):
        np.testing.assert_array_equal(logits_in_chunks(backend, tokens, list(starts), pages), alone)


@every_backend
def test_the_profile_counts_each_token_and_each_expert_that_is_read(tiny, backend):
    folder = tiny("qwen2_moe").folder  # whose gated shared expert is no part of this
    loaded = load(folder, backend)
    list(loaded.run([Chunk(PROMPT[:5], 0, [[0]])], [4]))
    profile, tensors = loaded.take_profile(), open_path(folder).tensors
    assert [(layer, len(load), sum(load)) for layer, load in profile.expert_load] == [(0, 8, 5 * 2), (1, 8, 2)]
    expert_bytes = sum(tensors[f"blk.0.ffn_{part}_exps"].nbytes for part in ("gate", "up", "down")) // 8
    assert profile.expert_bytes == expert_bytes * sum(np.count_nonzero(load) for _, load in profile.expert_load)
    assert profile.attention_seconds > 0 and profile.expert_seconds > 0 and profile.hand_off_seconds == 0

    idle = loaded.take_profile()
    assert not (idle.attention_seconds or idle.expert_seconds or idle.expert_bytes)
    assert not any(any(load) for _, load in idle.expert_load)


def test_both_backends_count_the_same_experts(tiny):
    folder, loads = tiny("deepseek_v3").folder, []
    for backend in BACKENDS:
        loaded = load(folder, backend)
        logits_in_chunks(loaded, PROMPT[:12], [0, 5])
        loads.append(loaded.take_profile().expert_load)
    assert loads[0] == loads[1]


@every_backend
@every_attention
@every_cache_type
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_only_the_poisoned_chunk_is_not_finite_though_no_logits_are_wanted(
    tiny, tmp_path, backend, family, kv_dtype, poison
):
    contents = convert(tiny(family).folder)
    contents.tensors["token_embd.weight"][POISON, 7] = poison
    path = contents.write(tmp_path / "model.gguf", lambda name: "F16" if "token_embd" in name else "Q8_0")
    loaded = load(path, backend, kv_dtype=kv_dtype)
    loaded.run([Chunk(PROMPT[:3], 0, [[0]]), Chunk([1, 2, POISON], 0, [[1]]), Chunk([4], 0, [[2]])], [])
    assert list(loaded.finite_chunks()) == [True, False, True]
    loaded.run([Chunk(PROMPT[:3], 0, [[1]])], [])
    assert list(loaded.finite_chunks()) == [True]


@every_backend
@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize(
    "tensor", ["0.attn_q.bias", "0.ffn_norm.weight", "0.ffn_gate_inp.weight", "0.ffn_gate_exps.weight", "1.attn_v.bias"]
)
def test_poison_survives_int8_activations_routing_and_saturation(tiny, tmp_path, backend, tensor, poison):
    """The last is seen by no later layer, and a float16 cache would store its infinity as 65504."""
    contents = convert(tiny("qwen2_moe").folder)
    contents.tensors[f"blk.{tensor}"][..., 3] = poison
    path = contents.write(tmp_path / "model.gguf", lambda name: "F32" if tensor in name else "Q8_0")
    loaded = load(path, backend)
    loaded.run([Chunk(PROMPT[:8], 0, [[0]])], [])
    assert list(loaded.finite_chunks()) == [False]
