"""`driver.Card` on CPU tensors.

Its graphs keep a real one's bargain: a replay runs no Python of the backend, only the operations that were captured,
on the same memory and with the same scalars. Its side copies are as late as their events allow.
"""

import ctypes
import functools
import time
from unittest import mock

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

aten = torch.ops.aten
_HOST_FUNCTION = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def intercepting_triton(replacement):
    from triton.runtime.interpreter import InterpretedFunction

    original = InterpretedFunction.run
    return mock.patch.object(
        InterpretedFunction, "run", lambda *args, **kwargs: replacement(functools.partial(original, *args, **kwargs))
    )


class Capture(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.nodes = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if _needs_the_host(operation, args):
            raise RuntimeError(f"{operation} is not permitted when a stream is capturing")
        result = operation(*args, **(kwargs or {}))
        if not operation.is_view and torch.Tag.inplace_view not in operation.tags:
            # Aliases, because a later operation may change a tensor's shape in place.
            kept = pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}, result))
            self.nodes.append(functools.partial(_repeat, operation, *kept))
        return result

    def launch(self, kernel):
        with _disable_current_modes():
            kernel()
        self.nodes.append(kernel)


def _needs_the_host(operation, args):
    if operation is aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if operation is aten.lift_fresh.default:  # a copy from pageable memory, unless it is a scalar
        return args[0].dim() > 0
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags))


def _repeat(operation, args, kwargs, captured):
    results = operation(*args, **kwargs)
    for old, new in zip(pytree.tree_leaves(captured), pytree.tree_leaves(results), strict=True):
        if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
            old.copy_(new)


class Timestamp:
    def __init__(self, card):
        self._card = card

    def record(self):
        self._card.queue(lambda: setattr(self, "time", time.perf_counter()))

    def elapsed_time(self, later):
        return 1000 * (later.time - self.time)


class Event:
    def __init__(self, check=lambda: None):
        self._check = check

    def synchronize(self):
        self._check()
        self._check = lambda: None


class StandInCard:
    device = torch.device("cpu")
    current = None

    def __init__(self, index=0, free=2**31):
        self.name = f"cuda:{index}"
        self.free = free
        self.peak = 0
        self.pinned = []
        self.copies_aside = 0
        self.graphs_replayed = 0
        self._capture = None
        self._unfinished = []

    def queue(self, work):
        assert StandInCard.current is self, "work was queued for a card that is not the current one"
        if self._capture:
            self._capture.nodes.append(work)
        else:
            work()

    def activate(self):
        StandInCard.current = self

    def synchronize(self):
        if self._capture:
            raise RuntimeError("waiting is not permitted when a stream is capturing")
        while self._unfinished:
            self._unfinished.pop().synchronize()

    def free_bytes(self):
        return self.free

    def reset_peak(self):
        pass

    def peak_bytes(self):
        return self.peak

    def pin(self, memory, owner):
        assert not self._capture
        self.pinned.append(memory)

    def call_on_host(self, function, argument):
        self.queue(functools.partial(_HOST_FUNCTION(function), argument))

    def record_event(self):
        return Event()

    def copy_on_side_stream(self, target, source, after):
        """A real copy may still be reading its source until somebody has waited for it."""
        assert not self._capture
        self.copies_aside += 1
        copied = target.copy_(source).clone()

        def check():
            assert torch.equal(source, copied), "a slot was filled again before its copy was known to be done"

        self._unfinished.append(Event(check))
        return self._unfinished[-1]

    def new_timestamp(self):
        return Timestamp(self)

    def begin_capture(self):
        assert StandInCard.current is self
        capture = self._capture = Capture()
        interception = intercepting_triton(capture.launch)
        interception.start()
        capture.__enter__()

        def replay():
            self.graphs_replayed += 1
            for node in capture.nodes:
                node()

        def end():
            capture.__exit__(None, None, None)
            interception.stop()
            self._capture = None
            return replay

        return end
