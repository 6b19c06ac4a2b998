"""The time to average a vector until every peer has the result, beside Gloo."""

from collections.abc import Iterator, Sequence
from statistics import median

from benchmarks.figures import KIB, MIB, Figure, milliseconds, size
from benchmarks.groups import coordinator, gloo_group, gradnet_group
from benchmarks.network import LOOPBACK, Host, NoNamespacesError, shaped_hosts

PEERS = 4
ROUNDS = 5


def shaped() -> Iterator[Figure]:
    for peer_rate, coordinator_rate, nbytes, steps, target in (
        (100, 1000, 4 * MIB, 4, 1.35),
        (1000, 10_000, 16 * MIB, 8, 1.25),
        (100, 100, 4 * MIB, 2, None),
    ):
        work = f"{peer_rate} Mbit/s peers, {coordinator_rate} Mbit/s coordinator, {size(nbytes)}"
        try:
            with shaped_hosts([coordinator_rate] + [peer_rate] * PEERS) as (hub, *hosts):
                yield _compare(work, hub, hosts, nbytes, steps, target)
        except NoNamespacesError as error:
            yield Figure(work, f"not run, as shaped links need network namespaces: {error}")


def loopback() -> Iterator[Figure]:
    for nbytes, steps, target in ((4 * KIB, 300, 3), (4 * MIB, 30, None), (100 * MIB, 4, 1 / 2.5)):
        work = f"loopback, {size(nbytes)}"
        yield _compare(work, LOOPBACK, [LOOPBACK] * PEERS, nbytes, steps, target)


def _compare(
    work: str, hub: Host, hosts: Sequence[Host], nbytes: int, steps: int, target: float | None
) -> Figure:
    """The two take turns, so that a machine's drift touches both alike."""
    with (
        coordinator(hub) as daemon,
        gradnet_group(daemon.url, hosts, nbytes) as ours,
        gloo_group(hosts, nbytes) as theirs,
    ):
        rounds = [(ours.step_seconds(steps), theirs.step_seconds(steps)) for _ in range(ROUNDS)]
    own, gloo = (median(times) for times in zip(*rounds, strict=True))
    measured = f"{milliseconds(own)}, Gloo {milliseconds(gloo)}: {gloo / own:.2f}x Gloo's speed"
    if target is None:
        return Figure(work, measured)
    return Figure(work, measured, f"at least {target:g}x", gloo / own >= target)
