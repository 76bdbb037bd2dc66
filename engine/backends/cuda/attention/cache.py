"""The paged KV cache on a device."""

from typing import Literal, NamedTuple, Protocol

import torch
from torch.nn import functional

from engine.backends.reference.operations import INT8_GROUP, quantise_to_int8
from engine.placement.capacity import PAGE_SIZE
from ktcore.description import KvSpec

KvDtype = Literal["f16", "int8"]
Index = tuple[torch.Tensor, ...]  # of pages, and then perhaps of slots and of heads


class Places(Protocol):
    """The page and the slot that get each row's key and value."""

    @property
    def row_pages(self) -> torch.Tensor: ...

    @property
    def row_slots(self) -> torch.Tensor: ...


class Placed(Protocol):
    """A step's metadata for a cache, dense or sparse."""

    @property
    def device(self) -> Places: ...


class _Part(NamedTuple):
    """A cache's keys or its values, as [page, slot, head, value]. With scales they are int8 codes."""

    stored: torch.Tensor
    scales: torch.Tensor | None = None  # one for each INT8_GROUP values of a head

    def write(self, where: Index, rows: torch.Tensor) -> None:
        heads = rows.reshape(len(rows), *self.stored.shape[2:])
        if self.scales is None:
            self.stored[where] = saturate(heads, self.stored.dtype)
        else:
            codes, self.scales[where] = quantise_to_int8(heads.float())
            self.stored[where] = codes.flatten(-2)[..., : heads.shape[2]].to(torch.int8)

    def read(self, where: Index) -> torch.Tensor:
        stored = self.stored[where]
        if self.scales is None:
            return stored
        size = stored.shape[-1]
        groups = torch.unflatten(functional.pad(stored, (0, -size % INT8_GROUP)), -1, (-1, INT8_GROUP))
        return (groups * self.scales[where][..., None]).flatten(-2)[..., :size]


class LayerCache:
    """One layer's KV cache: the pool's pages, and a spare page for the rows that have nothing to store.

    `data` has a row for each page, which holds all its keys and then all its values. In an int8 cache those are codes,
    two in each element of `data`, and the keys' and the values' scales follow them. An MLA cache (`shape.latent`)
    stores only keys, and `values` is a view of their start. A slot that its request has not reached holds whatever the
    page's last owner left, which may be NaN.
    """

    def __init__(
        self,
        shape: KvSpec,
        pages: int,
        device: torch.device,
        dtype: torch.dtype = torch.float16,
        *,
        entries: int = PAGE_SIZE,
        kv_dtype: KvDtype = "f16",
        data: torch.Tensor | None = None,
    ) -> None:
        """`data` is memory of the caller's to use instead. Its rows are `page_width` wide, and may be apart."""
        self.shape = shape
        self.entries = entries  # in a page
        self.is_int8 = _is_int8(shape, kv_dtype)
        width = page_width(shape, entries, kv_dtype)
        self.data = torch.zeros(pages + 1, width, dtype=dtype, device=device) if data is None else data
        self.scales_start = _scales_start(shape, entries) if self.is_int8 else 0  # in a row of `data`
        if self.is_int8:
            codes = self._split(self.data.view(torch.int8), _head_sizes(shape))
            scales = self._split(self.data[:, self.scales_start :], _scale_counts(shape))
            self._parts = [_Part(*pair) for pair in zip(codes, scales, strict=True)]
        else:
            self._parts = [_Part(stored) for stored in self._split(self.data, _head_sizes(shape))]
        self.keys, self.values = self._parts[0].stored, self._parts[-1].stored[..., : shape.value_size]

    def store(self, metadata: Placed, keys: torch.Tensor, values: torch.Tensor) -> None:
        """Puts each row in its slot of its page."""
        for part, rows in zip(self._parts, (keys, values), strict=False):
            part.write((metadata.device.row_pages, metadata.device.row_slots), rows)

    def read(self, where: Index, dtype: torch.dtype = torch.float32) -> tuple[torch.Tensor, torch.Tensor]:
        """Copies of `keys[where]` and `values[where]`, dequantised. For MLA the second is a view of the first."""
        parts = [part.read(where).to(dtype) for part in self._parts]
        return parts[0], parts[-1][..., : self.shape.value_size]

    def _split(self, pages: torch.Tensor, sizes: list[int]) -> list[torch.Tensor]:
        widths = [self.entries * self.shape.heads * size for size in sizes]
        parts = torch.split(pages[:, : sum(widths)], widths, 1)
        return [torch.unflatten(part, 1, (self.entries, self.shape.heads, -1)) for part in parts]


def page_width(shape: KvSpec, entries: int = PAGE_SIZE, kv_dtype: KvDtype = "f16") -> int:
    """The float16 elements that a page takes in one layer."""
    if not _is_int8(shape, kv_dtype):
        return entries * shape.values_per_entry
    return _scales_start(shape, entries) + entries * shape.heads * sum(_scale_counts(shape))


def _is_int8(shape: KvSpec, kv_dtype: KvDtype) -> bool:
    return kv_dtype == "int8" and not shape.name


def _head_sizes(shape: KvSpec) -> list[int]:
    """Of a key, and of a value if those are stored."""
    return [shape.key_size] if shape.latent or not shape.value_size else [shape.key_size, shape.value_size]


def _scale_counts(shape: KvSpec) -> list[int]:
    return [-(-size // INT8_GROUP) for size in _head_sizes(shape)]


def _scales_start(shape: KvSpec, entries: int) -> int:
    return -(-entries * shape.values_per_entry // 2)


def saturate(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Narrows without making an infinity of a large value. A NaN stays one."""
    if x.dtype == dtype:
        return x
    limit = min(torch.finfo(dtype).max, torch.finfo(x.dtype).max)
    return x.clamp(-limit, limit).to(dtype)
