"""How a matmul is cut into programs. The set of tilings is small, because each is compiled for each format."""

from typing import NamedTuple

import torch

OLDEST_CAPABILITY = (6, 1)  # of the matmul and row kernels alike: they use no atomics, and no newer types
_OLDEST_WITH_TENSOR_CORES = (8, 0)  # Triton leaves those of Volta and Turing unused

GEMV_TOKENS = 8  # a dense matmul of more tokens takes the GEMM kernel
ROUTED_GEMV_TOKENS = 16  # so few tokens seldom share an expert, so a GEMM's tiles would be nearly empty
_TOKENS_TO_FILL_TILES = 128
_ROUTED_TOKENS_TO_FILL_TILES = 1024

# A matmul of each of these numbers of tokens compiles every variant of the kernels that a step can need.
WARM_UP_TOKENS = (1, 2, ROUTED_GEMV_TOKENS + 1, _TOKENS_TO_FILL_TILES, _ROUTED_TOKENS_TO_FILL_TILES)


class Tiling(NamedTuple):
    """A program takes `rows` of a matrix and `tokens` inputs, and walks along them by `groups` of 16 columns."""

    rows: int
    groups: int
    tokens: int
    warps: int
    stages: int = 1

    @property
    def arguments(self) -> dict[str, int]:
        sizes = {"ROWS": self.rows, "GROUPS": self.groups, "TOKENS": self.tokens}
        return {**sizes, "num_warps": self.warps, "num_stages": self.stages}


def operand_type(capability: tuple[int, int]) -> torch.dtype:
    """What `TritonMatmul` should multiply in. Without tensor cores, float16 only adds conversions."""
    return torch.float16 if capability >= _OLDEST_WITH_TENSOR_CORES else torch.float32


def gemv_tiling(columns: int, tokens: int) -> Tiling:
    """Each thread takes one group of columns in four rows.

    A program has few rows, so that even a matrix of 576 rows, as in MLA, makes enough programs to fill a card.
    """
    rows, groups = (4, 64) if columns > 512 else (32, 8)
    return Tiling(rows, groups, 1 if tokens == 1 else 4, warps=2)


def gemm_tiling(dtype: torch.dtype, tokens: int, is_routed: bool) -> Tiling:
    if dtype == torch.float32:
        return Tiling(64, 2, 64, warps=4)  # without tensor cores every multiplication is unrolled
    if tokens < (_ROUTED_TOKENS_TO_FILL_TILES if is_routed else _TOKENS_TO_FILL_TILES):
        return Tiling(32, 8, 32, warps=4, stages=2)
    return Tiling(128, 4, 128, warps=8, stages=2)


def group_by_expert(ids: torch.Tensor, experts: int, size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The pairs in order of expert, and for each tile of `size` of them its expert, start and stop in that order.

    The host never learns how many tiles are needed. There are as many as could be, and the spare ones are empty.
    """
    sorted_ids, order = ids.flatten().sort(stable=True)
    edges = torch.searchsorted(sorted_ids, torch.arange(experts + 1, dtype=ids.dtype, device=ids.device))
    tile_counts = (edges.diff() + size - 1) // size
    tile_stops = tile_counts.cumsum(0)
    tiles = torch.arange(min(ids.numel(), ids.numel() // size + experts), device=ids.device)
    expert = torch.searchsorted(tile_stops, tiles, right=True).clamp_(max=experts - 1)
    starts = (edges[:-1] - (tile_stops - tile_counts) * size)[expert] + tiles * size
    return order.int(), torch.stack([expert, starts, edges[1:][expert]], 1).int()
