import gc
import tracemalloc
from types import SimpleNamespace

import autograd.numpy as anp
import numpy as np
import pytest
from autograd import elementwise_grad

import gradnet
from gradnet.train.mlp import mlp
from tests.train.support import assert_close, batch, compiled, linear

X, Y = batch(6)


def layer(net, x, name):
    return anp.tanh(x @ net.param(f"layer {name}", (5, 5)))


def fetched_inside(net, x):
    for i in (0, 1, 0):
        x = net.block(layer, net, x, i)
    return linear(net, x)


def closed_over(net, x):
    gain, skip = net.param("gain", 5, init=1), layer(net, x, "skip")
    return linear(net, net.block(lambda h: layer(net, h * gain, 0) + skip, skip) + skip)


def loop_variables(net, x):
    def current():
        return layer(net, x, i) * (i + 1)

    for i in range(3):  # noqa: B007
        x = net.block(lambda: current())
    return linear(net, x)


def nested(net, x):
    def tower(x, depth):
        gate = layer(net, x, depth)
        if not depth:
            return gate
        return net.block(lambda: net.block(tower, gate, depth - 1) * gate) + x

    return linear(net, net.block(tower, x, 2))


def trees(net, x):
    def split(inputs):
        made = layer(net, inputs["a"][0], 1)
        return {"twice": (made, made), "same": inputs["a"][0], "unused": made * 2, "n": [3, None]}

    out = net.block(split, {"a": [layer(net, x, 0)]})
    return linear(net, out["twice"][0] * out["twice"][1] + out["same"] * out["n"][0])


def growing_list(net, x):
    features = [x]
    for i in range(3):
        features.append(net.block(lambda all_, i: layer(net, sum(all_), i), features, i))
    return linear(net, features[-1])


def leaked(net, x):
    aside = []

    def leaky(x):
        aside.append(layer(net, x, 0))
        return layer(net, aside[-1], 1)

    return linear(net, net.block(leaky, x) + aside[0])


def inner_derivative(net, x):
    slope = elementwise_grad(lambda h: net.block(layer, net, h, 1))
    return linear(net, net.block(lambda h: slope(h), layer(net, x, 0)))


def noisy(net, x):
    def pick(x, i):
        return x + net.choice(layer(net, x, i)) * net.block(lambda: net.choice(x))

    for i in range(2):
        x = net.block(pick, x, i) + net.choice(x)
    return linear(net, x)


SMOOTH = [fetched_inside, closed_over, loop_variables, nested, trees, growing_list, leaked]


@pytest.mark.parametrize("model", [*SMOOTH, inner_derivative, noisy, mlp([16] * 11)])
def test_checkpointing_gives_the_same_gradients(model):
    on, off = (compiled(model, gradient_checkpointing=flag) for flag in (True, False))
    params = on.init(X)
    (loss, gradients), (expected_loss, expected) = (m(params, X, Y, seed=3) for m in (on, off))
    assert loss == expected_loss
    assert all(gradient.any() for gradient in expected.values())
    assert_close(gradients, expected)


def own_noise(net, x):
    rng = np.random.default_rng(0)
    # The output is zero whatever the mask, but the gradient isn't.
    return net.block(lambda: (x * (rng.random(x.shape) < 0.5)) @ net.param("w", (5, 3), init=0))


def changed_attribute(net, x):
    now = SimpleNamespace()
    for now.layer in range(2):
        x = net.block(lambda h: layer(net, h, now.layer), x)
    return linear(net, x)


def changed_array(net, x):
    scale = np.ones(3, np.float32)
    out = net.block(lambda: linear(net, x) * scale)
    scale += 1
    return out


@pytest.mark.parametrize("model", [own_noise, changed_attribute, changed_array])
def test_a_block_that_does_not_repeat_itself_is_an_error(model):
    ready = compiled(model)
    with pytest.raises(gradnet.ConfigError, match=f"block {model.__name__}.* recomputed"):
        ready(ready.init(X), X, Y)


def deep(net, x):
    def residual(x, i):
        inner = anp.tanh(x @ net.param(f"up{i}", (5, 20)))
        return x + inner @ net.param(f"down{i}", (20, 5)) / 32

    for i in range(32):
        x = net.block(residual, x, i)
    return linear(net, x)


def memory(model, **settings):
    """The peak of one call, and what is left after it without the cycle collector's help."""
    ready, (x, y) = compiled(model, **settings), batch(4096)
    params = ready.init(x)
    gc.disable()
    tracemalloc.start()
    try:
        ready(params, x, y)
        left, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        gc.enable()
    return peak, left


@pytest.mark.parametrize("model", [deep, mlp([32] * 32)], ids=["32 blocks", "32 layers"])
def test_checkpointing_at_least_halves_the_peak_memory(model):
    peak, left = memory(model)
    assert peak <= memory(model, gradient_checkpointing=False)[0] / 2
    assert left < peak / 10


def test_a_shallow_mlp_has_no_blocks_to_recompute():
    def watched(net, x):
        net.block = lambda *_: pytest.fail("it made a block")
        return mlp([8, 8, 8])(net, x)

    model = compiled(watched)
    assert np.isfinite(model(model.init(X), X, Y)[0])
