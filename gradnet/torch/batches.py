"""The batches that a sampler has given out, until the training loop has trained on them."""

from collections import deque
from collections.abc import Callable, Iterable
from math import inf

from gradnet.peer.inner import InnerPeer
from gradnet.peer.lease import Lease


class LentBatches:
    """Tells which leases belong to the gradient that the loop hands in."""

    def __init__(self, peer: Callable[[], InnerPeer]) -> None:
        self.has_sampler = False
        self.waiting: deque[Lease] = deque()
        """The batches that the loop has yet to train on. An empty one is padding."""
        self._peer = peer  # A wrapper joins anew when it loads a checkpoint.
        self._trained: list[Lease] = []  # Their gradients go into the next contribution.
        self._uncounted_limit: float = inf

    # For the sampler

    def sampler_added(self) -> None:
        self.has_sampler = True

    def lend(self, lease: Lease) -> None:
        self.waiting.append(lease)

    def end_pass(self, uncounted_limit: int) -> None:
        """If this many batches are still waiting at the next pass, the loop has miscounted."""
        self._uncounted_limit = uncounted_limit

    def begin_pass(self) -> int:
        """Give back what the sampler's last pass left. Returns how many batches were miscounted."""
        left, limit, self._uncounted_limit = len(self.waiting), self._uncounted_limit, inf
        self._release(self.waiting)
        self.waiting.clear()
        return left if left >= limit else 0

    # For the wrapper

    def counted(self) -> None:
        """The loop has called `add_weight` for the batch that it got last."""

    def take_padding(self) -> bool:
        """If the loop's last batch was padding, forget it and return true."""
        if padding := bool(self.waiting) and not self.waiting[0]:
            self.waiting.popleft()
        return padding

    def take(self, count: int) -> list[Lease] | None:
        """The leases of the `count` batches behind a `step`. `None` if they have gone to others."""
        leases = [self.waiting.popleft() for _ in range(min(count, len(self.waiting)))]
        if not leases or self._peer().may_add(leases, self._trained):
            return leases
        self._release(leases)
        return None

    def trained(self, leases: list[Lease]) -> None:
        """The gradient of these leases, which `take` gave, goes into the next contribution."""
        self._trained += leases

    def hand_in(self) -> list[Lease]:
        """Remove and return the leases of the next contribution."""
        leases, self._trained = self._trained, []
        return leases

    def discard_trained(self) -> None:
        """The next contribution is given up, so its samples must come round again."""
        if leases := self.hand_in():
            self._peer().release(leases)

    def forget(self) -> None:
        """The wrapper joins anew from a checkpoint, and its leases end with the old peer."""
        self.waiting.clear()

    def _release(self, leases: Iterable[Lease]) -> None:
        """Give back their samples, except those that go into the next contribution."""
        for lease in filter(None, leases):
            self._peer().release_except(lease, self._trained)
