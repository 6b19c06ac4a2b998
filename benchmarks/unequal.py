"""Samples per second of peers that differ in speed: with `target_weight`, and Gloo in lockstep."""

import json
import random
import sys
import time
from collections.abc import Iterator
from functools import partial
from statistics import fmean

import gradnet
from benchmarks.figures import KIB, MIB, Figure, size
from benchmarks.groups import Group, coordinator, gloo_store, workers
from benchmarks.network import LOOPBACK
from benchmarks.worker import Average, Gradient, Work, with_gloo

SPEEDS = (1, 1, 1 / 2, 1 / 4)
MICRO_BATCH = 32
MICRO_BATCH_SECONDS = 0.05
"""At speed 1. Each takes up to a tenth more or less, so that the peers don't stay in phase."""
_IDEAL = sum(SPEEDS) * MICRO_BATCH / MICRO_BATCH_SECONDS
_HOSTS = [LOOPBACK] * len(SPEEDS)


def unequal() -> Iterator[Figure]:
    for nbytes in (64 * KIB, 4 * MIB):
        with gloo_store() as store, workers(__name__, "gloo", store, _HOSTS, Work(nbytes)) as group:
            lockstep, _ = _measure(group, 12)
        for target, steps, goal in ((1024, 20, 0.9), (256, 30, None)):
            with (
                coordinator(LOOPBACK, f"--target-weight={target}") as daemon,
                workers(__name__, "gradnet", daemon.url, _HOSTS, Work(nbytes)) as group,
            ):
                share, weight = _measure(group, steps)
            figure = Figure(
                f"speeds 1, 1, 1/2 and 1/4, {size(nbytes)}, target_weight {target}",
                f"{share:.1%} of their sum, Gloo in lockstep {lockstep:.1%}; "
                f"mean step {weight:.0f} samples",
            )
            yield figure.judged(f"{goal:.0%}", share >= goal) if goal else figure


def _measure(group: Group, steps: int) -> tuple[float, float]:
    """Samples per second as a share of the ideal, and the mean weight of a step."""
    answers = group.run(steps + 2)
    ends = [max(end for end, _ in step) for step in zip(*answers, strict=True)]
    weights = [weight for _, weight in answers[0][2:]]  # Two steps synchronise the workers.
    return sum(weights) / (ends[-1] - ends[1]) / _IDEAL, fmean(weights)


def main() -> None:
    """One worker. For each step it answers when that ended, and how many samples were in it."""
    system, rendezvous, rank, count, fields = json.loads(sys.argv[1])
    gradient, rng = Gradient(Work(*fields), rank), random.Random(rank)

    def compute() -> int:
        time.sleep(MICRO_BATCH_SECONDS / SPEEDS[rank] * rng.uniform(0.9, 1.1))
        return MICRO_BATCH

    def accumulating(peer: gradnet.Peer) -> float:
        samples = compute()
        while not peer.ready(samples):
            samples += compute()
        result = peer.aggregate(gradient.tensors, weight=samples)
        assert result.included
        return result.weight

    def lockstep(average: Average) -> float:
        average(compute())
        return float(count * MICRO_BATCH)

    if system == "gradnet":
        step = partial(accumulating, gradnet.connect(rendezvous, name=str(rank)))
    else:
        step = partial(lockstep, with_gloo(rendezvous, rank, count, gradient, weighted=False))
    print(json.dumps("ready"), flush=True)
    for line in sys.stdin:
        answers = []
        for _ in range(json.loads(line)):
            weight = step()
            answers.append((time.monotonic(), weight))
        print(json.dumps(answers), flush=True)


if __name__ == "__main__":
    main()
