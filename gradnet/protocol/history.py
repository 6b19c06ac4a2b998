"""The committed results that the coordinator holds or can recall, for peers that are behind."""

from collections import deque
from dataclasses import replace
from typing import Any, NamedTuple

from gradnet.protocol.fields import Position
from gradnet.protocol.messages import Commit
from gradnet.tensors.compaction import LayoutCompactor

_ALWAYS_KEPT = 2  # A peer can download one result while the group makes the next.


class Delivery(NamedTuple):
    """A commit and the result's bytes. The state machines pass the bytes on and never read them."""

    commit: Commit
    payload: Any

    @property
    def whole(self) -> bool:
        """False if the coordinator lacks the bytes: it never collected them, or has restarted."""
        return self.payload is not None or self.commit.skipped

    @property
    def replayable(self) -> bool:
        return self.whole or self.commit.kept

    @property
    def nbytes(self) -> int:
        """What it takes of `retain_bytes`, here or on a peer that keeps it."""
        return (self.commit.nbytes if self.replayable else 0) + len(self.commit.note)

    def compacted(self, compactor: LayoutCompactor) -> "Delivery":
        """An equal delivery for keeping, whose layout takes little memory."""
        layout = compactor.compact(self.commit.layout)
        if layout is self.commit.layout:
            return self
        return Delivery(replace(self.commit, layout=layout), self.payload)


class History:
    """The most recent results, bounded in number and in bytes."""

    def __init__(self, start: Position, max_steps: int, max_bytes: int) -> None:
        self.position = start
        self.nbytes = 0
        """Held here, or on each peer that keeps the results."""
        self._base = start  # The position before the oldest result that is kept.
        self._last_gap = self._last_kept = 0
        self._max_steps = max_steps
        self._max_bytes = max_bytes
        self._kept: deque[Delivery] = deque()
        self._sizes: deque[int] = deque()  # To compute a size again would unfold its layout.
        self._compactor = LayoutCompactor()

    @property
    def latest(self) -> int:
        return self.position.step

    @property
    def digest(self) -> str:
        return self.position.digest

    @property
    def oldest(self) -> int:
        """The oldest step from which a peer can be replayed without a gap."""
        return max(self._base.step, self._last_gap) + 1

    @property
    def oldest_held(self) -> int:
        """As `oldest`, but without the results that only peers keep."""
        return max(self.oldest, self._last_kept + 1)

    def append(self, delivery: Delivery) -> None:
        self._kept.append(delivery.compacted(self._compactor))
        self._sizes.append(delivery.nbytes)
        self.position = delivery.commit.position
        self.nbytes += self._sizes[-1]
        if not delivery.replayable:
            self._last_gap = self.latest
        elif not delivery.whole:
            self._last_kept = self.latest
        while self._too_much(len(self._kept), self.nbytes):
            self._base = self._kept.popleft().commit.position
            self.nbytes -= self._sizes.popleft()

    def get(self, step: int) -> Delivery | None:
        """The result of `step`, if it is held whole."""
        delivery = self._find(step)
        return delivery if delivery and delivery.whole else None

    def commit(self, step: int) -> Commit | None:
        delivery = self._find(step)
        return delivery.commit if delivery else None

    def position_after(self, step: int) -> Position | None:
        if commit := self.commit(step):
            return commit.position
        return self._base if step == self._base.step else None

    def would_drop(self, step: int, nbytes: int) -> bool:
        """Whether appending a result of `nbytes` would push out that of `step`."""
        if not self.oldest <= step <= self.latest:
            return False
        count = self.latest - step + 2
        return self._too_much(count, count * (nbytes + len(self._kept[-1].commit.note)))

    def _find(self, step: int) -> Delivery | None:
        index = step - self._base.step - 1
        return self._kept[index] if 0 <= index < len(self._kept) else None

    def _too_much(self, count: int, nbytes: int) -> bool:
        return count > _ALWAYS_KEPT and (count > self._max_steps or nbytes > self._max_bytes)
