"""A `DataLoader`'s batches, leased from the coordinator."""

from collections.abc import Iterator, Sized

from torch.utils.data import Sampler

from gradnet.errors import ConfigError
from gradnet.peer.arguments import check_lease
from gradnet.torch.base import GroupOptimizer


class LeaseSampler(Sampler[list[int]]):
    """A `batch_sampler` by which the group trains on each sample once in every epoch.

    A pass over the loader ends when this peer can have no more for now, which is not always the
    epoch's end. So loop `while optimizer.epoch < epochs`, and call the optimizer's `step` or
    `add_weight` once for every batch: that is how it knows which were trained on.

    Args:
        optimizer: A `DistributedOptimizer` or `DiLoCo`.
        dataset: The same on every peer; or its length.
        batch_size: This peer's.
        seed: Of the shuffle. The same on every peer.
    """

    def __init__(
        self, optimizer: GroupOptimizer, dataset: Sized | int, batch_size: int, *, seed: int = 0
    ) -> None:
        if not isinstance(optimizer, GroupOptimizer):
            raise ConfigError("LeaseSampler takes a DistributedOptimizer or DiLoCo first")
        size = len(dataset) if isinstance(dataset, Sized) else dataset
        self._optimizer = optimizer
        self._data_set, self.batch_size = check_lease(size, batch_size, seed)

    def __iter__(self) -> Iterator[list[int]]:
        optimizer, session = self._optimizer, self._optimizer._session
        session.peer.release(list(session.lent))  # The caller broke off the last pass.
        session.lent.clear()
        epoch, began = optimizer.epoch, False
        while optimizer.epoch == epoch:
            lease = session.peer.lease(
                self._data_set.size, self.batch_size, seed=self._data_set.seed
            )
            if lease and lease.epoch == epoch:
                began = True
                session.lent.append(lease)
                yield lease.indices.tolist()
                continue
            session.peer.release(lease)
            if began:  # The loader may hold batches that the caller has yet to train on.
                return
            optimizer._sit_out()
