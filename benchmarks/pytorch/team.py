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


def team(
    method: Method, recipe: Recipe, text: Path, rendezvous: str, hosts: Sequence[Host]
) -> AbstractContextManager[Group]:
    job = json.dumps([method, recipe, str(text), rendezvous])
    return started(hosts, lambda rank: ["benchmarks.pytorch.worker", rank, job])


def examine(group: Group) -> Report:
    """The state of the group's model, which must be the same to the bit on every worker."""
    reports = [Report(*answer) for answer in group.ask("report")]
    assert len({report.digest for report in reports}) == 1, "the replicas differ"
    return reports[0]._replace(loss=sum(report.loss for report in reports) / len(reports))
