"""The results that a peer holds and its caller has yet to see, and fetching those it lacks."""

from gradnet.protocol.actions import Fetch
from gradnet.protocol.fields import Position
from gradnet.protocol.history import Delivery
from gradnet.protocol.messages import Commit
from gradnet.tensors.folding import Shelf

INBOX_BYTES = 256 * 2**20
INBOX_STEPS = 10_000
"""How far ahead of its caller a peer collects results. Two fit, whatever their size."""
JOINING_STEPS = 64
"""So many fit while the peer gets the group's state, or is away. Beyond memory they go to disk."""


class Results:
    def __init__(self, start: Position) -> None:
        self.away = False
        self._shelf = Shelf()
        self.restart(start, 0)

    def restart(self, start: Position, latest: int, joining: bool = False) -> None:
        """Forget all results, and go on from `start`."""
        self.handed = start
        """The last result that the caller has."""
        self.held = start
        """The inbox has every result after `handed` up to this one."""
        self.held_commit: Commit | None = None
        self.latest = latest
        """The last step known to have committed."""
        self.joining = joining
        self.fetching = False
        self._deliveries: dict[int, Delivery] = {}
        self._largest = 1

    @property
    def next(self) -> Delivery | None:
        return self._deliveries.get(self.handed.step + 1)

    @property
    def crowded(self) -> bool:
        """Whether the next result to be fetched should not be kept in memory."""
        return self.held.step + 1 - self.handed.step > self._in_memory

    def pop(self) -> None:
        self.handed = self._deliveries.pop(self.handed.step + 1).commit.position

    def learn(self, commit: Commit) -> None:
        self.latest = max(self.latest, commit.step)
        self._largest = max(self._largest, commit.nbytes + len(commit.note))

    def store(self, delivery: Delivery) -> None:
        self.learn(delivery.commit)
        if delivery.commit.step > self.held.step and self.has_room(delivery.commit.step):
            if self._deliveries:  # It has to wait, and so may many more.
                delivery = delivery.folded(self._shelf)
            self._deliveries[delivery.commit.step] = delivery
            while following := self._deliveries.get(self.held.step + 1):
                self.held, self.held_commit = following.commit.position, following.commit

    def forget_beyond_held(self) -> None:
        """The next coordinator may never have heard of those steps, and make them anew."""
        self._deliveries = {n: d for n, d in self._deliveries.items() if n <= self.held.step}
        self.fetching = False

    def has_room(self, step: int) -> bool:
        patient = self.joining or self.away
        return step - self.handed.step <= max(self._in_memory, JOINING_STEPS * patient)

    def fetch(self) -> Fetch | None:
        """The fetch to begin now, if any."""
        first = self.held.step + 1
        if self.fetching or first > self.latest or not self.has_room(first):
            return None
        self.fetching = True
        stop = min((step for step in self._deliveries if step > first), default=self.latest + 1)
        return Fetch(range(first, stop))

    @property
    def _in_memory(self) -> int:
        return min(INBOX_STEPS, max(2, INBOX_BYTES // self._largest))
