"""The last peer with the run's state stays, after its caller has closed it, to hand the state over.

Each member that is away, behind or joining is offered the state. Its node either finds that the
retained results will do, or downloads a snapshot, without waiting for its own caller.
"""

from dataclasses import dataclass, field
from logging import INFO, WARNING

from gradnet.errors.wording import duration, first_few
from gradnet.protocol import messages as m
from gradnet.protocol.actions import Outbox
from gradnet.protocol.coordinator.members import MemberRecord, Membership, Validity
from gradnet.protocol.history import History


@dataclass(slots=True)
class _Donor:
    member: MemberRecord
    step: int
    """Where its state stands."""
    waited: float = 0.0
    told: bool = False


@dataclass(eq=False)
class CoordinatorHandover:
    _limit: float
    _members: Membership
    _history: History
    _out: Outbox
    _donors: dict[str, _Donor] = field(default_factory=dict)
    _served: dict[str, bool] = field(default_factory=dict)  # For each member that has the offer.

    def __bool__(self) -> bool:
        return bool(self._donors)

    def keep(self, member: MemberRecord, step: int) -> bool:
        """Have a member that leaves with its state at `step` stay, if others may depend on it."""
        others = [other for other in self._stateful() if other is not member]
        if member.validity is not Validity.VALID or not others or any(map(self._trains, others)):
            return False
        self._members.mark(member, "left")
        self._donors.setdefault(member.name, _Donor(member, step))
        self._out.send(member.channel_id, m.Stay())
        return True

    def served(self, name: str) -> None:
        if name in self._served:
            self._served[name] = True

    def remove(self, name: str) -> None:
        self._donors.pop(name, None)
        self._served.pop(name, None)
        if not self._donors:
            self._served.clear()

    def tick(self, seconds: float) -> None:
        for donor in self._donors.values():
            donor.waited += seconds

    def advance(self) -> list[MemberRecord]:
        """Offer the state to those that have no offer yet. Returns the donors that may go."""
        oldest, pending = self._history.oldest, []
        for member in self._stateful():
            if member.name not in self._served:
                self._served[member.name] = False
                self._out.send(member.channel_id, m.StateOffer(oldest))
            if not (self._served[member.name] or self._trains(member)):
                pending.append(member)
        needy = first_few([member.name for member in pending if member.needs_state])
        released = []
        for donor in self._donors.values():
            name = donor.member.name
            if not pending or donor.step < oldest - 1:
                released.append(donor.member)
            elif donor.waited >= self._limit:
                released.append(donor.member)
                self._tell(donor, WARNING, f"{name} can't wait any longer to hand over its state")
            elif needy and not donor.told:
                donor.told, most = True, duration(self._limit)
                text = f"{name} stays to give its state to {needy}, for at most {most}"
                self._tell(donor, INFO, f"{text} (catch_up_timeout)")
        return released

    def _stateful(self) -> list[MemberRecord]:
        members = self._members.having(Validity.VALID, Validity.INVALID)
        return [member for member in members if member.name not in self._donors]

    def _trains(self, member: MemberRecord) -> bool:
        """Steps may also be waiting for a member that is still far behind."""
        near = max(member.delivered_step, member.last_step or 0) + 1 >= self._history.oldest
        return near and member.presence == "active" and member.validity is Validity.VALID

    def _tell(self, donor: _Donor, level: int, text: str) -> None:
        """At the donor it is always a warning: its user wonders why the program doesn't end."""
        self._out.log(level, text)
        self._out.send(donor.member.channel_id, m.Notice(text, warning=True))
