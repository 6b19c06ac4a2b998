"""Batches of data that may have no length, leased from the coordinator."""

from collections.abc import Callable, Iterable
from typing import Any

from torch.utils.data import default_collate

from gradnet.peer.arguments import check_lease
from gradnet.peer.lease import Lease
from gradnet.protocol.fields import Data, Stream
from gradnet.torch.diloco import DiLoCo
from gradnet.torch.optimizer import DistributedOptimizer
from gradnet.torch.sampler import LeasedBatches, padding_rows
from gradnet.torch.shards import ShardReader, shards_of
from gradnet.torch.site.split import Split


class LeaseLoader(LeasedBatches[Any]):
    """Takes a `DataLoader`'s place. The group trains on each record once in every epoch.

    Loop over it as over a loader with a `LeaseSampler`. Each peer reads a shard of its own. Where
    there are too few, peers share one, and each reads past the others' records. So a shard must
    give the same records in the same order, on every peer and whenever it is read.

    Args:
        optimizer: A `DistributedOptimizer` or `DiLoCo`.
        source: The same on every peer. With `read`, a list of shards, such as files. Else a
            Hugging Face `IterableDataset`; a data set with a length and an index; or, as one
            shard, anything that can be iterated again, or a function that returns an iterable.
        batch_size: This peer's. In a site, this rank's.
        read: Gives the records of one shard.
        collate_fn: Makes a batch of a list of records. By default as in `DataLoader`.
        seed: Of the order of the shards, or of the rows of a data set with a length. The same on
            every peer.
    """

    def __init__(
        self,
        optimizer: DistributedOptimizer | DiLoCo,
        source: Any,
        batch_size: int,
        *,
        read: Callable[[Any], Iterable[Any]] | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(optimizer)
        shards = shards_of(source, read)
        rows, self.batch_size = check_lease(1 if shards else len(source), batch_size, seed)
        self._data: Data = Stream(shards.count, rows.seed, shards.fingerprint) if shards else rows
        self._split = Split(optimizer._site, self.batch_size, self._data)
        self._reader = ShardReader(shards, self._split.batch_size) if shards else None
        self._source = source
        self._collate = collate_fn or default_collate

    def _draw(self, lease: Callable[[Data, int], Lease | None]) -> tuple[list[Lease], Any] | None:
        peer, size = self._optimizer._session.peer, self._split.batch_size
        leases: list[Lease] = []
        records: list[Any] = []
        try:
            while (room := size - len(records)) and (leased := lease(self._data, room)):
                leases.append(leased)
                if not self._reader:
                    return leases, self._collate(
                        self._rows(self._split.own(leased.indices.tolist()))
                    )
                found, length = self._reader.read(leased)
                if length is not None:
                    peer.end_shard(leased, length)
                leases[-1] = leased._first(len(found))
                records += found
            if not records:
                return None
            return list(filter(None, leases)), self._collate(self._split.own(records))
        except BaseException:
            peer.release(leases)
            raise

    def _padding(self, number: int) -> Any:
        if self._reader:
            return self._collate(self._split.own(self._reader.any_records(number)))
        return self._collate(self._rows(padding_rows(self._data.size, self.batch_size, number)))

    def _rows(self, rows: list[int]) -> list[Any]:
        if get_several := getattr(self._source, "__getitems__", None):
            return list(get_several(rows))
        return [self._source[row] for row in rows]
