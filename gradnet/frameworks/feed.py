"""Leased batches, loaded as the script's own `DataLoader` would load them."""

import contextlib
import random
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)
from xxhash import xxh32_intdigest

from gradnet.errors import ConfigError
from gradnet.peer.arguments import check_lease
from gradnet.peer.lease import Lease
from gradnet.torch import DiLoCo, DistributedOptimizer, LeaseLoader
from gradnet.torch.sampler import padding_rows
from gradnet.torch.session import AnyPeer
from gradnet.torch.site.split import Rows, Split

Wrapper = DistributedOptimizer | DiLoCo

_LOADING = (
    *("collate_fn", "num_workers", "pin_memory", "timeout", "worker_init_fn"),
    *("multiprocessing_context", "prefetch_factor", "persistent_workers"),
)


class Batch(NamedTuple):
    data: Any
    leases: list[Lease]
    rows: int
    """The whole site's. 0 for padding, which only lets the loop take part in a step."""
    part: Rows = Rows(0, 1.0)
    """This rank's, which `data` holds. The wrapper multiplies the gradient by its share."""


class Feed:
    size: int | None
    """Of an epoch: in samples, or in batches if the sampler makes those. A stream has none."""
    batch_size: int
    """This rank's, in the same unit."""

    def draw(self, wrapper: Wrapper) -> Batch | None:
        """The next batch, or `None` if this peer can have no more for the step."""
        raise NotImplementedError

    def padding(self, wrapper: Wrapper, number: int) -> Batch:
        """Any batch; for another `number`, another one."""
        raise NotImplementedError


def feed_of(loader: object, seed: int) -> Feed:
    """`seed` must be the same on every peer."""
    if not isinstance(loader, DataLoader) or type(loader).__iter__ is not DataLoader.__iter__:
        raise ConfigError(
            f"gradnet can't share out the samples of a {type(loader).__name__}. Train on a "
            "torch.utils.data.DataLoader, and do any further work in its data set or collate_fn"
        )
    kind = _Stream if isinstance(loader.dataset, IterableDataset) else _Indexed
    return kind(loader, seed % 2**32)


class _Indexed(Feed):
    """The coordinator lends places in the epoch's order, which every peer draws for itself."""

    def __init__(self, loader: DataLoader[Any], seed: int) -> None:
        batching = loader.batch_sampler
        self._batches_rows = False
        self._sampler: Any = loader.sampler if batching is None else batching
        self._drop_last, batch_size = False, 1
        if type(batching) is BatchSampler:
            self._sampler, self._drop_last = batching.sampler, batching.drop_last
            self._batches_rows, batch_size = True, batching.batch_size
        if getattr(self._sampler, "num_replicas", 1) > 1:
            raise ConfigError(
                "gradnet shares out the samples itself; remove the DistributedSampler"
            )
        if not hasattr(self._sampler, "__len__"):
            raise ConfigError("the loader's sampler needs a len(), so that peers can share it out")
        self._data, self.batch_size = check_lease(len(self._sampler), batch_size, seed)
        self.size = self._data.size
        self._given = loader
        self._keys = _Keys()
        self._loader = self._loader_of(self._keys, {key: getattr(loader, key) for key in _LOADING})
        self._batches: Iterator[Any] = iter(())
        self._seed = seed
        self._split: Split | None = None  # The site is known only once the script has joined.
        self._order: tuple[int, Sequence[Any]] = -1, ()
        if not self._has_plain_order:  # The coordinator then refuses a peer that draws another.
            first_order = repr(self._at(range(self.size), 0)).encode()
            self._data = self._data._replace(seed=xxh32_intdigest(first_order))

    def draw(self, wrapper: Wrapper) -> Batch | None:
        peer, loading = wrapper._session.peer, self._keys.loading
        if not (split := self._split):
            alike = self._data, self._given.num_workers, self._given.prefetch_factor
            split = self._split = Split(wrapper._site, self.batch_size, alike)
        while True:
            for data in self._batches:
                batch = loading.popleft()
                if peer.may_add(batch.leases, []):  # Else it was loaded ahead, and went to others.
                    return batch._replace(data=data)
            if not (first := self._lease(peer, split)):  # No workers are started for nothing.
                return None
            self._keys.source = self._leased_from(first, peer, split)
            self._batches = iter(self._loader)

    def padding(self, wrapper: Wrapper, number: int) -> Batch:
        places = padding_rows(self._data.size, self.batch_size, number)
        key = self._key(self._at(places, self._order[0]))  # Another epoch's order is drawn anew.
        loading = {"collate_fn": self._given.collate_fn}
        return Batch(next(iter(self._loader_of([key], loading))), [], 0)

    def _loader_of(self, keys: Any, loading: dict[str, Any]) -> DataLoader[Any]:
        if self._given.batch_sampler is None:
            return DataLoader(self._given.dataset, batch_size=None, sampler=keys, **loading)
        return DataLoader(self._given.dataset, batch_sampler=keys, **loading)

    def _leased_from(self, leases: list[Lease], peer: AnyPeer, split: Split) -> Iterator[Any]:
        while leases:
            entries = [entry for lease in leases for entry in self._entries(lease)]
            batched = not self._batches_rows
            rows = [len(each) if batched and isinstance(each, list) else 1 for each in entries]
            self._keys.loading.append(Batch(None, leases, sum(rows), split.rows(rows)))
            yield self._key(split.own(entries))
            leases = self._lease(peer, split)

    def _lease(self, peer: AnyPeer, split: Split) -> list[Lease]:
        leases: list[Lease] = []
        while room := split.batch_size - sum(map(len, leases)):
            if not (lease := self._lease_up_to(room, peer)):
                return _drop(peer, leases) if self._drop_last else leases
            leases.append(lease)
        return leases

    def _key(self, entries: list[Any]) -> Any:
        return entries if self._batches_rows else entries[0]

    def _entries(self, lease: Lease) -> list[Any]:
        if self._shuffles_plainly:
            return list(lease.indices.tolist())
        first = lease._places[0] % self._data.size
        return self._at(range(first, first + len(lease)), lease.epoch)

    def _at(self, places: Sequence[int], epoch: int) -> list[Any]:
        if self._has_plain_order:
            return list(places)
        if self._order[0] != epoch:
            with _seeded(self._sampler, self._seed, epoch):
                self._order = epoch, list(self._sampler)
        if (length := len(self._order[1])) != self.size:
            raise ConfigError(
                f"the loader's sampler gave {length} entries for epoch {epoch + 1}, but its len() "
                f"was {self.size}. Peers can share out only epochs of one length"
            )
        return [self._order[1][place] for place in places]

    def _lease_up_to(self, count: int, peer: AnyPeer) -> Lease:
        try:
            return peer.lease_from(self._data, count)
        except ConfigError as error:
            if self._has_plain_order:
                raise
            raise ConfigError(
                "this peer's sampler gives other samples, or another order, than the run's. Every "
                "peer needs the same data and seed, and with this sampler perhaps one batch size"
            ) from error

    @property
    def _has_plain_order(self) -> bool:
        return self._shuffles_plainly or type(self._sampler) is SequentialSampler

    @property
    def _shuffles_plainly(self) -> bool:
        sampler = self._sampler
        plain = type(sampler).__name__ in ("RandomSampler", "SeedableRandomSampler")
        whole = isinstance(sampler, RandomSampler) and len(sampler.data_source) == self.size
        return plain and whole and not sampler.replacement


