"""A network whose weights are all -1 or 1, for the built-in trainer and its digits.

    gradnet launch -n 3 --model examples/binary_network.py:model --epochs 30

The parameters are real numbers, but only their signs reach the output. The gradient passes through
the sign as if it were tanh.
"""

import autograd.numpy as np


def model(net, x):
    hidden = np.maximum(binary_layer(net, "hidden", x, 256), 0)
    return binary_layer(net, "output", hidden, net.outputs)


def binary_layer(net, name, x, width):
    inputs = x.shape[1]
    # Near zero, a few steps are enough to flip a sign.
    latent = net.param(name, (inputs, width), init=lambda rng, shape: rng.normal(0, 0.01, shape))
    return x @ net.sign(latent) / inputs**0.5 + net.param(f"{name}_bias", width)
