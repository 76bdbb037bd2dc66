"""The first choice for real cards and real models' heads."""

import pytest
import torch

from engine.backends.cuda.attention import Heads
from engine.backends.cuda.attention.mla import MlaShape
from engine.backends.cuda.choice import CardProperties, KernelSelector, require_code_for, require_cuda_build
from engine.families import FAMILIES
from ktcore.description import KvSpec
from ktcore.errors import UserError

CARDS = {
    name: CardProperties(name, capability, kilobytes << 10, processors)
    for name, capability, kilobytes, processors in [
        ("P40", (6, 1), 48, 30),
        ("V100", (7, 0), 96, 80),
        ("T4", (7, 5), 64, 40),
        ("3090", (8, 6), 99, 82),
        ("4090", (8, 9), 99, 128),
        ("H100", (9, 0), 227, 132),
        ("5090", (12, 0), 99, 170),
    ]
}
EVERYTHING = frozenset({"flashinfer", "fla", "triton"})
# What torch 2.13's wheels have code for, on x86.
CU126 = ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"]
CU130 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]


def gqa(heads, kv_heads, size, window=None, has_sinks=False):
    return Heads(KvSpec(kv_heads, size, size, window=window), heads, 1.0, has_sinks)


def mla(heads, size=512, rotated=64):
    return Heads(KvSpec(1, size + rotated, size, latent=True), heads, 1.0)


# A letter for each of CARDS: FlashInfer or Triton.
MODELS = [
    ("deepseek_v2", "DeepSeek-V2-Lite", mla(16), "TTTFFFF"),
    ("deepseek_v3", "DeepSeek-R1", mla(128), "TTTFFFF"),
    ("deepseek_v3", "Kimi-K2", mla(64), "TTTFFFF"),
    ("glm4_moe_lite", "GLM-4.7-Flash", mla(20), "TTTTTTT"),
    ("deepseek_v3", "a narrow rotation", mla(16, 256, 32), "TTTTTTT"),
    ("deepseek_v3", "no rotation", mla(64, 512, 0), "TTTTTTT"),
    ("gemma4", "Gemma-4, full", gqa(16, 2, 512), "TTTTTTT"),
    ("gemma4", "Gemma-4, sliding", gqa(16, 8, 256, 1024), "TTFFFFF"),
    ("glm4_moe", "GLM-4.5", gqa(96, 8, 128), "TTFFFFF"),
    ("gpt_oss", "gpt-oss, full", gqa(64, 8, 64, has_sinks=True), "TTFFFFF"),
    ("gpt_oss", "gpt-oss, sliding", gqa(64, 8, 64, 128, has_sinks=True), "TTFFFFF"),
    ("granitemoe", "granite-3.1-1b-a400m", gqa(16, 8, 64), "TTFFFFF"),
    ("idefics3", "SmolVLM-256M", gqa(9, 3, 64), "TTFFFFF"),
    ("internlm2", "InternLM2.5-7B", gqa(32, 8, 128), "TTFFFFF"),
    ("llama", "Llama-3.1-70B", gqa(64, 8, 128), "TTFFFFF"),
    ("llama", "OpenLLaMA-3B", gqa(32, 32, 100), "TTTTTTT"),
    ("minimax_m2", "MiniMax-M2", gqa(48, 8, 128), "TTFFFFF"),
    ("minimax_m3_vl", "MiniMax-M3, dense layers", gqa(64, 4, 128), "TTFFFFF"),
    ("mistral4", "Mistral Small 4", mla(32, 256), "TTTFFFF"),
    ("mistral_large_3", "Mistral Large 3", mla(128), "TTTFFFF"),
    ("mixtral", "Mixtral-8x22B", gqa(48, 8, 128), "TTFFFFF"),
    ("qwen2", "Qwen2.5-0.5B", gqa(14, 2, 64), "TTFFFFF"),
    ("qwen2_moe", "Qwen2-57B-A14B", gqa(28, 4, 128), "TTFFFFF"),
    ("qwen3", "Qwen3-32B", gqa(64, 8, 128), "TTFFFFF"),
    ("qwen3_moe", "Qwen3-235B-A22B", gqa(64, 4, 128), "TTFFFFF"),
    ("qwen3_vl", "Qwen3-VL-32B", gqa(64, 8, 128), "TTFFFFF"),
    ("qwen3_vl_moe", "Qwen3-VL-30B-A3B", gqa(32, 4, 128), "TTFFFFF"),
    ("qwen3_next", "Qwen3-Next-80B-A3B", gqa(16, 2, 256), "TTFFFFF"),
    ("qwen3_5", "Qwen3.5-27B", gqa(24, 4, 256), "TTFFFFF"),
    ("qwen3_5_moe", "Qwen3.5-35B-A3B", gqa(16, 2, 256), "TTFFFFF"),
]
# All their attention is sparse, which takes Triton wherever matmuls do.
SPARSE_MODELS = {"deepseek_v32", "deepseek_v4", "glm_moe_dsa", "glm5_next", "qwen4_exp"}


def candidates(options):
    return [option.library for option in options if not option.obstacle]


