"""Who is a member of a run, and who was."""

import math
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Literal

from gradnet.monitor.outliers import Standing
from gradnet.monitor.reports import Cause, PeerRecord, PeerReport, PeerState

_DEPARTED_KEPT = 256

Sync = Literal["stateless", "unverified", "good", "wanting"]
"""Whether a peer's state is the group's. A founder's is `unverified` until it is compared."""


@dataclass(slots=True, eq=False)
class MemberRecord:
    """One peer, as the coordinator sees it."""

    name: str
    channel_id: str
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
        self.members: dict[str, MemberRecord] = {}
        self.by_channel: dict[str, MemberRecord] = {}
        self.unawaited: dict[str, MemberRecord] = {}
        """The members that are `behind` or `away`, so that no event has to look through all."""
        self.changes = 0
        """How often a member has come or gone."""
        self._departed: dict[str, MemberRecord] = {}

    def __len__(self) -> int:
        return len(self.members)

    def add(self, member: MemberRecord) -> None:
        if earlier := self._departed.pop(member.name, None):
            member.contributions, member.failures = earlier.contributions, earlier.failures
            member.last_step, member.repairs = earlier.last_step, earlier.repairs
            member.clipped, member.standing = earlier.clipped, earlier.standing
            member.weight, member.times_lost = earlier.weight, earlier.times_lost
        self.members[member.name] = self.by_channel[member.channel_id] = member
        self.mark(member, member.state)
        self.changes += 1

    def mark(self, member: MemberRecord, state: PeerState) -> None:
        member.state = state
        if state in ("behind", "away"):
            self.unawaited[member.name] = member
        else:
            self.unawaited.pop(member.name, None)

    def remove(self, member: MemberRecord, reason: str | None) -> None:
        """Without a reason the peer left in good order."""
        del self.members[member.name], self.by_channel[member.channel_id]
        self.mark(member, "left")
        self.changes += 1
        member.waited_for, member.straggling, member.hung = 0.0, None, False
        if reason:
            self.mark_lost(member, reason)
        self._departed[member.name] = member
        if len(self._departed) > _DEPARTED_KEPT:
            del self._departed[next(iter(self._departed))]

    def mark_lost(self, member: MemberRecord, reason: str) -> None:
        """Count against a peer that it is no longer a member."""
        member.state, member.reason = "lost", reason
        member.times_lost += 1

    def last_named(self, name: str) -> MemberRecord | None:
        return self.members.get(name) or self._departed.get(name)

    def active(self) -> list[str]:
        return [member.name for member in self.members.values() if member.state == "active"]

    def having(self, *sync: Sync) -> list[MemberRecord]:
        """The members whose state is one of `sync`, oldest first."""
        members = [member for member in self.members.values() if member.sync in sync]
        return sorted(members, key=attrgetter("joined_at"))

    def credit(self, name: str, step: int, part: PeerRecord) -> None:
        """Count a peer's part in a committed step."""
        if member := self.last_named(name):
            if part.status == "aggregated":
                member.contributions += 1
                member.weight += part.weight or 0.0
                member.last_step = step
            else:
                member.failures += 1

    def report(self) -> list[PeerReport]:
        members = sorted((self._departed | self.members).items())
        return [PeerReport.model_validate(member, from_attributes=True) for _, member in members]
