"""The time to average a vector until every peer has the result, compared with Gloo.

`python -m benchmarks.exchange ROW ...` runs single rows, or else all of them.
"""

import contextlib
import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from statistics import median
from typing import Any, NamedTuple

from benchmarks import costs, groups, relaying
from benchmarks.figures import Figure, milliseconds, report
from benchmarks.groups import Group
from benchmarks.network import Host, NoNamespacesError, loopback_host, shaped_hosts
from benchmarks.row_options import RowParser
from benchmarks.rows import ROWS, TABLES, Row

Plan = dict[str, Any]
"""As in `/stats`."""


class Options(NamedTuple):
    rounds: int | None = None
    """In place of the row's own number."""
    alone: bool = False
    show_plan: bool = False


def table(name: str) -> Iterator[Figure]:
    return _figures(TABLES[name], Options())


def _figures(names: Iterable[str], options: Options) -> Iterator[Figure]:
    for name in names:
        row = ROWS[name]._replace(rounds=options.rounds or ROWS[name].rounds)
        try:
            with _hosts(row) as hosts:
                figure = _measure(row, hosts, options)
        except NoNamespacesError as error:
            figure = Figure(str(row), str(error))
        yield figure._replace(work=f"{name} ({row})")


@contextlib.contextmanager
def _hosts(row: Row) -> Iterator[list[Host]]:
    if row.shaped:
        with shaped_hosts(row.megabits, row.round_trip, row.firewall) as hosts:
            yield hosts
    else:
        with loopback_host() as host:
            yield [host] * len(row.megabits)


def _measure(row: Row, hosts: Sequence[Host], options: Options) -> Figure:
    hub, *others = groups.in_clear_text(hosts) if row.clear_text else hosts
    peers = [host.with_settings(listen=row.listen) for host in others[: len(row.peers)]]
    flags = [f"--start-peers={len(peers)}"]
    if row.work.compression != "none":
        flags.append(f"--compression={row.work.compression}")
    with (
        groups.coordinator(hub, *flags) as daemon,
        groups.dedicated_reducers(daemon.url, others[len(peers) :]),
        groups.gradnet_group(daemon.url, peers, row.work) as ours,
    ):
        first_step = ours.warm_up(row.warm_up)
        if row.firewall or options.alone:
            figure = _alone(row, ours)
        else:
            figure = _against_gloo(row, ours, peers)
        (stats,) = daemon.ask("/stats")
    assert not stats["failed_steps"], "a step left a peer out"
    notes = [f"first step {milliseconds(first_step)}", *_notes(row, stats.get("plan"))]
    if options.show_plan:
        notes.append(f"plan: {json.dumps(stats.get('plan'))}")
    return figure._replace(measured="; ".join([figure.measured, *notes]))


def _alone(row: Row, ours: Group) -> Figure:
    """Behind a firewall, the cost model's best plan takes Gloo's place."""
    times = [ours.step_seconds(row.steps) for _ in range(row.rounds)]
    measured = f"{milliseconds(median(times))} ({', '.join(map(milliseconds, times))})"
    if not row.firewall:
        return Figure(str(row), measured)
    relayed = relaying.relayed_peers(row.firewall, range(1, 1 + len(row.peers)))
    best = relaying.best_seconds([link.rate for link in _links(row)], relayed, row.work.nbytes)
    ratio = median(times) / best
    figure = Figure(str(row), f"{measured}, best plan {milliseconds(best)}: {ratio:.2f}x its time")
    if row.target is None:
        return figure
    return figure.judged(f"at most {1 / row.target:.3g}x", ratio <= 1 / row.target)


def _against_gloo(row: Row, ours: Group, peers: Sequence[Host]) -> Figure:
    with groups.gloo_group(peers, row.work._replace(compression="none")) as theirs:
        theirs.warm_up(row.warm_up)
        turns = groups.take_turns(ours, theirs, row.steps, row.rounds, row.gloo_steps)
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
    if row.shaped and not row.firewall:
        links = _links(row)
        nbytes = costs.wire_bytes(row.work.nbytes, row.work.compression)
        latency = costs.ROUND_TRIPS * row.round_trip
        planned = milliseconds(costs.plan_seconds(links, fractions, nbytes) + latency)
        best = milliseconds(costs.best_seconds(links, nbytes) + latency)
        ring = milliseconds(costs.ring_seconds(links, row.work.nbytes, row.round_trip))
        notes.append(f"model: {planned} for this plan, {best} for the best, {ring} for a ring")
    return notes


def _links(row: Row) -> list[costs.Link]:
    is_peer = [0 < at <= len(row.peers) for at in range(len(row.megabits))]
    return [
        costs.Link(rate, peer, reduces=not (peer and row.listen == "none"))
        for rate, peer in zip(row.megabits, is_peer, strict=True)
    ]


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
    command = RowParser("benchmarks.exchange", ROWS, "all", "Gloo")
    command.parser.add_argument("--plan", action="store_true", help="print the plan from /stats")
    words = command.parse()
    options = Options(words.rounds, words.alone, words.plan)
    return report(_figures(words.rows or ROWS, options))


if __name__ == "__main__":
    sys.exit(main())