def test_the_table_has_every_family():
    listed = {model_type for model_type, *_ in MODELS} | SPARSE_MODELS
    assert [family for family in FAMILIES if not listed & set(family.model_types)] == []


@pytest.mark.parametrize(("heads", "letters"), [pytest.param(*row[2:], id=row[1]) for row in MODELS])
def test_attention_on_each_card(heads, letters):
    expected = {"F": ["FlashInfer", "Triton", "torch"], "T": ["Triton", "torch"]}
    for card, letter in zip(CARDS.values(), letters, strict=True):
        fa3 = ["FlashInfer fa3"] * (letter == "F" and card.name == "H100")
        assert candidates(KernelSelector(card, EVERYTHING).for_attention(heads)) == fa3 + expected[letter], card
        no_flash = KernelSelector(card, EVERYTHING, no_flash_attn=True)
        assert candidates(no_flash.for_attention(heads)) == expected["T"], card
        assert candidates(KernelSelector(card, frozenset()).for_attention(heads)) == ["torch"], card


@pytest.mark.parametrize("name", CARDS)
def test_matmuls_on_each_card(name):
    assert candidates(KernelSelector(CARDS[name], EVERYTHING).for_others()) == ["Triton", "torch"]
    assert candidates(KernelSelector(CARDS[name], frozenset()).for_others()) == ["torch"]
    assert CARDS[name].dtype == (torch.float32 if name in ("P40", "V100", "T4") else torch.float16)


@pytest.mark.parametrize(
    ("card", "shape", "libraries"),
    [
        ("H100", MlaShape(mla(128), 128, 128), ["FlashInfer fa3", "FlashInfer", "Triton"]),
        ("4090", MlaShape(mla(20), 192, 256), ["FlashInfer", "Triton"]),
        ("4090", MlaShape(mla(40, 256, 32), 64, 64), ["Triton"]),
        ("V100", MlaShape(mla(128), 128, 128), ["Triton"]),
        ("H100", MlaShape(mla(16, 128), 128, 128), []),
    ],
)
def test_expanded_mla_falls_back_to_the_absorbed_form_and_reads_no_cache_itself(card, shape, libraries):
    selector = KernelSelector(CARDS[card], EVERYTHING, kv_dtype="int8")
    assert candidates(selector.for_expanded_mla(shape)) == [*libraries, "absorbed"]


def test_the_chunked_delta_rule_needs_its_library_and_tensor_cores():
    first = {name: candidates(KernelSelector(card, EVERYTHING).for_delta_net())[0] for name, card in CARDS.items()}
    assert [name for name in CARDS if first[name] == "flash-linear-attention"] == ["3090", "4090", "H100", "5090"]
    assert candidates(KernelSelector(CARDS["H100"], EVERYTHING - {"fla"}).for_delta_net()) == ["Triton", "torch"]


def test_torch_takes_what_nothing_else_can():
    m40 = KernelSelector(CardProperties("M40", (5, 2), 48 << 10, 24), EVERYTHING)
    assert candidates(m40.for_attention(mla(128))) == candidates(m40.for_others()) == ["torch"]
    for heads in (mla(128, 1024), gqa(8, 8, 1024)):
        assert candidates(KernelSelector(CARDS["H100"], EVERYTHING).for_attention(heads)) == ["torch"]


@pytest.mark.parametrize(
    ("selector", "heads", "reason"),
    [
        (KernelSelector(CARDS["T4"], EVERYTHING), mla(128), "compute capability 8.0"),
        (KernelSelector(CARDS["V100"], EVERYTHING), gqa(8, 8, 128), "compute capability 7.5"),
        (KernelSelector(CARDS["4090"], EVERYTHING, no_flash_attn=True), mla(128), "--no-flash-attn"),
        (KernelSelector(CARDS["4090"], frozenset({"triton"})), mla(128), "not installed"),
        (KernelSelector(CARDS["4090"], EVERYTHING), mla(16, 192), "multiples of 128"),
        (KernelSelector(CARDS["H100"], EVERYTHING, kv_dtype="int8"), gqa(8, 8, 64), "int8"),
    ],
)
def test_an_obstacle_says_what_it_is(selector, heads, reason):
    assert reason in selector.for_attention(heads)[0].obstacle


@pytest.mark.parametrize("name", CARDS)
def test_a_torch_without_code_for_the_card_names_the_wheel_that_has_it(name):
    advice = {"P40": (CU130, "cu126"), "V100": (CU130, "cu126"), "5090": (CU126, "cu130")}
    lacking, wheel = advice.get(name, (None, None))
    for architectures in (CU126, CU130):
        if architectures is lacking:
            with pytest.raises(UserError, match=f"no code for the {name}.*{wheel} wheel"):
                require_code_for(CARDS[name], architectures)
        else:
            require_code_for(CARDS[name], architectures)


def test_only_plain_ptx_runs_on_a_later_generation():
    require_code_for(CARDS["5090"], ["sm_90", "compute_90"])
    with pytest.raises(UserError, match="no code"):
        require_code_for(CARDS["5090"], ["sm_90a", "compute_90a", "sm_100f", "gfx942"])


def test_a_torch_for_cpus_names_both_wheels(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.raises(UserError, match=r"without CUDA.*cu126.*cu130"):
        require_cuda_build()