class _Keys:
    """A loader's sampler. Workers load ahead, and give their batches back in the same order."""

    def __init__(self) -> None:
        self.source: Iterator[Any] = iter(())
        self.loading: deque[Batch] = deque()

    def __iter__(self) -> Iterator[Any]:
        return self.source


class _Stream(Feed):
    size = None

    def __init__(self, loader: DataLoader[Any], seed: int) -> None:
        self.batch_size = loader.batch_size or 1
        self._given, self._seed = loader, seed
        self._loader: LeaseLoader | None = None

    def draw(self, wrapper: Wrapper) -> Batch | None:
        peer = wrapper._session.peer
        loader = self._opened(wrapper)
        if not (drawn := loader._draw(lambda *a: peer.lease_from(*a) or None)):
            return None
        leases, data = drawn
        if (rows := sum(map(len, leases))) < loader._split.batch_size and self._given.drop_last:
            _drop(peer, leases)
            return None
        return Batch(data, leases, rows, loader._split.rows([1] * rows))

    def padding(self, wrapper: Wrapper, number: int) -> Batch:
        return Batch(self._opened(wrapper)._padding(number), [], 0)

    def _opened(self, wrapper: Wrapper) -> LeaseLoader:
        if not (self._loader and self._loader._optimizer is wrapper):
            self._loader = LeaseLoader(
                wrapper,
                self._given.dataset,
                self.batch_size,
                collate_fn=self._collate,
                seed=self._seed,
            )
        return self._loader

    def _collate(self, records: list[Any]) -> Any:
        return self._given.collate_fn(records if self._given.batch_size else records[0])


def _drop(peer: AnyPeer, leases: list[Lease]) -> list[Lease]:
    """Let these samples count as seen, as `drop_last` asks."""
    for lease in leases:
        peer.release_except(lease, [], spent=True)
    return []


@contextlib.contextmanager
def _seeded(sampler: Any, seed: int, epoch: int) -> Iterator[None]:
    """Inside, `sampler` draws the same on every peer, from whichever global generator it uses."""
    seed = (seed + epoch) % 2**32
    python, numpy = random.getstate(), np.random.get_state()  # noqa: NPY002
    with torch.random.fork_rng(devices=[]):
        random.seed(seed)
        np.random.seed(seed)  # noqa: NPY002
        torch.default_generator.manual_seed(seed)
        for part in (sampler, getattr(sampler, "sampler", None)):
            if set_epoch := getattr(part, "set_epoch", None):
                set_epoch(epoch)
            if isinstance(generator := getattr(part, "generator", None), torch.Generator):
                generator.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)  # noqa: NPY002
