"""Losses, each the mean over a batch."""

from typing import Any

import autograd.numpy as anp
import numpy as np
from autograd.tracer import getval

from gradnet.tensors.layout import Array


def cross_entropy(logits: Any, labels: Array) -> Any:
    shifted = logits - getval(logits).max(axis=1, keepdims=True)
    chosen = shifted[np.arange(len(labels)), labels]
    return anp.mean(anp.log(anp.sum(anp.exp(shifted), axis=1)) - chosen)
