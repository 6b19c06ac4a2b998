"""Who is a member of a run, and who was."""

from dataclasses import dataclass

from gradnet.reports import PeerReport, PeerState

_DEPARTED_KEPT = 256


@dataclass(slots=True)
class Seat:
    """One peer, as the coordinator sees it."""

    name: str
    link: str
    address: str
    joined_at: float
    heard_at: float
    state: PeerState
    reason: str | None = None
    left_out_of: int = 0
    """The last step that went on without it."""
    contributions: int = 0
    failures: int = 0
    last_step: int | None = None


class Roster:
    def __init__(self) -> None:
        self.members: dict[str, Seat] = {}
        """By name, oldest first."""
        self.by_link: dict[str, Seat] = {}
        self.lost = 0
        self._departed: dict[str, Seat] = {}

    def __len__(self) -> int:
        return len(self.members)

    def add(self, seat: Seat) -> None:
        if earlier := self._departed.pop(seat.name, None):
            seat.contributions, seat.failures = earlier.contributions, earlier.failures
            seat.last_step = earlier.last_step
        self.members[seat.name] = self.by_link[seat.link] = seat

    def remove(self, seat: Seat, reason: str | None) -> None:
        """Without a reason the peer left in good order."""
        del self.members[seat.name], self.by_link[seat.link]
        seat.state, seat.reason = ("lost" if reason else "left"), reason
        self.lost += reason is not None
        self._departed[seat.name] = seat
        if len(self._departed) > _DEPARTED_KEPT:
            del self._departed[next(iter(self._departed))]

    def active(self) -> list[str]:
        return [seat.name for seat in self.members.values() if seat.state == "active"]

    def credit(self, name: str, step: int, aggregated: bool) -> None:
        """Count a peer's part in a committed step."""
        if seat := self.members.get(name) or self._departed.get(name):
            if aggregated:
                seat.contributions += 1
                seat.last_step = step
            else:
                seat.failures += 1

    def report(self) -> list[PeerReport]:
        seats = sorted((self._departed | self.members).items())
        return [PeerReport.model_validate(seat, from_attributes=True) for _, seat in seats]
