"""The built-in model: a multilayer perceptron with ReLU."""

import itertools
from collections.abc import Sequence
from typing import Any

import autograd.numpy as anp
import numpy as np

from gradnet.tensors.layout import Array


def init(widths: Sequence[int], rng: np.random.Generator) -> dict[str, Array]:
    """He-initialized parameters for layers of these widths, inputs first."""
    params = {}
    for layer, (inputs, outputs) in enumerate(itertools.pairwise(widths)):
        weights = rng.normal(0, (2 / inputs) ** 0.5, (inputs, outputs))
        params[f"w{layer}"] = weights.astype(np.float32)
        params[f"b{layer}"] = np.zeros(outputs, np.float32)
    return params


def forward(params: dict[str, Any], x: Any) -> Any:
    for layer in range(len(params) // 2):
        x = anp.dot(anp.maximum(x, 0) if layer else x, params[f"w{layer}"]) + params[f"b{layer}"]
    return x
