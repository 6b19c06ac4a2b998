"""The time to average a vector until every peer has the result, beside Gloo."""

from collections.abc import Iterator, Sequence

from benchmarks.figures import KIB, MIB, Figure, milliseconds, size
from benchmarks.groups import coordinator, gloo_group, gradnet_group, take_turns
from benchmarks.network import LOOPBACK, Host, NoNamespacesError, shaped_hosts
from benchmarks.worker import Work

PEERS = 4
ROUNDS = 5


def shaped() -> Iterator[Figure]:
    for peer_rate, coordinator_rate, nbytes, steps, target in (
        (100, 1000, 4 * MIB, 4, 1.35),
        (1000, 10_000, 16 * MIB, 8, 1.25),
        (100, 100, 4 * MIB, 2, None),
    ):
        title = f"{peer_rate} Mbit/s peers, {coordinator_rate} Mbit/s coordinator, {size(nbytes)}"
        try:
            with shaped_hosts([coordinator_rate] + [peer_rate] * PEERS) as (hub, *hosts):
                yield _compare(title, hub, hosts, Work(nbytes), steps, target)
        except NoNamespacesError as error:
            yield Figure(title, f"not run, as shaped links need network namespaces: {error}")


def loopback() -> Iterator[Figure]:
    for work, steps, target in (
        (Work(4 * KIB), 300, 3),
        (Work(4 * MIB), 30, None),
        (Work(4 * MIB, tensors=300, weighted=True), 30, None),
        (Work(100 * MIB), 4, 1 / 2.5),
    ):
        title = f"loopback, {size(work.nbytes)}"
        title += f" in {work.tensors} tensors, unequal weights" if work.weighted else ""
        yield _compare(title, LOOPBACK, [LOOPBACK] * PEERS, work, steps, target)


def _compare(
    title: str, hub: Host, hosts: Sequence[Host], work: Work, steps: int, target: float | None
) -> Figure:
    with (
        coordinator(hub) as daemon,
        gradnet_group(daemon.url, hosts, work) as ours,
        gloo_group(hosts, work) as theirs,
    ):
        turns = take_turns(ours, theirs, steps, ROUNDS)
    measured = (
        f"{milliseconds(turns.first)}, Gloo {milliseconds(turns.second)}: "
        f"{turns.ratio:.2f}x Gloo's speed {turns.spread}"
    )
    if target is None:
        return Figure(title, measured)
    return Figure(title, measured, f"at least {target:g}x", turns.ratio >= target)
