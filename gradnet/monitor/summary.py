"""One sentence on what a run is doing or waiting for, and what to do if that is trouble."""

from statistics import median
from typing import NamedTuple

from gradnet.errors.wording import duration, first_few
from gradnet.monitor.reports import BackwardPassStats
from gradnet.monitor.step_records import StepRecords
from gradnet.monitor.stragglers import Account
from gradnet.protocol.coordinator.hangs import complaint
from gradnet.protocol.coordinator.members import MemberRecord
from gradnet.protocol.coordinator.runs import Run
from gradnet.protocol.coordinator.waits import silent_member

_PACE_STEPS = 20
_NOTICEABLE_SECONDS = 2.0
_NEWS_SECONDS = 300.0  # For this long a lost peer is worth a mention.
_OFTEN_LOST = 3


class Headline(NamedTuple):
    text: str
    """Without its full stop."""
    advice: str | None = None


def _joined(lead: str, trouble: Headline | None) -> Headline:
    return Headline(f"{lead}; {trouble.text}", trouble.advice) if trouble else Headline(lead)


def summary_of(
    run: Run, stats: BackwardPassStats, records: StepRecords, stragglers: list[Account]
) -> Headline:
    """The headline for `stats`, which lacks only that. `stragglers` has the worst first."""
    if run.grace.recovering and stats.members < run.config.min_peers:
        return Headline("Waiting for the run's peers to find the coordinator again")
    if not stats.members:
        if not stats.step:
            return Headline("Waiting for the first peer to join")
        lead = f"No peer is connected; the last step was {stats.step}"
        return _joined(lead, _joiner(stats))
    if stats.state == "starting":
        count = f"{stats.members} of start_peers={run.start_peers}"
        return Headline(f"Waiting for peers to join: {count}")
    if stats.state == "paused":
        return _paused(run, stats)
    if (hung := _hung(run)) and all(m.hung or m.needs_state for m in run.members.by_name.values()):
        return _joined(f"No peer is training; the last step was {stats.step}", hung)
    # A wait that every step has is told by the pace and the stragglers, which don't flicker.
    wait = stats.waiting
    unusual = max(_NOTICEABLE_SECONDS, 1.5 * records.pace)
    if wait and (wait.seconds >= unusual or not records.last):
        lead = f"Step {wait.step}, after {duration(wait.seconds)}: {wait.reason}"
        if member := silent_member(run, stats.time):  # The reason names it.
            limit = f"heartbeat_timeout, {duration(run.config.heartbeat_timeout)}"
            advice = f"{member.name} is frozen or cut off. It is dropped after {limit}."
            return Headline(lead, advice)
        return _joined(lead, _joiner(stats))
    return _training(run, stats, records, stragglers, unusual)


def _training(
    run: Run,
    stats: BackwardPassStats,
    records: StepRecords,
    stragglers: list[Account],
    unusual: float,
) -> Headline:
    latest = stats.step
    count = sum(not member.hung for member in run.members.by_name.values())
    peers = "1 peer" if count == 1 else f"{count} peers"
    if not (recent := records.recent(_PACE_STEPS)):
        lead = f"Waiting for the first gradient of step {latest + 1}, with {peers}"
        return _joined(lead, _joiner(stats))
    if len(recent) > 1 and recent[-1].skipped and recent[-2].skipped:
        text = f"Steps are skipped: step {latest}, with {peers}, had no usable gradient"
        return Headline(text, "If the events tell of NaN, training has diverged.")
    lead = f"Training at step {latest + 1} with {peers}"
    idle = max(0.0, stats.time - recent[-1].committed_at)
    if not (timed := [record for record in recent if record.duration is not None]):
        return Headline(f"{lead}; the last commit was {duration(idle)} ago")
    if not stats.waiting and idle >= unusual:
        lead = f"No gradient has come for {duration(idle)}, since step {latest}, with {peers}"
        return _joined(lead, _joiner(stats))
    lengths = [record.duration or 0.0 for record in timed]
    waiting = sum(record.waiting_seconds for record in timed) / (sum(lengths) or 1)
    trouble = (
        _hung(run)
        or _stragglers(run, stragglers)
        or _bottleneck(stats)
        or _often_lost(run, stats)
        or _joiner(stats)
        or _late_majority(run, waiting)
    )
    return _joined(f"{lead}, {duration(median(lengths))} a step", trouble)


def _paused(run: Run, stats: BackwardPassStats) -> Headline:
    text = f"Paused until peers join: {stats.members} of min_peers={run.config.min_peers}"
    lost = [peer for peer in _ever_lost(run) if peer.presence == "lost"]
    if lost:
        names = [peer.name for peer in sorted(lost, key=lambda peer: -peer.heard_at)]
        text += f"; {first_few(names)} {'were' if names[1:] else 'was'} lost"
    return Headline(text, "Start another peer, and the run resumes by itself.")


def _joiner(stats: BackwardPassStats) -> Headline | None:
    if not stats.joiners or (joiner := stats.joiners[0]).seconds < _NOTICEABLE_SECONDS:
        return None
    return Headline(f"{joiner.name} can't take part yet: {joiner.reason}")


def _hung(run: Run) -> Headline | None:
    if not (hung := [member for member in run.members.by_name.values() if member.hung]):
        return None
    advice = f"Restart {hung[0].name}. If it is only slow, raise timeout or set target_weight."
    return Headline(complaint(hung), advice)


def _stragglers(run: Run, slow: list[Account]) -> Headline | None:
    if not slow:
        return None
    names = [account.node.name for account in slow]
    text = f"{first_few(names)} slow the run" if slow[1:] else slow[0].complaint
    return Headline(text, slow[0].advice(run))


def _bottleneck(stats: BackwardPassStats) -> Headline | None:
    """The plan's own warning says what to do."""
    slow = stats.plan and stats.plan.bottleneck
    return Headline("the coordinator's link slows the run") if slow else None


def _often_lost(run: Run, stats: BackwardPassStats) -> Headline | None:
    for peer in sorted(_ever_lost(run), key=lambda peer: -peer.times_lost):
        when = peer.heard_at if peer.presence == "lost" else peer.joined_at
        if peer.times_lost >= _OFTEN_LOST and stats.time - when < _NEWS_SECONDS:
            return Headline(
                f"{peer.name} has been lost {peer.times_lost} times",
                f"{peer.name} keeps crashing or losing its link. Its own log tells which.",
            )
    return None


def _late_majority(run: Run, waiting: float) -> Headline | None:
    """Peers that take over twice as long as the quickest, and are too many to be stragglers."""
    times = {p.name: p.compute_seconds for p in run.members.by_name.values() if p.compute_seconds}
    limit = 2 * min(times.values(), default=0.0)
    late = sorted((name for name in times if times[name] > limit), key=lambda name: -times[name])
    if waiting <= 0.5 or not late or run.config.target_weight:
        return None
    return Headline(
        f"{waiting:.0%} of that is waiting, last for {first_few(late)}",
        "Set target_weight, so that each peer works at its own speed.",
    )


def _ever_lost(run: Run) -> list[MemberRecord]:
    return [p for p in run.members.with_departed() if p.times_lost and p.presence != "left"]
