"""Where sequences are checkpointed, and which of the snapshots taken there are kept.

A window or a state cannot be shared the way that pages are. So a sequence can resume only where there is a snapshot:
a copy of all its windows and states at the end of a page, which goes by that page's key.
"""

from collections import OrderedDict
from collections.abc import Sequence

from kvpool.pool import PagePool

# Both periods are in tokens. A reply keeps only its latest snapshot, from which it resumes after a preemption, as does
# a next turn that includes the reply.
REPLY_PERIOD = 64
_PROMPT_PERIOD = 8192
# No chat template's generation prompt is longer than this. The tokens bound it where pages are large.
_OPENING_PAGES, _OPENING_TOKENS = 2, 32


def choose_checkpoint_positions(
    prompt: Sequence[int], stop_tokens: frozenset[int], num_uncut_tokens: int, page_size: int, images_end: int = 0
) -> list[int]:
    """Guesses where later requests will leave a prompt, which is where a snapshot is worth its memory.

    `num_uncut_tokens` is how far the prompt agrees with one that is cached. A stop token ends a message.
    `images_end` is where its last image ends.
    """
    ends = [index + 1 for index, token in enumerate(prompt) if token in stop_tokens]
    opening = min(_OPENING_PAGES * page_size, _OPENING_TOKENS)
    before_opening = max([len(prompt) - opening, *ends[-1:]])
    positions = [
        *ends[:1],  # another conversation has the same system message
        num_uncut_tokens,  # a third prompt forks where two did
        images_end,  # the same images come with another question
        before_opening,  # the next turn drops the reply's reasoning, and with it the end of the generation prompt
        len(prompt),  # the next turn keeps all of it, or the request is repeated
        *range(0, len(prompt), _PROMPT_PERIOD),  # an old message is edited
    ]
    # The last token is always computed again, for its logits.
    return sorted(
        {min(position, len(prompt) - 1) // page_size * page_size for position in positions if position > 0} - {0}
    )


class SnapshotPool(PagePool):
    """Allocates the engine's snapshot slots, which are held, published and evicted as pages are.

    It holds the pinned ones itself. They are at most a quarter of all, and only another pin evicts one.
    """

    def __init__(self, num_slots: int, inherited_keys: Sequence[bytes | None]) -> None:
        """`inherited_keys` says by slot what an earlier scheduler left in the same engine."""
        super().__init__(num_slots, page_size=1)
        self.pinned: OrderedDict[bytes, int] = OrderedDict()  # least recently used first
        for slot, key in [(self.allocate(), key) for key in inherited_keys]:
            if key:
                self.publish(slot, key)
            self.release(slot)

    def acquire(self, key: bytes) -> int | None:
        if key in self.pinned:
            self.pinned.move_to_end(key)
        return super().acquire(key)

    def acquire_last(self, keys: Sequence[bytes]) -> tuple[int, int | None]:
        """Holds the last snapshot among a sequence's pages. Returns how many pages come before it, and its slot."""
        num_pages = next((count for count in range(len(keys), 0, -1) if keys[count - 1] in self), 0)
        return num_pages, self.acquire(keys[num_pages - 1]) if num_pages else None

    def pin(self, key: bytes) -> None:
        if key in self.pinned:
            self.pinned.move_to_end(key)
        elif self.num_pages >= 4 and (slot := self.acquire(key)) is not None:
            self.pinned[key] = slot
            if len(self.pinned) > self.num_pages // 4:
                key, slot = self.pinned.popitem(last=False)
                self.release(slot)
                self.discard(key)
