"""What a caller gets when it asks for a batch of the shared data set."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from gradnet.protocol.fields import SHARD_PLACES, Data, DataSet, Stream
from gradnet.protocol.ranges import Range

Indices = NDArray[np.int64]

_LISTED_SAMPLES = 2**20
"""A larger data set is permuted index by index. A list would take memory, and stall heartbeats."""
_ROUNDS = 6
_MIXER = np.uint64(0x9E3779B97F4A7C15)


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

    def _first(self, count: int) -> "Lease":
        return Lease(self.indices[:count], self.epoch, (self._places[0], self._places[0] + count))


class Shuffle:
    """Turns places into rows. Place p is entry p % size of the shuffle of epoch p // size.

    Of a stream only the shards are shuffled, and a row is shard·`SHARD_PLACES` + record.

    Checkpoints store places, so the shuffles must never change. `RandomState` gives the same
    numbers in every version of NumPy.
    """

    def __init__(self) -> None:
        self._key: tuple[DataSet, int] | None = None
        self._drawn: Indices = np.empty(0, np.int64)  # The shuffle, or the keys for `_permuted`.

    def lease(self, data_set: Data, places: Range, epoch_if_empty: int) -> Lease:
        (start, stop), size = places, data_set.size
        if start == stop:
            return Lease(np.empty(0, np.int64), epoch_if_empty, places)
        if isinstance(data_set, Stream):
            turn, record = divmod(start, SHARD_PLACES)
            shard = self.lease(DataSet(data_set.shards, data_set.seed), (turn, turn + 1), 0)
            records = np.arange(record, record + stop - start, dtype=np.int64)
            return Lease(shard.indices * SHARD_PLACES + records, shard.epoch, places)
        epoch, first = divmod(start, size)
        listed = size <= _LISTED_SAMPLES
        if self._key != (data_set, epoch):
            random = np.random.RandomState([data_set.seed, epoch % 2**32])
            self._key = (data_set, epoch)
            self._drawn = (
                random.permutation(size) if listed else random.randint(0, 2**63, _ROUNDS, np.int64)
            )
        offsets = np.arange(first, first + stop - start, dtype=np.int64)
        indices = self._drawn[offsets] if listed else _permuted(offsets, size, self._drawn)
        return Lease(indices.astype(np.int64), epoch, places)


def _permuted(offsets: Indices, size: int, keys: Indices) -> Indices:
    """A Feistel network with cycle walking: a value beyond `size` is permuted again."""
    half = ((size - 1).bit_length() + 1) // 2
    values, outside = offsets.astype(np.uint64), np.arange(len(offsets))
    while len(outside):
        left, right = values[outside] >> half, values[outside] & (2**half - 1)
        for key in keys.astype(np.uint64):
            mixed = (right + key) * _MIXER
            left, right = right, left ^ (((mixed ^ (mixed >> 29)) * _MIXER) >> (64 - half))
        values[outside] = (left << half) | right
        outside = outside[values[outside] >= size]
    return values.astype(np.int64)
