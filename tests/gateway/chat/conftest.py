import pytest

from ktcore.grammar import _try_here


@pytest.fixture(scope="module", autouse=True)
def trials_in_this_process():
    """These tests compile hundreds of small grammars, and starting a process for each would be most of their time.

    The dialects' and the server's tests use the trial's own process, and test its limits.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("gateway.chat.grammar.compiler.try_grammars", _try_here)
        yield
