"""`target_weight`: when the peers should stop accumulating and hand in.

Once the group holds enough, the step still has to wait for the micro-batch that will end last.
Faster peers fill that time with more of their own instead of idling.
"""

import math
import sys
from dataclasses import dataclass, field
from fractions import Fraction

from gradnet.protocol.actions import Outbox
from gradnet.protocol.coordinator.members import MemberRecord, Membership
from gradnet.protocol.history import History
from gradnet.protocol.messages import Accumulated, GroupWeight

_LARGEST = int(sys.float_info.max)


@dataclass(eq=False)
class CoordinatorTargetWeight:
    _weight: float | None
    _members: Membership
    _history: History
    _out: Outbox
    total: float = 0.0
    """What the group holds for the next step."""
    _held: dict[str, float] = field(default_factory=dict)
    _exact_total: Fraction = Fraction()  # A running sum of floats would gather rounding errors.
    _began: dict[str, float] = field(default_factory=dict)  # When each peer's micro-batch began.
    _periods: dict[str, float] = field(default_factory=dict)  # How long its last one took.
    _deadline: float | None = None  # Once the group holds enough: when the last one ends.

    def accumulated(
        self, member: MemberRecord, report: Accumulated, closed: bool, now: float
    ) -> None:
        """Answer a peer's report. If the step has `closed`, more work would be wasted."""
        name = member.name
        if name in self._began:
            self._periods[name] = now - self._began[name]
        self._began[name] = now
        self._record_weight(name, report.weight, now)
        hand_in = closed or not self._worth_another(name, now)
        others = self.total - report.weight
        self._out.send(member.channel_id, GroupWeight(report.step, others, report.number, hand_in))

    def contributed(self, name: str, weight: float, now: float) -> None:
        if self._weight:
            self._began.pop(name, None)
            self._record_weight(name, weight, now)

    def remove(self, name: str) -> None:
        self._hold(name, 0.0)
        for known in (self._held, self._began, self._periods):
            known.pop(name, None)
        if self._weight and self.total < self._weight:
            self._deadline = None

    def committed(self, now: float) -> None:
        if self._weight:
            self._held, self.total, self._exact_total, self._deadline = {}, 0.0, Fraction(), None
            self._began = dict.fromkeys(self._members.active(), now)

    def _worth_another(self, name: str, now: float) -> bool:
        """A micro-batch may overrun the deadline by the time that the group needs for its work."""
        if self._deadline is None:
            return True
        share = self._held[name] / (self.total or 1)
        return now + (1 - share) * self._periods.get(name, 0) < self._deadline

    def _hold(self, name: str, weight: float) -> None:
        self._exact_total += Fraction(weight) - Fraction(self._held.get(name, 0))
        self._held[name] = weight
        self.total = float(self._exact_total) if self._exact_total < _LARGEST else math.inf

    def _record_weight(self, name: str, weight: float, now: float) -> None:
        self._hold(name, weight)
        total = self.total
        if self._deadline is None and self._weight and total >= self._weight:
            others = [other for other in self._members.active() if other != name]
            ends = [self._began[o] + self._periods.get(o, 0) for o in others if o in self._began]
            self._deadline = max([now, *ends])
            for other in others:  # From now on they wait for the answers to their reports.
                news = GroupWeight(self._history.latest + 1, total - self._held.get(other, 0))
                self._out.send(self._members.by_name[other].channel_id, news)
