"""The time to average a vector until every peer has the result, compared with Gloo.

`python -m benchmarks.exchange ROW ...` runs single rows.
"""

import argparse
import contextlib
import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from statistics import median
from typing import Any, NamedTuple

from benchmarks import costs, groups
from benchmarks.figures import Figure, milliseconds, report
from benchmarks.groups import Coordinator, Group
from benchmarks.network import Host, NoNamespacesError, loopback_host, shaped_hosts
from benchmarks.rows import ROWS, TABLES, Row

ROUNDS = 5
WARM_UP_STEPS = 3
"""Untimed, as is one more that checks the result. gradnet measures its links during them."""

Plan = dict[str, Any]
"""As in `/stats`."""


class Options(NamedTuple):
    rounds: int = ROUNDS
    alone: bool = False
    show_plan: bool = False


def table(name: str) -> Iterator[Figure]:
    return _figures(TABLES[name].values(), Options())


def _figures(rows: Iterable[Row], options: Options) -> Iterator[Figure]:
    for row in rows:
        try:
            with _hosts(row) as hosts:
                figure = _measure(row, hosts, options)
        except NoNamespacesError as error:
            figure = Figure(str(row), str(error))
        yield figure


@contextlib.contextmanager
def _hosts(row: Row) -> Iterator[list[Host]]:
    if row.shaped:
        with shaped_hosts(row.megabits, row.round_trip) as hosts:
            yield hosts
    else:
        with loopback_host() as host:
            yield [host] * len(row.megabits)


@contextlib.contextmanager
def _gradnet(row: Row, hosts: Sequence[Host]) -> Iterator[tuple[Coordinator, Group]]:
    hub, peers, reducers = hosts[0], hosts[1 : 1 + len(row.peers)], hosts[1 + len(row.peers) :]
    work = row.work._replace(listen=[f"{host.address}:0" for host in peers[: row.listeners]])
    flags = [f"--compression={work.compression}", *["--tls-self-signed"] * row.tls]
    with (
        groups.coordinator(hub, *flags) as daemon,
        groups.dedicated_reducers(daemon.url, reducers),
        groups.gradnet_group(daemon.url, peers, work._replace(pin=daemon.fingerprint)) as group,
    ):
        group.run(WARM_UP_STEPS)
        yield daemon, group


def _measure(row: Row, hosts: Sequence[Host], options: Options) -> Figure:
    compare = _alone if options.alone else _against_clear_text if row.tls else _against_gloo
    with _gradnet(row, hosts) as (daemon, ours):
        figure = compare(row, ours, hosts, options.rounds)
        stats = daemon.stats()
    notes = _notes(row, stats.get("plan"))
    if options.show_plan:
        notes.append(f"plan: {json.dumps(stats.get('plan'))}")
    return figure._replace(measured="; ".join([figure.measured, *notes]))


def _alone(row: Row, ours: Group, hosts: Sequence[Host], rounds: int) -> Figure:
    times = [ours.step_seconds(row.steps) for _ in range(rounds)]
    each = ", ".join(map(milliseconds, times))
    return Figure(str(row), f"{milliseconds(median(times))} ({each})")


def _against_clear_text(row: Row, ours: Group, hosts: Sequence[Host], rounds: int) -> Figure:
    with _gradnet(row._replace(tls=False), hosts) as (_, plain):
        turns = groups.take_turns(ours, plain, row.steps, rounds)
    times = f"{milliseconds(turns.first)}, without TLS {milliseconds(turns.second)}"
    return Figure(str(row), f"{times}: {turns.ratio:.2f}x its speed {turns.spread}")


def _against_gloo(row: Row, ours: Group, hosts: Sequence[Host], rounds: int) -> Figure:
    peers = hosts[1 : 1 + len(row.peers)]
    with groups.gloo_group(peers, row.work._replace(compression="none")) as theirs:
        theirs.run(WARM_UP_STEPS)
        turns = groups.take_turns(ours, theirs, row.steps, rounds, row.gloo_steps)
    measured = (
        f"{milliseconds(turns.first)}, Gloo {milliseconds(turns.second)}: "
        f"{turns.ratio:.2f}x Gloo's speed {turns.spread}"
    )
    if row.target is None:
        return Figure(str(row), measured)
    return Figure(str(row), measured, f"at least {row.target:.3g}x", turns.ratio >= row.target)


def _notes(row: Row, plan: Plan | None) -> list[str]:
    """The coordinator's share, and what the cost model predicts."""
    fractions = _fractions(row, plan)
    notes = [f"coordinator's share {fractions[0]:.0%}"]
    if row.shaped:
        links = [
            costs.Link(rate, peer=0 <= rank < len(row.peers))
            for rank, rate in enumerate(row.megabits, -1)
        ]
        for at in range(1 + row.listeners, 1 + len(row.peers)):
            links[at] = links[at]._replace(reduces=False)
        nbytes = costs.wire_bytes(row.work.nbytes, row.work.compression)
        latency = costs.ROUND_TRIPS * row.round_trip
        planned = milliseconds(costs.plan_seconds(links, fractions, nbytes) + latency)
        best = milliseconds(costs.best_seconds(links, nbytes) + latency)
        ring = milliseconds(costs.ring_seconds(links, row.work.nbytes, row.round_trip))
        notes.append(f"model: {planned} for this plan, {best} for the best, {ring} for a ring")
    return notes


def _fractions(row: Row, plan: Plan | None) -> list[float]:
    """What each host reduces, in the order of `Row.megabits`."""
    fractions = [0.0] * len(row.megabits)
    reducers = iter(range(1 + len(row.peers), len(fractions)))
    for share in (plan and plan["shares"]) or [{"role": "coordinator", "fraction": 1.0}]:
        match share["role"]:
            case "coordinator":
                fractions[0] = share["fraction"]
            case "peer":
                fractions[1 + int(share["name"])] = share["fraction"]
            case "reducer":
                fractions[next(reducers)] = share["fraction"]
    return fractions


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.exchange",
        epilog="\n".join(f"{name:16} {row}" for name, row in ROWS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("rows", nargs="+", metavar="ROW", choices=list(ROWS), help="see below")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--alone", action="store_true", help="leave Gloo out")
    parser.add_argument("--plan", action="store_true", help="print the plan from /stats")
    words = parser.parse_args()
    if words.rounds < 1:
        parser.error("--rounds must be at least 1")
    options = Options(words.rounds, words.alone, words.plan)
    return report(_figures([ROWS[name] for name in words.rows], options))


if __name__ == "__main__":
    sys.exit(main())
