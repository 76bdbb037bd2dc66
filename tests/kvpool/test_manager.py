"""Prefix keys that take content beside tokens."""

import pytest

from kvpool.keys import Content
from kvpool.manager import CacheManager
from tests.scheduler.model_engine import engine_ready

TOKENS = [7] * 21  # all placeholders, in pages of 4
CAT, DOG = Content(6, 5, b"cat"), Content(14, 5, b"dog")


@pytest.mark.parametrize(
    ("contents", "num_cached"),
    [
        ([CAT, DOG], 20),
        ([DOG, CAT], 20),
        ([CAT], 12),
        ([CAT, DOG._replace(digest=b"fox")], 12),
        ([CAT._replace(digest=b"dog"), DOG], 4),
        ([CAT._replace(start=7), DOG], 4),
        ([CAT._replace(length=4), DOG], 4),
        ([], 4),
    ],
)
def test_the_same_tokens_share_pages_only_up_to_the_first_content_that_differs(contents, num_cached):
    caches = CacheManager(engine_ready())
    first = caches.open("first", TOKENS, len(TOKENS), "", [CAT, DOG])
    caches.allocate(first, 0, len(TOKENS))
    caches.publish(first, len(TOKENS))
    second = caches.open("second", TOKENS, len(TOKENS), "", contents)
    caches.reuse_pages(second, len(TOKENS))
    assert second.table.capacity == num_cached
