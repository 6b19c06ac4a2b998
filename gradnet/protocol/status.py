"""A run, as told to people: what it waits for, its figures and its records."""

from collections.abc import Iterable
from statistics import median
from typing import Literal

from gradnet.config import BackwardPassConfig
from gradnet.protocol.blame import complaint
from gradnet.protocol.ledger import open_record
from gradnet.protocol.ranges import count
from gradnet.protocol.roster import Seat
from gradnet.protocol.run import Run
from gradnet.reports import BackwardPassStats, JoinerWait, StepRecord, Wait

_EMPTY = "Waiting for the first peer to join."


def state_of(run: Run) -> Literal["idle", "starting", "running", "paused"]:
    if not run.roster:
        return "idle"
    if not run.steps.started:
        return "starting"
    return "paused" if len(run.roster) < run.config.min_peers else "running"


def wait_of(run: Run, now: float) -> Wait | None:
    """For whom and why the next step waits."""
    step, members = run.steps.open, len(run.roster)
    if (since := run.waiting_since) is None or not members:
        return None
    peers: Iterable[str] = ()
    if not run.steps.started:
        reason = f"waiting for peers to join: {members} of start_peers={run.start_peers}"
    elif run.absences.recovering and not (step and step.attempt):
        peers = run.absences.names
        reason = f"waiting for {_listed(peers) or 'its peers'} to find the coordinator again"
    elif not step:
        return None
    elif members < run.config.min_peers:
        reason = f"paused until peers join: {members} of min_peers={run.config.min_peers}"
    elif step.attempt and step.attempt.reduced and not step.attempt.downloading:
        peers = [step.attempt.reducers[node].name for node in step.attempt.uncollected or ()]
        reason = f"waiting for {_listed(peers)} to send the coordinator their share of the result"
    elif step.attempt and step.attempt.reduced:
        peers = step.attempt.downloading
        reason = f"waiting for {_listed(peers)} to download the result"
    elif step.attempt and not step.attempt.uploading:
        peers = [node.name for node in step.attempt.summing]
        reason = f"waiting for the uploads to {_listed(peers)}"
    elif step.attempt:
        peers = step.attempt.uploading & run.starved or step.attempt.uploading
        reason = f"waiting for {_listed(peers)} to upload"
    elif step.pending:
        peers = step.pending
        reason = f"waiting for {_listed(peers)} to hand in"
        if target := run.config.target_weight:
            reason += f": {run.target.total:g} of target_weight={target:g}"
    elif run.planner.surveying:
        peers = run.planner.surveying
        reason = f"waiting for {_listed(set(peers))} to try the links to the reducers"
    elif run.held_by:
        peers = run.held_by
        reason = f"waiting for {_listed(peers)} to catch up, who can't while steps go on"
    else:
        peers = run.roster.members.keys() - step.contributions.keys()
        reason = f"waiting for {_listed(peers)} to catch up: min_peers={run.config.min_peers}"
    number = run.steps.history.latest + 1
    return Wait(step=number, peers=sorted(set(peers)), reason=reason, seconds=now - since)


def summary_of(run: Run, now: float) -> str:
    """One sentence on what the run is doing or waiting for."""
    ledger, latest, wait = run.steps.ledger, run.steps.history.latest, wait_of(run, now)
    members, idle = len(run.roster), ledger.since_commit(now) or 0.0
    peers = f"{members} peer" + "s" * (members != 1)
    if not members:
        if run.absences.recovering:
            return "Waiting for the run's peers to find the coordinator again."
        return f"No peer is connected; the last step was {latest}." if latest else _EMPTY
    if state_of(run) == "starting":
        return f"Waiting for peers to join: {members} of start_peers={run.start_peers}."
    if state_of(run) == "paused":
        return f"Paused until peers join: {members} of min_peers={run.config.min_peers}."
    # A wait that every step has is told by the pace and the stragglers, which don't flicker.
    unusual = max(2.0, 1.5 * ledger.pace)
    if wait and (wait.seconds >= unusual or not ledger.last):
        return f"Step {wait.step}, after {duration(wait.seconds)}: {wait.reason}."
    if not ledger.last:
        return f"Waiting for the first gradient of step {latest + 1}, with {peers}."
    records = ledger.recent(20)
    if len(records) > 1 and records[-1].skipped and records[-2].skipped:
        return f"Steps are skipped: step {latest}, with {peers}, had no usable gradient."
    text = f"Training at step {latest + 1} with {peers}"
    if not (timed := [record for record in records if record.compute_seconds is not None]):
        return f"{text}; the last commit was {duration(idle)} ago."
    if not wait and idle >= unusual:
        return f"No gradient has come for {duration(idle)}, since step {latest}, with {peers}."
    lengths = [record.seconds + (record.compute_seconds or 0.0) for record in timed]
    text += f", {duration(median(lengths))} a step"
    if len(slow := _stragglers(run)) > 1:
        return f"{text}; {_first_few([seat.name for seat in slow])} slow the run."
    if slow:
        return f"{text}; {complaint(slow[0])}."
    if (plan := run.planner.report()) and plan.bottleneck:
        return f"{text}; the coordinator's link slows the run."
    waiting = sum(record.waiting_seconds for record in timed) / (sum(lengths) or 1)
    if waiting > 0.5 and (late := _late(run)) and not run.config.target_weight:
        return f"{text}; {waiting:.0%} of that is waiting, last for {_first_few(late)}."
    return f"{text}."


