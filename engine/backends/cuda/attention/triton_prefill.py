"""Multi-head attention over contiguous keys and values through Triton, for MLA's expanded form."""

# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call"

import torch
import triton
import triton.language as tl

from engine.backends.cuda.attention.cache_kernels import load_part
from engine.backends.cuda.attention.triton_attention import AMPERE_SHARED_MEMORY, AttentionTiling, block_for
from engine.backends.cuda.attention.triton_kernels import LOG2_E


@triton.jit(do_not_specialize=["query_count", "key_count", "ahead", "heads"])
def prefill_tiles(
    queries, keys, values, out, lse, query_count, key_count, ahead, heads, scale,
    SIZE: tl.constexpr, SIZE_BLOCK: tl.constexpr, TAIL: tl.constexpr, TAIL_BLOCK: tl.constexpr,
    VALUE_SIZE: tl.constexpr, VALUE_BLOCK: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_KEYS: tl.constexpr,
):  # fmt: skip
    """A program for each tile of queries and head. Query i sees the keys up to i + `ahead`.

    A key has SIZE values and then TAIL more, so that one of 192 is not padded to 256. The last tiles see the most
    keys, so they start first.
    """
    KEY_SIZE: tl.constexpr = SIZE + TAIL
    first_row, head = (tl.num_programs(0) - 1 - tl.program_id(0)) * TILE_ROWS, tl.program_id(1)
    row = first_row + tl.arange(0, TILE_ROWS)
    is_real, own = row < query_count, row * heads + head
    query = load_part(queries + own * KEY_SIZE, is_real, SIZE, SIZE_BLOCK)
    if TAIL > 0:
        query_tail = load_part(queries + own * KEY_SIZE + SIZE, is_real, TAIL, TAIL_BLOCK)
    visible = tl.minimum(row + ahead + 1, key_count)

    row_max = tl.full([TILE_ROWS], float("-inf"), tl.float32)  # every row sees the first key
    total, sums = tl.zeros([TILE_ROWS], tl.float32), tl.zeros([TILE_ROWS, VALUE_BLOCK], tl.float32)
    for first in range(0, tl.minimum(first_row + TILE_ROWS + ahead, key_count), TILE_KEYS):
        position = first + tl.arange(0, TILE_KEYS)
        exists, entry = position < key_count, position * heads + head
        key = load_part(keys + entry * KEY_SIZE, exists, SIZE, SIZE_BLOCK)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee")
        if TAIL > 0:
            key_tail = load_part(keys + entry * KEY_SIZE + SIZE, exists, TAIL, TAIL_BLOCK)
            scores = tl.dot(query_tail, tl.trans(key_tail), scores, input_precision="ieee")
        scores = tl.where(position[None, :] < visible[:, None], scores * (scale * LOG2_E), float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
        value = load_part(values + entry * VALUE_SIZE, exists, VALUE_SIZE, VALUE_BLOCK)
        sums = tl.dot(weights.to(value.dtype), value, sums * decay[:, None], input_precision="ieee")
        total = total * decay + tl.sum(weights, 1)
        row_max = new_max

    at = tl.arange(0, VALUE_BLOCK)[None, :]
    tl.store(out + own[:, None] * VALUE_SIZE + at, sums / total[:, None], is_real[:, None] & (at < VALUE_SIZE))
    tl.store(lse + own, row_max + tl.log2(total), is_real)


def _tiling(value_size: int, shared_memory: int) -> AttentionTiling:
    """As large as fits the registers and a block's shared memory, as in `choose_tiling`."""
    if shared_memory < AMPERE_SHARED_MEMORY:
        return AttentionTiling(16, 16, 8, 1)
    if value_size > 128:
        return AttentionTiling(32, 32, 4, 2)
    return AttentionTiling(128, 64 if shared_memory >= 160 << 10 else 32, 8, 2)


class TritonPrefill:
    def __init__(self, shared_memory: int) -> None:
        self._shared_memory = shared_memory

    def __call__(
        self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float, is_causal: bool
    ) -> tuple[torch.Tensor, torch.Tensor]:
        (tokens, heads, key_size), value_size = queries.shape, values.shape[2]
        out, lse = queries.new_empty(tokens, heads, value_size), queries.new_empty(tokens, heads, dtype=torch.float32)
        tiling, size = _tiling(value_size, self._shared_memory), 1 << key_size.bit_length() - 1
        ahead = len(keys) - tokens if is_causal else len(keys)
        prefill_tiles[triton.cdiv(tokens, tiling.rows), heads](
            *(queries, keys, values, out, lse, tokens, len(keys), ahead, heads, scale),
            *(size, block_for(size), key_size - size, block_for(key_size - size), value_size, block_for(value_size)),
            *(tiling.rows, tiling.keys),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )
        return out, lse
