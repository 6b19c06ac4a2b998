"""Who is a member of a run, and who was."""

import math
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Literal

from gradnet.protocol.coordinator.outliers import Standing
from gradnet.reports import Cause, PeerRecord, PeerReport, PeerState

_DEPARTED_KEPT = 256

Sync = Literal["stateless", "unverified", "good", "wanting"]
"""Whether a peer's state is the group's. A founder's is `unverified` until it is compared."""


@dataclass(slots=True, eq=False)
class Seat:
    """One peer, as the coordinator sees it."""

    name: str
    link: str
    address: str
    joined_at: float
    heard_at: float
    state: PeerState
    """Changed through `Roster.mark` alone."""
    instance: str
    sync: Sync
    profile: bytes | None
    reason: str | None = None
    left_out_of: int = 0
    """The last step that went on without it."""
    last_number: int = 0
    """That of its last `Contribute`."""
    suspect: bool = False
    """Its last batch was non-finite, which its state may be to blame for. Or it has drifted."""
    handed: int = 0
    """The step at which its own state stands, as far as it has said."""
    idle: float = 0.0
    """Seconds for which its loop has done nothing, not counting those spent waiting for others."""
    hung: bool = False
    contributions: int = 0
    failures: int = 0
    repairs: int = 0
    times_lost: int = 0
    last_step: int | None = None
    weight: float = 0.0
    compute_seconds: float | None = None
    transit_seconds: float = 0.0
    """What the last commit and its own handing in spent on the way."""
    waited_for: float = 0.0
    straggling: Cause | None = None
    clipped: int = 0
    standing: Standing = field(default_factory=Standing)

    def handed_in(self, after: float | None, own: float | None) -> None:
        """That was `after` seconds from the last commit, of which `own` passed at the peer."""
        self.compute_seconds = after if after is None or own is None else min(after, own)
        self.transit_seconds = (after or 0.0) - (self.compute_seconds or 0.0)

    @property
    def needs_state(self) -> bool:
        return self.sync == "wanting"

    @property
    def distance(self) -> float | None:
        mean = self.standing.log_distance
        return math.exp(mean.value) if mean.steps else None

    @property
    def cosine(self) -> float | None:
        return self.standing.cosine.value if self.standing.cosine.steps else None

    @property
    def outlier(self) -> bool:
        return self.standing.outlier is not None


class Roster:
    def __init__(self) -> None:
        self.members: dict[str, Seat] = {}
        self.by_link: dict[str, Seat] = {}
        self.unawaited: dict[str, Seat] = {}
        """The members that are `behind` or `away`, so that no event has to look through all."""
        self.changes = 0
        """How often a member has come or gone."""
        self._departed: dict[str, Seat] = {}

    def __len__(self) -> int:
        return len(self.members)

    def add(self, seat: Seat) -> None:
        if earlier := self._departed.pop(seat.name, None):
            seat.contributions, seat.failures = earlier.contributions, earlier.failures
            seat.last_step, seat.repairs = earlier.last_step, earlier.repairs
            seat.clipped, seat.standing = earlier.clipped, earlier.standing
            seat.weight, seat.times_lost = earlier.weight, earlier.times_lost
        self.members[seat.name] = self.by_link[seat.link] = seat
        self.mark(seat, seat.state)
        self.changes += 1

    def mark(self, seat: Seat, state: PeerState) -> None:
        seat.state = state
        if state in ("behind", "away"):
            self.unawaited[seat.name] = seat
        else:
            self.unawaited.pop(seat.name, None)

    def remove(self, seat: Seat, reason: str | None) -> None:
        """Without a reason the peer left in good order."""
        del self.members[seat.name], self.by_link[seat.link]
        self.mark(seat, "left")
        self.changes += 1
        seat.waited_for, seat.straggling, seat.hung = 0.0, None, False
        if reason:
            self.mark_lost(seat, reason)
        self._departed[seat.name] = seat
        if len(self._departed) > _DEPARTED_KEPT:
            del self._departed[next(iter(self._departed))]

    def mark_lost(self, seat: Seat, reason: str) -> None:
        """Count against a peer that it is no longer a member."""
        seat.state, seat.reason = "lost", reason
        seat.times_lost += 1

    def last_named(self, name: str) -> Seat | None:
        return self.members.get(name) or self._departed.get(name)

    def active(self) -> list[str]:
        return [seat.name for seat in self.members.values() if seat.state == "active"]

    def having(self, *sync: Sync) -> list[Seat]:
        """The members whose state is one of `sync`, oldest first."""
        seats = [seat for seat in self.members.values() if seat.sync in sync]
        return sorted(seats, key=attrgetter("joined_at"))

    def credit(self, name: str, step: int, part: PeerRecord) -> None:
        """Count a peer's part in a committed step."""
        if seat := self.last_named(name):
            if part.status == "aggregated":
                seat.contributions += 1
                seat.weight += part.weight or 0.0
                seat.last_step = step
            else:
                seat.failures += 1

    def report(self) -> list[PeerReport]:
        seats = sorted((self._departed | self.members).items())
        return [PeerReport.model_validate(seat, from_attributes=True) for _, seat in seats]
