"""A site leases one batch for all its ranks, and each rank trains on its part."""

from itertools import accumulate
from typing import NamedTuple, TypeVar

from gradnet.torch.site.ranks import Site

T = TypeVar("T")


class Rows(NamedTuple):
    """Of a leased batch."""

    own: int
    """0 for a *filler*: the rank is given other ranks' rows, so that its backward pass can run."""
    share: float
    """How many times the mean of the site's ranks that is."""


class Split:
    """The ranks' batches are filled in order, so at most one of them is short."""

    def __init__(self, site: Site, batch_size: int, data: object) -> None:
        """Every rank must make it. `data` stands for the data set and its seed."""
        site.require_equal("data and seed", repr(data))
        sizes = site.channel.meet("making a sampler", batch_size)
        self.batch_size: int = sum(sizes)
        """The site's."""
        self._start, self._stop = [0, *accumulate(sizes)][site.rank : site.rank + 2]
        self._ranks = site.size

    def own(self, items: list[T]) -> list[T]:
        return items[self._start : self._stop] or items[: self._stop - self._start]

    def rows(self, counts: list[int]) -> Rows:
        """For a batch whose items have so many rows each."""
        own, total = sum(counts[self._start : self._stop]), sum(counts)
        return Rows(own, own * self._ranks / total if total else 1.0)
