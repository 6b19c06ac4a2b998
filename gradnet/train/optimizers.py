"""Optimizers, as PyTorch defines them.

`slots` names the arrays that an optimizer keeps for each parameter; they start as zeros. `update`
makes update number `count`, from 1, to one parameter and its slots. It overwrites `gradient`.
"""

import math

import numpy as np

from gradnet.tensors.layout import Array
from gradnet.train.config import TrainerConfig

_SMALLEST = float(np.finfo(np.float32).tiny)


class SGD:
    def __init__(self, config: TrainerConfig) -> None:
        self._config = config
        self.slots = ("velocity",) if config.momentum else ()

    def update(self, value: Array, gradient: Array, state: list[Array], count: int) -> None:
        config = self._config
        if config.weight_decay:
            gradient += config.weight_decay * value
        direction = gradient
        if config.momentum:
            [direction] = state
            direction *= config.momentum
            direction += gradient
        value -= np.multiply(direction, config.lr, out=gradient)


class AdamW:
    def __init__(self, config: TrainerConfig) -> None:
        self._config = config
        self.slots = ("mean", "mean_square")

    def update(self, value: Array, gradient: Array, state: list[Array], count: int) -> None:
        config = self._config
        mean, mean_square = state
        if config.weight_decay:
            value *= 1 - config.lr * config.weight_decay
        mean *= config.beta1
        gradient *= 1 - config.beta1
        mean += gradient
        # `gradient` is the only scratch space, so undo its factor (1 - beta1) before squaring it.
        gradient *= math.sqrt(1 - config.beta2) / (1 - config.beta1)
        mean_square *= config.beta2
        mean_square += np.square(gradient, out=gradient)
        correction = math.sqrt(1 - config.beta2**count)
        change = np.sqrt(mean_square, out=gradient)
        change += max(config.eps * correction, _SMALLEST)
        np.divide(mean, change, out=change)
        change *= config.lr * correction / (1 - config.beta1**count)
        value -= change
