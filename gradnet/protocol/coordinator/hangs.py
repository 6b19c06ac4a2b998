"""Members whose training loop stands still while their heartbeat goes on.

Steps leave such a member out after `timeout`, but it may be the only one that holds the run's
state, and a state is read only inside the loop. This module bounds the joiners' wait for it.
"""

from logging import INFO, WARNING

from gradnet.errors.wording import duration, first_few
from gradnet.protocol.coordinator.members import MemberRecord, Roster
from gradnet.protocol.coordinator.outbox import Outbox
from gradnet.protocol.coordinator.state_transfer import CoordinatorStateTransfer
from gradnet.protocol.coordinator.steps import Steps
from gradnet.settings.models import CoordinatorConfig

_OWN_STEPS = 3  # A member whose steps are long has the time of so many, if that is more.


class Hangs:
    def __init__(
        self,
        config: CoordinatorConfig,
        roster: Roster,
        steps: Steps,
        joiners: CoordinatorStateTransfer,
        out: Outbox,
    ) -> None:
        self.handing_over = False
        """A joiner has taken over from hung members, and no step has committed since."""
        self._config = config
        self._roster = roster
        self._steps = steps
        self._joiners = joiners
        self._out = out
        self._patience = config.timeout

    def progressed(self, member: MemberRecord) -> None:
        """The member's loop has done something."""
        if member.hung:
            self._out.log(INFO, f"the loop of {member.name} moves again", "recovered", member.name)
        member.idle, member.hung = 0.0, False

    def tick(self, seconds: float) -> None:
        """A member that waits for the group isn't idle, unless it owes a snapshot meanwhile."""
        handed_in = self._steps.open.contributions if self._steps.open else {}
        owing, wanted = self._joiners.owing_snapshot(), bool(self._joiners.without_snapshot())
        for member in self._roster.members.values():
            if member.needs_state or (member.name in handed_in and member not in owing):
                continue
            member.idle += seconds
            # A long step is no hang for as long as it keeps nobody waiting.
            noticed = member.state == "behind" or (wanted and member.sync != "stateless")
            if noticed and not member.hung and self._overdue(member):
                member.hung = True
                self._out.log(WARNING, complaint([member]), "straggling", member.name)

    def gave_up(self) -> None:
        """A joiner has taken over. Peers that are merely slow must not keep ousting each other."""
        self._patience *= 2
        self.handing_over = True

    def holders(self) -> list[MemberRecord]:
        """The members whose state a newcomer must take, in place of bringing its own."""
        good = self._roster.having("good")
        return [member for member in good if not (self.handing_over and member.hung)]

    def stuck_holders(self) -> list[MemberRecord]:
        """The members that hold the run's state, if the loops of all stand still."""
        holders = self._roster.having("good", "unverified")
        return holders if all(map(self._overdue, holders)) else []

    def successor(self, holders: list[MemberRecord]) -> MemberRecord | None:
        """The joiner whose own state can stand in for that of `holders`, at no loss of training.

        Peers that crashed together return at about the same time, so the first of them waits
        `heartbeat_timeout` for one with a later checkpoint.
        """
        waiting = self._joiners.without_snapshot()
        if self._joiners.loading or not self._joiners.waited(self._config.heartbeat_timeout):
            return None
        best = max((s for s in waiting if not s.suspect), key=lambda s: s.handed, default=None)
        # From before the oldest retained result, a joiner is replayed to the run's last step.
        enough = min(max(member.handed for member in holders), self._steps.history.oldest - 1)
        return best if best and best.handed >= max(enough, 1) else None

    def hopeless(self, holders: list[MemberRecord]) -> list[MemberRecord]:
        """The joiners that have waited `catch_up_timeout` for `holders` to move."""
        limit = self._config.catch_up_timeout
        return self._joiners.waited(limit) if all(s.idle >= limit for s in holders) else []

    def _overdue(self, member: MemberRecord) -> bool:
        return member.idle >= max(self._patience, _OWN_STEPS * (member.compute_seconds or 0.0))


def complaint(members: list[MemberRecord]) -> str:
    names, idle = (
        first_few([member.name for member in members]),
        min(member.idle for member in members),
    )
    return f"the loop of {names} seems hung: it has done nothing for {duration(idle)}"
