"""One worker's training, from the data to the final score."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import xxhash
from autograd import value_and_grad

from gradnet.peer.blocking import Peer
from gradnet.train import mlp
from gradnet.train.config import JobConfig
from gradnet.train.digits import load_digits
from gradnet.train.losses import cross_entropy
from gradnet.train.optimizers import SGD


class Outcome(NamedTuple):
    accuracy: float
    model_hash: str


def train(config: JobConfig, peer: Peer, report: Callable[[int, float, float], None]) -> Outcome:
    """Train with the group, calling `report(step, epochs done, loss)` after each result."""
    x, y = load_digits()
    shared = np.random.default_rng(config.seed)
    held_out, rows = np.split(shared.permutation(len(x)), [len(x) // 5])
    params = mlp.init([x.shape[1], *config.hidden, y.max() + 1], shared)
    optimizer = SGD(params, config)
    gradient = value_and_grad(lambda p, batch: cross_entropy(mlp.forward(p, x[batch]), y[batch]))
    own = np.random.default_rng([config.seed, *peer.name.encode()])
    samples = 0.0
    while samples < config.epochs * len(rows):
        batch = own.choice(rows, config.batch_size_per_device)
        loss, gradients = gradient(params, batch)
        result = peer.aggregate(gradients, weight=len(batch), scalars={"loss": loss})
        for each in (result, *peer.missed()):
            if not each.skipped and samples < config.epochs * len(rows):
                optimizer.step(each.gradients)
                samples += each.weight
                report(each.step, samples / len(rows), each.scalars["loss"])
    correct = mlp.forward(params, x[held_out]).argmax(axis=1) == y[held_out]
    digest = xxhash.xxh3_64_hexdigest(b"".join(value.tobytes() for value in params.values()))
    return Outcome(float(correct.mean()), digest)
