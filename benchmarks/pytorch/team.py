"""Workers that train one model together, as the benchmark's own process sees them."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.groups import Group, Process
from benchmarks.network import Host

PEERS = 4
PEER_RATE = 100
COORDINATOR_RATE = 1000
RATES = [COORDINATOR_RATE] + [PEER_RATE] * PEERS


class Recipe(NamedTuple):
    """What all methods in a comparison share. Each rank draws the same batches under each."""

    width: int
    layers: int
    batch: int
    """Windows of text for each peer and step."""
    steps: int
    """The learning rate rises over the first twentieth of them, and then falls to 0."""
    lr: float
    weight_decay: float = 0.1
    device: str = "cpu"
    seed: int = 0


class Method(NamedTuple):
    system: str
    """`ddp`, `gradnet` or `diloco`."""
    local_steps: int = 1
    outer: tuple[float, float] | None = None
    """The learning rate and momentum, if not the defaults."""


class Report(NamedTuple):
    loss: float
    """On the held-out text."""
    digest: str
    """Of the parameters."""
    moves: list[float]
    """How far a sample of the parameters has come from the start."""
    parameters: int
    sent: int
    """Bytes from all peers, by the coordinator's count."""


@contextlib.contextmanager
def team(
    method: Method, recipe: Recipe, text: Path, rendezvous: str, hosts: Sequence[Host]
) -> Iterator[Group]:
    job = json.dumps([method, recipe, str(text), rendezvous])
    with contextlib.ExitStack() as stack:
        workers = [
            stack.enter_context(Process(host, "benchmarks.pytorch.worker", rank, job))
            for rank, host in enumerate(hosts)
        ]
        for worker in workers:
            worker.answer()
        yield Group(workers)


def examine(group: Group) -> Report:
    """The state of the group's model, which must be the same to the bit on every worker."""
    for worker in group.workers:
        worker.tell("report")
    reports = [Report(*worker.answer()) for worker in group.workers]
    assert len({report.digest for report in reports}) == 1, "the replicas differ"
    return reports[0]._replace(loss=sum(report.loss for report in reports) / len(reports))
