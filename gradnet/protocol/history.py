"""The committed results that the coordinator still holds, for peers that are behind."""

from collections import deque
from typing import Any, NamedTuple

from gradnet.protocol.messages import Commit

_ALWAYS_KEPT = 2  # A peer can download one result while the group makes the next.


class Delivery(NamedTuple):
    """A commit and the result's bytes. The state machines pass the bytes on and never read them."""

    commit: Commit
    payload: Any


class History:
    """The most recent results, bounded in number and in bytes."""

    def __init__(self, latest: int, max_steps: int, max_bytes: int) -> None:
        self.latest = latest
        self.digest = ""
        self.nbytes = 0
        self._max_steps = max_steps
        self._max_bytes = max_bytes
        self._kept: deque[Delivery] = deque()

    @property
    def oldest(self) -> int:
        """The first step whose result a peer can still be handed."""
        return self.latest + 1 - len(self._kept)

    def append(self, delivery: Delivery) -> None:
        self._kept.append(delivery)
        self.latest, self.digest = delivery.commit.step, delivery.commit.digest
        self.nbytes += delivery.commit.nbytes
        while len(self._kept) > _ALWAYS_KEPT and (
            len(self._kept) > self._max_steps or self.nbytes > self._max_bytes
        ):
            self.nbytes -= self._kept.popleft().commit.nbytes

    def get(self, step: int) -> Delivery | None:
        return self._kept[step - self.oldest] if self.oldest <= step <= self.latest else None

    def digest_before(self, step: int) -> str | None:
        """The digest on which `step` builds, or `None` if a peer can't go on from there."""
        if step == self.latest + 1:
            return self.digest
        delivery = self.get(step)
        return delivery.commit.previous if delivery else None
