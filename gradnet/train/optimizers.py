"""Optimizers, as PyTorch defines them. They update parameters in place."""

import numpy as np

from gradnet.tensors.layout import Array
from gradnet.train.config import TrainerConfig


class SGD:
    def __init__(self, params: dict[str, Array], config: TrainerConfig) -> None:
        self._params = params
        self._config = config
        self._velocity = {name: np.zeros_like(value) for name, value in params.items()}

    def step(self, gradients: dict[str, Array]) -> None:
        for name, value in self._params.items():
            velocity = self._velocity[name]
            velocity *= self._config.momentum
            velocity += gradients[name] + self._config.weight_decay * value
            value -= self._config.lr * velocity
