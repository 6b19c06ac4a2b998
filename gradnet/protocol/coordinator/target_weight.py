"""`target_weight`: when the peers should stop accumulating and hand in.

Once the group holds enough, the step still has to wait for the micro-batch that will end last.
Faster peers fill that time with more of their own instead of idling.
"""

from gradnet.protocol.coordinator.members import MemberRecord, Roster
from gradnet.protocol.coordinator.outbox import Outbox
from gradnet.protocol.coordinator.steps import Steps
from gradnet.protocol.messages import Accumulated, GroupWeight


class CoordinatorTargetWeight:
    def __init__(self, weight: float | None, roster: Roster, steps: Steps, out: Outbox) -> None:
        self.total = 0.0
        """What the group holds for the next step."""
        self._weight = weight
        self._roster = roster
        self._steps = steps
        self._out = out
        self._held: dict[str, float] = {}
        self._began: dict[str, float] = {}  # When the micro-batch under way did.
        self._periods: dict[str, float] = {}
        self._deadline: float | None = None

    def accumulated(self, member: MemberRecord, report: Accumulated, now: float) -> None:
        name, step = member.name, self._steps.open
        if report.step != self._steps.history.latest + 1 or member.needs_state:
            return  # A commit or `Resync` has crossed it, and answers it.
        self._steps.expect(member)
        self._steps.working(name)
        if name in self._began:
            self._periods[name] = now - self._began[name]
        self._began[name] = now
        self._note(name, report.weight, now)
        hand_in = bool(step and step.attempt) or not self._worth_another(name, now)
        others = self.total - report.weight
        self._out.send(member.channel_id, GroupWeight(report.step, others, report.number, hand_in))

    def contributed(self, name: str, weight: float, now: float) -> None:
        if self._weight:
            self._began.pop(name, None)
            self._note(name, weight, now)

    def remove(self, name: str) -> None:
        for known in (self._held, self._began, self._periods):
            known.pop(name, None)
        self.total = sum(self._held.values())
        if self._weight and self.total < self._weight:
            self._deadline = None

    def committed(self, now: float) -> None:
        if self._weight:
            self._held, self.total, self._deadline = {}, 0.0, None
            self._began = dict.fromkeys(self._roster.active(), now)

    def _worth_another(self, name: str, now: float) -> bool:
        """A micro-batch may overrun the deadline by the time that the group needs for as much."""
        if self._deadline is None:
            return True
        share = self._held[name] / (self.total or 1)
        return now + (1 - share) * self._periods.get(name, 0) < self._deadline

    def _note(self, name: str, weight: float, now: float) -> None:
        self._held[name] = weight
        self.total = total = sum(self._held.values())  # A running sum would gather rounding errors.
        if self._deadline is None and self._weight and total >= self._weight:
            others = [other for other in self._roster.active() if other != name]
            ends = [self._began[o] + self._periods.get(o, 0) for o in others if o in self._began]
            self._deadline = max([now, *ends])
            for other in others:  # From now on they wait for the answers to their reports.
                tally = GroupWeight(
                    self._steps.history.latest + 1, total - self._held.get(other, 0)
                )
                self._out.send(self._roster.members[other].channel_id, tally)
