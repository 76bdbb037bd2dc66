"""Follows a reply through its reasoning, token by token."""

from ktcore.messages import Thought


class ReasoningReader:
    """Knows whether a reply is inside its reasoning block (the thought), and whether that has used up its budget."""

    def __init__(self, thought: Thought) -> None:
        self._opening, self._closing = thought.opening.encode(), thought.closing.encode()
        self._budget = thought.budget
        self._text = b""  # while it may open, the reply; while it is open, as much as could start the closing mark
        self._num_tokens = 0
        self.is_open = thought.is_open
        self.may_open = not thought.is_open

    @property
    def is_spent(self) -> bool:
        return self.is_open and self._budget is not None and self._num_tokens >= self._budget

    @property
    def is_blank(self) -> bool:
        """The reply so far is white space, after which the thought may still open."""
        return self.may_open and not self._text

    def read(self, spelling: bytes) -> bytes:
        """Takes one token, and returns what part of it follows the closing mark."""
        self._num_tokens += 1
        self._text += spelling
        if self.may_open:
            self._text = self._text.lstrip()
            self.is_open = self._text.startswith(self._opening)
            self.may_open = not self.is_open and self._opening.startswith(self._text)
        if not self.is_open:
            return b""
        _, closing, rest = self._text.partition(self._closing)
        self._text, self.is_open = self._text[-len(self._closing) :], not closing
        return rest
