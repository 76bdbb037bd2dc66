"""Tells a reload that is getting somewhere from one that is stuck, by the daemons' reports."""

import math
from collections import Counter

from ktcore.messages import Loading

_MOST_FRESH_STARTS = 2  # a daemon that always dies halfway reports progress without end


class ReloadProgress:
    """The reports of one outage. Progress is a daemon's next stage, or a larger share of the stage that it is in."""

    def __init__(self) -> None:
        self.advanced_at = -math.inf
        self._latest: Loading | None = None  # that was progress
        self._shares: dict[tuple[str, str], float] = {}
        self._fresh_starts: Counter[tuple[str, str]] = Counter()

    def note(self, report: Loading, now: float) -> None:
        stage, share = (report.daemon, report.stage), report.share or 0.0
        before, self._shares[stage] = self._shares.get(stage, -1.0), share
        self._fresh_starts[stage] += share < before
        if share > before and self._fresh_starts[stage] <= _MOST_FRESH_STARTS:
            self.advanced_at, self._latest = now, report

    def explain_stall(self, seconds: float) -> str:
        stall = f"the restart has made no progress for {seconds:g} s (--recovery-timeout)"
        if looping := [daemon for (daemon, _), count in self._fresh_starts.items() if count > _MOST_FRESH_STARTS]:
            return f"{stall}, since {looping[0]} keeps starting over"
        return f"{stall}; {self._latest.daemon} last reported {self._latest.activity!r}" if self._latest else stall
