"""The model families. Each is one small file that describes a layer and names its tensors."""

from collections.abc import Collection

from engine.families.config import Config
from engine.families.deepseek import DEEPSEEK_V2, DEEPSEEK_V3, GLM4_MOE_LITE
from engine.families.deepseek_sparse import DEEPSEEK_V32, GLM_MOE_DSA
from engine.families.deepseek_v4 import DEEPSEEK_V4
from engine.families.gemma import GEMMA4
from engine.families.glm import GLM4_MOE
from engine.families.glm5_next import GLM5_NEXT
from engine.families.gpt_oss import GPT_OSS
from engine.families.granite import GRANITE_MOE
from engine.families.internlm import INTERNLM2
from engine.families.llama import LLAMA, MIXTRAL, SMOLVLM
from engine.families.minimax import MINIMAX_M2
from engine.families.minimax_m3 import MINIMAX_M3
from engine.families.mistral import MISTRAL4, MISTRAL_LARGE_3
from engine.families.parts import Family
from engine.families.qwen import QWEN2, QWEN2_MOE, QWEN3, QWEN3_MOE
from engine.families.qwen4 import QWEN4_EXP
from engine.families.qwen_hybrid import QWEN3_NEXT, QWEN35, QWEN35_MOE
from engine.families.qwen_vl import QWEN3_VL, QWEN3_VL_MOE

FAMILIES = (
    DEEPSEEK_V2,
    DEEPSEEK_V3,
    DEEPSEEK_V32,
    DEEPSEEK_V4,
    GEMMA4,
    GLM4_MOE,
    GLM4_MOE_LITE,
    GLM_MOE_DSA,
    GLM5_NEXT,
    GPT_OSS,
    GRANITE_MOE,
    INTERNLM2,
    LLAMA,
    MINIMAX_M2,
    MINIMAX_M3,
    MISTRAL4,
    MISTRAL_LARGE_3,
    MIXTRAL,
    QWEN2,
    QWEN2_MOE,
    QWEN3,
    QWEN3_MOE,
    QWEN3_NEXT,
    QWEN3_VL,
    QWEN3_VL_MOE,
    QWEN35,
    QWEN35_MOE,
    QWEN4_EXP,
    SMOLVLM,
)


def find_family(config: Config, tensor_names: Collection[str]) -> Family:
    if config.is_gguf:
        known = {family.gguf_architecture: family for family in FAMILIES}
        # Two GGUF architectures each stand for several families.
        known["llama"] = MIXTRAL if config.is_set("num_experts") else LLAMA
        known["deepseek2"] = DEEPSEEK_V3 if any("exp_probs_b" in name for name in tensor_names) else DEEPSEEK_V2
    else:
        known = {model_type: family for family in FAMILIES for model_type in family.model_types}
    if config.architecture not in known:
        supported = ", ".join(sorted(known))
        raise config.complaint(f"the architecture {config.architecture!r} is not supported; these are: {supported}")
    return known[config.architecture]
