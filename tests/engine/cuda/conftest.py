"""Runs the same tests through Triton's interpreter and on a card.

Triton reads TRITON_INTERPRET when a kernel is defined, so a process does one or the other: `pytest -m gpu` uses the
card, and any other run the interpreter. `tests/conftest.py` sets the variable, before any test can import Triton.
`ahead_of_time.py` compiles for real cards in a process of its own.
"""

import os
from dataclasses import replace

import pytest
import torch


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        if not torch.cuda.is_available():
            pytest.skip("torch sees no CUDA card")
        if os.environ["TRITON_INTERPRET"] == "1":
            pytest.skip("this run interprets the kernels; `pytest -m gpu` compiles them for the card")


@pytest.fixture(scope="session", autouse=True)
def quick_interpreter():
    """It patches all of triton.language at every call of a helper, which is most of its time. Once a launch will do."""
    from triton.runtime import interpreter

    patch_language, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if id(function.__globals__) in patched:
            return None
        patched.add(id(function.__globals__))
        return patch_language(function)

    def launch_afresh(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    def numpy_type(kind):  # the original builds a table of every type at each call
        scalar = kind.scalar
        if scalar.name not in types:
            types[scalar.name] = find_type(scalar)
        return types[scalar.name]

    find_type, types = interpreter._get_np_dtype, {}
    with pytest.MonkeyPatch.context() as patch:
        # Each integer operation would work out whether it overflows, for an assertion that only debug mode makes.
        builder = interpreter.interpreter_builder
        patch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
        patch.setattr(interpreter, "_get_np_dtype", numpy_type)
        patch.setattr(interpreter, "_patch_lang", patch_once)
        patch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
        yield


@pytest.fixture(scope="session", autouse=True)
def loop_bounds_in_the_old_interpreter():
    """Triton 3.6 makes a loop's bound with `int` of an array of one value, which NumPy refuses from 2.4 on."""
    import triton
    from triton.runtime import interpreter

    patch_tensor = interpreter._patch_lang_tensor

    def with_item(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    with pytest.MonkeyPatch.context() as patch:
        if triton.__version__.startswith("3.6."):
            patch.setattr(interpreter, "_patch_lang_tensor", with_item)
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    torch.set_num_threads(1)  # at these sizes more threads only wait for each other
    return torch.device(request.param)


@pytest.fixture
def small_slots(monkeypatch):
    """Two of a tiny model's experts, so that a layer goes through each buffer more than once."""
    monkeypatch.setattr("engine.placement.stream_sizes._BUFFER_BYTES", 2 * 3 * 64 * 64 * 4)


@pytest.fixture
def eager_refills(monkeypatch):
    """Any gain is worth a refill, so that a few random tokens keep the expert cache evicting."""
    monkeypatch.setattr("engine.placement.cache_policy.CachePolicy.margin", 0.0)
