"""Which steps a peer's gradients were in, and a warning when they keep going unused."""

from collections.abc import Callable
from logging import WARNING

from gradnet.protocol.actions import Log
from gradnet.protocol.messages import Commit

_WARN_AT = (3, 30, 300, 3000)


class Participation:
    def __init__(self, name: str, instance: str, log: Callable[[Log], None]) -> None:
        self.included = 0
        self.missed = 0
        self.contributed = 0
        """The last step to which a contribution went."""
        self.excused = 0
        """A step whose contribution, if it is unused, wasn't so for being late."""
        self._name = name
        self._instance = instance
        self._log = log
        self._wasted = 0  # Gradients in a row that came too late.

    def too_late(self, step: int) -> None:
        if step != self.contributed:
            self._waste()

    def handed(self, commit: Commit) -> bool:
        """Count a result, and return whether the peer's contribution is in it."""
        contributed = self.contributed == commit.step
        if contributed and commit.includes(self._name, self._instance):
            self.included += 1
            self._wasted = 0
            return True
        self.missed += 1
        if contributed and self.excused != commit.step:
            self._waste()
        return False

    def _waste(self) -> None:
        self._wasted += 1
        if self._wasted in _WARN_AT:
            text = (
                f"{self._name} was left out {self._wasted} times in a row. After each aggregate, "
                "apply the results of missed() before computing the next gradient. If this peer "
                "is just slow, raise the coordinator's timeout or set target_weight"
            )
            self._log(Log(WARNING, text))
