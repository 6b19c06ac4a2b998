"""Where the coordinator's state machine puts the actions that it asks for."""

from logging import INFO, WARNING

from gradnet.monitor.reports import EventKind
from gradnet.protocol.actions import Close, CoordinatorAction, Log, Send
from gradnet.protocol.messages import Code, Dismissed, FromCoordinator


class Outbox:
    def __init__(self) -> None:
        self._actions: list[CoordinatorAction] = []

    def add(self, action: CoordinatorAction) -> None:
        self._actions.append(action)

    def send(self, channel_id: str, message: FromCoordinator) -> None:
        self._actions.append(Send(channel_id, message))

    def dismiss(self, channel_id: str, code: Code, reason: str) -> None:
        self._actions += [Send(channel_id, Dismissed(code, reason)), Close(channel_id)]

    def log(
        self, level: int, text: str, kind: EventKind | None = None, peer: str | None = None
    ) -> None:
        self._actions.append(Log(level, text, kind, peer))

    def gone(self, who: str, name: str, reason: str | None, tail: str = "") -> None:
        """Log that a node is gone; without a reason, in good order."""
        if reason:
            self.log(WARNING, f"{who} is lost: {reason}{tail}", "lost", name)
        else:
            self.log(INFO, f"{who} left{tail}", "left", name)

    def take(self) -> list[CoordinatorAction]:
        """The actions since the last call, to be carried out in order."""
        actions, self._actions = self._actions, []
        return actions
