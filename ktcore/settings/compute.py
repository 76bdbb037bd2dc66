"""Which hardware does the arithmetic, and how."""

import re
from collections.abc import Callable, Sequence
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field
from pydantic_core import PydanticCustomError

from ktcore.hardware import parse_size
from ktcore.settings.batching import Size, read_size
from ktcore.settings.group import IGNORE_CASE, Group, UserPath
from ktcore.topology import default_worker_count, parse_list

_AS_TEXT = BeforeValidator(lambda value: str(value).strip())


def _count_or(*words: str) -> Callable[[str], str]:
    def check(text: str) -> str:
        if text not in words and not re.fullmatch("[0-9]{1,9}", text):
            raise PydanticCustomError("count_or_word", "should be a count, or {words}", {"words": " or ".join(words)})
        return text

    return check


def _cpu_list(text: str) -> str:
    spans = re.sub(r"\s*([,-])\s*", r"\1", text)
    if not re.fullmatch(r"[0-9]{1,4}(-[0-9]{1,4})?(,[0-9]{1,4}(-[0-9]{1,4})?)*", spans) or not parse_list(spans):
        raise PydanticCustomError("cpu_list", "should be a list of CPUs such as 0-15,32-47")
    return spans


def _size_list(text: str) -> str:
    return ",".join(f"{read_size(size.strip())}B" for size in text.split(","))


class ComputeSettings(Group):
    """Hardware"""

    backend: Annotated[Literal["cuda", "cpu", "reference"] | None, IGNORE_CASE] = Field(
        None,
        description="what computes the model: NVIDIA GPUs, native CPU kernels, or plain torch "
        "(default: cuda if a GPU is usable, else cpu)",
    )
    cpu_infer: int | None = Field(
        None,
        ge=1,
        description="the number of compute threads, capped by the affinity mask and the cgroup quota "
        "(default: one per core, leaving one core for the engine on cuda)",
    )
    cpus: Annotated[str, AfterValidator(_cpu_list), _AS_TEXT] | None = Field(
        None, description="the CPUs that the model computes on, such as 0-15 (default: all, divided among the models)"
    )
    visible_devices: Annotated[str, _AS_TEXT] | None = Field(
        None, description="the GPUs that the model may use, such as 0,1 (default: those of CUDA_VISIBLE_DEVICES)"
    )
    ram_limit: Size | None = Field(
        None,
        gt=0,
        description="the RAM that the model's plan may use, such as 256GB (default: all, divided among the models)",
    )
    vram_limit: Annotated[str, AfterValidator(_size_list), _AS_TEXT] | None = Field(
        None,
        description="the VRAM that the model's plan may use: one size for every GPU, or a list such as 16GB,8GB "
        "(default: all, divided among the models)",
    )
    cpu_isa: Annotated[str | None, IGNORE_CASE] = Field(
        None, description="the kernels' instruction set, such as avx2 or portable (default: the best that the CPU runs)"
    )
    expand_mla: bool = Field(
        False,
        description="use a faster form of latent attention (MLA) for long prompts on the CPU; the logits' rounding "
        "then depends on how a prompt is split into steps",
    )
    mmap: Annotated[Literal["none", "experts", "all"] | None, IGNORE_CASE] = Field(
        None,
        description="which weights stay mapped from their files instead of being loaded into RAM "
        "(default: none, or as few as let the rest fit in RAM)",
    )
    expert_workers: int = Field(
        default_factory=default_worker_count,
        ge=0,
        le=64,
        description="the number of processes that compute the routed experts; with 0 the engine computes them "
        "(default: one per NUMA node if there is a GPU or more than one node, else 0)",
    )
    worker_index: int = Field(0, ge=0, description="which slice of the experts a kt-experts process holds")
    optimize_config_path: UserPath | None = Field(
        None, description="a KTransformers rule file that says which devices the model's parts go on"
    )
    use_cuda_graph: bool = Field(True, description="replay decode steps as CUDA graphs")
    no_flash_attn: bool = Field(False, description="compute attention on a GPU without FlashInfer")
    gpu_experts: Annotated[str, AfterValidator(_count_or("auto")), IGNORE_CASE, _AS_TEXT] = Field(
        "auto", description="how many of each layer's experts are cached on the GPU; auto fills its spare memory"
    )
    expert_cache: Annotated[Literal["adaptive", "fixed"], IGNORE_CASE] = Field(
        "adaptive",
        description="adaptive replaces the GPU's cached experts as their use changes; fixed keeps those chosen at "
        "start",
    )
    stream_experts: Annotated[str, AfterValidator(_count_or("auto", "off")), IGNORE_CASE, _AS_TEXT] = Field(
        "auto",
        description="a step of at least this many tokens copies the experts to the GPU and computes them there; also "
        "takes auto or off",
    )
    hand_off: Annotated[Literal["signals", "host-functions"], IGNORE_CASE] = Field(
        "signals",
        description="how the GPU passes work to the expert workers: by signals from a kernel, or by CUDA host "
        "functions",
    )
    routing_counts: UserPath | None = Field(
        None,
        description="a file that records how often each expert is used, so that the next start caches the busiest "
        "(default: on a GPU, a file in routing/ under --cache-dir)",
    )

    def limit_ram(self, nbytes: int) -> int:
        return min(nbytes, self.ram_limit or nbytes)

    def vram_limit_of(self, card: int) -> int | None:
        """The last size holds for the cards after it too."""
        sizes = self.vram_limit.split(",") if self.vram_limit else None
        return parse_size(sizes[min(card, len(sizes) - 1)]) if sizes else None

    def limit_cards(self, cards: Sequence[int]) -> list[int]:
        limits = map(self.vram_limit_of, range(len(cards)))
        return [nbytes if limit is None else min(nbytes, limit) for nbytes, limit in zip(cards, limits, strict=True)]
