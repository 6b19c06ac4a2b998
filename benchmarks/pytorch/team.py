"""Workers that train one model together, as the benchmark's own process sees them."""

import json
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

from benchmarks.groups import Group, started
from benchmarks.network import Host

PEERS = 4
PEER_RATE = 100
COORDINATOR_RATE = 1000
RATES = [COORDINATOR_RATE] + [PEER_RATE] * PEERS
_WORKER = "benchmarks.pytorch.worker"
_IMPORTS = (_WORKER, "torch._dynamo")  # The first optimizer imports the second.


class Recipe(NamedTuple):
    """A GPT and its training, which all methods in a comparison share."""

    width: int
    layers: int
    batch: int
    """Windows of text for each peer and step."""
    steps: int
    """The learning rate rises over the first twentieth of them, and then falls to 0."""
    lr: float
    weight_decay: float = 0.1
    seed: int = 0


class SleepingLayers(NamedTuple):
    """Equal square layers, in which sleeps stand in for the work of an accelerator."""

    width: int
    depth: int = 12
    forward_seconds: float = 0.2
    backward_seconds: float = 0.4


class Method(NamedTuple):
    system: str
    """`ddp` or `gradnet`."""
    bucket_mib: float | None = None
    """DDP's."""


class Report(NamedTuple):
    loss: float
    """On the held-out text."""
    digest: str
    """Of the parameters."""
    moves: list[float]
    """How far a sample of the parameters has come from the start."""
    parameters: int


def team(
    method: Method,
    work: Recipe | SleepingLayers,
    text: Path,
    rendezvous: str,
    hosts: Sequence[Host],
) -> AbstractContextManager[Group]:
    job = json.dumps([method, type(work).__name__, work, str(text), rendezvous])
    return started(hosts, lambda rank: [_WORKER, rank, job], _IMPORTS)


def restart(group: Group, bucket_mib: float) -> None:
    """Have DDP's workers begin again from the first weights and batches, with these buckets."""
    group.ask({"restart": bucket_mib})


def examine(group: Group) -> Report:
    """The state of the group's model, which must be the same to the bit on every worker."""
    reports = [Report(*answer) for answer in group.ask("report")]
    assert len({report.digest for report in reports}) == 1, "the replicas differ"
    return reports[0]._replace(loss=sum(report.loss for report in reports) / len(reports))
