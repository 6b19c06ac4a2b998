"""A peer's side of `target_weight`: whether to hand in, or to compute another micro-batch."""

from collections.abc import Callable

from gradnet.protocol import messages as m


class PeerTargetWeight:
    """Reports cost no waiting until the group may hold enough. Then each has its answer.

    "May" is a forecast, as a slow peer's last answer is a whole micro-batch old. If its report
    reached the target and it went on unaware, the others would hand in and idle until it is done.
    """

    def __init__(self, tell: Callable[[m.FromPeer], None]) -> None:
        self.target: float | None = None
        self.worked = False
        """Without a target, the next heartbeat carries the report."""
        self._tell = tell
        self._report: m.Accumulated | None = None
        self._reports = 0
        self._tally: m.GroupWeight | None = None
        self._share = 1.0  # This peer's part of what the group held, at the last answer.
        self._near = False

    def report(self, step: int, weight: float) -> None:
        self.worked = self.target is None
        if self.target is not None:
            before = self._report.weight if self._report and self._report.step == step else 0.0
            # With one micro-batch more, as a margin for the forecast.
            self._near = 2 * weight - before >= self._share * self.target
            self._reports += 1
            self._report = m.Accumulated(step, weight, self._reports)
            self._tell(self._report)

    def tallied(self, tally: m.GroupWeight) -> None:
        report, known = self._report, self._tally
        if report and known and known.step == tally.step and not tally.number:
            # It answers nothing, so it must not displace an answer that the caller has yet to see.
            tally = m.GroupWeight(tally.step, tally.others, known.number, known.hand_in)
        elif report and report.number == tally.number and report.weight:
            self._share = report.weight / (report.weight + max(tally.others, 0))
        self._tally = tally

    def verdict(self) -> bool | None:
        """Whether to hand in after the last report, or `None` for "not known yet"."""
        report, tally = self._report, self._tally
        if self.target is None or report is None:
            return True
        if tally is None or tally.step != report.step:
            tally = m.GroupWeight(report.step, 0.0)
        if tally.hand_in or tally.number == report.number:
            return tally.hand_in
        return None if self._near or report.weight + tally.others >= self.target else False

    def disconnected(self) -> None:
        self._report = self._tally = None
