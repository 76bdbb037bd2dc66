"""All that touches the CUDA driver: streams, events, graphs, pinning and the memory figures.

Tests put a stand-in for `Card` under the rest of the backend, so keep this file thin.
"""

# torch leaves the constructors of streams and events untyped.
# mypy: disable-error-code="no-untyped-call"

import contextlib
import ctypes
import functools
import gc
import os
import weakref
from collections.abc import Callable
from typing import Any

import torch

from engine.backends.cuda.choice import require_cuda_build
from engine.weights.formats import Bytes
from ktcore.errors import UserError

Event = torch.cuda.Event

# The allocator of pinned memory cannot be told that a capture has failed, and goes on asking its graph about streams.
_failed_graphs: list[torch.cuda.CUDAGraph] = []

_CUDA_10 = 10000  # the release that brought host functions


def find_cards() -> list["Card"]:
    # So that cuda:N is the card that nvidia-smi, and with it the plan, calls N.
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    if not torch.cuda.is_available():
        require_cuda_build()
        raise UserError("torch cannot reach a card; `ktserve doctor` may say why, and --backend cpu runs without one")
    return [Card(index) for index in range(torch.cuda.device_count())]


class Card:
    """One GPU. It owns a main stream, on which work is queued in order, and a side stream for copies.

    Only one thread may use a card.
    """

    def __init__(self, index: int) -> None:
        self.name = f"cuda:{index}"
        self.device = torch.device("cuda", index)
        self._stream = torch.cuda.Stream(self.device)  # the default stream cannot be captured
        self._copy_stream = torch.cuda.Stream(self.device)
        self._pool: Callable[[], _GraphPool | None] = lambda: None  # a weak reference
        self._reserved_before = 0
        self.activate()

    def activate(self) -> None:
        """Triton and FlashInfer launch on the current device, wherever their arguments are."""
        torch.cuda.set_device(self.device)
        torch.cuda.set_stream(self._stream)

    def synchronize(self) -> None:
        self._stream.synchronize()

    def free_bytes(self) -> int:
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self.device)[0]

    def held_bytes(self) -> int:
        """What torch has taken from the driver."""
        return torch.cuda.memory_reserved(self.device)

    def reset_peak(self) -> None:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(self.device)
        self._reserved_before = torch.cuda.memory_reserved(self.device)

    def peak_bytes(self) -> int:
        """The most that torch has taken from the driver since `reset_peak`, beyond what it had then."""
        return torch.cuda.max_memory_reserved(self.device) - self._reserved_before

    def pin(self, memory: Bytes, owner: object) -> None:
        """Page-locks the memory, and maps it for every card's kernels, as long as `owner` lives."""
        self.activate()
        self.synchronize()  # which makes the card's context current for the driver's own calls
        cuda = _bindings()
        flags = cuda.CU_MEMHOSTREGISTER_PORTABLE | cuda.CU_MEMHOSTREGISTER_DEVICEMAP
        _check("pinning memory", *cuda.cuMemHostRegister(memory.ctypes.data, memory.nbytes, flags))
        weakref.finalize(owner, lambda: cuda.cuMemHostUnregister(memory.ctypes.data)).atexit = False

    def call_on_host(self, function: int, argument: int) -> None:
        """Queues a C function, which holds the stream up until it returns."""
        _check("queueing a host function", _launch_host_function()(self._stream.cuda_stream, function, argument))

    def record_event(self) -> Event:
        """An event that completes when the work queued so far is done."""
        event = torch.cuda.Event()
        event.record(self._stream)
        return event

    def copy_on_side_stream(self, target: torch.Tensor, source: torch.Tensor, after: Event) -> Event:
        """Copies pinned memory once `after` completes, beside the main stream's work. Copies finish in order."""
        self._copy_stream.wait_event(after)
        with torch.cuda.stream(self._copy_stream):
            target.copy_(source, non_blocking=True)
        copied = torch.cuda.Event()
        copied.record(self._copy_stream)
        return copied

    def wait_for(self, event: Event) -> None:
        """Work that is queued on the main stream after this waits for the event. The host does not."""
        self._stream.wait_event(event)

    def new_timestamp(self) -> Event:
        """A timing event. A CUDA graph that captures its `record` records it again in every replay."""
        return torch.cuda.Event(enable_timing=True, external=True)

    def begin_capture(self) -> Callable[[], Callable[[], None]]:
        """Returns the function that ends the capture, which returns the one that replays it."""
        graph, pool = torch.cuda.CUDAGraph(), self._pool() or _GraphPool()
        self._pool = weakref.ref(pool)
        graph.capture_begin(pool=pool.handle, capture_error_mode="thread_local")
        gc.disable()  # freeing a graph or unpinning memory would spoil the capture

        def end() -> Callable[[], None]:
            try:
                graph.capture_end()
            except RuntimeError:
                pool.recover(graph, self.device.index)
                raise
            finally:
                gc.enable()
            pool.graphs.append(graph)
            return functools.partial(pool.replay, graph)

        return end


class _GraphPool:
    """Owns a card's CUDA graphs, which share their scratch since they never overlap. Each replay keeps it alive.

    They are freed together. torch refuses a pool whose graphs have all been freed, and freeing one graph also frees the
    cuBLAS workspace whose address the others hold.
    """

    def __init__(self) -> None:
        self.handle = torch.cuda.graph_pool_handle()
        self.graphs: list[torch.cuda.CUDAGraph] = []

    def replay(self, graph: torch.cuda.CUDAGraph) -> None:
        graph.replay()

    def recover(self, graph: torch.cuda.CUDAGraph, device: int) -> None:
        """Undoes what a failed `capture_end` leaves behind.

        torch 2.11 leaves its allocators capturing, so that they neither give memory back nor accept this pool again,
        and leaves the random generator capturing too. Before 2.14 the graph also never lets go of the pool.
        """
        handle, self.handle = self.handle, torch.cuda.graph_pool_handle()
        with contextlib.suppress(RuntimeError):
            graph.pool()  # it raises unless the capture did end, and only instantiating the graph failed
            self.graphs.append(graph)
            return
        with contextlib.suppress(RuntimeError):  # a later torch has done this itself
            torch._C._cuda_endAllocateToPool(device, handle)
        graph.reset()
        if torch.__version__ < "2.14.0a0":
            torch._C._cuda_releasePool(device, handle)
        generator = torch.cuda.default_generators[device]
        generator.graphsafe_set_state(generator.clone_state())
        _failed_graphs.append(graph)


def _bindings() -> Any:
    from cuda.bindings import driver

    return driver


@functools.cache
def _launch_host_function() -> Callable[[int, int, int], int]:
    """cuLaunchHostFunc itself. A function queued through cuda-bindings' wrapper runs only in a graph's first replay."""
    status, address, _ = _bindings().cuGetProcAddress(b"cuLaunchHostFunc", _CUDA_10, 0)
    _check("finding cuLaunchHostFunc", status)
    return ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)(int(address))


def _check(action: str, status: int) -> None:
    if status:
        raise RuntimeError(f"{action} failed with {_bindings().CUresult(status).name}")
