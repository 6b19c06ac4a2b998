"""The time of a training step on two hosts of two ranks each, which a slow link joins."""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple

from benchmarks.figures import MIB, Figure, milliseconds
from benchmarks.groups import Coordinator, Group, Process, Turns, coordinator, gloo_store, started
from benchmarks.network import Host, shaped_hosts
from benchmarks.pytorch import step
from benchmarks.pytorch.team import (
    WARM_UP_STEPS,
    SleepingLayers,
    check_agreement,
    choose_buckets,
    examine,
    overlapped_steps,
)
from benchmarks.sites.jobs import RANKS, SITES, Place

_WORKER = "benchmarks.sites.step_worker"
_IMPORTS = (_WORKER, "torch._dynamo")  # The first optimizer imports the second.

_TRAINING = step.ROWS["100m"]
assert isinstance(_TRAINING.work, SleepingLayers)
ROWS = {
    "training": _TRAINING._replace(steps=2),
    "exchange": _TRAINING._replace(
        work=_TRAINING.work._replace(forward_seconds=0, backward_seconds=0), steps=2
    ),
}


class System(NamedTuple):
    title: str
    peers: int = 0
    """Of gradnet."""
    target: float | None = None
    """The least speed of gradnet's sites, as a multiple of this system's."""


SITE_SYSTEMS = {
    "ddp-sites": System("gradnet, two DDP sites", SITES),
    "fsdp-sites": System("gradnet, two FSDP2 sites", SITES),
}
RIVALS = {
    "ddp": System("DDP over four ranks", target=1),
    "peers": System("gradnet, four separate peers", SITES * RANKS, target=1.8),
    "torchft": System("torchft, two FSDP2 replica groups"),
}
SYSTEMS = RIVALS | SITE_SYSTEMS


class Round(NamedTuple):
    """For one step."""

    seconds: float
    link_bytes: float
    """The mean of the two directions."""


def figures(name: str, row: step.Row) -> Iterator[Figure]:
    systems = [system for system in SYSTEMS if system != "torchft" or find_spec("torchft")]
    if "torchft" not in systems:
        yield Figure(f"{name}: {RIVALS['torchft'].title}", "not run, as torchft is not installed")
    with shaped_hosts([row.megabits] * SITES) as hosts:
        rounds, remarks = measure(row, hosts, systems)
    for system in systems:
        seconds = median(each.seconds for each in rounds[system])
        mib = mean(each.link_bytes for each in rounds[system]) / MIB
        measured = f"{milliseconds(seconds)}, {mib:.2f} MiB each way; {remarks[system]}"
        yield Figure(f"{name}: {SYSTEMS[system].title}", measured)
    for system in systems:
        if system in SITE_SYSTEMS:
            yield from _comparisons(name, system, rounds)


def measure(
    row: step.Row, hosts: Sequence[Host], systems: Sequence[str]
) -> tuple[dict[str, list[Round]], dict[str, str]]:
    """Each system's rounds, and what the checks of its model and its steps have found."""
    with contextlib.ExitStack() as stack:
        groups = {"ddp": stack.enter_context(_group("ddp", row, hosts))}
        bucket_mib, buckets = choose_buckets(groups["ddp"], row.buckets)
        daemons: dict[str, Coordinator] = {}
        others = [system for system in systems if system != "ddp"]
        for system in others:
            if peers := SYSTEMS[system].peers:
                daemon = stack.enter_context(coordinator(hosts[0], f"--start-peers={peers}"))
                daemons[system], rendezvous = daemon, daemon.url
            else:
                lighthouse = Process(hosts[0], "benchmarks.sites.replica_groups", hosts[0].address)
                rendezvous = stack.enter_context(lighthouse).line().strip()
            groups[system] = stack.enter_context(_group(system, row, hosts, rendezvous, bucket_mib))

        for group in groups.values():
            group.run(WARM_UP_STEPS)
        rounds: dict[str, list[Round]] = {system: [] for system in groups}
        for _ in range(row.rounds):
            for system, group in groups.items():
                rounds[system].append(_round(group, row.steps))

        reference = examine(groups["ddp"])
        remarks = {"ddp": f"a gradient of {4 * reference.parameters / MIB:.2f} MiB; {buckets}"}
        for system in others:
            apart = check_agreement(examine(groups[system]), reference)
            remarks[system] = f"{apart:.0e} of its way apart from DDP's model"
        for system, daemon in daemons.items():
            (records,) = daemon.ask(f"/steps?limit={WARM_UP_STEPS + row.rounds * (row.steps + 1)}")
            remarks[system] += f"; {overlapped_steps(records, SYSTEMS[system].peers, row.steps)}"
    return rounds, remarks


@contextlib.contextmanager
def _group(
    system: str,
    row: step.Row,
    hosts: Sequence[Host],
    rendezvous: str = "",
    bucket_mib: float | None = None,
) -> Iterator[Group]:
    """The ranks of a host are adjacent, so that a ring crosses the link only once each way."""
    with gloo_store() as store:

        def words(global_rank: int) -> list[str]:
            site, rank = divmod(global_rank, RANKS)
            place = Place(site, rank, RANKS, hosts[site].address, store, rendezvous)
            return [_WORKER, json.dumps([system, row.work, place, bucket_mib])]

        with started([host for host in hosts for _ in range(RANKS)], words, _IMPORTS) as group:
            yield group


def _round(group: Group, steps: int) -> Round:
    before = _link_bytes(group.workers[0])
    seconds = group.step_seconds(steps)
    untimed_too = steps + 1
    return Round(seconds, (_link_bytes(group.workers[0]) - before) / untimed_too)


def _link_bytes(process: Process) -> float:
    """The mean of what the process's host has sent and received."""
    table = Path(f"/proc/{process.pid}/net/dev").read_text()
    counters = table.partition(f"{process.host.interface}:")[2].split()
    received, sent = int(counters[0]), int(counters[8])
    return (received + sent) / 2


def _comparisons(name: str, ours: str, rounds: Mapping[str, list[Round]]) -> Iterator[Figure]:
    for system, rival in RIVALS.items():
        if system not in rounds:
            continue
        pairs = zip(rounds[ours], rounds[system], strict=True)
        turns = Turns.of([(own.seconds, theirs.seconds) for own, theirs in pairs])
        figure = Figure(
            f"{name}: {SYSTEMS[ours].title}, beside {rival.title}",
            f"{turns.ratio:.2f}x the speed {turns.spread}",
        )
        if rival.target:
            figure = figure.judged(f"at least {rival.target:g}x", turns.ratio >= rival.target)
        yield figure
