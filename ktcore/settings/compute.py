"""Which hardware does the arithmetic, and how."""

import re
from collections.abc import Callable
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field
from pydantic_core import PydanticCustomError

from ktcore.settings.group import IGNORE_CASE, Group, UserPath
from ktcore.topology import default_worker_count

_AS_TEXT = BeforeValidator(lambda value: str(value).strip())


def _count_or(*words: str) -> Callable[[str], str]:
    def check(text: str) -> str:
        if text not in words and not re.fullmatch("[0-9]{1,9}", text):
            raise PydanticCustomError("count_or_word", "should be a count, or {words}", {"words": " or ".join(words)})
        return text

    return check


class ComputeSettings(Group):
    """Hardware"""

    backend: Annotated[Literal["cuda", "cpu", "reference"] | None, IGNORE_CASE] = Field(
        None, description="NVIDIA cards, native kernels, or plain torch (default: cuda if a card is usable, else cpu)"
    )
    cpu_infer: int | None = Field(
        None,
        ge=1,
        description="compute threads, capped by the affinity mask and the cgroup quota "
        "(default: the cores, less one for the engine on cuda)",
    )
    cpu_isa: Annotated[str | None, IGNORE_CASE] = Field(
        None, description="the kernels' instruction set, such as avx2 or portable (default: the best that the CPU runs)"
    )
    expand_mla: bool = Field(
        False, description="read long prompts faster with MLA on the CPU; logits then depend on the chunks, by rounding"
    )
    mmap: Annotated[Literal["none", "experts", "all"] | None, IGNORE_CASE] = Field(
        None,
        description="the weights to read from their files instead of loading (default: the least that fits in RAM)",
    )
    expert_workers: int = Field(
        default_factory=default_worker_count,
        ge=0,
        le=64,
        description="processes that share the routed experts; with 0 the engine runs them "
        "(default: one per NUMA node, given two nodes or a card)",
    )
    worker_index: int = Field(0, ge=0, description="which slice of the experts a kt-experts process holds")
    optimize_config_path: UserPath | None = Field(None, description="a KTransformers rule file, read as a placement")
    use_cuda_graph: bool = Field(True, description="replay decode steps as CUDA graphs")
    no_flash_attn: bool = Field(False, description="do not use FlashInfer")
    gpu_experts: Annotated[str, AfterValidator(_count_or("auto")), IGNORE_CASE, _AS_TEXT] = Field(
        "auto", description="how many of each layer's experts a card holds too, or auto to fill its spare memory"
    )
    expert_cache: Annotated[Literal["adaptive", "fixed"], IGNORE_CASE] = Field(
        "adaptive", description="whether the experts on a card follow the conversation, or stay those chosen at start"
    )
    stream_experts: Annotated[str, AfterValidator(_count_or("auto", "off")), IGNORE_CASE, _AS_TEXT] = Field(
        "auto", description="the fewest tokens in a step for which experts are copied to the card, or auto, or off"
    )
    hand_off: Annotated[Literal["signals", "host-functions"], IGNORE_CASE] = Field(
        "signals", description="how a card tells the expert workers of a short step's jobs, and waits for them"
    )
    routing_counts: UserPath | None = Field(None, description="a file that keeps each expert's count of tokens")
