"""Where a peer's micro-batches come from: leases on a shared table, or a walk over its own."""

import math
from typing import NamedTuple, Protocol

import numpy as np

from gradnet.peer.blocking import Peer
from gradnet.peer.lease import Indices, Lease
from gradnet.train.recipe import Recipe
from gradnet.train.work import Work


class Batch(NamedTuple):
    rows: Indices
    """Empty if there is no more for this step."""
    leases: list[Lease]


class Batches(Protocol):
    discount: float
    """The factor on a contribution's weight."""

    def next(self) -> Batch: ...


class Leased:
    discount = 1.0

    def __init__(self, peer: Peer, work: Work, recipe: Recipe) -> None:
        self._peer = peer
        self._rows = len(work.training)
        self._size = recipe.batch_size(work.config)
        self._seed = work.config.seed % 2**32

    def next(self) -> Batch:
        lease = self._peer.lease(self._rows, self._size, seed=self._seed)
        return Batch(lease.indices, [lease])


class Walk:
    """One shuffle after another, at a pace that takes all peers through their rows together."""

    def __init__(self, peer: Peer, work: Work, recipe: Recipe) -> None:
        self._rows = rows = len(work.training)
        portion = min(recipe.batch_size(work.config), recipe.largest) * min(
            1, rows / recipe.largest
        )
        self._size = math.ceil(portion)
        self.discount = portion / self._size  # A portion may be a fraction of one row.
        self._random = np.random.default_rng([work.config.seed, peer.step, *peer.name.encode()])
        self._order: Indices = np.empty(0, np.int64)

    def next(self) -> Batch:
        if len(self._order) < self._size:
            self._order = np.concatenate([self._order, self._random.permutation(self._rows)])
        rows, self._order = self._order[: self._size], self._order[self._size :]
        return Batch(rows, [])


def batches_for(peer: Peer, work: Work, recipe: Recipe) -> Batches:
    shared = recipe.tables == (work.fingerprint,)
    return Leased(peer, work, recipe) if shared else Walk(peer, work, recipe)
