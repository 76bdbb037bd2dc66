"""The C++ core. `src/ops/` documents what each operation computes."""

from collections.abc import Mapping, Sequence
from enum import Enum

import numpy as np
from numpy.typing import NDArray

# A row per token. Rows may be strided. The caller keeps a buffer alive as long as any program that names it.
_Rows = NDArray[np.float32]
_Selection = NDArray[np.int32]
_Routing = tuple[NDArray[np.int32], _Rows]
# The fields of `Chunk` in src/ops/batch.h: its tokens, then its start, tables and kept states. Later ones are not read.
_Chunk = tuple[Sequence[int], int, Sequence[Sequence[int]], Sequence[tuple[int, int]], *tuple[object, ...]]

PAGE_SIZE: int

# The addresses of two C functions, void (*)(void*), whose argument comes from `Channel.call`. They never throw and
# need no GIL, so they can be CUDA host functions. One hands the rows in the channel to the workers, and the other
# returns when the sums are there, or a worker is lost. Calls alternate, and never overlap.
SUBMIT_FUNCTION: int
WAIT_FUNCTION: int

def instruction_sets() -> list[str]:
    """Those that this CPU can run, best first."""

def find_disagreement(instruction_set: str, /) -> str | None:
    """The first kernel that differs from its portable form on random input, if any does."""

def set_grid(format: str, entries: Sequence[int], /) -> None: ...
def interleave_memory(nodes: Sequence[int], /) -> None:
    """Set the memory policy of this thread and of those that it starts. RuntimeError if the kernel refuses."""

def nodes_of_pages(thread_nodes: Sequence[int], nbytes: int, /) -> list[int]:
    """Where `Device.bind_weights` puts each huge page of a matrix that starts at the start of one."""

class Device:
    """A thread pool and a choice of kernels. Only one thread may use it at a time."""

    def __init__(self, threads: int, instruction_set: str, /) -> None: ...
    def pin(self, cpus: Sequence[int], /) -> None:
        """Thread i stays on cpus[i]. Thread 0 is the caller."""

    def bind_weights(self, thread_nodes: Sequence[int], /) -> None:
        """Bind each part of later Matrices to the node of the thread that starts on it. RuntimeError if refused."""

    def relax_binding(self, node: int, /) -> None:
        """Let the pages that were or will be bound to this node, and are not yet touched, come from others too."""

    def measure_read_bandwidth(self, nbytes: int, /) -> float:
        """Bytes per second, with all threads reading a buffer of this size."""

class Planes:
    """A part of a matrix whose file keeps the codes apart from the scales. It keeps both arrays alive."""

    def __init__(
        self,
        format: str,
        first_step_and_count_of_rows: tuple[int, int, int],
        first_and_count_of_columns: tuple[int, int],
        codes: NDArray[np.uint8],
        scales: NDArray[np.uint8] | None,
        tile: tuple[int, int],
        row_scale: float,
        /,
    ) -> None: ...
    def join(self, out: NDArray[np.uint8], /) -> None:
        """Write the part's rows, as the format's blocks, one after another."""

class Matrices:
    def __init__(self, device: Device, format: str, count: int, rows: int, columns: int, resident: bool, /) -> None: ...
    def load(self, device: Device, matrix: int, source: NDArray[np.uint8], /) -> None:
        """Take one matrix as [rows, bytes per row]. Unless resident, the caller keeps `source` alive."""
    def load_planes(self, device: Device, matrix: int, source: Planes, /) -> None:
        """As `load`, for a matrix that is joined as it is interleaved."""
    @staticmethod
    def load_parts(device: Device, parts: Sequence[tuple[Matrices, int, int, NDArray[np.uint8] | Planes]], /) -> None:
        """Fill parts of resident stacks in one loop. A part is a stack, a matrix, its first row, and the rows.

        It starts at a multiple of 32 rows, and ends at one or with the matrix.
        """

def unpack(
    device: Device, parts: Sequence[tuple[Matrices, Sequence[int], NDArray[np.uint8]]], *, caller_helps: bool
) -> None:
    """Write matrices as their file has them. A part is a stack, some of its matrices, and [matrices, rows, bytes].

    A number that is not in the stack leaves its place as it is, and rows may be cut short of their row scale. The
    device's threads do this while they are idle, so one other thread may call it while operations run.
    """

class ExpertLayer:
    def __init__(
        self,
        gate: Matrices,
        up: Matrices,
        down: Matrices,
        first_expert: int,
        biases: Sequence[NDArray[np.float32]] = (),
        clamp: tuple[float, float] | None = None,
        up_offset: float = 1.0,
        is_gelu: bool = False,
        expert_step: int = 1,
    ) -> None:
        """`biases` is empty, or one flat [expert, row] array for each matrix. `clamp` is a limit and a sharpness."""

class LayerPages:
    """One cache of one layer. `group` says which of a chunk's tables numbers it. A page takes memory once written."""

