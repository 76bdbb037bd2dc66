import itertools

import pytest

from gateway.generation.line_limits import LineLimitedBuffer
from gateway.request import LineLimits


def said(pieces, limits):
    """The clock gains a second with each piece."""
    buffer = LineLimitedBuffer(0, [], limits, itertools.count().__next__)
    for piece in pieces:
        buffer.say(piece)
    return "".join(event.text for event in buffer.drain()), buffer.is_over


@pytest.mark.parametrize(
    ("text", "kept"),
    [("a\n\t\tb\n\tc", "a\n\t\tb\n\t"), ("a\n\n  b", "a\n"), ("a\r\n  b\r\nc", "a\r\n  b\r\n"), ("a\n  b", "a\n  b")],
)
def test_the_indentation_limit_does_not_depend_on_the_tokens(text, kept):
    for cut in range(len(text)):
        assert said([text[:cut], text[cut:]], LineLimits(indent=2)) == (kept, kept != text)


def test_the_time_limit_waits_for_the_end_of_a_line():
    assert said(["a\n", "b\n", "c", "d\ne", "f"], LineLimits(seconds=1.5)) == ("a\nb\ncd\n", True)
