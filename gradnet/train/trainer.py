"""One peer's model: micro-batches become a contribution, and results become updates."""

import copy
import logging
import math
import time
from collections.abc import Mapping
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from gradnet.errors import ConfigError, GradientError
from gradnet.peer.result import Result
from gradnet.tensors.accumulation import (
    GradientAccumulator,
    GradientScalingStrategy,
    NonFiniteGradientError,
    norm,
)
from gradnet.tensors.layout import Array
from gradnet.tensors.norms import scale_in_place
from gradnet.train.compiler import CompiledModel, Model, Params, clamp, differentiate
from gradnet.train.config import DiffCompilerConfig, TrainerConfig
from gradnet.train.losses import Loss
from gradnet.train.optimizers import SGD, AdamW

log = logging.getLogger("gradnet.trainer")

DIVERGED_AFTER = 25
"""So many non-finite micro-batches in a row end the training."""


class DivergedError(GradientError, ConfigError):
    """Training has diverged. This is a `ConfigError` too, as the same settings would fail again."""

    def __init__(self, symptom: str, lr: float, note: str = "") -> None:
        super().__init__(
            f"training has diverged: {symptom}. Try a lower lr than {lr:g}, and check the model "
            f"and the data{note}"
        )
        self.symptom = symptom


class AccumulatedGradients(NamedTuple):
    """The arguments for `aggregate`."""

    gradients: Params
    weight: float
    scalars: dict[str, float]


class StepReport(NamedTuple):
    """One step. All but `duration` is the same on every peer."""

    step: int
    loss: float
    """Over the joined batch, before the update. NaN if skipped."""
    grad_norm: float
    """Of the aggregate, before any clipping of it."""
    duration: float
    """Seconds from this peer's first micro-batch of the step to the end of the update."""


class _MicroBatch(NamedTuple):
    samples: int
    weight: float
    loss: float


