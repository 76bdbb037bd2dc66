"""Which kernels may serve an operation on a card, best first, and why the others may not. Nothing here runs one."""

import importlib.util
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from engine.backends.cuda.attention import Heads
from engine.backends.cuda.matmul.tiling import OLDEST_CAPABILITY, operand_type
from ktcore.errors import UserError

Library = Literal["FlashInfer", "Triton", "torch"]
Capability = tuple[int, int]

_OLDEST_FOR_FLASHINFER = (7, 5)
_OLDEST_FOR_FLASHINFER_MLA = (8, 0)
_FLASHINFER_HEAD_SIZES = (64, 128, 256)
_LARGEST_HEAD = 512  # more does not fit a 3090's shared memory, in FlashInfer's tiles or in ours


@dataclass(frozen=True)
class CardProperties:
    name: str
    capability: Capability
    shared_memory: int  # the most that one block may have
    processors: int  # streaming multiprocessors (SMs)

    @classmethod
    def of(cls, device: torch.device) -> "CardProperties":
        """For CPU tensors, which Triton's interpreter runs on, this describes a small Ampere card."""
        if device.type != "cuda":
            return cls("CPU tensors", (8, 6), 99 << 10, 2)
        card = torch.cuda.get_device_properties(device)
        shared_memory = card.shared_memory_per_block_optin  # type: ignore[attr-defined]  # torch's stubs lack it
        return cls(card.name, (card.major, card.minor), shared_memory, card.multi_processor_count)

    @property
    def dtype(self) -> torch.dtype:
        """What matmuls are computed in. The KV pool is float16 on every card."""
        return operand_type(self.capability)

    def __str__(self) -> str:
        return f"{self.name} (compute capability {_dotted(self.capability)})"


class Option(NamedTuple):
    library: Library
    obstacle: str | None = None  # why it is not a candidate


@dataclass(frozen=True)
class KernelSelector:
    """Lists the libraries for an operation on one card, best first. The self-check then tries them in that order."""

    card: CardProperties
    packages: frozenset[str]  # which of "flashinfer" and "triton" there are
    no_flash_attn: bool = False

    @classmethod
    def of(cls, device: torch.device, *, no_flash_attn: bool = False) -> "KernelSelector":
        if device.type == "cuda":
            usable = ["flashinfer", "triton"]
        else:
            usable = ["triton"] if os.environ.get("TRITON_INTERPRET") == "1" else []
        return cls(CardProperties.of(device), frozenset(filter(importlib.util.find_spec, usable)), no_flash_attn)

    def for_attention(self, heads: Heads) -> list[Option]:
        too_large = f"heads are larger than {_LARGEST_HEAD}" if heads.cache.value_size > _LARGEST_HEAD else None
        return [
            Option("FlashInfer", self._flashinfer_obstacle(heads) or too_large),
            Option("Triton", self._obstacle("triton", OLDEST_CAPABILITY) or too_large),
            Option("torch"),
        ]

    def for_others(self) -> list[Option]:
        """For matmuls, row operations, sparse attention and the delta net."""
        return [Option("Triton", self._obstacle("triton", OLDEST_CAPABILITY)), Option("torch")]

    def _flashinfer_obstacle(self, heads: Heads) -> str | None:
        shape = heads.cache
        if self.no_flash_attn:
            return "--no-flash-attn was given"
        oldest = _OLDEST_FOR_FLASHINFER_MLA if shape.latent else _OLDEST_FOR_FLASHINFER
        if obstacle := self._obstacle("flashinfer", oldest):
            return obstacle
        if heads.has_sinks:
            return "its paged kernel takes no attention sinks"
        if shape.window:
            return "a window is too short to gain from it"
        if not shape.latent:
            return None if shape.key_size in _FLASHINFER_HEAD_SIZES else "it needs heads of 64, 128 or 256"
        if shape.key_size == shape.value_size:
            return "it needs a rotated part"
        if shape.value_size % 128 or (shape.key_size - shape.value_size) % 64:
            return "it needs a latent in multiples of 128, and a rotated part in multiples of 64"
        # With other counts of heads a tile can end inside a token, and the MLA planner then refuses some lengths.
        return "it needs a number of heads that divides 128" if 128 % heads.count else None

    def _obstacle(self, package: str, oldest: Capability) -> str | None:
        if self.card.capability < oldest:
            return f"it needs compute capability {_dotted(oldest)}"
        return None if package in self.packages else "it is not installed; it comes with ktserve[cuda]"


def require_cuda_build() -> None:
    if torch.version.cuda is None:
        raise UserError(
            f"torch {torch.__version__} was built without CUDA: for a card older than the RTX 20 series "
            f"{_advice((6, 1))}, and for any other {_advice((7, 5))}"
        )


def require_code_for(card: CardProperties, architectures: Sequence[str]) -> None:
    """`architectures` is `torch.cuda.get_arch_list()`."""
    if not any(_runs_on(architecture, card.capability) for architecture in architectures):
        raise UserError(
            f"torch {torch.__version__} has no code for the {card}, only for {', '.join(architectures) or 'CPUs'}: "
            f"{_advice(card.capability)}"
        )


def _runs_on(architecture: str, capability: Capability) -> bool:
    """Machine code runs on later cards of its generation, and PTX on any later card. An `a` ties either to one."""
    parts = re.fullmatch(r"(sm|compute)_(\d+)(\d)([af]?)", architecture)
    if parts is None:
        return False
    built_for = int(parts[2]), int(parts[3])
    if parts[4] == "a":
        return built_for == capability
    return built_for <= capability and (built_for[0] == capability[0] or (parts[1] == "compute" and not parts[4]))


def _advice(capability: Capability) -> str:
    """From the CUDA support matrix in PyTorch's RELEASE.md."""
    if capability < (5, 0):
        return "no torch wheel has code for a card this old, so use --backend cpu"
    if capability < (7, 5):
        return "install the cu126 wheel of a torch from 2.11 to 2.14"
    return "install torch's cu130 wheel or a later one"


def _dotted(capability: Capability) -> str:
    return f"{capability[0]}.{capability[1]}"
