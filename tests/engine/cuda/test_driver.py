"""Without a card, the driver module's calls are held to the real packages' signatures. With one, they are made."""

import ctypes.util
import gc
import inspect
import itertools
import weakref
from collections import Counter
from unittest import mock

import numpy as np
import pytest
import torch
from torch.torch_version import TorchVersion

from benchmarks.stand_in import StandInCard
from engine.backends.cuda import driver
from engine.backends.cuda.probe import DriverProbe
from ktcore.errors import UserError


class Owner:
    pass


def methods_of(kind):
    return {name: member for name, member in vars(kind).items() if inspect.isfunction(member) and name[0] != "_"}


@pytest.fixture
def specified_card(monkeypatch):
    """Every call into torch.cuda must name something that is there, and bind to its signature."""
    cuda = mock.create_autospec(torch.cuda)
    for name in ("Stream", "Event", "CUDAGraph"):
        real = getattr(torch.cuda, name)

        def construct(*args, real=real, **kwargs):
            # They take their arguments in __new__, and pass on any that they do not name.
            bound = inspect.signature(real.__new__).bind(real, *args, **kwargs)
            assert not bound.arguments.get("kwargs")
            return mock.create_autospec(real, instance=True)

        setattr(cuda, name, construct)
    monkeypatch.setattr(torch, "cuda", cuda)
    card = driver.Card(0)
    card._stream.cuda_stream = 2**40 + 1  # defined in C, and only in a CUDA build
    return card


def test_calls_into_torch_bind(specified_card):
    card = specified_card
    torch.cuda.max_memory_reserved.return_value, torch.cuda.memory_reserved.return_value = 9, 2
    torch.cuda.mem_get_info.return_value = 5, 24
    card.reset_peak()
    assert (card.peak_bytes(), card.free_bytes()) == (7, 5)
    copied = card.copy_on_side_stream(torch.zeros(1), torch.ones(1), card.record_event())
    card._stream.wait_event.assert_not_called()
    card.wait_for(copied)
    card._stream.wait_event.assert_called_once_with(copied)
    copied.query()
    copied.synchronize()
    timestamp = card.new_timestamp()
    timestamp.record()
    timestamp.elapsed_time(timestamp)
    replay = card.begin_capture()()
    card.begin_capture()()()
    replay()
    card.synchronize()


class CapturingTorch:
    """The state that captures leave in torch's allocators and generator, in a release that cleans up this much."""

    def __init__(self, monkeypatch, version):
        self.recording, self.uses, self.is_generator_capturing = set(), Counter(), False
        self.pools, self.fails, self.graphs = [], False, weakref.WeakSet()
        state, pinned_recording = self, set()

        class Graph:
            has_ended = False

            def capture_begin(self, pool, capture_error_mode):
                assert pool not in state.recording | pinned_recording, "already recording to mempool_id"
                assert state.uses[pool] or pool not in state.pools, "use_count > 0"
                self.handle, state.is_generator_capturing = pool, version < "2.13"
                state.recording.add(pool), pinned_recording.add(pool), state.pools.append(pool), state.graphs.add(self)
                state.uses[pool] += 1

            def capture_end(self):
                assert not gc.isenabled()
                if not state.fails or version >= "2.13":
                    state.end_allocating(0, self.handle), pinned_recording.remove(self.handle)
                if state.fails:
                    raise RuntimeError("operation failed due to a previous error during capture")
                self.has_ended, state.is_generator_capturing = True, False

            def pool(self):
                if not self.has_ended:
                    raise RuntimeError("Called CUDAGraph::pool() without a preceding successful capture.")

            def reset(self):
                if self.handle and (self.has_ended or version >= "2.14"):
                    state.uses[self.handle], self.handle = state.uses[self.handle] - 1, None

            __del__ = reset

        generator = mock.create_autospec(torch.Generator, instance=True)
        generator.graphsafe_set_state.side_effect = lambda _: setattr(self, "is_generator_capturing", False)
        torch.cuda.CUDAGraph, torch.cuda.default_generators = Graph, (generator,)
        torch.cuda.graph_pool_handle.side_effect = itertools.count(1)
        monkeypatch.setattr(torch, "__version__", TorchVersion(version))
        monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", self.end_allocating, raising=False)
        monkeypatch.setattr(torch._C, "_cuda_releasePool", lambda _, pool: self.uses.subtract([pool]), raising=False)
        monkeypatch.setattr(driver, "_failed_graphs", [])

    def end_allocating(self, device, pool):
        if pool not in self.recording:
            raise RuntimeError("endAllocatePool: not currently recording to mempool_id")
        self.recording.remove(pool)


