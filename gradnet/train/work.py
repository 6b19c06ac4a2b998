"""What a peer loads before it connects, so that a mistake in it troubles nobody else."""

from dataclasses import dataclass
from typing import Self

from gradnet.train.compiler import Model, check_signature
from gradnet.train.config import JobConfig
from gradnet.train.data import Summary, Table, Task, read_table, split
from gradnet.train.data.advice import warn_of_ids
from gradnet.train.digits import load_digits
from gradnet.train.models import load_model
from gradnet.train.recipe import Profile


@dataclass(frozen=True)
class Work:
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
        profile = Profile.of(config, Summary.of(training, table))
        return cls(config, model, training, held_out, profile)

    @property
    def fingerprint(self) -> str:
        return self.profile.summary.fingerprint


def _implied_task(config: JobConfig, table: Table) -> Task | None:
    if config.needs_classes:
        return "classification"
    numbers = config.data and not table.labelled().keys
    return "regression" if config.loss == "mse" and numbers else None
