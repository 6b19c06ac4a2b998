"""Eight peers learn the digits, and two of them are faulty.

`python -m tests.robust.digits` prints the table in docs/aggregation.md.
"""

import argparse
import asyncio
import logging
from typing import NamedTuple

import numpy as np

from gradnet.train.config import DiffCompilerConfig, TrainerConfig
from gradnet.train.data.reading import DIGITS
from gradnet.train.mlp import mlp
from gradnet.train.trainer import Trainer
from tests.sharded.site import Site
from tests.support.group import step

NAMES, FAULTY = "abcdefgh", ["a", "f"]
BATCH, HELD_OUT, STEPS = 64, 450, 200
FAULTS = {
    "clean": lambda gradient, _: gradient,
    "flipped": lambda gradient, _: -gradient,
    "flipped x10": lambda gradient, _: -10 * gradient,
    "huge": lambda gradient, _: 1e6 * gradient,
    "random": lambda gradient, random: random.standard_normal(gradient.shape, np.float32),
    "quiet random": lambda gradient, random: random.permuted(gradient),
}
_TABLE = np.loadtxt(DIGITS, delimiter=",")


class Outcome(NamedTuple):
    accuracy: float
    """On the held-out images, in percent."""
    outliers: list[str]


async def train(fault, seed=0, split=False, steps=STEPS, **settings):
    """With `split` each peer draws from its own eighth of the images, and else from all."""
    random, faults = np.random.default_rng([seed, 0]), np.random.default_rng([seed, 1])
    table = random.permutation(_TABLE)
    x, y = (table[:, :-1] / 8 - 1).astype(np.float32), table[:, -1].astype(int)
    places = np.arange(HELD_OUT, len(x))
    pools = np.array_split(places, len(NAMES)) if split else [places] * len(NAMES)
    # All peers get the same result, so one model stands for their eight.
    configs = TrainerConfig(optimizer="sgd"), DiffCompilerConfig()
    trainer = Trainer(mlp([32]), *configs, example=x[:1], outputs=10, seed=seed)

    def gradients_of(name, pool):
        batch = random.choice(pool, BATCH)
        trainer.add(x[batch], y[batch])
        spoil = FAULTS[fault if name in FAULTY else "clean"]
        return {key: spoil(g, faults).copy() for key, g in trainer.hand_over().gradients.items()}

    async with Site(**settings) as site:
        peers = await site.join(NAMES, listen=None)
        for _ in range(steps):
            results = await step(peers, map(gradients_of, NAMES, pools), [BATCH] * len(peers))
            trainer.apply(results[0])
        outliers = [peer["name"] for peer in site.hub.get("/peers") if peer["outlier"]]
    right = trainer.predict(x[:HELD_OUT]).argmax(axis=1) == y[:HELD_OUT]
    return Outcome(100 * right.mean(), outliers)


async def tabulate(rules, faults, seeds, **options):
    for rule in rules:
        for fault in faults:
            runs = [await train(fault, seed, aggregation=rule, **options) for seed in range(seeds)]
            named = sum(run.outliers == ([] if fault == "clean" else FAULTY) for run in runs)
            each = [round(float(run.accuracy), 1) for run in runs]
            mean = np.mean([run.accuracy for run in runs])
            print(f"{rule}, {fault}: {mean:.1f} {each}; the right outliers in {named}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rules", nargs="+", default=["fedavg", "median", "trimmed_mean"])
    parser.add_argument("--faults", nargs="+", choices=FAULTS, default=[*FAULTS])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--split", action="store_true")
    logging.disable()
    asyncio.run(tabulate(**vars(parser.parse_args())))
