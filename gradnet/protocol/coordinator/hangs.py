"""Members whose training loop stands still while their heartbeat goes on.

Steps leave such a member out after `timeout`, but it may be the only one that holds the run's
state, and a state is read only inside the loop. This module bounds the joiners' wait for it.
"""

from dataclasses import dataclass
from logging import INFO, WARNING

from gradnet.errors.wording import duration, first_few
from gradnet.protocol.actions import Outbox
from gradnet.protocol.coordinator.members import MemberRecord, Membership, Validity
from gradnet.protocol.coordinator.state_transfer import CoordinatorStateTransfer
from gradnet.protocol.coordinator.step import Step
from gradnet.protocol.history import History
from gradnet.settings.models import CoordinatorConfig

_OWN_STEPS = 3  # A member is hung after `timeout`, or after this many of its own steps if longer.


@dataclass(eq=False)
class Hangs:
    _config: CoordinatorConfig
    _members: Membership
    _history: History
    _transfer: CoordinatorStateTransfer
    _out: Outbox
    taken_over: bool = False
    """A joiner has taken over from hung members, and no step has committed since."""
    _timeouts: int = 1  # A member is hung after this many times `timeout`.

    def progressed(self, member: MemberRecord, delivered_step: int = 0) -> None:
        """The member's loop has done something."""
        if member.hung:
            self._out.log(INFO, f"the loop of {member.name} moves again", "recovered", member.name)
        member.progressed(delivered_step)

    def tick(self, step: Step | None, seconds: float) -> None:
        """A member that waits for the group isn't idle, unless it owes a snapshot meanwhile."""
        handed_in = step.contributions if step else {}
        owing, wanted = self._transfer.owing_snapshot(), bool(self._transfer.without_snapshot())
        for member in self._members.by_name.values():
            if member.needs_state or (member.name in handed_in and member not in owing):
                continue
            member.idled(seconds)
            # A long step is no hang for as long as it keeps nobody waiting.
            has_state = member.validity is not Validity.STATELESS
            matters = member.presence == "behind" or (wanted and has_state)
            if matters and not member.hung and self._overdue(member):
                member.declare_hung()
                self._out.log(WARNING, complaint([member]), "straggling", member.name)

    def begin_takeover(self, holders: list[MemberRecord], successor: str) -> str:
        """A joiner's own state replaces that of `holders`. Returns the words for the log."""
        self._timeouts *= 2  # Peers that are merely slow must not keep ousting each other.
        self.taken_over = True
        return f"{complaint(holders)}; the run goes on from the state of {successor}"

    def continue_takeover(self) -> None:
        """This run replaces one in which a takeover began."""
        self.taken_over = True

    def committed(self) -> None:
        self.taken_over = False

    def holders(self) -> list[MemberRecord]:
        """The members whose state a newcomer must take, in place of bringing its own."""
        valid = self._members.having(Validity.VALID)
        return [member for member in valid if not (self.taken_over and member.hung)]

    def stuck_holders(self) -> list[MemberRecord]:
        """The members that hold the run's state, if the loops of all stand still."""
        holders = self._members.having(Validity.VALID, Validity.UNVERIFIED)
        return holders if all(map(self._overdue, holders)) else []

    def successor(self, holders: list[MemberRecord]) -> MemberRecord | None:
        """The joiner whose own state can stand in for that of `holders`, at no loss of training.

        Peers that crashed together return at about the same time, so the first of them waits
        `heartbeat_timeout` for one with a later checkpoint.
        """
        waiting = self._transfer.without_snapshot()
        waited_enough = self._transfer.without_snapshot(self._config.heartbeat_timeout)
        if self._transfer.loading or not waited_enough:
            return None
        sound = [joiner for joiner in waiting if not joiner.suspect]
        best = max(sound, key=lambda joiner: joiner.delivered_step, default=None)
        # A state from just before the oldest retained result will do: the rest is replayed.
        enough = min(max(member.delivered_step for member in holders), self._history.oldest - 1)
        return best if best and best.delivered_step >= max(enough, 1) else None

    def hopeless(self, holders: list[MemberRecord]) -> list[MemberRecord]:
        """The joiners that have waited `catch_up_timeout` for `holders` to move."""
        limit = self._config.catch_up_timeout
        return (
            self._transfer.without_snapshot(limit) if all(h.idle >= limit for h in holders) else []
        )

    def _overdue(self, member: MemberRecord) -> bool:
        limit = self._timeouts * self._config.timeout
        return member.idle >= max(limit, _OWN_STEPS * (member.compute_seconds or 0.0))


def complaint(members: list[MemberRecord]) -> str:
    names = first_few([member.name for member in members])
    idle = min(member.idle for member in members)
    return f"the loop of {names} seems hung: it has done nothing for {duration(idle)}"
