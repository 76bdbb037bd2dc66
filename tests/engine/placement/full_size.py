"""The headers of large models, with the sizes and types of their published files and none of their weights."""

from benchmarks import real_shapes
from benchmarks.peer import write_header
from engine.weights.tensor import Tensor, stack_shape

HIDDEN, VOCABULARY, LAYERS, DENSE_LAYERS, EXPERTS = 7168, 129280, 61, 3, 256
_METADATA = {
    "block_count": LAYERS,
    "context_length": 163840,
    "embedding_length": HIDDEN,
    "attention.head_count": 128,
    "attention.head_count_kv": 128,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "attention.kv_lora_rank": 512,
    "attention.key_length": 192,
    "expert_count": EXPERTS,
    "expert_used_count": 8,
    "expert_weights_scale": 2.5,
    "expert_weights_norm": True,
    "expert_gating_func": 2,
    "rope.freq_base": 10000.0,
    "rope.dimension_count": 64,
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 40.0,
    "rope.scaling.original_context_length": 4096,
    "rope.scaling.yarn_log_multiplier": 0.1,
}


def write_r1_header(path):
    """DeepSeek-R1 Q4_K_M. Like the next two, it returns each tensor's size in bytes."""
    return _write(path, "deepseek2", _METADATA, _tensors())


def write_flash_next_header(path):
    """Qwen3.8-Flash-Next UD-IQ1_S, its smallest quant: 72.5e9 bytes, of which 28.8e9 are n-grams and 39.8e9 experts.

    The types are chosen to give those sizes. Rows of 160, 320 and 640 values are too short for blocks of 256.
    """

    def type_of(name, columns):
        if name == "per_layer_token_embd" or name.endswith("ffn_down_exps"):
            return "IQ4_NL"
        if name.endswith("_exps"):
            return "IQ2_XXS" if int(name.split(".")[1]) < 14 else "IQ1_S"
        return "Q8_0" if columns % 256 or "hc_" in name else "Q5_K"

    return _write_shapes(path, real_shapes.qwen4exp(), type_of)


def write_v4_flash_header(path):
    """DeepSeek-V4-Flash as llama.cpp converts it, which keeps its MXFP4 experts and turns FP8 into Q8_0."""

    def type_of(name, _):
        if name.endswith("tid2eid"):
            return "I32"
        if "hc_" in name or name.endswith("_ape"):
            return "F32"
        is_16_bit = name in ("token_embd", "output") or "compressor" in name or name.endswith(".proj")
        return "MXFP4" if name.endswith("_exps") else "BF16" if is_16_bit else "Q8_0"

    return _write_shapes(path, real_shapes.deepseek4(), type_of)


def write_q8_header(path, model):
    """Any of `real_shapes`, in Q8_0."""

    def type_of(name, columns):
        return "I32" if name.endswith("tid2eid") else "F32" if name.endswith("_ape") or columns % 32 else "Q8_0"

    return _write_shapes(path, model, type_of)


def _write_shapes(path, model, type_of):
    def stored_type(name, shape):
        is_exact = len(shape) == 1 or name.endswith(("conv1d", "ffn_gate_inp"))
        return "F32" if is_exact else type_of(name, shape[-1])

    tensors = {name: (stored_type(name, shape), *shape) for name, shape in model.tensors.items()}
    return _write(path, model.architecture, model.metadata, tensors)


def _write(path, architecture, metadata, types_and_shapes):
    tensors = {name: Tensor(kind, *stack_shape(shape), read=None) for name, (kind, *shape) in types_and_shapes.items()}
    write_header(path, architecture, metadata, tensors).close()
    return {name: tensor.nbytes for name, tensor in tensors.items()}


def _tensors():
    table = (VOCABULARY, HIDDEN)
    tensors = {"token_embd": ("Q4_K", *table), "output": ("Q6_K", *table), "output_norm": ("F32", HIDDEN)}
    for index in range(LAYERS):
        tensors |= {f"blk.{index}.{name}": tensor for name, tensor in _layer(index).items()}
    return tensors


def _layer(index):
    attention = {
        "attn_norm": ("F32", HIDDEN),
        "attn_q_a": ("Q4_K", 1536, HIDDEN),
        "attn_q_a_norm": ("F32", 1536),
        "attn_q_b": ("Q4_K", 128 * 192, 1536),
        "attn_kv_a_mqa": ("Q4_K", 576, HIDDEN),
        "attn_kv_a_norm": ("F32", 512),
        "attn_kv_b": ("Q4_K", 128 * 256, 512),
        "attn_output": ("Q4_K", HIDDEN, 128 * 128),
        "ffn_norm": ("F32", HIDDEN),
    }
    down_type = "Q6_K" if index % 2 else "Q4_K"  # the recipe gives half of them more bits
    if index < DENSE_LAYERS:
        return attention | _gated("", 18432, down_type)
    router = {"ffn_gate_inp": ("F32", EXPERTS, HIDDEN), "exp_probs_b.bias": ("F32", EXPERTS)}
    return attention | router | _gated("_exps", 2048, down_type, EXPERTS) | _gated("_shexp", 2048, down_type)


def _gated(suffix, inner, down_type, *stack):
    expanding, contracting = ("Q4_K", *stack, inner, HIDDEN), (down_type, *stack, HIDDEN, inner)
    return {f"ffn_gate{suffix}": expanding, f"ffn_up{suffix}": expanding, f"ffn_down{suffix}": contracting}
