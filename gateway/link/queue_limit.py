"""How --max-queue is shared, so that the client who fills the queue is the one to be refused."""

import math
from collections import Counter
from collections.abc import Sequence

from ktcore.messages import Submit

_RESERVED_PART = 8  # of the queue, added to it for light clients
_SMALL_PART = 64  # of the queue: the most that a light client has open


class QueueLimit:
    """Counts the open generations of each key and user."""

    def __init__(self, max_queue: int) -> None:
        self._max_queue = max_queue
        self._reserve = math.ceil(max_queue / _RESERVED_PART)
        self._num_open = Counter[tuple[str, ...]]()

    @property
    def highest(self) -> int:
        return self._max_queue + self._reserve

    def add(self, submits: Sequence[Submit]) -> None:
        self._num_open.update(dict.fromkeys(_clients(submits), len(submits)))

    def remove(self, submits: Sequence[Submit]) -> None:
        for client in _clients(submits):
            self._num_open[client] -= len(submits)
            if not self._num_open[client]:
                del self._num_open[client]

    def limit_for(self, submits: Sequence[Submit]) -> int:
        """How full this request may make the queue.

        Anyone may fill it to --max-queue. A light client may go on into the reserve, and a light user of a busy key
        into half of it. A request with no key and no user cannot be told from the others, so it gets none.
        """
        few = max(1, self._max_queue // _SMALL_PART)
        is_light = [self._num_open[client] + len(submits) <= few for client in _clients(submits)]
        if not any(is_light):
            return self._max_queue
        return self.highest if all(is_light) else self._max_queue + self._reserve // 2


def _clients(submits: Sequence[Submit]) -> list[tuple[str, ...]]:
    """The request's key and its user. The end of its path names only itself."""
    path = submits[0].client_path if submits else []
    return [tuple(path[:length]) for length in range(1, len(path))]
