"""One peer's model function and rows, and the order in which it trains on the rows."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from gradnet.peer.blocking import Peer
from gradnet.peer.lease import Indices, Lease
from gradnet.train.compiler import Model, check_signature
from gradnet.train.config import JobConfig
from gradnet.train.data import Table, TableSummary, Task, load_digits, read_table, split
from gradnet.train.data.hints import warn_of_ids
from gradnet.train.models import load_model
from gradnet.train.recipe import Profile, Recipe


@dataclass(frozen=True)
class Workload:
    """A peer's model and data, loaded before it connects so that a mistake troubles no other."""

    config: JobConfig
    model: Model
    training: Table
    held_out: Table
    profile: Profile

    @classmethod
    def load(cls, config: JobConfig) -> Self:
        model = load_model(config.model, config.hidden)
        check_signature(model)
        if config.data:
            table = read_table(
                config.data,
                label=config.label,
                ignore=config.ignore,
                categorical=config.categorical,
                fill_missing=config.fill_missing,
                decimal=config.decimal,
            )
            warn_of_ids(table)
        else:
            table = load_digits()
        config = config.model_copy(update={"task": config.task or _implied_task(config, table)})
        training, held_out = split(table, config.held_out, seed=config.seed)
        profile = Profile.of(config, TableSummary.of(training, table))
        return cls(config, model, training, held_out, profile)

    @property
    def fingerprint(self) -> str:
        return self.profile.summary.fingerprint


class LeasedBatches:
    """For peers that all hold the same table: the coordinator lends each row once an epoch."""

    weight_factor = 1.0  # On the weight of a contribution.

    def __init__(self, peer: Peer, workload: Workload, recipe: Recipe) -> None:
        self._peer = peer
        self._rows = len(workload.training)
        self._size = recipe.batch_size(workload.config)
        self._seed = workload.config.seed % 2**32

    def take(self) -> tuple[Indices, list[Lease]]:
        """The next rows, which are none if this step gets no more, and their lease."""
        lease = self._peer.lease(self._rows, self._size, seed=self._seed)
        return lease.indices, [lease]


class WalkedBatches:
    """For peers with tables of their own: each walks through one shuffle after another.

    A smaller table gives smaller batches, so that all peers finish an epoch together.
    """

    def __init__(self, peer: Peer, workload: Workload, recipe: Recipe) -> None:
        self._rows = rows = len(workload.training)
        full_size = min(recipe.batch_size(workload.config), recipe.largest)
        portion = full_size * min(1, rows / recipe.largest)
        self._size = math.ceil(portion)
        self.weight_factor = portion / self._size  # Undoes rounding up to whole rows.
        self._random = np.random.default_rng([workload.config.seed, peer.step, *peer.name.encode()])
        self._order: Indices = np.empty(0, np.int64)

    def take(self) -> tuple[Indices, list[Lease]]:
        if len(self._order) < self._size:
            self._order = np.concatenate([self._order, self._random.permutation(self._rows)])
        rows, self._order = self._order[: self._size], self._order[self._size :]
        return rows, []


def _implied_task(config: JobConfig, table: Table) -> Task | None:
    if config.needs_classes:
        return "classification"
    numbers = config.data and not table.labelled().keys
    return "regression" if config.loss == "mse" and numbers else None