class KvCache(LayerPages):
    def __init__(
        self,
        group: int,
        pages: int,
        heads: int,
        key_size: int,
        value_size: int,
        latent: bool,
        code_bytes: int,  # 1 for int8, 2 for int16, and 0 for float16, which has no codes
        window: int,
        /,
    ) -> None: ...

class SparseShape:
    def __init__(
        self,
        heads: int,
        key_size: int,
        value_size: int,
        latent: bool,
        window: int,
        tokens_per_entry: int,
        entries_per_page: int,
        /,
    ) -> None: ...

class SparseCache(LayerPages):
    def __init__(self, group: int, pages: int, shape: SparseShape, code_bytes: int, /) -> None: ...

class IndexerRule:
    def __init__(self, heads: int, top_k: int, span: int, selects_tail: bool, local_blocks: int | None) -> None: ...

class StreamRule:
    def __init__(
        self, streams: int, iterations: int, epsilon: float, scales: Sequence[float], biases: Sequence[float], /
    ) -> None: ...

class Function(Enum):
    identity = 0
    sigmoid = 1
    silu = 2
    tanh = 3

class Convolution(LayerPages):
    def __init__(self, group: int, slots: int, taps: int, weights: Sequence[float], /) -> None: ...

class DeltaShape:
    def __init__(
        self, key_heads: int, value_heads: int, key_size: int, value_size: int, are_tiled: bool, /
    ) -> None: ...

class DeltaRule(LayerPages):
    def __init__(
        self,
        group: int,
        slots: int,
        shape: DeltaShape,
        decay_rates: Sequence[float],
        dt_bias: Sequence[float],
        decay_floor: float | None = None,
    ) -> None: ...

class Pages:
    """Copies with the GIL released. Any thread may, on pages that no running step names."""

    def __init__(self, layers: Sequence[LayerPages], /) -> None: ...
    @property
    def nbytes(self) -> int: ...
    def read(self, page: int, out: NDArray[np.uint8], /) -> None: ...
    def write(self, page: int, source: NDArray[np.uint8], /) -> None: ...

class Costs:
    attention_seconds: float
    indexer_seconds: float  # not among attention's
    expert_seconds: float
    hand_off_seconds: float
    expert_bytes: int

class TracedLoop:
    serial_seconds: float  # since the loop before
    task_seconds: list[list[float]]  # for each of the loop's ranges of tasks

class RoutingRule:
    def __init__(
        self,
        scoring: int,
        normalise: bool,
        scale: float,
        groups: int,
        active_groups: int,
        group_voters: int,
        bias: Sequence[float],
        expert_scales: Sequence[float] = (),
    ) -> None:
        """`scoring` is 0 for the softmax, 1 for the sigmoid and 2 for the square root of the softplus."""

class WorkerLost(Exception): ...

class ChannelShape:
    def __init__(self, capacity: int, hidden_size: int, experts_per_token: int, workers: int, /) -> None: ...
    @property
    def size_in_bytes(self) -> int: ...

class Channel:
    def __init__(self, memory_fd: int, shape: ChannelShape, peer_fds: Sequence[int], /) -> None: ...
    def call(self, layer: int, rows: int, /) -> int:
        """The argument for SUBMIT_FUNCTION and WAIT_FUNCTION. It is valid as long as the channel."""

    @property
    def failure(self) -> str | None:
        """Set for good once a worker is lost. From then on both functions return at once, and sums mean nothing."""

    @property
    def memory(self) -> NDArray[np.uint8]:
        """The whole mapping, which starts on a page. The four arrays below are contiguous parts of it."""

    @property
    def inputs(self) -> _Rows:
        """[capacity, stride]. A row is the hidden size, and then padding."""

    @property
    def experts(self) -> NDArray[np.int32]:
        """[capacity, experts per token]. The workers skip -1."""

    @property
    def weights(self) -> _Rows:
        """[capacity, experts per token]"""

    @property
    def sums(self) -> _Rows:
        """[workers, capacity, stride], to be added in the workers' order."""

    def flags(self) -> tuple[NDArray[np.int32], ...]:
        """`submitted`, `job`, `lost` and `finished`, as in channel.h. A worker's `finished` is the first of its row."""

    def take_turns(self) -> None:
        """After the next job, hand each CPU to a worker's thread and back. It needs as many threads on both sides."""

    def expect_jobs(self) -> None:
        """Call it before each step in which a GPU submits jobs, and only once the workers are connected."""

    def take_costs(self) -> Costs:
        """Of the jobs since the last call. The experts' time is the slowest worker's."""

    def serve(self, device: Device, worker: int, layers: Mapping[int, Sequence[ExpertLayer]], /) -> bool:
        """Do the engine's jobs for a moment, with some stacks for each layer. False once the engine is gone."""

class Batch:
    def __init__(self, chunks: Sequence[_Chunk], /) -> None: ...

