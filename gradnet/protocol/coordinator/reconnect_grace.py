"""Members that have vanished, and may yet return."""

from collections.abc import Iterable


class ReconnectGrace:
    """Each has `grace` seconds. Steps wait only for those that are known not to be at fault."""

    def __init__(self, grace: float) -> None:
        self._grace = grace
        self._deadlines: dict[str, float] = {}
        self._recovery_ends: float | None = None
        self._lasting = False
        self.blind = False
        """The coordinator is recovering, and doesn't know who its members were."""

    @property
    def names(self) -> list[str]:
        return sorted(self._deadlines)

    @property
    def recovering(self) -> bool:
        """Whether to hold steps and leases: someone may return with a commit, or with a lease."""
        return self._recovery_ends is not None and (self.blind or bool(self._deadlines))

    @property
    def blameless(self) -> bool:
        """The coordinator stood still a moment ago, so whoever hangs up now has good reason."""
        return self._lasting

    def add(self, name: str, now: float) -> None:
        self._deadlines[name] = now + self._grace

    def discard(self, name: str) -> None:
        self._deadlines.pop(name, None)

    def recover(self, names: Iterable[str] | None, now: float) -> None:
        """Hold steps for `names`, and for whoever vanishes soon. `None` stands for anyone."""
        self._recovery_ends = now + self._grace
        self.blind = names is None
        for name in names or ():
            self.add(name, now)

    def hold_steps_for(self, name: str, now: float) -> None:
        """Its connection was given up through no fault of its own, which mustn't cost its batch."""
        self.add(name, now)
        self._recovery_ends = now + self._grace

    def thawed(self, now: float) -> None:
        """The coordinator stood still. It may commit a step before it finds that peers hung up."""
        self.recover(None if self.blind else self.names, now)
        self._lasting = True

    def committed(self) -> None:
        """A recovery is over with its first commit: later losses are ordinary ones."""
        if not self._lasting:
            self._recovery_ends, self.blind = None, False

    def tick(self, now: float) -> None:
        self._deadlines = {name: end for name, end in self._deadlines.items() if now < end}
        if self._recovery_ends is not None and now >= self._recovery_ends:
            self._recovery_ends, self.blind, self._lasting = None, False, False
