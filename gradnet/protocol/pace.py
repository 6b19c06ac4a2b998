"""A peer's side of `target_weight`: whether to hand in, or to compute another micro-batch."""

from collections.abc import Callable

from gradnet.protocol import messages as m


class Pace:
    """Reports cost no waiting until the group is known to hold enough. Then each has its answer."""

    def __init__(self, tell: Callable[[m.FromPeer], None]) -> None:
        self.target: float | None = None
        self.worked = False
        """Without a target, the next heartbeat carries the report."""
        self._tell = tell
        self._report: m.Accumulated | None = None
        self._reports = 0
        self._tally: m.Tally | None = None

    def report(self, step: int, weight: float) -> None:
        self.worked = self.target is None
        if self.target is not None:
            self._reports += 1
            self._report = m.Accumulated(step, weight, self._reports)
            self._tell(self._report)

    def tallied(self, tally: m.Tally) -> None:
        self._tally = tally

    def verdict(self) -> bool | None:
        """Whether to hand in after the last report, or `None` for "not known yet"."""
        report, tally = self._report, self._tally
        if self.target is None or report is None:
            return True
        if tally is None or tally.step != report.step:
            tally = m.Tally(report.step, 0.0)
        if tally.hand_in or tally.number == report.number:
            return tally.hand_in
        return False if report.weight + tally.others < self.target else None

    def disconnected(self) -> None:
        self._report = self._tally = None