class Program:
    def __init__(self, device: Device, max_tokens: int, max_outputs: int, /) -> None: ...
    @property
    def capacity(self) -> int: ...
    def embed(self, table: Matrices, scale: float, out: _Rows, /) -> None: ...
    def rms_norm(self, x: _Rows, weight: Sequence[float], epsilon: float, head_size: int, out: _Rows, /) -> None: ...
    def layer_norm(
        self, x: _Rows, weight: Sequence[float], bias: Sequence[float], epsilon: float, out: _Rows, /
    ) -> None: ...
    def linear(self, x: _Rows, weights_biases_outs: Sequence[tuple[Matrices, Sequence[float], _Rows]], /) -> None: ...
    def rope_angles(self, frequencies: Sequence[float], magnitude: float, out: _Rows, lag: int = 0) -> None: ...
    def mrope_angles(
        self, positions: _Rows, axes: Sequence[int], frequencies: Sequence[float], magnitude: float, out: _Rows, /
    ) -> None: ...
    def rope(self, x: _Rows, angles: _Rows, head_size: int, offset: int, interleaved: bool, out: _Rows, /) -> None: ...
    def write_cache(self, cache: KvCache, keys: _Rows, values: _Rows, /) -> None: ...
    def attend(
        self,
        cache: KvCache,
        queries: _Rows,
        scale: float,
        sinks: Sequence[float],
        out: _Rows,
        longest_chunk: int = ...,
        ends: _Rows | None = None,
    ) -> None: ...
    def attend_expanded(
        self,
        cache: KvCache,
        keys: Matrices,
        values: Matrices,
        longest_absorbed: int,
        queries: _Rows,
        scale: float,
        out: _Rows,
        /,
    ) -> None:
        """Overwrites the rows of the chunks that are longer, which `attend` may then skip."""
    def write_entries(self, cache: SparseCache, keys: _Rows, values: _Rows, /) -> None: ...
    def compress(self, cache: SparseCache, ratio: int, position_bias: Sequence[float], out: _Rows, /) -> None: ...
    def select(
        self, keys: SparseCache, rule: IndexerRule, queries: _Rows, head_weights: _Rows | None, out: _Selection
    ) -> None: ...
    def attend_sparse(
        self,
        caches_selections_lists: Sequence[tuple[SparseCache, _Selection | None, int]],
        queries: _Rows,
        scale: float,
        sinks: Sequence[float],
        out: _Rows,
        /,
    ) -> None: ...
    def convolve(self, convolution: Convolution, x: _Rows, out: _Rows, /) -> None: ...
    def delta_rule(self, rule: DeltaRule, mixed: _Rows, dt: _Rows, beta: _Rows, out: _Rows, /) -> None: ...
    def gate(self, x: _Rows, gates: _Rows, is_silu: bool, out: _Rows, /) -> None: ...
    def activate(self, x: _Rows, function: Function, inner: float, outer: float, out: _Rows, /) -> None: ...
    def concatenate(self, parts: Sequence[_Rows], out: _Rows, /) -> None: ...
    def merge_streams(self, streams: _Rows, weights: _Rows | None, out: _Rows) -> None: ...
    def spread(
        self, x: _Rows, weights: _Rows | None, streams: _Rows | None, mixing: _Rows | None, out: _Rows
    ) -> None: ...
    def stream_weights(self, rule: StreamRule, logits: _Rows, outs: Sequence[_Rows], /) -> None: ...
    def match_streams(self, keys: _Rows, queries: _Rows, out: _Rows, /) -> None: ...
    def route(self, rule: RoutingRule, logits: _Rows, out: _Routing, hashed: _Rows | None = None) -> None: ...
    def feed_forward(self, layer: ExpertLayer, x: _Rows, out: _Rows, /) -> None: ...
    def experts(self, layer: ExpertLayer, x: _Rows, routing: _Routing, out: _Rows, /) -> None: ...
    def routed_experts(self, layer: ExpertLayer, x: _Rows, routing: _Routing, out: _Rows, /) -> None: ...
    def count_routing(self, routing: _Routing, load: NDArray[np.int64], /) -> None: ...
    def submit(self, channel: Channel, layer: int, x: _Rows, routing: _Routing, /) -> None: ...
    def wait(self, channel: Channel, out: _Rows, /) -> None: ...
    def add(self, x: _Rows, y: _Rows, scale: float, out: _Rows, /) -> None: ...
    def sum_parts(self, x: _Rows, bias: Sequence[float], out: _Rows, /) -> None: ...
    def select_outputs(self, x: _Rows, out: _Rows, /) -> None: ...
    def run(self, batch: Batch, outputs: Sequence[int], /) -> None:
        """One step, with the GIL released."""

    def trace(self, batch: Batch, outputs: Sequence[int], threads: int, /) -> list[TracedLoop]:
        """`run` on one thread, with its loops cut for that many. The last entry is only the serial time at the end."""

    def rerun_outputs(self, outputs: Sequence[int], /) -> None: ...
    def finite_chunks(self) -> list[bool]: ...
    def take_costs(self) -> Costs: ...
