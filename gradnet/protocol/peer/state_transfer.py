"""A peer's half of state transfers: as a joiner it loads a snapshot, and as a donor gives one."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from gradnet.protocol import messages as m
from gradnet.protocol.actions import Cancel, DownloadState, Fetch, PeerAction, UploadState
from gradnet.protocol.fields import Position
from gradnet.protocol.peer.results import Results


@dataclass(eq=False)
class PeerStateTransfer:
    _results: Results
    _act: Callable[[PeerAction], None]
    _tell: Callable[[m.FromPeer], None]
    needed: bool = False
    """The caller's state is not the group's."""
    snapshot: m.Snapshot | None = None
    """The one that is being downloaded, or whose `payload` is here."""
    payload: Any = None
    loading: m.Snapshot | None = None
    donations: list[m.SnapshotRequest] = field(default_factory=list)
    """The requests that wait for a snapshot of the caller's state."""
    _asked: bool = False
    _last_transfer: int = 0  # On this control channel.
    _progress: m.Following | None = None  # The last one sent.

    def welcomed(self) -> None:
        """The new `Welcome` alone decides whether the state is needed."""
        self.needed, self._last_transfer, self._progress = False, 0, None

    def cancel(self) -> None:
        """End all transfers, in both directions."""
        if self.snapshot:
            self._act(Cancel(DownloadState))
        self.snapshot = self.payload = None
        self.donations, self._asked = [], False

    # As a joiner

    def need(self, position: Position) -> None:
        """The caller's state at `position` must be replaced, so no result is of use to it."""
        self._restart_results(position, joining=False)
        self.needed = True
        self.cancel()

    @property
    def must_ask(self) -> bool:
        return self.needed and not self._asked

    def ask(self, inventory: bytes = b"") -> None:
        """The caller is ready to load a state."""
        if self.must_ask:
            self._asked = True
            self._tell(m.NeedState(inventory))

    def is_repeat(self, snapshot: m.Snapshot) -> bool:
        return snapshot.transfer <= self._last_transfer

    def download(self, snapshot: m.Snapshot) -> None:
        """Download `snapshot`, and meanwhile collect the results that follow it."""
        self._restart_results(snapshot.position, joining=True)
        self.snapshot, self.payload, self._last_transfer = snapshot, None, snapshot.transfer
        self._act(DownloadState(snapshot))

    def arrived(self, snapshot: m.Snapshot, payload: Any) -> None:
        if snapshot is self.snapshot:
            self.payload = payload

    def broke(self, snapshot: m.Snapshot, reason: str) -> None:
        if snapshot is self.snapshot:
            self.snapshot = None
            self._tell(m.TransferBroke(snapshot.transfer, reason))

    def begin_loading(self) -> Any:
        payload, self.payload, self.loading = self.payload, None, self.snapshot
        return payload

    def start_over(self) -> None:
        """The snapshot that `begin_loading` gave is of no use, and nothing of it was loaded."""
        self.loading = None
        self.cancel()

    def end_loading(self) -> Position:
        loaded, self.loading = self.loading, None
        assert loaded
        if loaded is self.snapshot:  # Else its transfer was cancelled, and another must follow.
            self.needed, self.snapshot = False, None
            self.report_progress()
        return loaded.position

    def report_progress(self) -> None:
        """From these reports the coordinator decides whether steps must wait for the joiner."""
        if self._results.joining:
            delivered_step = None if self.needed else self._results.delivered.step
            progress = m.Following(self._results.held.step, delivered_step)
            if progress != self._progress:
                self._progress = progress
                self._tell(progress)

    def _restart_results(self, start: Position, joining: bool) -> None:
        self._act(Cancel(Fetch))
        self._results.restart(start, self._results.latest, joining)

    # As a donor

    def requested(self, request: m.SnapshotRequest) -> None:
        if not self.needed:
            self.donations.append(request)

    def donate(
        self,
        requests: list[m.SnapshotRequest],
        position: Position,
        payload: Any,
        nbytes: int,
        checksum: int,
    ) -> None:
        """Answer those `requests` that still wait. A later one may need more of the state."""
        for request in [each for each in self.donations if each in requests]:
            self.donations.remove(request)
            self._tell(m.Snapshot(request.transfer, position, nbytes, checksum))
            self._act(UploadState(request.transfer, payload, request.joiner))

    def decline(self, reason: str) -> None:
        while self.donations:
            self._tell(m.TransferBroke(self.donations.pop().transfer, reason))
