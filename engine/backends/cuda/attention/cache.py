"""The paged KV cache on a device."""

import torch

from engine.backends.cuda.attention.metadata import AttentionMetadata
from engine.placement.capacity import PAGE_SIZE
from ktcore.description import KvSpec


class LayerCache:
    """Owns one layer's KV cache: the pool's pages, and one spare page that a bucket's padded rows write to.

    An MLA cache (`shape.latent`) stores only keys, and `values` is a view of their start. A slot that its request has
    not reached holds whatever the page's last owner left, which may be NaN.
    """

    def __init__(self, shape: KvSpec, pages: int, device: torch.device, dtype: torch.dtype = torch.float16) -> None:
        self.shape = shape
        self.data = torch.zeros(pages + 1, PAGE_SIZE * shape.values_per_entry, dtype=dtype, device=device)
        # Both are [page, slot, head, value]. A page holds all its keys and then all its values.
        key_width = PAGE_SIZE * shape.heads * shape.key_size
        self.keys = torch.unflatten(self.data[:, :key_width], 1, (PAGE_SIZE, shape.heads, -1))
        if shape.latent:
            self.values = self.keys[..., : shape.value_size]
        else:
            self.values = torch.unflatten(self.data[:, key_width:], 1, (PAGE_SIZE, shape.heads, -1))

    def store(self, metadata: AttentionMetadata, keys: torch.Tensor, values: torch.Tensor) -> None:
        """Puts each row in its slot of its page."""
        pages, slots = metadata.device.row_pages, metadata.device.row_slots
        self.keys[pages, slots] = saturate(keys, self.data.dtype).reshape(metadata.rows, self.shape.heads, -1)
        if not self.shape.latent:
            self.values[pages, slots] = saturate(values, self.data.dtype).reshape(metadata.rows, self.shape.heads, -1)


def saturate(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Narrows without making an infinity of a large value. A NaN stays one."""
    if x.dtype == dtype:
        return x
    limit = min(torch.finfo(dtype).max, torch.finfo(x.dtype).max)
    return x.clamp(-limit, limit).to(dtype)
