"""What a peer loads before it connects, so that a mistake in it troubles nobody else."""

from dataclasses import dataclass
from typing import Self

from gradnet.data import Profile, Table, Task, read_table, split
from gradnet.train.compiler import Model, check_signature
from gradnet.train.config import JobConfig
from gradnet.train.digits import load_digits
from gradnet.train.models import load_model
from gradnet.train.plan import Offer


@dataclass(frozen=True)
class Work:
    config: JobConfig
    model: Model
    training: Table
    held_out: Table
    offer: Offer

    @classmethod
    def load(cls, config: JobConfig) -> Self:
        model = load_model(config.model, config.hidden)
        check_signature(model)
        if config.data:
            table = read_table(
                config.data, label=config.label, ignore=config.ignore, decimal=config.decimal
            )
        else:
            table = load_digits()
        config = config.model_copy(update={"task": config.task or _implied_task(config, table)})
        training, held_out = split(table, config.held_out, seed=config.seed)
        offer = Offer.of(config, Profile.of(training, table))
        return cls(config, model, training, held_out, offer)

    @property
    def fingerprint(self) -> str:
        return self.offer.profile.fingerprint


def _implied_task(config: JobConfig, table: Table) -> Task | None:
    if config.needs_classes:
        return "classification"
    numbers = config.data and not table.labelled().keys
    return "regression" if config.loss == "mse" and numbers else None
