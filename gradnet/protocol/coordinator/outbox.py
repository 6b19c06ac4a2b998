"""Where the coordinator's state machine puts the actions that it asks for."""

from logging import INFO, WARNING

from gradnet.protocol.actions import Close, CoordinatorAction, Log, Send
from gradnet.protocol.messages import Code, Dismissed, FromCoordinator
from gradnet.reports import EventKind


class Outbox:
    def __init__(self) -> None:
        self._actions: list[CoordinatorAction] = []

    def add(self, action: CoordinatorAction) -> None:
        self._actions.append(action)

    def send(self, link: str, message: FromCoordinator) -> None:
        self._actions.append(Send(link, message))

    def dismiss(self, link: str, code: Code, reason: str) -> None:
        self._actions += [Send(link, Dismissed(code, reason)), Close(link)]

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
