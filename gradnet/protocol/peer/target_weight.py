"""A peer's half of `target_weight`: whether to hand in, or to compute another micro-batch."""

from collections.abc import Callable

from gradnet.protocol import messages as m


class PeerTargetWeight:
    """The caller reports its weight after each micro-batch, and the coordinator answers.

    The caller waits for that answer only if the group may be near the target. Nearness is forecast
    from this peer's part of the group's weight, because a slow peer's last answer is a whole
    micro-batch old. If it began another one unawares, the others would hand in and sit idle.
    """

    def __init__(self, tell: Callable[[m.FromPeer], None]) -> None:
        self._target: float | None = None
        self._tell = tell
        self._report: m.Accumulated | None = None
        self._reports = 0
        self._group: m.GroupWeight | None = None
        self._own_part = 1.0  # Of the group's weight, at the last answer.
        self._near = False

    def welcomed(self, target: float | None) -> None:
        self._target = target

    def report(self, step: int, weight: float) -> None:
        if self._target is not None:
            before = self._report.weight if self._report and self._report.step == step else 0.0
            # Add one micro-batch, as a margin for the forecast.
            self._near = 2 * weight - before >= self._own_part * self._target
            self._reports += 1
            self._report = m.Accumulated(step, weight, self._reports)
            self._tell(self._report)

    def receive(self, group: m.GroupWeight) -> None:
        report, known = self._report, self._group
        if known and (group.step < known.step or 0 < group.number < known.number):
            return  # A repeat. It must not replace an answer that the caller has yet to see.
        if report and known and known.step == group.step and not group.number:
            # This is an update and no answer. Keep the answer, which the caller may not have seen.
            group = m.GroupWeight(group.step, group.others, known.number, known.hand_in)
        elif report and report.number == group.number and report.weight:
            self._own_part = report.weight / (report.weight + max(group.others, 0))
        self._group = group

    def verdict(self) -> bool | None:
        """Whether to hand in after the last report, or `None` for "not known yet"."""
        report, group = self._report, self._group
        if self._target is None or report is None:
            return True
        if group is None or group.step != report.step:
            group = m.GroupWeight(report.step, 0.0)
        if group.hand_in or group.number == report.number:
            return group.hand_in
        return None if self._near or report.weight + group.others >= self._target else False

    def forget_report(self) -> None:
        self._report = self._group = None
