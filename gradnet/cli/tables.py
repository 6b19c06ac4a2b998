"""A run's figures as tables for a terminal."""

from collections.abc import Iterable

from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from gradnet.errors.wording import duration, first_few
from gradnet.monitor.reports import BackwardPassStats, PeerReport
from gradnet.protocol.fields import printable


def stats_table(stats: BackwardPassStats) -> Table:
    wait, target, plan = stats.waiting, stats.config.target_weight, stats.plan
    rows = {
        "run": f"{stats.run_id}, {stats.state}",
        "now": wait and f"step {wait.step}, for {wait.seconds:.1f} s: {wait.reason}",
        "joining": _listed(
            [f"{j.name}, for {duration(j.seconds)} ({j.reason})" for j in stats.joiners]
        ),
        "members": stats.members,
        "reducers": _listed(stats.reducers),
        "total steps": stats.total_steps,
        "completed steps": stats.completed_steps,
        "pending steps": stats.pending_steps,
        "failed steps": stats.failed_steps,
        "committed steps": stats.committed_steps,
        "skipped steps": stats.skipped_steps,
        "retries": stats.retries,
        "participating peers": stats.participating_peers,
        "lost peers": stats.lost_peers,
        "needing state": _listed(stats.needing_state),
        "state transfers": stats.state_transfers,
        "repairs": stats.repairs,
        "accumulated weight": f"{stats.accumulated_weight or 0:g} of {target:g}"
        if target
        else None,
        "epochs done": stats.epoch,
        "samples left in epoch": stats.samples_left,
        "dropped samples": None if stats.epoch is None else stats.dropped_samples,
        "last step": stats.step,
        "plan": plan and _listed([f"{s.name} {s.fraction:.0%}" for s in plan.shares if s.fraction]),
        "unreachable": plan and _listed([f"{u.name} ({u.reason})" for u in plan.unreachable]),
        "gradients received": decimal(stats.bytes_received),
        "gradients held now": decimal(stats.total_gradient_bytes),
    }
    return labelled(rows.items())


def peers_table(
    peers: list[PeerReport], room: int | None = None, silent_before: float = 0
) -> Table:
    """Members come first, those that the run waits for most on top.

    With `room` it suits a screen: so many rows at most, of one line each, and fewer columns.
    A member that was last heard before `silent_before` is marked.
    """
    headers = ("peer", "state", "waited for", "compute", "steps", "failures", "repairs", "address")
    table = Table(box=None, pad_edge=False, caption_justify="left")
    shown = slice(None if room is None else -2)
    for header in headers[shown]:
        table.add_column(header, no_wrap=room is not None)
    peers = sorted(peers, key=lambda peer: _rank(peer, silent_before))
    for peer in peers[:room]:
        gone, marks = _gone(peer), _marks(peer, silent_before)
        state = ", ".join([f"{peer.state}: {peer.reason}" if peer.reason else peer.state, *marks])
        waited_for = "-" if gone else f"{peer.waited_for:.0%}"
        compute = "-" if peer.compute_seconds is None else duration(peer.compute_seconds)
        counts = (peer.contributions, peer.failures, peer.repairs)
        cells = [peer.name, state, waited_for, compute, *counts, peer.address]
        style = "dim" if gone else "yellow" if marks else None
        table.add_row(*map(plain, cells[shown]), style=style)
    if more := len(peers) - table.row_count:
        table.caption = f"and {more} more"
    return table


def labelled(rows: Iterable[tuple[str, object]]) -> Table:
    """Rows whose value is `None` are left out."""
    table = Table(box=None, show_header=False, pad_edge=False)
    for label, value in rows:
        if value is not None:
            table.add_row(plain(label, "bold"), plain(value))
    return table


def plain(value: object, style: str = "") -> Text:
    """Neither rich nor the terminal finds a command in it."""
    return Text(printable(str(value)), style=style)


def _gone(peer: PeerReport) -> bool:
    return peer.state in ("left", "lost")


def _marks(peer: PeerReport, silent_before: float) -> list[str]:
    """What needs attention."""
    marks = {
        "silent": not _gone(peer) and peer.heard_at < silent_before,
        "hung": peer.hung,
        f"slow {peer.straggling}": peer.straggling,
        "needs state": not _gone(peer) and peer.needs_state,
        "outlier": peer.outlier,
        f"lost {peer.times_lost} times": peer.times_lost > 1,
    }
    return [mark for mark, applies in marks.items() if applies]


def _rank(peer: PeerReport, silent_before: float) -> tuple[bool, bool, float, str]:
    """Fractions of the time count in tenths, so that rows don't trade places every second."""
    return _gone(peer), not _marks(peer, silent_before), -round(peer.waited_for, 1), peer.name


def _listed(items: list[str]) -> str | None:
    return first_few(items, 8) or None
