"""The dispatcher's side of fetching image rows. The tests play the scheduler and the encoder."""

import asyncio
import weakref

import numpy as np
import pytest

from gateway.errors import ApiError
from gateway.link.dispatcher import Dispatcher
from gateway.link.submission import Inbox
from gateway.observability.metrics import Metrics
from ktcore.messages import Cancel, ImageRows, ImageSpan, RequestUpdate, RowsWanted, Sampling, Submit

SPANS = [ImageSpan(1, 4, b"cat", 0, (2, 2)), ImageSpan(6, 4, b"cat", 4, (2, 2)), ImageSpan(11, 2, b"dog", 0, (1, 2))]
ROWS = {b"cat": np.arange(16, dtype=np.float32).reshape(8, 2), b"dog": -np.ones((2, 2), np.float32)}


class Link:
    """A request with the choices "a" and "b", whose encodes wait for `may_encode`."""

    def __init__(self, error=None):
        self.sent, self.encodes, self.results, self.num_cancelled = [], [], [], 0
        self.may_encode = asyncio.Event()
        self._error = error
        self.dispatcher = Dispatcher(lambda message: self.sent.append(message) or True, Metrics("model"))
        submits = [Submit(name, [1] * 14, Sampling(), 5, [], images=SPANS) for name in "ab"]
        self.inbox = Inbox(submits, 0.0, [self._encode] * 2)
        self.dispatcher.start_sending()
        self.dispatcher.open(self.inbox)

    async def _encode(self, digest):
        self.encodes.append(digest)
        try:
            await self.may_encode.wait()
        except asyncio.CancelledError:
            self.num_cancelled += 1
            raise
        if self._error:
            raise self._error
        rows = ROWS[digest].copy()
        self.results.append(weakref.ref(rows))
        return rows

    @property
    def answers(self):
        return [message for message in self.sent if isinstance(message, ImageRows)]

    @property
    def num_images_held(self):
        return sum(result() is not None for result in self.results)

    async def ask(self, *wanted):
        for each in wanted:
            self.dispatcher.supply(RowsWanted(*each))
        await settle()


async def settle():
    for _ in range(30):
        await asyncio.sleep(0)


def test_slices_come_in_order_from_one_encode_and_one_image_is_held_until_the_first_token():
    async def check():
        link = Link()
        link.may_encode.set()
        await link.ask(("a", 2, 3), ("a", 6, 4))
        await link.ask(("a", 11, 2))
        expected = [ROWS[b"cat"][1:4], ROWS[b"cat"][4:], ROWS[b"dog"]]
        assert [answer.values for answer in link.answers] == [rows.tobytes() for rows in expected]
        assert (link.encodes, link.num_images_held) == ([b"cat", b"dog"], 1)
        link.dispatcher.deliver([RequestUpdate("a", [5], 0)])
        assert link.num_images_held == 0

    asyncio.run(check())


def test_choices_share_an_encode_which_outlasts_one_of_them():
    async def check():
        link = Link()
        await link.ask(("a", 1, 4), ("b", 1, 4))
        await link.ask(("a", 0, 0))
        link.may_encode.set()
        await settle()
        assert link.encodes == [b"cat"] and [answer.request_id for answer in link.answers] == ["b"]

    asyncio.run(check())


def test_a_token_from_before_a_preemption_does_not_end_the_fetch_after_it():
    async def check():
        link = Link()
        await link.ask(("a", 1, 4))
        link.dispatcher.deliver([RequestUpdate("a", [5], 0)])
        link.may_encode.set()
        await settle()
        assert len(link.answers) == 1

    asyncio.run(check())


@pytest.mark.parametrize(
    "end",
    [
        lambda link: link.dispatcher.close(link.inbox),
        lambda link: link.dispatcher.lose_scheduler(),
        lambda link: link.dispatcher.supply(RowsWanted("a", 0, 0)),
    ],
    ids=["the client leaves", "the scheduler dies", "the request is preempted"],
)
def test_an_encode_that_nobody_waits_for_is_cancelled(end):
    async def check():
        link = Link()
        await link.ask(("a", 1, 4))
        end(link)
        await settle()
        assert link.num_cancelled == 1 and not link.answers

    asyncio.run(check())


@pytest.mark.parametrize(
    ("error", "message"),
    [(ApiError(503, "kt-encoder has stopped"), "kt-encoder"), (KeyError(), "its log has the cause")],
)
def test_a_failed_encode_ends_the_request_once(error, message):
    async def check():
        link = Link(error)
        link.may_encode.set()
        await link.ask(("a", 1, 4), ("b", 1, 4))
        with pytest.raises(ApiError, match=message):
            await link.dispatcher.read(link.inbox)
        assert link.inbox.unread.empty() and link.sent[2:] == [Cancel("a"), Cancel("b")]

    asyncio.run(check())
