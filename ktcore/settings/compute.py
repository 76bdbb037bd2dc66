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
        None, description="NVIDIA cards, native kernels, or plain torch (default: cuda if a card is usable, else cpu)"
    )
    cpu_infer: int | None = Field(
        None,
        ge=1,
        description="compute threads, capped by the affinity mask and the cgroup quota "
        "(default: the cores, less one for the engine on cuda)",
    )
    cpus: Annotated[str, AfterValidator(_cpu_list), _AS_TEXT] | None = Field(
        None, description="the CPUs that the model computes on, such as 0-15 (default: all, divided among the models)"
    )
    visible_devices: Annotated[str, _AS_TEXT] | None = Field(
        None, description="the model's cards, such as 0,1 (default: those of CUDA_VISIBLE_DEVICES)"
    )
    ram_limit: Size | None = Field(
        None, gt=0, description="the most RAM that the model is planned for (default: all, divided among the models)"
    )
    vram_limit: Annotated[str, AfterValidator(_size_list), _AS_TEXT] | None = Field(
        None,
        description="the same for its cards: one size, or one for each, such as 16GB,8GB "
        "(default: all, divided among the models)",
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

    def limit_ram(self, nbytes: int) -> int:
        return min(nbytes, self.ram_limit or nbytes)

    def vram_limit_of(self, card: int) -> int | None:
        """The last size holds for the cards after it too."""
        sizes = self.vram_limit.split(",") if self.vram_limit else None
        return parse_size(sizes[min(card, len(sizes) - 1)]) if sizes else None

    def limit_cards(self, cards: Sequence[int]) -> list[int]:
        limits = map(self.vram_limit_of, range(len(cards)))
        return [nbytes if limit is None else min(nbytes, limit) for nbytes, limit in zip(cards, limits, strict=True)]
