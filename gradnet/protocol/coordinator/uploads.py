"""How far the uploads to each reducer of an attempt have come.

Each reducer reports a number for each contributor. So these are held in arrays, and a report costs
a few copies rather than a few calls for each contributor.
"""

from collections.abc import Collection, Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from gradnet.protocol.fields import Share
from gradnet.settings.timing import MIN_RATE
from gradnet.tensors.framing import Framing
from gradnet.tensors.stripes import Order, ShareFraming


class Uploads:
    """The uploads of one attempt. Nodes go by their numbers, and arrays by the order of the sum."""

    def __init__(
        self, contributors: Sequence[int], framing: Framing, shares: tuple[Share, ...], order: Order
    ) -> None:
        self._contributors = np.array(contributors, np.int64)
        self._places = {number: place for place, number in enumerate(contributors)}
        self._nbytes = framing.nbytes
        self._sizes = _sizes(framing, shares, order)
        # By reducer, from its first report on. In a short attempt no reducer makes one.
        self._received: dict[int, NDArray[np.int64]] = {}
        self._clocks: dict[int, NDArray[np.float64]] = {}

    def scale(self, reducer: int) -> float:
        """The factor from a share's bytes to the whole gradient's, which `MIN_RATE` is about.

        A peer sends the same fraction of each share in a second.
        """
        return self._nbytes / (self._sizes[reducer] or 1)

    def progressed(self, reducer: int, received: Sequence[int]) -> NDArray[np.int64]:
        """Take the length of each upload so far. Returns how many bytes of each are new."""
        before, received = self._received_by(reducer), received[: len(self._contributors)]
        after = np.zeros_like(before)
        after[: len(received)] = received
        self._received[reducer] = after = np.clip(after, before, self._sizes[reducer])
        return after - before

    def one_complete(self, reducer: int, contributor: int) -> int:
        """An upload is whole. Returns how many of its bytes are new."""
        received, place = self._received_by(reducer), self._places[contributor]
        new = self._sizes[reducer] - int(received[place])
        received[place] += new
        return new

    def all_complete(self, reducer: int) -> int:
        """All uploads to `reducer` are whole. Returns how many of their bytes are new."""
        counted = int(self._received.pop(reducer).sum()) if reducer in self._received else 0
        return self._sizes[reducer] * len(self._contributors) - counted

    def run_clocks(
        self, reducer: int, stalling: Collection[int], seconds: float, new: NDArray[np.int64]
    ) -> tuple[int, float]:
        """Run the clocks at a remote reducer, by the rule of `Step.run_clock`.

        Returns the slowest of the `stalling` contributors and its clock, which is 0 if none stalls.
        """
        stalls = np.isin(self._contributors, np.fromiter(stalling, np.int64, len(stalling)))
        moved = stalls * seconds - new * self.scale(reducer) / MIN_RATE
        self._clocks[reducer] = clocks = np.maximum(0.0, self._clocks.get(reducer, 0.0) + moved)
        running = np.where(stalls, clocks, 0.0)
        return int(self._contributors[running.argmax()]), float(running.max())

    def _received_by(self, reducer: int) -> NDArray[np.int64]:
        if reducer not in self._received:
            self._received[reducer] = np.zeros_like(self._contributors)
        return self._received[reducer]


@lru_cache(maxsize=1)
def _sizes(framing: Framing, shares: tuple[Share, ...], order: Order) -> dict[int, int]:
    """The bytes of one upload to each reducer."""
    return {share.node: ShareFraming(framing, share.blocks, order).nbytes for share in shares}
