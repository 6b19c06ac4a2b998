"""The built-in model: a multilayer perceptron with ReLU."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from autograd.extend import defvjp_argnums, primitive

from gradnet.tensors.layout import Array
from gradnet.train.compiler import Model
from gradnet.train.net import Net
from gradnet.train.tape import Rule, Value

_MIN_DEPTH_FOR_BLOCKS = 8
"""With fewer hidden layers, checkpointing would cost a second forward pass and save little."""


def mlp(hidden: Sequence[int]) -> Model:
    """The model with these hidden widths. Layer i has the parameters `wi` and `bi`."""
    depth = len(hidden)

    def model(net: Net, x: Value) -> Value:
        widths = [*hidden, net.outputs]

        def layers(x: Value, start: int, stop: int) -> Value:
            for i in range(start, stop):
                weights = net.param(f"w{i}", (x.shape[1], widths[i]))
                x = _dense(x, weights, net.param(f"b{i}", widths[i]), i < depth)
            return x

        x, done = x.reshape(len(x), -1), 0
        if depth >= _MIN_DEPTH_FOR_BLOCKS:
            # A layer keeps only its output, so a block saves memory only if it holds several
            # layers. The last layers are in no block, as they would be recomputed at once.
            size = math.isqrt(depth) + 1
            while done + size < depth:
                x = net.block(layers, x, done, done + size)
                done += size
        return layers(x, done, depth + 1)

    return model


def _dense_forward(x: Array, weights: Array, bias: Array, relu: bool) -> Array:
    out: Array = np.matmul(x, weights, dtype=weights.dtype)
    out += bias
    return np.maximum(out, 0, out=out) if relu else out


def _dense_rule(traced: Sequence[int], out: Array, args: tuple[Any, ...], _: object) -> Rule:
    x, weights, _, relu = args

    def rule(gradient: Array) -> list[Array]:
        if relu:
            gradient = gradient * (out > 0)
        own = [np.matmul(x.T, gradient, dtype=weights.dtype), gradient.sum(axis=0)]
        return [gradient @ weights.T, *own] if 0 in traced else own

    return rule


# A layer is one primitive, since autograd's rule for `maximum` takes five passes, in float64.
_dense = primitive(_dense_forward)
defvjp_argnums(_dense, _dense_rule)
