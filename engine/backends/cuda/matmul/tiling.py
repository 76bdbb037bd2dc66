"""How a matmul is cut into programs. The set of tilings is small, because each is compiled for each format."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from engine.backends.cuda.matmul.interface import SYNC_FREE_TOKENS
from engine.backends.cuda.matmul.layout import run_of
from engine.weights.formats import block_of

OLDEST_CAPABILITY = (6, 1)  # of the matmul and row kernels alike: they use no atomics, and no newer types
_OLDEST_WITH_TENSOR_CORES = (8, 0)  # Triton leaves those of Volta and Turing unused
_OLDEST_WITH_CUBLAS_TENSOR_CORES = (7, 0)

GEMV_TOKENS = 8  # a dense matmul of more tokens takes the GEMM kernel
ROUTED_GEMV_TOKENS = 16  # so few tokens seldom share an expert, so a GEMM's tiles would be nearly empty
_TOKENS_TO_FILL_TILES = 128
_PAIRS_TO_FILL_TILES = 64  # of the average expert

_WARP, _MOST_LANES = 32, 256
_THREADS_TO_FILL_A_CARD = 1 << 15  # with 128 bytes each, 4 MB in flight: more than an H100 reads in its latency
_MATVEC_ROWS = {"F32": 2, **dict.fromkeys(("F16", "BF16", "Q2_K", "Q3_K", "Q6_K"), 4)}  # a thread's, if not 8

# A matmul of each of these numbers of tokens compiles every variant of the kernels that a step can need. The last is
# for routed experts, of which it takes 16 at most.
WARM_UP_TOKENS = (1, 2, ROUTED_GEMV_TOKENS + 1, _TOKENS_TO_FILL_TILES, 16 * _PAIRS_TO_FILL_TILES)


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


class MatvecTiling(NamedTuple):
    """A thread takes a run of each of `rows` rows for `tokens` inputs, and `lanes` threads share those rows."""

    rows: int
    lanes: int
    tokens: int

    @property
    def threads(self) -> int:
        return max(self.lanes, _WARP)

    @property
    def height(self) -> int:
        """The rows of one program."""
        return self.rows * self.threads // self.lanes

    @property
    def arguments(self) -> dict[str, int]:
        sizes = {"ROWS": self.rows, "LANES": self.lanes, "THREADS": self.threads, "TOKENS": self.tokens}
        # Left to itself, ptxas spills a few words to stay within 128 registers. Loads in flight matter more than warps.
        return {
            **sizes,
            "num_warps": self.threads // _WARP,
            "num_stages": 1,
            "maxnreg": 168 if self.tokens == 1 else 255,
        }


def operand_type(capability: tuple[int, int]) -> torch.dtype:
    """What `TritonMatmul` should multiply in. Without tensor cores, float16 only adds conversions."""
    return torch.float16 if capability >= _OLDEST_WITH_TENSOR_CORES else torch.float32


def cublas_tokens(capability: tuple[int, int]) -> int | None:
    """From how many tokens a dense matmul is left to cuBLAS, if ever. No step so long is captured in a graph.

    On Volta and Turing only cuBLAS uses the tensor cores. On later cards it must also repay writing and reading two
    bytes for each weight, which takes as long as the arithmetic for a few hundred tokens.
    """
    if capability < _OLDEST_WITH_CUBLAS_TENSOR_CORES:
        return None
    return 2048 if capability >= _OLDEST_WITH_TENSOR_CORES else SYNC_FREE_TOKENS + 1


def matvec_tiling(formats: Sequence[str], rows: int, columns: int, tokens: int) -> MatvecTiling:
    """For matrices of these formats with so many rows in all. It depends on the tokens only by whether there is one.

    A thread takes several rows so that they share the work on its inputs. A row gets a warp, or less if that would
    leave many lanes idle. It gets more while the launch has too few threads to keep a card's memory busy.
    """
    each = min(_MATVEC_ROWS.get(format, 8) for format in formats)
    each = each if tokens == 1 else min(each, 4)
    groups = [run_of(format)[0] for format in formats]
    runs, fewest = -(-columns // (16 * max(groups))), max(4, *(block_of(f)[0] // 16 // run_of(f)[0] for f in formats))
    lanes = _WARP
    while lanes > fewest and -runs % lanes > runs // 8:
        lanes //= 2
    while lanes < min(runs, _MOST_LANES) and rows // each * lanes < _THREADS_TO_FILL_A_CARD:
        lanes *= 2
    return MatvecTiling(each, lanes, 1 if tokens == 1 else 4)


def gemv_tiling(columns: int, tokens: int) -> Tiling:
    """Each thread takes one group of columns in four rows.

    A program has few rows, so that even a matrix of 576 rows, as in MLA, makes enough programs to fill a card.
    """
    rows, groups = (4, 64) if columns > 512 else (32, 8)
    return Tiling(rows, groups, 1 if tokens == 1 else 4, warps=2)


def gemm_tiling(dtype: torch.dtype, inputs_per_matrix: int, is_routed: bool) -> Tiling:
    if dtype == torch.float32:
        return Tiling(64, 2, 64, warps=4)  # without tensor cores every multiplication is unrolled
    if inputs_per_matrix < (_PAIRS_TO_FILL_TILES if is_routed else _TOKENS_TO_FILL_TILES):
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
