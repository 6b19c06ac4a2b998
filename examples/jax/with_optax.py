"""A small network on handwritten digits, in JAX with optax.

    gradnet launch -n 2 -- python examples/jax/with_optax.py

Or start it on any machine at any time, with GRADNET_COORDINATOR set. A peer that joins late, or
comes back after a crash, is given the group's parameters and optimizer state.
"""

import argparse
import dataclasses
import hashlib
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits

import gradnet

BATCH_SIZE = 32

optimizer = optax.chain(
    optax.clip_by_global_norm(1.0),
    optax.adamw(optax.exponential_decay(1e-2, transition_steps=100, decay_rate=0.5)),
)


class Dense(NamedTuple):
    weight: jax.Array
    bias: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Network:
    hidden: Dense
    output: Dense
    activation: Callable = dataclasses.field(default=jax.nn.relu, metadata={"static": True})

    def __call__(self, images):
        features = self.activation(images @ self.hidden.weight + self.hidden.bias)
        return features @ self.output.weight + self.output.bias


class TrainState:
    """All that must be equal on every peer. gradnet reads it for a joiner, which loads it."""

    def __init__(self, key):
        initialize, keys = jax.nn.initializers.lecun_normal(), jax.random.split(key)
        self.network = Network(
            hidden=Dense(initialize(keys[0], (64, 128)), jnp.zeros(128)),
            output=Dense(initialize(keys[1], (128, 10)), jnp.zeros(10)),
        )
        self.opt_state = optimizer.init(self.network)

    def state_dict(self):
        return {"network": self.network, "opt_state": self.opt_state}

    def load_state_dict(self, state):
        self.network, self.opt_state = state["network"], state["opt_state"]


@jax.jit
@jax.value_and_grad
def loss_and_gradients(network, images, labels, mask):
    losses = optax.softmax_cross_entropy_with_integer_labels(network(images), labels)
    return jnp.sum(losses * mask) / jnp.maximum(mask.sum(), 1)


@jax.jit
def update(network, opt_state, gradients):
    updates, opt_state = optimizer.update(gradients, opt_state, network)
    return optax.apply_updates(network, updates), opt_state


def load():
    """The digits to train on, and every fifth to hold out."""
    images, labels = load_digits(return_X_y=True)
    images, held_out = images.astype(np.float32) / 16, np.arange(len(labels)) % 5 == 0
    return (images[~held_out], labels[~held_out]), (images[held_out], labels[held_out])


def main(epochs):
    (images, labels), (test_images, test_labels) = load()
    state = TrainState(jax.random.key(0))

    with gradnet.connect(state=state) as peer:
        while peer.epoch < epochs:
            # The group trains on each digit once in an epoch, whoever comes and goes.
            lease = peer.lease(len(labels), BATCH_SIZE)
            # A lease may be short or empty. Padding it saves jit from compiling for each size.
            rows, mask = np.resize(lease.indices, BATCH_SIZE), np.arange(BATCH_SIZE) < len(lease)
            loss, gradients = loss_and_gradients(state.network, images[rows], labels[rows], mask)
            result = peer.aggregate(
                gradients, weight=len(lease), leases=[lease], scalars={"loss": loss}
            )
            # A peer that has joined late or fallen behind has more than one step to apply.
            for each in [result, *peer.missed()]:
                if not each.skipped:
                    state.network, state.opt_state = update(
                        state.network, state.opt_state, each.gradients
                    )

    # All peers print the same line.
    accuracy = np.mean(state.network(test_images).argmax(axis=1) == test_labels)
    weights = b"".join(leaf.tobytes() for leaf in jax.tree.leaves(state.network))
    digest = hashlib.sha256(weights).hexdigest()[:12]
    print(f"done at step {peer.step}: held-out accuracy {accuracy:.1%}, model {digest}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=10)
    main(**vars(parser.parse_args()))
