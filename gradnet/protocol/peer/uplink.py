"""A peer's tie to its coordinator, and the actions that its state machine asks for."""

from gradnet.errors import GradnetError
from gradnet.protocol.actions import Log, PeerAction, Tell
from gradnet.protocol.messages import FromPeer


class Uplink:
    def __init__(self) -> None:
        self.connected = False
        """The control channel is open, and `Welcome` has come on it."""
        self.error: GradnetError | None = None
        self._actions: list[PeerAction] = []

    @property
    def up(self) -> bool:
        return self.connected and not self.error

    def add(self, action: PeerAction) -> None:
        self._actions.append(action)

    def tell(self, message: FromPeer) -> None:
        """Without a channel it is dropped: the next `Hello` says all that matters."""
        if self.up:
            self._actions.append(Tell(message))

    def cut(self) -> None:
        """The channel is lost, and with it the point of all that was to be done over it."""
        self.connected = False
        self._actions = [action for action in self._actions if isinstance(action, Log)]

    def take(self) -> list[PeerAction]:
        """The actions since the last call, to be carried out in order."""
        actions, self._actions = self._actions, []
        return actions
