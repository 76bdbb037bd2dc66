import gc
import os
import sys

import pytest


def pytest_addoption(pluginmanager):
    """Triton reads this when it is imported, and transformers may import it while the next conftest.py loads.

    No other hook is called that early.
    """
    marks = pluginmanager.get_plugin("pytestconfig").known_args_namespace.markexpr
    os.environ["TRITON_INTERPRET"] = "0" if marks.split()[:1] == ["gpu"] else "1"


def pytest_collection_finish():
    """Or every full collection would walk torch, transformers and thousands of tests."""
    gc.freeze()


def pytest_runtest_setup():
    """At the tests' sizes more threads only wait for each other, on the cores that other tests need."""
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def without_the_developers_settings():
    """A `KT_API_KEY` or `KT_PORT` in the shell would otherwise reach every test and every process that one starts."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.upper().startswith("KT_")]:
            patch.delenv(name)
        yield


@pytest.fixture(scope="session", autouse=True)
def away_from_the_developers_conversations(tmp_path_factory):
    """Not by `KT_STATE_DIR`, since harnesses drop the `KT_` variables."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("STATE_DIRECTORY", raising=False)
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(autouse=True)
def unpinned_afterwards():
    """A backend may pin its caller, and every later test's processes would inherit that one CPU."""
    allowed = os.sched_getaffinity(0)
    yield
    os.sched_setaffinity(0, allowed)
