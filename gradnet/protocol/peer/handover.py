"""A peer's half of a handover: it offers its state as it leaves, or takes that of one that does."""

from collections.abc import Callable
from dataclasses import dataclass

from gradnet.protocol import messages as m
from gradnet.protocol.peer.state_transfer import PeerStateTransfer


@dataclass(eq=False)
class PeerHandover:
    _transfer: PeerStateTransfer
    _tell: Callable[[m.FromPeer], None]
    leaving: bool = False
    """It has said `Leave` with an offer. The coordinator hangs up, at once or after `Stay`."""
    staying: bool = False
    receiving: bool = False
    """The state of a peer that leaves is on its way here, or waits for the caller to load it."""
    _owes_answer: bool = False

    def leave(self, step: int) -> None:
        self.leaving = True
        self._tell(m.Leave(step))

    def stay(self) -> None:
        self.staying = True

    def offered(self) -> None:
        self._owes_answer = self.receiving = True

    def disconnected(self) -> None:
        self._owes_answer = self.receiving = False

    def advance(self) -> None:
        transfer = self._transfer
        self.receiving &= transfer.needed
        if not self._owes_answer:
            return
        if transfer.needed and transfer.payload is None and not transfer.loading:
            transfer.ask()
        else:
            self._owes_answer = False
            self._tell(m.Served())
