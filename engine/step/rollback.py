"""Takes rejected drafts back out of a request's states. Pages need no such help, as the next chunk overwrites them."""

from collections.abc import Sequence

from engine.backends.interface import Chunk
from ktcore.messages import CacheGroup


class StateRollback:
    """Owns the map from the cache manager's state slots to the backend's, which is always one to one.

    A recurrent state cannot be wound back, so a chunk leaves the state after each draft in a spare slot. When drafts
    are accepted, that slot and the request's own trade places in the map, which copies nothing and needs no message to
    the scheduler. All state groups use the same slot numbers.
    """

    def __init__(self, groups: Sequence[CacheGroup]) -> None:
        self._groups = [index for index, group in enumerate(groups) if group.kind == "state"]
        self._slots = list(range(groups[self._groups[0]].num_pages))
        self.spare: list[int] = []  # the manager's slots that this step may still use

    def place(self, tables: list[list[int]]) -> None:
        """Turns the manager's slot in a new request's tables into the backend's."""
        for group in self._groups:
            tables[group] = [self._slots[tables[group][0]]]

    def keep_states(self, chunk: Chunk, num_drafted: int, positions: Sequence[int]) -> Chunk:
        """Has the chunk keep its state before the drafts, after each draft, and at these positions."""
        num_certain = len(chunk.tokens) - num_drafted
        kept = [(num_certain, chunk.tables[self._groups[0]][0])]
        if num_drafted or positions:
            counts = {*range(num_certain, len(chunk.tokens) + 1), *(position - chunk.start for position in positions)}
            kept += [(count, self._slots[self.spare.pop()]) for count in counts - {num_certain}]
        return chunk._replace(kept_states=sorted(kept))

    def divert_state(self, chunk: Chunk, index: int) -> Chunk:
        """Has the chunk leave its state in the spare slot of this index, which the step may still use afterwards."""
        return chunk._replace(kept_states=[(len(chunk.tokens), self._slots[self.spare[index]])])

    def tables_at(self, chunk: Chunk, position: int) -> list[Sequence[int]]:
        """The chunk's tables, with the state that it kept at this position."""
        slot = dict(chunk.kept_states)[position - chunk.start]
        return [[slot] if group in self._groups else table for group, table in enumerate(chunk.tables)]

    def accept(self, tables: list[list[int]], chunk: Chunk, position: int) -> None:
        """Makes the state that the chunk kept at this position the one in the request's tables."""
        own, accepted = tables[self._groups[0]][0], dict(chunk.kept_states)[position - chunk.start]
        if accepted != own:
            ours, theirs = self._slots.index(own), self._slots.index(accepted)
            self._slots[ours], self._slots[theirs] = accepted, own
            for group in self._groups:
                tables[group] = [accepted]