def stats_of(
    run: Run, reducer_bytes: int, now: float, joiners: Iterable[JoinerWait] = ()
) -> BackwardPassStats:
    history, ledger, step = run.steps.history, run.steps.ledger, run.steps.open
    failing = step is not None and step.failed
    held = sum(len(c.data or b"") for c in step.contributions.values()) if step else 0
    last, totals, data = ledger.last, ledger.totals, run.lender.position
    return BackwardPassStats(
        total_steps=totals.committed + (step is not None),
        completed_steps=totals.committed - totals.failed,
        pending_steps=int(step is not None and not failing),
        failed_steps=totals.failed + failing,
        total_gradient_bytes=held + reducer_bytes,
        participating_peers=len(ledger.names)
        + len(step.parts.keys() - ledger.names if step else ()),
        committed_steps=totals.committed,
        skipped_steps=totals.skipped,
        retries=totals.retries,
        total_weight=totals.weight,
        run_id=run.run_id,
        state=state_of(run),
        summary=summary_of(run, now),
        waiting=wait_of(run, now),
        joiners=sorted(joiners, key=lambda joiner: -joiner.seconds),
        stragglers=[seat.name for seat in _stragglers(run)],
        members=len(run.roster),
        lost_peers=totals.lost,
        needing_state=[seat.name for seat in run.roster.having("wanting")],
        state_transfers=totals.state_transfers,
        repairs=totals.repairs,
        accumulated_weight=run.target.total,
        epoch=data.epoch if data else None,
        samples_left=count(data.todo) if data else None,
        dropped_samples=data.dropped if data else 0,
        step=history.latest,
        digest=history.digest or None,
        grad_norm=last.grad_norm if last else None,
        scalars=last.scalars if last else {},
        step_seconds=last.duration if last else None,
        bytes_received=totals.bytes_received,
        plan=run.planner.report(),
        reducers=sorted(n.name for n in run.planner.mesh.by_link.values() if n.role == "reducer"),
        retained_from=history.oldest,
        retained_bytes=history.nbytes,
        time=now,
        run_seconds=now - run.began_at,
        config=BackwardPassConfig(
            **{key: getattr(run.config, key) for key in BackwardPassConfig.model_fields}
        ),
    )


def record_of(run: Run, number: int, now: float, layers: bool = True) -> StepRecord | None:
    """The record of a step, open or committed, if it is still kept."""
    step = run.steps.open
    if step and step.number == number:
        return open_record(step, now)
    return run.steps.ledger.record(number, layers)


def recent_records(run: Run, limit: int, now: float) -> list[StepRecord]:
    """The last `limit` records that are kept, oldest first, without their bulky layer norms."""
    last = run.steps.history.latest + (run.steps.open is not None)
    numbers = range(last - min(limit, run.config.retain_steps + 1) + 1, last + 1)
    return [record for number in numbers if (record := record_of(run, number, now, False))]


def _stragglers(run: Run) -> list[Seat]:
    seats = (seat for seat in run.roster.members.values() if seat.straggling)
    return sorted(seats, key=lambda seat: -seat.waited_for)


def _late(run: Run) -> list[str]:
    """The members that last computed for over twice as long as the quickest, worst first."""
    times = {s.name: s.compute_seconds for s in run.roster.members.values() if s.compute_seconds}
    limit = 2 * min(times.values(), default=0.0)
    return sorted((name for name in times if times[name] > limit), key=lambda name: -times[name])


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{1000 * seconds:.{int(seconds < 0.01)}f} ms"
    return f"{seconds:.{int(seconds < 10)}f} s" if seconds < 120 else f"{seconds / 60:.0f} min"


def _listed(peers: Iterable[str]) -> str:
    return _first_few(sorted(peers))


def _first_few(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
