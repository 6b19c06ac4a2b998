"""How good a model's outputs are."""

import math

import numpy as np

from gradnet.tensors.layout import Array
from gradnet.train.data import Schema


def describe(schema: Schema, outputs: Array, targets: Array) -> str:
    """`targets` are as `Schema.targets` gives them, and not empty."""
    if schema.task == "regression":
        error = float(np.mean(np.square(np.subtract(outputs, targets, dtype=np.float64))))
        text = f"RMSE {math.sqrt(error) * schema.target_scale:.4g}"
        varies = targets.min() < targets.max()
        return f"{text}, R2 {1 - error / targets.var(dtype=np.float64):.3f}" if varies else text
    correct = outputs.argmax(axis=1) == targets
    counts = np.bincount(targets)
    recalls = np.bincount(targets, correct)[counts > 0] / counts[counts > 0]
    return f"accuracy {correct.mean():.1%}, balanced {recalls.mean():.1%}"
