"""What the dashboard tells, for a terminal: the run's course, its peers and its timeline."""

import time
from collections.abc import Sequence
from statistics import fmean

from pydantic import BaseModel
from rich.console import Console, Group
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from gradnet.cli.tables import labelled, peers_table, plain, stats_table
from gradnet.errors.wording import duration
from gradnet.monitor.reports import BackwardPassStats, Event, HistoryPoint, PeerReport

_CURVE_WIDTH, _EVENTS, _SCALARS = 30, 5, 4
_BARS = "▁▂▃▄▅▆▇█"
_PHASES = ("compute", "waiting", "network")


class Snapshot(BaseModel):
    stats: BackwardPassStats
    peers: list[PeerReport]
    history: list[HistoryPoint]
    recent: list[HistoryPoint]
    events: list[Event]


def full_view(run: Snapshot) -> Group:
    parts = (_course(run), stats_table(run.stats), _peers(run), _timeline(run))
    return _page(run, parts)


def screen_view(run: Snapshot, console: Console) -> Group:
    """No counters, and only as many peers as fit."""
    course, timeline = _course(run), _timeline(run)
    taken = len(console.render_lines(_page(run, (course, timeline))))
    room = max(console.height - taken - 4, 3)  # A gap, the header, the "more" line, the cursor.
    return _page(run, (course, _peers(run, room), timeline))


def outage(error: Exception) -> Text:
    return plain(f"Since {_clock(time.time())}, {error}; trying on.", "bold red")


def _page(run: Snapshot, tables: Sequence[Table]) -> Group:
    stats = run.stats
    top = [plain(stats.summary, "bold yellow" if stats.advice else "bold")]
    if stats.advice:
        top.append(plain(stats.advice))
    return Group(*top, *(part for table in tables if table.row_count for part in ("", table)))


def _peers(run: Snapshot, room: int | None = None) -> Table:
    silent_before = run.stats.time - run.stats.config.heartbeat_timeout / 2
    return peers_table(run.peers, room, silent_before)


def _course(run: Snapshot) -> Table:
    stats, points = run.stats, run.history
    rows: list[tuple[str, object]] = []
    names = sorted(stats.scalars, key=lambda name: (name != "loss", name))
    for name in names[:_SCALARS]:
        curve = _curve([point.scalars.get(name) for point in points])
        rows.append((name, f"{stats.scalars[name]:<9.4g} {curve}"))
    if stats.grad_norm is not None:
        curve = _curve([point.grad_norm for point in points])
        bound = stats.config.gradient_clipping
        clipped = f"  clipped at {bound:g}" if bound else ""
        rows.append(("gradient norm", f"{stats.grad_norm:<9.4g} {curve}{clipped}"))
    if run.recent:
        rows.append(("step time", _split(run.recent)))
    if last := next((point for point in reversed(points) if point.gradient_bytes), None):
        size = decimal(round(last.gradient_bytes or 0))
        if (codec := stats.config.compression) != "none":
            size += f", sent as {decimal(round(last.wire_bytes or 0))} ({codec})"
        rows.append(("gradient", size))
    rows.append(("bottleneck", stats.plan and stats.plan.bottleneck))
    return labelled(rows)


def _split(points: Sequence[HistoryPoint]) -> str:
    means = {}
    for phase in _PHASES:
        values = [getattr(point, f"{phase}_seconds") for point in points]
        means[phase] = fmean([value for value in values if value is not None] or [0.0])
    phases = ", ".join(f"{phase} {duration(mean)}" for phase, mean in means.items())
    return f"{duration(sum(means.values()))}: {phases}"


def _curve(values: Sequence[float | None]) -> str:
    """The whole run in a few bars, from its lowest value to its highest."""
    known = [value for value in values if value is not None]
    width = min(len(known), _CURVE_WIDTH)
    groups = [known[len(known) * i // width : len(known) * (i + 1) // width] for i in range(width)]
    halves = [sum(value / len(group) / 2 for value in group) for group in groups]  # No overflow.
    low, high = min(halves, default=0.0), max(halves, default=0.0)
    return "".join(_BARS[round((half - low) / (high - low or 1) * 7)] for half in halves)


def _timeline(run: Snapshot) -> Table:
    table = Table(box=None, show_header=False, pad_edge=False)
    table.add_column(no_wrap=True)
    for event in run.events[-_EVENTS:]:
        table.add_row(Text(_clock(event.time), style="dim"), plain(event.message))
    return table


def _clock(moment: float) -> str:
    return time.strftime("%H:%M:%S", time.localtime(moment))
