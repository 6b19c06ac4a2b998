"""A `DataLoader`'s batches, leased from the coordinator."""

import math
import multiprocessing
from collections.abc import Iterator, Sized

from torch.utils.data import Sampler

from gradnet.errors import ConfigError
from gradnet.peer.arguments import check_lease
from gradnet.peer.lease import Lease
from gradnet.torch.diloco import DiLoCo
from gradnet.torch.optimizer import DistributedOptimizer


class LeaseSampler(Sampler[list[int]]):
    """A `batch_sampler` by which the group trains on each sample once in every epoch.

    A pass over the loader ends when this peer can have no more for now, which is not always the
    epoch's end. So loop `while optimizer.epoch < epochs`, and call the optimizer's `step` or
    `add_weight` once for every batch: that is how it knows which were trained on.

    A peer that has no samples for a step applies it here, between two passes. A loop that calls
    `synchronize` must see every step, so it is given a batch of padding, which counts for nothing.
    So is a loop that has made no step yet, as it may turn out to call `synchronize`.

    Args:
        optimizer: A `DistributedOptimizer` or `DiLoCo`.
        dataset: The same on every peer; or its length.
        batch_size: This peer's.
        seed: Of the shuffle. The same on every peer.
    """

    def __init__(
        self,
        optimizer: DistributedOptimizer | DiLoCo,
        dataset: Sized | int,
        batch_size: int,
        *,
        seed: int = 0,
    ) -> None:
        if not isinstance(optimizer, DistributedOptimizer | DiLoCo):
            raise ConfigError("LeaseSampler takes a DistributedOptimizer or DiLoCo first")
        size = len(dataset) if isinstance(dataset, Sized) else dataset
        self._optimizer = optimizer
        self._data_set, self.batch_size = check_lease(size, batch_size, seed)
        optimizer._session.lent.sampler_added()

    def __iter__(self) -> Iterator[list[int]]:
        optimizer, session = self._optimizer, self._optimizer._session
        optimizer._replace_predecessor()
        if optimizer._counts.added_batches:
            raise ConfigError(
                "batches that add_weight() counted in the last pass over the LeaseSampler have had "
                "no step(); call it at the end of each pass, or accumulate with accumulation_steps="
            )
        if left := session.lent.begin_pass():
            raise ConfigError(
                f"the last pass over the LeaseSampler gave {left} more batches than were counted. "
                "Call step() or add_weight() once for every batch: add_weight(n) for each of "
                "several in one step(), and add_weight(0) for one that is passed over. A "
                "DataLoader takes this sampler as batch_sampler=, not as sampler="
            )
        # Batches may be left uncounted innocently, if a loader prefetches and the caller breaks
        # off. But a loader's lead is constant, while a loop that miscounts falls ever further back.
        lead, uncounted = math.inf, 0
        for given, indices in enumerate(self._pass(), 1):
            yield indices
            uncounted = len(session.lent.waiting) - optimizer._counts.added_batches
            if lead == math.inf and uncounted < given:
                lead = uncounted
        if uncounted > lead:
            session.lent.end_pass(1)
        elif not multiprocessing.active_children():  # No workers: the last batch was handed over.
            session.lent.end_pass(max(uncounted, 1))

    def _pass(self) -> Iterator[list[int]]:
        optimizer, session = self._optimizer, self._optimizer._session
        epoch, began = optimizer.epoch, False
        while optimizer.epoch == epoch:
            lease = session.peer.lease(
                self._data_set.size, self.batch_size, seed=self._data_set.seed
            )
            if lease and lease.epoch == epoch:
                began = True
                session.lent.lend(lease)
                yield lease.indices.tolist()
                continue
            session.peer.release(lease)
            if began:  # The loader may hold batches that the caller has yet to train on.
                return
            if not optimizer._may_sit_out:
                session.lent.lend(Lease(lease.indices[:0], epoch, (0, 0)))
                yield list(range(min(self.batch_size, self._data_set.size)))
                return
            optimizer._sit_out()
