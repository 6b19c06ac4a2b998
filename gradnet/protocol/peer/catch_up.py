"""How a peer that is behind gets to the latest step, and has steps wait for it again."""

from gradnet.errors import GradnetError, OutOfStepError
from gradnet.protocol import messages as m
from gradnet.protocol.actions import Fetch
from gradnet.protocol.fields import Position
from gradnet.protocol.history import Delivery
from gradnet.protocol.peer.results import Results
from gradnet.protocol.peer.state_transfer import PeerStateTransfer
from gradnet.protocol.peer.uplink import Uplink

_MAX_FETCHES = 3  # In a row that fail, while the control channel is well.


class CatchUp:
    def __init__(self, results: Results, sync: PeerStateTransfer, uplink: Uplink) -> None:
        self._inbox = results
        self._sync = sync
        self._uplink = uplink
        self._fetch_failures = 0
        self._last_fetched = 0
        self._unanswered = 0  # `CaughtUp` messages.
        self._following: m.Following | None = None  # The last one sent.
        self._last_transfer = 0  # On this link. A `Snapshot` that comes again is void.

    @property
    def current(self) -> bool:
        """Whether the caller stands at the latest step, so that its gradient is of use."""
        return not self._sync.wanting and self._inbox.handed.step == self._inbox.latest

    @property
    def done(self) -> bool:
        """Whether no further result is known of, or about to be."""
        if self._sync.wanting:
            return True  # Nothing can follow on the caller's state.
        return self.current and (not self._unanswered or self._uplink.error is not None)

    def advance(self) -> None:
        """Fetch the results that are missing, unless no state is in sight to apply them to."""
        if self._uplink.up and (self._sync.snapshot or not self._sync.wanting):
            if fetch := self._inbox.fetch():
                self._uplink.add(fetch)
            self.report_progress()

    def fetched(self, delivery: Delivery) -> bool:
        """Returns whether there is room for another."""
        self._fetch_failures, self._last_fetched = 0, delivery.commit.step
        self._inbox.store(delivery)
        return self._inbox.has_room(self._inbox.held.step + 1)

    def fetch_ended(self, error: GradnetError | None) -> bool:
        """Returns whether to go on fetching."""
        self._inbox.fetching = False
        self._fetch_failures += error is not None
        return not isinstance(error, OutOfStepError) and self._fetch_failures < _MAX_FETCHES

    def handed(self, step: int, included: bool) -> None:
        # A contributor that had to fetch its result may have been given up on while downloading.
        if not included or step == self._last_fetched:
            self.announce()

    def announce(self) -> None:
        """Ask to be awaited, if the peer has caught up."""
        if self.current and self._uplink.up and not self._inbox.away:
            self._inbox.joining = False
            self.claim()

    def claim(self) -> None:
        """Ask to be awaited, as one that stands at the latest step."""
        self._unanswered += 1
        self._uplink.tell(m.CaughtUp(self._inbox.latest))

    def answered(self) -> None:
        self._unanswered = max(0, self._unanswered - 1)

    def want_state(self, position: Position) -> None:
        """No result is of use to the state that the caller has, at `position`."""
        self._uplink.add(Fetch(range(0)))
        self._inbox.restart(position, self._inbox.latest)
        self._sync.want()

    def follow(self, snapshot: m.Snapshot) -> bool:
        """Download it, and the results after it. Returns false if it is out of turn."""
        if snapshot.transfer <= self._last_transfer:
            return True
        if self._sync.wanting:
            self._last_transfer = snapshot.transfer
            self._uplink.add(Fetch(range(0)))
            self._inbox.restart(snapshot.position, self._inbox.latest, joining=True)
            self._sync.download(snapshot)
        return self._sync.wanting

    def report_progress(self) -> None:
        if self._inbox.joining:
            handed = None if self._sync.wanting else self._inbox.handed.step
            progress = m.Following(self._inbox.held.step, handed)
            if progress != self._following:
                self._following = progress
                self._uplink.tell(progress)

    def disconnected(self) -> None:
        self._unanswered = self._fetch_failures = self._last_transfer = 0
        self._following = None
        self._inbox.forget_beyond_held()
        self._inbox.joining = False
        self._sync.forget()
