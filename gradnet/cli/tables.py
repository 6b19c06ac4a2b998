"""A run's figures as tables for a terminal."""

from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from gradnet.protocol.fields import printable
from gradnet.reports import BackwardPassStats, PeerReport


def stats_table(stats: BackwardPassStats) -> Table:
    wait, target, plan = stats.waiting, stats.config.target_weight, stats.plan
    rows = {
        "run": f"{stats.run_id}, {stats.state}",
        "now": wait and f"step {wait.step}, for {wait.seconds:.1f} s: {wait.reason}",
        "members": stats.members,
        "total steps": stats.total_steps,
        "completed steps": stats.completed_steps,
        "pending steps": stats.pending_steps,
        "failed steps": stats.failed_steps,
        "committed steps": stats.committed_steps,
        "skipped steps": stats.skipped_steps,
        "retries": stats.retries,
        "participating peers": stats.participating_peers,
        "lost peers": stats.lost_peers,
        "needing state": ", ".join(stats.needing_state) or None,
        "state transfers": stats.state_transfers,
        "repairs": stats.repairs,
        "accumulated weight": f"{stats.accumulated_weight or 0:g} of {target:g}"
        if target
        else None,
        "epochs done": stats.epoch,
        "samples left in epoch": stats.samples_left,
        "dropped samples": None if stats.epoch is None else stats.dropped_samples,
        "last step": stats.step,
        "last step took": None if stats.step_seconds is None else f"{stats.step_seconds:.3g} s",
        "last gradient norm": None if stats.grad_norm is None else f"{stats.grad_norm:.4g}",
        "compression": None if stats.config.compression == "none" else stats.config.compression,
        "plan": plan and _listed([f"{s.name} {s.fraction:.0%}" for s in plan.shares if s.fraction]),
        "unreachable": plan and _listed([f"{u.name} ({u.reason})" for u in plan.unreachable]),
        "bottleneck": plan and plan.bottleneck,
        "gradients received": decimal(stats.bytes_received),
        "gradients held now": decimal(stats.total_gradient_bytes),
    }
    table = Table(box=None, show_header=False, pad_edge=False)
    for label, value in rows.items():
        if value is not None:
            table.add_row(Text(label, style="bold"), _plain(value))
    return table


def peers_table(peers: list[PeerReport]) -> Table:
    headers = ("peer", "state", "contributions", "failures", "repairs", "address")
    table = Table(*headers, box=None, pad_edge=False)
    for peer in peers:
        state = f"{peer.state}: {peer.reason}" if peer.reason else peer.state
        if peer.needs_state and peer.state not in ("left", "lost"):
            state += ", needs state"
        if peer.outlier:
            state += ", outlier"
        cells = (peer.name, state, peer.contributions, peer.failures, peer.repairs, peer.address)
        table.add_row(*map(_plain, cells))
    return table


def _plain(value: object) -> Text:
    """Neither rich nor the terminal finds a command in it."""
    return Text(printable(str(value)))


def _listed(items: list[str]) -> str | None:
    return ", ".join(items[:8]) + (f" and {len(items) - 8} more" if items[8:] else "") or None
