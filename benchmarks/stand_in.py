"""`driver.Card` on CPU tensors.

Its graphs keep a real one's bargain: a replay runs no Python of the backend, only the operations that were captured,
on the same memory and with the same scalars. Its side copies are as late as their events allow.
"""

# torch leaves its dispatch modes untyped.
# mypy: disable-error-code="no-untyped-call"

import ctypes
import functools
import time
from collections.abc import Callable
from typing import Any, ClassVar
from unittest import mock

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from engine.weights.formats import Bytes

Work = Callable[[], object]

aten = torch.ops.aten
_HOST_FUNCTION = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def intercepting_triton(replacement: Callable[[Work], object]) -> Any:
    from triton.runtime.interpreter import InterpretedFunction

    original = InterpretedFunction.run
    return mock.patch.object(
        InterpretedFunction, "run", lambda *args, **kwargs: replacement(functools.partial(original, *args, **kwargs))
    )


class Capture(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.nodes: list[Work] = []

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _needs_the_host(operation, args):
            raise RuntimeError(f"{operation} is not permitted when a stream is capturing")
        result = operation(*args, **(kwargs or {}))
        if not operation.is_view and torch.Tag.inplace_view not in operation.tags:
            # Aliases, because a later operation may change a tensor's shape in place.
            kept = pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}, result))
            self.nodes.append(functools.partial(_repeat, operation, *kept))
        return result

    def launch(self, kernel: Work) -> None:
        with _disable_current_modes():
            kernel()
        self.nodes.append(kernel)


def _needs_the_host(operation: Any, args: Any) -> bool:
    if operation is aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if operation is aten.lift_fresh.default:  # a copy from pageable memory, unless it is a scalar
        return bool(args[0].dim() > 0)
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags))


def _repeat(operation: Any, args: Any, kwargs: Any, captured: Any) -> None:
    results = operation(*args, **kwargs)
    for old, new in zip(pytree.tree_leaves(captured), pytree.tree_leaves(results), strict=True):
        if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
            old.copy_(new)


class Timestamp:
    time: float

    def __init__(self, card: "StandInCard") -> None:
        self._card = card

    def record(self) -> None:
        self._card.queue(lambda: setattr(self, "time", time.perf_counter()))

    def elapsed_time(self, later: "Timestamp") -> float:
        return 1000 * (later.time - self.time)


class Event:
    """It follows some work that is put off for as long as it can be: the first `query` finds it unfinished."""

    def __init__(self, work: Work = lambda: None) -> None:
        self._work: Work | None = work
        self._was_queried = False

    def synchronize(self) -> None:
        work, self._work = self._work, None
        if work:
            work()

    def query(self) -> bool:
        if self._was_queried:
            self.synchronize()
        self._was_queried = True
        return self._work is None


class StandInCard:
    device = torch.device("cpu")
    current: ClassVar["StandInCard | None"] = None

    def __init__(self, index: int = 0, free: int = 2**31) -> None:
        self.name = f"cuda:{index}"
        self.free = free
        self.peak = 0
        self.pinned: list[Bytes] = []
        self.copies_aside = 0
        self.graphs_replayed = 0
        self._capture: Capture | None = None
        self._copies: list[Work] = []  # the unfinished ones of the side stream

    def queue(self, work: Work) -> None:
        assert StandInCard.current is self, "work was queued for a card that is not the current one"
        if self._capture:
            self._capture.nodes.append(work)
        else:
            work()

    def activate(self) -> None:
        StandInCard.current = self

    def synchronize(self) -> None:
        if self._capture:
            raise RuntimeError("waiting is not permitted when a stream is capturing")

    def free_bytes(self) -> int:
        return self.free

    def held_bytes(self) -> int:
        return 0

    def reset_peak(self) -> None:
        pass

    def peak_bytes(self) -> int:
        return self.peak

    def pin(self, memory: Bytes, owner: object) -> None:
        assert not self._capture
        self.pinned.append(memory)

    def call_on_host(self, function: int, argument: int) -> None:
        self.queue(functools.partial(_HOST_FUNCTION(function), argument))

    def record_event(self) -> Event:
        return Event()

    def copy_on_side_stream(self, target: torch.Tensor, source: torch.Tensor, after: Event) -> Event:
        """A real copy may write to its target at once, and may read its source until it is known to be done."""
        assert not self._capture
        self.copies_aside += 1
        expected = source.clone()
        target.view(torch.uint8).fill_(0xFF)

        def copy() -> None:
            assert torch.equal(source, expected), "the ring was filled again before its copy was known to be done"
            target.copy_(source)

        def finish_in_order() -> None:
            while copy in self._copies:
                self._copies.pop(0)()

        self._copies.append(copy)
        return Event(finish_in_order)

    def wait_for(self, event: Event) -> None:
        assert not self._capture
        event.synchronize()

    def new_timestamp(self) -> Timestamp:
        return Timestamp(self)

    def begin_capture(self) -> Callable[[], Callable[[], None]]:
        assert StandInCard.current is self
        capture = self._capture = Capture()
        interception = intercepting_triton(capture.launch)
        interception.start()
        capture.__enter__()

        def replay() -> None:
            self.graphs_replayed += 1
            for node in capture.nodes:
                node()

        def end() -> Callable[[], None]:
            capture.__exit__(None, None, None)
            interception.stop()
            self._capture = None
            return replay

        return end