def test_graphs_share_a_pool_and_are_freed_together(specified_card, monkeypatch):
    state = CapturingTorch(monkeypatch, "2.13.0")
    replay = specified_card.begin_capture()()
    specified_card.begin_capture()()
    assert state.uses[1] == 2
    del replay
    specified_card.begin_capture()()
    assert state.pools == [1, 1, 2] and not any(state.uses.values()) and gc.isenabled()


@pytest.mark.parametrize("version", ["2.11.0", "2.13.0", "2.14.1"])
def test_a_failed_capture_leaves_the_allocator_and_the_generator_usable(specified_card, monkeypatch, version):
    state = CapturingTorch(monkeypatch, version)
    replays = [specified_card.begin_capture()()]
    state.fails = True
    with pytest.raises(RuntimeError, match="previous error"):
        specified_card.begin_capture()()
    assert not state.recording and not state.is_generator_capturing and gc.isenabled()
    state.fails = False
    replays.append(specified_card.begin_capture()())
    replays.clear()
    gc.collect()
    assert not any(state.uses.values()) and len(state.graphs) == 1


@pytest.mark.gpu
def test_a_real_card_is_usable_after_a_failed_capture():
    card = driver.find_cards()[0]
    card.activate()
    values = torch.ones(1, device=card.device) + 0
    card.free_bytes()  # which empties torch's cache. Its own figure would count other processes' memory too.
    reserved, end = torch.cuda.memory_reserved(card.device), card.begin_capture()
    with pytest.raises(RuntimeError):
        torch.ones(2**26, device=card.device)[0].item()
    with pytest.raises(RuntimeError):
        end()
    torch.randn(2**26, device=card.device)
    card.free_bytes()
    assert torch.cuda.memory_reserved(card.device) < reserved + 2**27
    end = card.begin_capture()
    values += 1
    end()()
    assert values.item() == 2


@pytest.mark.slow
def test_calls_into_cuda_bindings_bind_and_pointers_arrive_whole(specified_card, monkeypatch):
    from cuda.bindings import driver as bindings

    launches, calls, originals = [], [], dict(vars(bindings))
    launch = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 3)(lambda *pointers: launches.append(pointers) or 0)
    success = bindings.CUresult.CUDA_SUCCESS

    def intercept(name, *results):
        real = originals[name]

        def call(*arguments):
            calls.append(name)
            if not has_driver:
                # It converts every argument before it looks for the driver, so a wrong one is a TypeError instead.
                with pytest.raises(Exception, match=r"libcuda|\"cuda\""):
                    real(*arguments)
            return results

        monkeypatch.setattr(bindings, name, call)

    has_driver = ctypes.util.find_library("cuda") is not None
    intercept("cuMemHostRegister", success)
    intercept("cuMemHostUnregister", success)
    intercept("cuGetProcAddress", success, ctypes.cast(launch, ctypes.c_void_p).value, None)
    monkeypatch.setattr(driver, "_launch_host_function", driver._launch_host_function.__wrapped__)

    owner = Owner()
    specified_card.pin(np.zeros(4096, np.uint8), owner)
    specified_card.call_on_host(2**41, 2**42)
    del owner
    assert calls == ["cuMemHostRegister", "cuGetProcAddress", "cuMemHostUnregister"]
    assert launches == [(2**40 + 1, 2**41, 2**42)]

    intercept("cuMemHostRegister", bindings.CUresult.CUDA_ERROR_OUT_OF_MEMORY)
    with pytest.raises(RuntimeError, match="pinning memory failed with CUDA_ERROR_OUT_OF_MEMORY"):
        specified_card.pin(np.zeros(4096, np.uint8), Owner())


def test_the_stand_in_has_the_same_methods():
    theirs = methods_of(StandInCard)
    for name, method in methods_of(driver.Card).items():
        assert list(inspect.signature(theirs[name]).parameters) == list(inspect.signature(method).parameters)


def test_no_card_is_a_users_error(monkeypatch):
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(UserError, match="torch"):
        driver.find_cards()


def test_the_probe_passes_a_sound_driver_and_fails_one_that_runs_a_host_function_once():
    card = StandInCard()
    card.activate()
    probe = DriverProbe(card, 4096)
    probe.check_graph()
    assert probe.copy_rate() > 0

    def queue_once(work):
        pending = [work]
        StandInCard.queue(card, lambda: pending and pending.pop()())

    card.queue = queue_once
    with pytest.raises(RuntimeError, match="replay 2"):
        probe.check_graph()


@pytest.mark.gpu
def test_the_probe_on_each_real_card():
    for card in driver.find_cards():
        probe = DriverProbe(card)
        probe.check_graph()
        assert probe.copy_rate() > 0