class Trainer:
    """A model's parameters with their optimizer.

    Call `add` until `ready`, aggregate what `hand_over` gives, and `apply` every result.

    Args:
        example: A batch shaped like the real ones, from which the parameters get their shapes.
        outputs: The number of classes, or of regression targets.
        seed: Fixes the initial parameters. The same on all peers.
        name: This peer's, so that each draws its own noise.

    Attributes:
        params: The parameters, updated in place.
        updates: Results applied that were not skipped.
    """

    def __init__(
        self,
        model: Model,
        config: TrainerConfig,
        compiler: DiffCompilerConfig,
        *,
        example: ArrayLike,
        outputs: int,
        seed: int = 0,
        name: str = "",
    ) -> None:
        self._config = config
        self._grad_clip = compiler.grad_clip or math.inf
        self._model = CompiledModel(model, compiler, config, outputs)
        self.params = self._model.init(example, seed)
        self.updates = 0
        self.accumulator = GradientAccumulator(config.accumulation_steps, config.scaling)
        self._optimizer = SGD(config) if config.optimizer == "sgd" else AdamW(config)
        self._slots = {slot: self._zeros() for slot in self._optimizer.slots}
        self._scratch = np.empty(max(value.size for value in self.params.values()), np.float32)
        self._seed = [seed, *name.encode()]
        self._draws = 0
        self._refused_in_a_row = 0
        self._began: float | None = None
        self._reset_accumulation()

    @property
    def ready(self) -> bool:
        """Whether `accumulation_steps` micro-batches were added, refused ones included."""
        return self._added >= self._config.accumulation_steps

    def add(self, x: ArrayLike, y: ArrayLike) -> bool:
        """Add one micro-batch, also when `ready`. False if it was left out as not finite.

        Raises `GradientError` once that has happened `DIVERGED_AFTER` times in a row.
        """
        self._began = self._began or time.perf_counter()
        seed = [self.updates, self._draws, *self._seed]
        with np.errstate(all="ignore"):
            score, gradients = differentiate(self._model, self.params, x, y, seed)
            batch = _MicroBatch(len(score.gradient), score.weight, score.loss)
            if batch.weight != batch.samples:
                emphasis = batch.weight / batch.samples
                gradients = {name: value * emphasis for name, value in gradients.items()}
        self._draws += 1
        self._added += 1
        try:
            if not math.isfinite(batch.loss):
                raise NonFiniteGradientError(f"the loss is {batch.loss}; the batch was left out")
            self.accumulator.add(gradients, batch.samples)
        except NonFiniteGradientError as error:
            self._refuse(error)
            return False
        self._refused_in_a_row = 0
        self._batches.append(batch)
        return True

    def hand_over(self) -> AccumulatedGradients:
        """Take out the accumulated gradients. With no usable batch, they are zeros of weight 0."""
        batches = self._batches
        weight = math.fsum(batch.weight for batch in batches)
        gradients = self.accumulator.flush() if weight else self._zeros()
        self._reset_accumulation()
        if not weight:
            return AccumulatedGradients(gradients, 0.0, {"loss": 0.0})
        factor = self._correction(batches)
        if bound := self._config.gradient_clip:
            size = math.hypot(*map(norm, gradients.values()))
            factor = min(factor, bound / size) if size else factor
        for gradient in gradients.values():
            scale_in_place(gradient, factor)
        loss = math.fsum(batch.loss * (batch.weight / weight) for batch in batches)
        return AccumulatedGradients(gradients, weight, {"loss": loss})

    def apply(self, result: Result) -> StepReport:
        """Unless `result` is skipped, update the model and drop the now stale micro-batches."""
        began, self._began = self._began or time.perf_counter(), None
        loss = math.nan
        if not result.skipped:
            loss = result.scalars.get("loss", math.nan)
            self._update(result.gradients)
        duration = time.perf_counter() - began
        return StepReport(result.step, loss, result.grad_norm, duration)

    def predict(self, x: ArrayLike) -> Array:
        """Logits or regression values, of shape (samples, outputs)."""
        return self._model.predict(self.params, x)

    def loss(self, x: ArrayLike, y: ArrayLike) -> float:
        """The mean loss of the predictions for `x`."""
        with np.errstate(all="ignore"):
            outputs = self.predict(x)
            return Loss(self._config, outputs.shape[1])(outputs, y).loss

    def state_dict(self) -> dict[str, Any]:
        """A copy of what is equal on all peers."""
        return copy.deepcopy(self._state())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load `state`, and drop the micro-batches. A state that doesn't fit changes nothing."""
        _check_fits(state, self._state(), "state")
        for name, value in self.params.items():
            value[...] = state["params"][name]
            for slot, arrays in self._slots.items():
                arrays[name][...] = state["optimizer"][slot][name]
        self.updates = int(state["optimizer"]["updates"])
        self._draws = self._refused_in_a_row = 0
        self._reset_accumulation()

    def _state(self) -> dict[str, Any]:
        return {"params": self.params, "optimizer": {"updates": self.updates, **self._slots}}

    def _correction(self, batches: list[_MicroBatch]) -> float:
        """The factor that turns the accumulator's output into a mean by class weight.

        With fixed scaling, it also keeps more than `accumulation_steps` batches from enlarging it.
        """
        if self._config.scaling is GradientScalingStrategy.DYNAMIC:
            return sum(b.samples for b in batches) / math.fsum(b.weight for b in batches)
        emphasis = math.fsum(batch.weight / batch.samples for batch in batches)
        return min(len(batches), self._config.accumulation_steps) / emphasis

    def _update(self, gradients: Params) -> None:
        self.updates += 1
        with np.errstate(all="ignore"):  # The next `add` reports weights that are not finite.
            for name, value in self.params.items():
                gradient = self._scratch[: value.size].reshape(value.shape)
                clamp(gradients[name], self._grad_clip, out=gradient)
                state = [arrays[name] for arrays in self._slots.values()]
                self._optimizer.update(value, gradient, state, self.updates)
        self._draws = 0
        self._reset_accumulation()

    def _refuse(self, error: GradientError) -> None:
        self._refused_in_a_row += 1
        if self._refused_in_a_row >= DIVERGED_AFTER:
            symptom = f"{DIVERGED_AFTER} batches in a row gave NaN or infinity"
            raise DivergedError(symptom, self._config.lr) from error
        if self._refused_in_a_row == 1:
            log.warning("%s", error)

    def _reset_accumulation(self) -> None:
        self.accumulator.reset()
        self._batches: list[_MicroBatch] = []
        self._added = 0

    def _zeros(self) -> Params:
        return {name: np.zeros_like(value) for name, value in self.params.items()}


def _check_fits(given: Any, own: Any, where: str) -> None:
    if isinstance(own, dict):
        if not isinstance(given, Mapping):
            raise ConfigError(f"{where} must be a dict, not {type(given).__name__}")
        for verb, keys in (("lacks", own.keys() - given), ("adds", given.keys() - own.keys())):
            if keys:
                raise ConfigError(
                    f"{where} {verb} {min(map(repr, keys))}: it is of another model or optimizer"
                )
        for key, value in own.items():
            _check_fits(given[key], value, f"{where}[{key!r}]")
    elif isinstance(own, int):
        if not isinstance(given, Integral) or int(given) < 0:
            raise ConfigError(f"{where} must be a count, not {given!r}")
    elif not isinstance(given, np.ndarray) or given.dtype.kind != "f":
        raise ConfigError(f"{where} must be an array of floats")
    elif given.shape != own.shape:
        raise ConfigError(f"{where} has shape {given.shape}, but this model's has {own.shape}")
