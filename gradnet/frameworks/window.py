"""The batches of one step, for a loop that takes them one at a time."""

from collections import deque

from gradnet.frameworks.feed import Batch, Feed
from gradnet.frameworks.loop import GroupLoop


class Window:
    """It is true while it has batches left."""

    def __init__(self, loop: GroupLoop) -> None:
        self._loop = loop
        self._left: deque[Batch] = deque()
        self._rows = 0  # Of all its batches, also those that were taken.

    def __bool__(self) -> bool:
        return bool(self._left)

    def take(self, feed: Feed, accumulation: int) -> tuple[Batch, float]:
        """The next batch, of a new window if need be, and the factor for its loss.

        A framework divides every loss by `accumulation`. The factor makes it count by its rows.
        """
        if not self._left:
            self._left.extend(self._loop.window(feed, accumulation))
            self._rows = sum(batch.rows for batch in self._left)
        batch = self._left.popleft()
        return batch, batch.rows / self._rows * accumulation if batch.rows else 0.0

    def put_back(self, batch: Batch) -> None:
        """The loop hasn't trained on the batch that it took last."""
        self._left.appendleft(batch)

    def clear(self) -> None:
        self._left.clear()
