"""A peer's side of state transfers, as joiner and as donor."""

from collections.abc import Callable
from typing import Any

from gradnet.protocol import messages as m
from gradnet.protocol.actions import DownloadState, PeerAction, Tell, UploadState
from gradnet.protocol.fields import Position


class PeerStateTransfer:
    def __init__(self, act: Callable[[PeerAction], None]) -> None:
        self.wanting = False
        """The caller's state is not the group's."""
        self.snapshot: m.Snapshot | None = None
        """The one that is on its way, or here."""
        self.payload: Any = None
        self.loading: m.Snapshot | None = None
        self.requests: list[int] = []
        """The transfers that wait for a snapshot of the caller's state."""
        self._act = act
        self._asked = False

    def want(self) -> None:
        self.wanting = True
        self.forget()

    def ask(self) -> None:
        if self.wanting and not self._asked:
            self._asked = True
            self._act(Tell(m.NeedState()))

    def download(self, snapshot: m.Snapshot) -> None:
        self.snapshot, self.payload = snapshot, None
        self._act(DownloadState(snapshot))

    def arrived(self, snapshot: m.Snapshot, payload: Any) -> None:
        if snapshot is self.snapshot:
            self.payload = payload

    def broke(self, snapshot: m.Snapshot, reason: str) -> None:
        if snapshot is self.snapshot:
            self.snapshot = None
            self._act(Tell(m.TransferBroke(snapshot.transfer, reason)))

    def begin_loading(self) -> Any:
        payload, self.payload, self.loading = self.payload, None, self.snapshot
        return payload

    def donate(self, position: Position, payload: Any, nbytes: int, checksum: int) -> None:
        while self.requests:
            transfer = self.requests.pop()
            self._act(Tell(m.Snapshot(transfer, position, nbytes, checksum)))
            self._act(UploadState(transfer, payload))

    def decline(self, reason: str) -> None:
        while self.requests:
            self._act(Tell(m.TransferBroke(self.requests.pop(), reason)))

    def forget(self) -> None:
        """No transfer that was under way or asked for is any longer."""
        if self.snapshot:
            self._act(DownloadState(None))
        self.snapshot = self.payload = None
        self.requests, self._asked = [], False
