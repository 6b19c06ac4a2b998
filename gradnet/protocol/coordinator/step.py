"""The open step: who has handed in, who is awaited, and for how long."""

from dataclasses import dataclass, field

from gradnet.monitor.reports import PeerRecord
from gradnet.protocol.coordinator.attempt import Attempt
from gradnet.protocol.coordinator.layouts import Layouts
from gradnet.protocol.messages import Contribute
from gradnet.protocol.timing import MIN_RATE
from gradnet.tensors.layout import Layout


@dataclass(slots=True)
class Step:
    number: int
    opened_at: float
    compute_seconds: float | None = None
    parts: dict[str, PeerRecord] = field(default_factory=dict)
    pending: set[str] = field(default_factory=set)
    """Awaited members that have not handed in."""
    contributions: dict[str, Contribute] = field(default_factory=dict)
    """From present members, in order of arrival. One that came during an attempt waits here in
    case there is another."""
    non_finite: set[str] = field(default_factory=set)
    unusable: set[str] = field(default_factory=set)
    """Contributions that are empty, non-finite or made from samples that aren't theirs."""
    stalled: set[str] = field(default_factory=set)
    """Left out in mid-upload. They get another chance if the step can't close without them."""
    breaks: dict[str, int] = field(default_factory=dict)
    """How often each peer's upload broke."""
    layout: Layout | None = None
    """What the contributions agree on."""
    disputed: bool = False
    """Whether they disagree. That is about tensors which no commit has settled."""
    attempt: Attempt | None = None
    attempts: int = 0
    reducer_failures: int = 0
    """How many of them failed at a reducer other than the coordinator."""
    weightless: dict[str, Contribute] | None = None
    """Once it has closed with nothing to sum: the usable contributions, which weigh nothing."""
    compared: set[str] = field(default_factory=set)
    """The contributors whose sketches have been compared."""
    headroom: float = 1.0
    """The power of two by which the reducer scales down a sum that fits only once clipped."""
    clip_factors: dict[str, float] = field(default_factory=dict)
    """For the contributions that an attempt found to be over `max_peer_norm`."""
    clips: dict[str, int] = field(default_factory=dict)
    """How many attempts each peer has cost in that way."""
    _waited: dict[str, float] = field(default_factory=dict)
    _needed: set[str] = field(default_factory=set)

    @property
    def failed(self) -> bool:
        return any(part.status == "failed" for part in self.parts.values())

    @property
    def handed_in(self) -> int:
        """The members that count towards `min_peers`."""
        return len(self.contributions) - len(self.stalled)

    @property
    def outcome(self) -> dict[str, Contribute] | None:
        """The contributions that its result holds, once nothing is left to do but commit."""
        # Committing only once the result is with all who need it means that losing a reducer
        # can't lose a committed step.
        if attempt := self.attempt:
            return attempt.contributions if attempt.finished else None
        return self.weightless

    def needs(self, starved: set[str]) -> set[str]:
        """The peers that hold it up. `starved` names the uploads for which the reducer waits."""
        if attempt := self.attempt:
            return attempt.downloading if attempt.reduced else attempt.uploading & starved
        return self.pending if self.contributions else set()

    def expect(self, name: str) -> None:
        """Wait for `name`, unless it has handed in."""
        if name not in self.contributions and name not in self.pending:
            self.pending.add(name)
            self.parts[name] = PeerRecord()
            self.reset_clock(name)

    def add(self, name: str, contribution: Contribute, now: float) -> None:
        self.pending.discard(name)
        self.contributions[name] = contribution
        if contribution.empty:
            self.unusable.add(name)
        self.reset_clock(name)
        if self.attempt is None:
            self.record_handing_in(name, now)

    def record_handing_in(self, name: str, now: float) -> None:
        contribution, after = self.contributions[name], now - self.opened_at
        part = self.parts[name] = PeerRecord("sending", None, contribution.weight, after)
        if contribution.data is not None:
            part.status, part.received_after = "received", after

    def fail(self, name: str, reason: str) -> None:
        self.pending.discard(name)
        part = self.parts.setdefault(name, PeerRecord())
        part.status, part.reason = "failed", reason

    def withdraw(self, name: str, layouts: Layouts) -> None:
        """Forget the contribution of `name`, and whatever it alone added to the layout."""
        self.pending.discard(name)
        self.non_finite.discard(name)
        self.unusable.discard(name)
        self.stalled.discard(name)
        self.clip_factors.pop(name, None)
        if self.contributions.pop(name, None):
            self.layout, _ = layouts.merge(layouts.settled, self.contributions)

    def reset_clock(self, name: str) -> None:
        self._waited.pop(name, None)
        self._needed.discard(name)

    def credit(self, name: str, nbytes: int) -> None:
        """Wind back the clock of a peer that moved `nbytes`."""
        if name in self._waited:
            self._waited[name] = max(0.0, self._waited[name] - nbytes / MIN_RATE)

    def stalling(self, timeout: float) -> set[str]:
        """Those who are needed now, and have kept the step waiting for more than a moment."""
        moment = min(1.0, timeout / 20)
        return {name for name in self._needed if self._waited.get(name, 0.0) >= moment}

    def run_clocks(self, needed: set[str], seconds: float, timeout: float) -> list[str]:
        """Charge `seconds` to those needed now and at the last call. Return who is overdue."""
        for name in needed & self._needed:
            self._waited[name] = self._waited.get(name, 0.0) + seconds
        self._needed = set(needed)
        return sorted(name for name in needed if self._waited.get(name, 0.0) >= timeout)
