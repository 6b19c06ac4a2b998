"""Workers that train one model together, as the benchmark's own process sees them."""

import json
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.figures import milliseconds
from benchmarks.groups import Group, started
from benchmarks.network import Host

PEERS = 4
PEER_RATE = 100
COORDINATOR_RATE = 1000
RATES = [COORDINATOR_RATE] + [PEER_RATE] * PEERS
WARM_UP_STEPS = 3
"""gradnet measures its links and learns the loop's pattern, and DDP rebuilds its buckets."""
_TOLERANCE = 1e-3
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


class Report(NamedTuple):
    loss: float
    """On the held-out text."""
    digest: str
    """Of the parameters."""
    moves: list[float]
    """How far a sample of the parameters has come from the start."""
    parameters: int


def team(
    system: str,
    work: Recipe | SleepingLayers,
    text: Path,
    rendezvous: str,
    hosts: Sequence[Host],
) -> AbstractContextManager[Group]:
    """`system` is `ddp` or `gradnet`."""
    job = json.dumps([system, type(work).__name__, work, str(text), rendezvous])
    return started(hosts, lambda rank: [_WORKER, rank, job], _IMPORTS)


def _restart(group: Group, bucket_mib: float) -> None:
    """Have DDP's workers begin again from the first weights and batches, with these buckets."""
    group.ask({"restart": bucket_mib})


def choose_buckets(group: Group, sizes: Sequence[float]) -> tuple[float, str]:
    """Restart DDP with its fastest bucket size. Gives that size in MiB, and what was tried."""
    trials = {size: _trial(group, size) for size in sizes if len(sizes) > 1}
    best = min(trials, key=trials.__getitem__, default=sizes[0])
    _restart(group, best)
    tried = ", ".join(f"{size:g} MiB {milliseconds(seconds)}" for size, seconds in trials.items())
    return best, f"buckets of {best:g} MiB{tried and f' (tried {tried})'}"


def _trial(group: Group, bucket_mib: float) -> float:
    """The time of a step of DDP with these buckets."""
    _restart(group, bucket_mib)
    group.run(1)  # DDP rebuilds its buckets as the second step begins, which isn't timed either.
    return group.step_seconds(2)


def examine(group: Group) -> Report:
    """The state of the group's model, which must be the same to the bit on every worker."""
    reports = [Report(*answer) for answer in group.ask("report")]
    assert len({report.digest for report in reports}) == 1, "the replicas differ"
    return reports[0]._replace(loss=sum(report.loss for report in reports) / len(reports))


def check_agreement(own: Report, reference: Report) -> float:
    """Two groups must have trained the same model. Gives their distance over the way moved."""
    apart = np.linalg.norm(np.subtract(own.moves, reference.moves)) / np.linalg.norm(own.moves)
    assert apart < _TOLERANCE, f"the two models are {apart:.1e} of their way apart"
    assert abs(own.loss / reference.loss - 1) < _TOLERANCE, "the two models' losses differ"
    return float(apart)


def overlapped_steps(records: Sequence[Any], peers: int, steps: int) -> str:
    """How many timed steps of `/steps` overlapped, in rounds of `steps`. None may lack a peer."""
    assert all(record["contributors"] == peers for record in records), "a step left a peer out"
    timed = [record for at, record in enumerate(records[WARM_UP_STEPS:]) if at % (steps + 1)]
    return f"{sum(record['overlapped'] for record in timed)} of {len(timed)} timed steps overlapped"
