"""All that must be equal on the peers of a job, and this peer's data as their recipe encodes it."""

import math
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from gradnet.errors import ConfigError, DataError
from gradnet.peer.result import Result
from gradnet.tensors.layout import Array
from gradnet.train import files, metrics
from gradnet.train.recipe import Recipe
from gradnet.train.saved import Checkpoint, leased_samples
from gradnet.train.trainer import Report, Trainer
from gradnet.train.work import Work

BLOWN_UP = 100
"""A loss of so many times the untrained model's, or times 1 if that is more, is divergence."""
_JUDGED_ROWS = 1024


class Learner:
    """Making one raises `ConfigError` or `DataError` if `work` doesn't fit the recipe of `whose`.

    Attributes:
        walked: The samples of the steps that spent no lease, as told by their weights.
        position: The peer's, as of the last result applied. `None` until that is known.
    """

    def __init__(self, work: Work, recipe: Recipe, name: str, whose: str = "the group") -> None:
        self.recipe = recipe
        self.walked = 0
        self.position: dict[str, Any] | None = None
        self._work = work
        recipe.check(work.config, whose)
        recipe.data.check_columns(work.training)
        self._y = _targets(work, recipe)
        self._x = recipe.data.inputs(work.training)
        config = work.config
        self.trainer = Trainer(
            work.model,
            recipe.trainer_config(config),
            config,
            example=self._x[:2],
            outputs=recipe.data.outputs,
            seed=config.seed,
            name=name,
        )
        weights = recipe.settings["class_weights"]
        if weights and not np.array(weights)[self._y].any():
            raise ConfigError(f"class_weights gives every row of {work.training.source} weight 0")
        self._untrained_loss = self._loss()

    @classmethod
    def resume(cls, work: Work, checkpoint: Checkpoint, name: str, whose: str) -> Self:
        learner = cls(work, checkpoint.recipe.lasting(work.config.epochs), name, whose)
        try:
            learner.trainer.load_state_dict(checkpoint.trainer)
        except ConfigError as error:
            raise ConfigError(
                f"{whose} doesn't fit the code that {work.config.model} has now: {error}"
            ) from None
        learner.walked, learner.position = checkpoint.walked, checkpoint.position
        return learner

    @property
    def step(self) -> int:
        return self.position["step"] if self.position else 0

    @property
    def epochs(self) -> float:
        """How far the group has come. It depends on nothing but the results so far."""
        return (self.walked + self._leased) / self.recipe.data.rows

    @property
    def finished(self) -> bool:
        return self.epochs >= self.recipe.epochs

    def divergence(self) -> str | None:
        """The sign that training has diverged, if any. Clipping may keep the weights finite."""
        if not all(np.isfinite(value).all() for value in self.trainer.params.values()):
            return "its weights hold NaN or infinity"
        return self.rise(BLOWN_UP)

    def rise(self, factor: float) -> str | None:
        """How the loss has risen, if to over `factor` times the untrained model's and `factor`."""
        before, now = self._untrained_loss, self._loss()
        if not math.isfinite(before) or now <= factor * max(before, 1):
            return None
        return f"the loss has risen from {before:.3g} to {now:.3g}"

    def add(self, rows: Array) -> bool:
        return self.trainer.add(*self._batch(rows))

    def apply(self, result: Result, position: dict[str, Any]) -> Report:
        report = self.trainer.apply(result)
        # Beside leases a peer's own rows don't count, or the shared epochs would be cut short.
        if not result.skipped and leased_samples(position) == self._leased:
            self.walked += max(1, round(result.weight / self.recipe.row_weight))
        self.position = position
        return report

    def checkpoint(self) -> Checkpoint:
        assert self.position
        tables = frozenset([*self.recipe.tables, self._work.fingerprint])
        return Checkpoint(
            self.recipe, self.trainer.state_dict(), self.walked, self.position, tables
        )

    def outcome(self) -> str:
        schema, table = self.recipe.data, self._work.held_out
        score = "no held-out rows"
        if len(table):
            with np.errstate(all="ignore"):
                outputs = self.trainer.predict(schema.inputs(table))
                score = f"held-out {metrics.describe(schema, outputs, schema.targets(table))}"
        return f"step {self.step}, {score}, model hash {files.checksum(self.trainer.params)}"

    def _batch(self, rows: Array) -> tuple[Array, Array]:
        y = self._y[rows]
        if self.recipe.data.classes and self.recipe.settings["loss"] == "mse":
            y = y[:, None] == np.arange(self.recipe.data.outputs)
        return self._x[rows], y

    def _loss(self) -> float:
        """On rows from all over the table, and always the same ones."""
        rows = np.arange(0, len(self._x), math.ceil(len(self._x) / _JUDGED_ROWS))
        return self.trainer.loss(*self._batch(rows))

    @property
    def _leased(self) -> int:
        return leased_samples(self.position) if self.position else 0


class JobState:
    """The peer's `state`. It has no learner until it has a recipe, which may come with a state."""

    def __init__(self, work: Work, name: str, learner: Learner | None) -> None:
        self.learner = learner
        self._work = work
        self._name = name

    def state_dict(self) -> dict[str, Any]:
        if not (learner := self.learner):
            return {}
        recipe, trainer = learner.recipe.model_dump_json(), learner.trainer.state_dict()
        return {"recipe": recipe, "trainer": trainer, "walked": learner.walked}

    def load_state_dict(self, state: Any) -> None:
        if not isinstance(state, Mapping) or state.keys() != {"recipe", "trainer", "walked"}:
            raise ConfigError("the group doesn't run the built-in trainer")
        recipe, learner = Recipe.from_json(state["recipe"]), self.learner
        if not learner or learner.recipe != recipe:
            learner = Learner(self._work, recipe, self._name)
        learner.trainer.load_state_dict(state["trainer"])
        learner.walked, learner.position = state["walked"], None
        self.learner = learner


def _targets(work: Work, recipe: Recipe) -> Array:
    try:
        if len(work.held_out):
            recipe.data.targets(work.held_out)
        return recipe.data.targets(work.training)
    except DataError as error:
        if work.fingerprint in recipe.tables:
            raise
        raise DataError(
            f"{error}; the group agreed on its labels without this peer, so start the run again "
            "with a start_peers that waits for it"
        ) from None
