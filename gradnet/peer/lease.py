"""What a caller gets when it asks for a batch of the shared data set."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from gradnet.protocol.fields import DataSet
from gradnet.protocol.ranges import Range

Indices = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Lease:
    """Samples that only this peer works on. An empty one is false."""

    indices: Indices
    """Rows of the data set, in shuffled order."""
    epoch: int
    """Counted from 0."""
    _places: Range = field(repr=False)

    def __len__(self) -> int:
        return len(self.indices)


class Shuffle:
    """Turns places in a data set's endless order into leases."""

    def __init__(self) -> None:
        self._key: tuple[DataSet, int] | None = None
        self._order: Indices = np.empty(0, np.int64)

    def lease(self, data_set: DataSet, places: Range, epoch_if_empty: int) -> Lease:
        start, stop = places
        if start == stop:
            return Lease(np.empty(0, np.int64), epoch_if_empty, places)
        epoch, offset = divmod(start, data_set.size)
        if self._key != (data_set, epoch):
            # `RandomState` gives the same order in every version of NumPy, and so on every peer.
            random = np.random.RandomState([data_set.seed, epoch % 2**32])
            self._key, self._order = (data_set, epoch), random.permutation(data_set.size)
        return Lease(self._order[offset : offset + stop - start].astype(np.int64), epoch, places)
