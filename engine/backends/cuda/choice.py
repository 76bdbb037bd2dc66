"""Which kernels may serve an operation on a card, best first, and why the others may not. Nothing here runs one."""

import importlib.util
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from engine.backends.cuda.attention import Heads, KvDtype, flashinfer_jit
from engine.backends.cuda.attention.mla import MlaShape
from engine.backends.cuda.matmul.tiling import OLDEST_CAPABILITY, cublas_tokens, operand_type
from ktcore.errors import UserError

# Plain "FlashInfer" is its fa2 backend. MLA is "absorbed" if no library can expand it. For matmuls, plain "Triton" has
# the matvec kernels, and "general Triton" does without them.
Library = Literal[
    "FlashInfer fa3", "FlashInfer", "flash-linear-attention", "cuBLAS", "Triton", "general Triton", "torch", "absorbed"
]
Capability = tuple[int, int]

_OLDEST_FOR_FLASHINFER_MLA = (8, 0)
_OLDEST_FOR_CHUNKED_DELTA_RULE = (8, 0)  # Triton leaves older cards' tensor cores unused, and so nothing is gained
_HOPPER = (9, 0)
_FLASHINFER_HEAD_SIZES = (64, 128, 256)
_FLASHINFER_EXPANDED_SIZES = ((192, 128), *((size, size) for size in _FLASHINFER_HEAD_SIZES))  # of a key and a value
_LARGEST_EXPANDED_HEAD = 256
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
    packages: frozenset[str]  # which of "flashinfer", "fla" and "triton" there are
    no_flash_attn: bool = False
    kv_dtype: KvDtype = "f16"
    has_cublas: bool = False

    @classmethod
    def of(cls, device: torch.device, *, no_flash_attn: bool = False, kv_dtype: KvDtype = "f16") -> "KernelSelector":
        if device.type == "cuda":
            usable = ["flashinfer", "fla", "triton"]
        else:
            usable = ["triton"] if os.environ.get("TRITON_INTERPRET") == "1" else []
        packages = frozenset(filter(importlib.util.find_spec, usable))
        return cls(CardProperties.of(device), packages, no_flash_attn, kv_dtype, has_cublas=device.type == "cuda")

    def for_attention(self, heads: Heads) -> list[Option]:
        too_large = f"heads are larger than {_LARGEST_HEAD}" if heads.cache.value_size > _LARGEST_HEAD else None
        return [
            *self._flashinfer_options(self._paged_obstacle(heads) or too_large),
            Option("Triton", self._obstacle("triton", OLDEST_CAPABILITY) or too_large),
            Option("torch"),
        ]

    def for_expanded_mla(self, shape: MlaShape) -> list[Option]:
        sizes = shape.key_size, shape.value_size
        no_gain = "expanding these heads saves no arithmetic" if math.isinf(shape.break_even) else None
        unknown = None if sizes in _FLASHINFER_EXPANDED_SIZES else "it has no kernel for heads of these sizes"
        too_large = f"heads are larger than {_LARGEST_EXPANDED_HEAD}" if max(sizes) > _LARGEST_EXPANDED_HEAD else None
        return [
            *self._flashinfer_options(self._flashinfer_obstacle() or no_gain or unknown),
            Option("Triton", self._obstacle("triton", OLDEST_CAPABILITY) or no_gain or too_large),
            Option("absorbed"),
        ]

    def for_delta_net(self) -> list[Option]:
        """flash-linear-attention takes only long chunks, and leaves the rest to the Triton kernel."""
        obstacle = self._obstacle("fla", _OLDEST_FOR_CHUNKED_DELTA_RULE) or self._obstacle("triton", OLDEST_CAPABILITY)
        return [Option("flash-linear-attention", obstacle), *self.for_others()]

    def for_matmul(self) -> list[Option]:
        obstacle = self._obstacle("triton", OLDEST_CAPABILITY)
        return [Option("Triton", obstacle), *([] if obstacle else [Option("general Triton")]), Option("torch")]

    def for_long_matmul(self) -> list[Option]:
        """Empty where cuBLAS has nothing to add. Triton's kernels dequantise for it."""
        suits = self.has_cublas and "triton" in self.packages and cublas_tokens(self.card.capability)
        return [Option("cuBLAS"), Option("Triton")] if suits else []

    def for_others(self) -> list[Option]:
        """For row operations and sparse attention."""
        return [Option("Triton", self._obstacle("triton", OLDEST_CAPABILITY)), Option("torch")]

    def _flashinfer_options(self, obstacle: str | None) -> list[Option]:
        """Its fa3 backend runs on Hopper alone, so no other card's report mentions it."""
        has_fa3 = self.card.capability == _HOPPER and not obstacle
        return [*[Option("FlashInfer fa3")] * has_fa3, Option("FlashInfer", obstacle)]

    def _flashinfer_obstacle(self, oldest: Capability = flashinfer_jit.OLDEST_CAPABILITY) -> str | None:
        return "--no-flash-attn was given" if self.no_flash_attn else self._obstacle("flashinfer", oldest)

    def _paged_obstacle(self, heads: Heads) -> str | None:
        shape = heads.cache
        oldest = _OLDEST_FOR_FLASHINFER_MLA if shape.latent else flashinfer_jit.OLDEST_CAPABILITY
        if obstacle := self._flashinfer_obstacle(oldest):
            return obstacle
        if self.kv_dtype == "int8":
            return "it cannot read an int8 KV cache"
        if heads.looks_ahead:
            return "these steps have images whose tokens attend to each other"
        if not shape.latent:
            return None if shape.key_size in _FLASHINFER_HEAD_SIZES else "it needs heads of 64, 128 or 256"
        if heads.has_sinks or shape.window:
            return "its MLA kernel has no sinks and no window"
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
