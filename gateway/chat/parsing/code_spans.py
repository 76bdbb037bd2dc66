"""Follow an answer's Markdown far enough to tell whether it is inside code, where a call is only quoted."""

import re

_PIECE = re.compile(r"`+|~+|\n|[^`~\n]+")
_CONTAINERS = " \t\r>-*+.)0123456789"  # what quotes and lists put before a fence
_MARKUP_LANGUAGES = ("", "xml", "json", "html", "text", "txt", "plaintext", "markdown", "md", "jinja")


class CodeTracker:
    """Owns the state of the open code fence or span. It does not depend on how the text was cut up.

    It is more forgiving than CommonMark, since models nest fences of one length, and open and close them in mid-line.
    """

    def __init__(self) -> None:
        self._run = ""  # backticks or tildes that more may follow
        self._is_line_start = True  # only containers' marks precede the run
        self._is_line_blank = True
        self._is_after_word = False
        self.num_closed = 0  # fences and spans that a closing run has ended
        self.close()

    @property
    def is_open(self) -> bool:
        return bool(self._opener)

    def close(self) -> None:
        self._opener = ""  # the backticks or tildes of the open code
        self._num_fences = 0  # none in a span
        self._opened_in_line = False
        self._is_in_info = False  # the rest of an opening fence's line
        self._info = ""
        self._has_content = False
        self.is_quoting = False  # the open code is known to quote calls

    def feed(self, text: str) -> None:
        for piece in _PIECE.findall(text):
            if not self._run.startswith(piece[0]):
                self._end_run(piece[0])
            self._is_line_blank &= piece.isspace()
            if piece[0] in "`~":
                self._run += piece
            elif piece == "\n":
                self._end_line()
            else:
                self._note_text(piece)

    def reach_mark(self) -> bool:
        """Note that a call's first mark follows, and say whether it is in code.

        Backticks that begin with it quote it, unless their fence names a language that it cannot be in.
        """
        self._end_run("\n")
        begins_markup = not self._has_content and self._info.strip().lower() in _MARKUP_LANGUAGES
        self.is_quoting |= self._opener.startswith("`") and begins_markup
        return self.is_open

    def _note_text(self, text: str) -> None:
        if self._is_in_info:
            self._info = (self._info + text)[:32]
        elif self.is_open:
            self._has_content |= not text.isspace()
        self._is_line_start &= not text.strip(_CONTAINERS)
        self._is_after_word = text[-1].isascii() and text[-1].isalnum()  # Chinese puts no space before code

    def _end_line(self) -> None:
        if self._is_line_blank and not self._num_fences:  # no span outlasts its paragraph
            self.close()
        self._is_line_start = self._is_line_blank = True
        self._is_after_word = self._is_in_info = False

    def _end_run(self, following: str) -> None:
        run, self._run = self._run, ""
        if not run:
            return
        starts_code = run[0] == "`" and not self.is_open and not self._is_after_word
        if self._num_fences:
            self._end_run_in_fence(run, following)
        elif run == self._opener:
            self._close_by_run()
        elif len(run) >= 3 and (starts_code or (self._is_line_start and not self.is_quoting)):
            self.close()
            self._opener, self._num_fences, self._is_in_info = run, 1, True
            self._opened_in_line = not self._is_line_start
        elif starts_code:
            self._opener = run
        self._is_line_start = self._is_after_word = False

    def _end_run_in_fence(self, run: str, following: str) -> None:
        if not run.startswith(self._opener):
            self._has_content = True
        elif self._is_line_start and following.isalnum():
            self._num_fences += 1
        elif self._is_line_start or self._is_in_info or self._opened_in_line or following in "\r\n":
            self._num_fences -= 1
            if not self._num_fences:
                self._close_by_run()

    def _close_by_run(self) -> None:
        self.num_closed += 1
        self.close()
