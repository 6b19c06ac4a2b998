"""One worker's training, from the data to the final score."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import xxhash

from gradnet.peer.blocking import Peer
from gradnet.train.config import JobConfig
from gradnet.train.digits import load_digits
from gradnet.train.models import load_model
from gradnet.train.trainer import Trainer


class Outcome(NamedTuple):
    accuracy: float
    model_hash: str


def train(config: JobConfig, peer: Peer, report: Callable[[int, float, float], None]) -> Outcome:
    """Train with the group, calling `report(step, epochs done, loss)` after each result."""
    x, y = load_digits()
    shared = np.random.default_rng(config.seed)
    held_out, rows = np.split(shared.permutation(len(x)), [len(x) // 5])
    model = load_model(config.model, config.hidden)
    trainer = Trainer(
        model, config, config, example=x[:2], outputs=10, seed=config.seed, name=peer.name
    )
    targets = np.eye(10)[y] if config.loss == "mse" else y
    own = np.random.default_rng([config.seed, *peer.name.encode()])
    while trainer.samples < config.epochs * len(rows):
        while not trainer.ready:
            batch = own.choice(rows, config.batch_size_per_device)
            trainer.add(x[batch], targets[batch])
        gradients, weight, scalars = trainer.hand_over()
        for result in (peer.aggregate(gradients, weight=weight, scalars=scalars), *peer.missed()):
            if not result.skipped and trainer.samples < config.epochs * len(rows):
                step = trainer.apply(result)
                report(step.step, trainer.samples / len(rows), step.loss)
    correct = trainer.predict(x[held_out]).argmax(axis=1) == y[held_out]
    digest = xxhash.xxh3_64_hexdigest(b"".join(v.tobytes() for v in trainer.params.values()))
    return Outcome(float(correct.mean()), digest)
