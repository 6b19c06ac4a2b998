"""The losses, as PyTorch defines them with its mean reduction."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from gradnet.errors import ConfigError
from gradnet.tensors.layout import Array
from gradnet.train.config import LossConfig


class Score(NamedTuple):
    loss: float
    gradient: Array
    """With respect to the model's outputs."""
    weight: float
    """The denominator of the mean loss: the samples, or the sum of their classes' weights."""


class Loss:
    def __init__(self, config: LossConfig, outputs: int) -> None:
        self._regression = config.loss == "mse"
        self._outputs = outputs
        self._class_weights = np.array(config.class_weights or [1.0] * outputs)
        if not self._regression and outputs < 2:
            raise ConfigError(f"loss {config.loss} needs an output for each of 2 or more classes")
        if len(self._class_weights) != outputs:
            raise ConfigError(
                f"class_weights has {len(self._class_weights)} weights, "
                f"but there are {outputs} classes"
            )

    def __call__(self, predicted: Array, y: ArrayLike) -> Score:
        """Score a batch. `predicted` has shape (samples, outputs)."""
        y = np.asarray(y)
        shape = predicted.shape if self._regression else (len(predicted), 1)
        if y.dtype.kind not in "biuf":
            raise ConfigError(f"y must hold numbers, not {y.dtype}")
        if (y[:, None] if y.ndim == 1 else y).shape != shape:
            expected = shape if shape[1] > 1 else shape[:1]
            raise ConfigError(f"y has shape {y.shape}, but this batch needs {expected}")
        if self._regression:
            return _mse(predicted, y.reshape(shape))
        labels = self._labels(y.ravel())
        return _cross_entropy(predicted, labels, self._class_weights[labels])

    def _labels(self, y: Array) -> Array:
        valid = (y >= 0) & (y < self._outputs) & (y == np.floor(y))
        if not valid.all():
            raise ConfigError(
                f"label {y[~valid][0]} is not a class: expected 0 to {self._outputs - 1}"
            )
        return y.astype(np.intp, copy=False)


def _mse(predicted: Array, targets: Array) -> Score:
    error = np.subtract(predicted, targets, dtype=np.float64)
    gradient = (error * (2 / error.size)).astype(predicted.dtype)
    return Score(float(np.mean(error * error)), gradient, len(error))


def _cross_entropy(logits: Array, labels: Array, weights: Array) -> Score:
    weight = float(weights.sum())
    shares = weights / (weight or 1)
    chosen = np.arange(len(labels)), labels
    shifted = np.subtract(logits, logits.max(axis=1, keepdims=True), dtype=np.float64)
    gradient = np.exp(shifted)
    totals = gradient.sum(axis=1)
    losses = np.log(totals) - shifted[chosen]
    gradient *= (shares / totals)[:, None]
    gradient[chosen] -= shares
    return Score(float(shares @ losses), gradient.astype(logits.dtype), weight)
