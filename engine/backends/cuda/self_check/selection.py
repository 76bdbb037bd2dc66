"""Goes down each operation's options until one passes its check."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import torch

from engine.backends.cuda.attention import Attention, AttentionMetadata, Heads, KvDtype
from engine.backends.cuda.attention.mla import ExpandedMla
from engine.backends.cuda.choice import KernelSelector, Library, Option, require_code_for
from engine.backends.cuda.fused import Fused
from engine.backends.cuda.matmul.by_length import MatmulByLength
from engine.backends.cuda.matmul.interface import Matmul
from engine.backends.cuda.recurrence import Recurrence
from engine.backends.cuda.rowwise.interface import Rowwise
from engine.backends.cuda.sampling import Picker, TorchPicker
from engine.backends.cuda.self_check import checks
from engine.backends.cuda.self_check.attention_check import check_attention
from engine.backends.cuda.self_check.comparison import Disagreement
from engine.backends.cuda.self_check.cublas_check import check_cublas, cublas_shapes
from engine.backends.cuda.self_check.fused_check import check_fused
from engine.backends.cuda.self_check.libraries import Libraries
from engine.backends.cuda.self_check.mla_check import check_expanded_mla
from engine.backends.cuda.self_check.recurrence_check import check_recurrence
from engine.backends.cuda.self_check.sampler_check import check_picker
from engine.backends.cuda.self_check.sparse_check import check_sparse
from engine.backends.cuda.self_check.tracing import Shapes
from engine.backends.cuda.sparse import Sparse
from engine.model import Model
from ktcore.errors import UserError

logger = logging.getLogger(__name__)

Check = Callable[[Any, Any, torch.device], None]  # of some kernels, at one shape

_MATMULS = "embed", "linear", "feed_forward", "experts"
_CHECKED_WITH = {"linear": ("linears", "dequantise")}
_ROWWISE = "rms_norm", "rope", "route", "gate", "add", "merge_streams", "spread", "stream_weights"
_LONGEST_REASON = 600  # a compiler's whole output goes to the debug log


class KernelReport(NamedTuple):
    """Which library serves an operation, and why no better one does."""

    operation: str
    library: Library
    skipped: tuple[str, ...]  # why each better library was not tried
    dropped: tuple[str, ...]  # or how it failed

    @property
    def explanation(self) -> str:
        return "; ".join([self.library, *self.skipped, *self.dropped])


@dataclass(frozen=True)
class Kernels:
    """Each operation is chosen by itself, so `matmul` and `rowwise` may each mix libraries."""

    dtype: torch.dtype  # that matmuls are computed in
    matmul: Matmul
    rowwise: Rowwise
    attention: dict[Heads, Attention]
    recurrence: Recurrence
    sparse: Sparse
    reports: list[KernelReport]
    fused: Fused | None = None
    picker: Picker = field(default_factory=TorchPicker)
    expanded_mla: dict[Heads, ExpandedMla] = field(default_factory=dict)  # other MLA heads are always absorbed

    def plan_attention(self, heads: Heads, metadata: AttentionMetadata) -> None:
        parts = self.expanded_mla[heads].split(metadata) if heads in self.expanded_mla else [metadata]
        self.attention[heads].plan(*parts)


def checked_kernels(
    model: Model, device: torch.device, *, no_flash_attn: bool = False, kv_dtype: KvDtype = "f16"
) -> Kernels:
    """Call it before loading weights: it briefly needs room for the largest of them."""
    selector = KernelSelector.of(device, no_flash_attn=no_flash_attn, kv_dtype=kv_dtype)
    logger.info("checking the kernels on %s; the first start compiles them, which can take minutes", selector.card)
    kernels = select_kernels(Shapes.of(model), device, selector)
    types = str(kernels.dtype).removeprefix("torch."), "float16" if kv_dtype == "f16" else kv_dtype
    logger.info("matmuls are in %s, and the KV pool in %s", *types)
    operations = defaultdict(list)
    for report in kernels.reports:
        operations[report.explanation].append(report.operation)
    for explanation, names in operations.items():
        logger.info("%s: %s", ", ".join(names), explanation)
    return kernels


def select_kernels(
    shapes: Shapes, device: torch.device, selector: KernelSelector, libraries: Libraries | None = None
) -> Kernels:
    if device.type == "cuda":
        require_code_for(selector.card, torch.cuda.get_arch_list())
    libraries, selection = libraries or Libraries(selector, device), _Selection(device)

    def mix(operations: Sequence[str], options: Sequence[Option], build: Callable[[Library], Any]) -> SimpleNamespace:
        mixed = SimpleNamespace()
        for name in operations:
            kernels = selection.pick(name, options, build, getattr(checks, name), getattr(shapes, name))
            for method in (name, *_CHECKED_WITH.get(name, ())):
                setattr(mixed, method, getattr(kernels, method))
        return mixed

    attention = _pick_attention(selection, shapes, selector, libraries)
    expanded_mla = _pick_expanded_mla(selection, shapes, selector, libraries)
    recurrence = selection.pick(
        "delta_net", selector.for_delta_net(), libraries.recurrence, check_recurrence, shapes.delta_net
    )
    sparse = selection.pick(
        "sparse_attention",
        selector.for_others(),
        libraries.sparse,
        partial(check_sparse, kv_dtype=selector.kv_dtype),
        shapes.sparse_attention,
    )
    matmul = cast(Matmul, mix(_MATMULS, selector.for_matmul(), libraries.matmul))
    matmul = _add_cublas(matmul, selection, shapes, selector, libraries)
    rowwise = cast(Rowwise, mix(_ROWWISE, selector.for_others(), libraries.rowwise))
    fused = selection.pick("fused", selector.for_others(), libraries.fused, check_fused, shapes.fused)
    picker = selection.pick("sampling", selector.for_others(), libraries.picker, check_picker, shapes.sampling)
    dtype, reports = selector.card.dtype, selection.reports
    return Kernels(
        dtype, matmul, rowwise, attention, recurrence, sparse, reports, fused, picker, expanded_mla=expanded_mla
    )


def _add_cublas(
    matmul: Matmul, selection: "_Selection", shapes: Shapes, selector: KernelSelector, libraries: Libraries
) -> Matmul:
    def build(library: Library) -> Matmul | None:
        return libraries.matmul(library) if library == "cuBLAS" else None

    if not (options := selector.for_long_matmul()):
        return matmul
    cublas = selection.pick("long_matmul", options, build, check_cublas, cublas_shapes(shapes, selector.card))
    return MatmulByLength(matmul, cublas, selector.card.capability) if cublas else matmul


def _pick_attention(
    selection: "_Selection", shapes: Shapes, selector: KernelSelector, libraries: Libraries
) -> dict[Heads, Attention]:
    check, picked = partial(check_attention, kv_dtype=selector.kv_dtype), {}
    for heads in dict.fromkeys(shapes.attention):
        build = partial(libraries.attention, heads=heads)
        picked[heads] = selection.pick("attention", selector.for_attention(heads), build, check, [heads])
    return picked


def _pick_expanded_mla(
    selection: "_Selection", shapes: Shapes, selector: KernelSelector, libraries: Libraries
) -> dict[Heads, ExpandedMla]:
    check, picked = partial(check_expanded_mla, kv_dtype=selector.kv_dtype), {}
    for shape in dict.fromkeys(shapes.expanded_mla):
        if prefill := selection.pick(
            "expanded_mla", selector.for_expanded_mla(shape), libraries.prefill, check, [shape]
        ):
            picked[shape.heads] = ExpandedMla(shape, prefill)
    return picked


class _Selection:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.reports: list[KernelReport] = []

    def pick(
        self,
        operation: str,
        options: Sequence[Option],
        build: Callable[[Library], Any],
        check: Check,
        shapes: Sequence[Any],
    ) -> Any:
        if not shapes:  # the model never uses it, so nothing can vouch for a faster one
            return build(options[-1].library)
        skipped, dropped = [], []
        for library, obstacle in options:
            if obstacle:
                skipped.append(f"not {library}, because {obstacle}")
                continue
            try:
                kernels = build(library)
                for shape in dict.fromkeys(shapes):
                    check(kernels, shape, self._device)
            except Exception as error:
                dropped.append(self._drop(operation, library, error))
            else:
                self.reports.append(KernelReport(operation, library, tuple(skipped), tuple(dropped)))
                return kernels
        raise UserError(f"no {operation} kernel works on {self._device}: {'; '.join(dropped)}; try --backend cpu")

    def _drop(self, operation: str, library: Library, error: Exception) -> str:
        reason = " ".join(
            (str(error) if isinstance(error, Disagreement) else f"{type(error).__name__}: {error}").split()
        )
        failure = f"{library} failed its check: {reason[:_LONGEST_REASON]}"
        logger.debug("the check of %s's %s", library, operation, exc_info=error)
        if isinstance(error, torch.OutOfMemoryError):  # not the kernel's fault, so it must not be dropped for this
            raise UserError(f"{self._device} has too little free memory to check the {operation} kernel") from error
        if not is_usable(self._device):
            remedy = "--no-flash-attn" if library.startswith("FlashInfer") else "--backend cpu"
            raise UserError(f"{operation}: {failure}; that left {self._device} unusable, so start with {remedy}")
        logger.warning("%s: %s; please report this with the output of `ktserve doctor`", operation, failure)
        return failure


def is_usable(device: torch.device) -> bool:
    """After a bad memory access, CUDA fails every later call of the process."""
    try:
        return bool(torch.ones(1, device=device).item())
    except RuntimeError:
        return False
