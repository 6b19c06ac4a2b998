"""Whole training runs by four worker processes, as the benchmark's own process sees them."""

from typing import NamedTuple

from benchmarks.groups import Group, coordinator
from benchmarks.network import LOOPBACK


class Job(NamedTuple):
    """The seed fixes the initial weights, each peer's batches and the digits that are held out."""

    batch: int
    """For each peer."""
    steps: int
    """The learning rate rises over the first twentieth of them, and then falls to 0."""
    lr: float
    """Of SGD with momentum 0.9."""
    seed: int = 0


def train(group: Group, job: Job, compression: str) -> tuple[float, float]:
    """The held-out loss, and the accuracy in percent. The replicas must end equal to the bit."""
    flags = f"--start-peers={len(group.workers)}", f"--compression={compression}"
    with coordinator(LOOPBACK, *flags) as daemon:
        digests, losses, scores = zip(*group.ask([job, daemon.url]), strict=True)
    assert len(set(digests)) == 1, "the replicas differ"
    return losses[0], scores[0]
