"""A run, as told to people: what it waits for, its figures and its records."""

from collections.abc import Iterable

from gradnet.errors.wording import duration, first_few
from gradnet.monitor.reports import BackwardPassStats, JoinerWait, RunState, StepRecord, Wait
from gradnet.monitor.step_records import open_record
from gradnet.monitor.summary import silent_member, summary_of
from gradnet.protocol.coordinator.runs import Run
from gradnet.protocol.ranges import count
from gradnet.settings.models import BackwardPassConfig


def state_of(run: Run) -> RunState:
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
    elif run.grace.recovering and not (step and step.attempt):
        peers = run.grace.names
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
    elif run.planner.probing:
        peers = run.planner.probing
        reason = f"waiting for {_listed(set(peers))} to try the links to the reducers"
    elif run.held_by:
        peers = run.held_by
        reason = f"waiting for {_listed(peers)} to catch up, who can't while steps go on"
    else:
        peers = run.roster.members.keys() - step.contributions.keys()
        reason = f"waiting for {_listed(peers)} to catch up: min_peers={run.config.min_peers}"
    if member := silent_member(run, now):  # A reducer that waits for it would else get the blame.
        reason += f"; {member.name} has been silent for {duration(now - member.heard_at)}"
    number = run.steps.history.latest + 1
    return Wait(step=number, peers=sorted(set(peers)), reason=reason, seconds=now - since)


def stats_of(
    run: Run, reducer_bytes: int, now: float, joiners: Iterable[JoinerWait] = ()
) -> BackwardPassStats:
    history, ledger, step = run.steps.history, run.steps.records, run.steps.open
    failing = step is not None and step.failed
    held = sum(len(c.data or b"") for c in step.contributions.values()) if step else 0
    last, totals, data = ledger.last, ledger.totals, run.leases.position
    stats = BackwardPassStats(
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
        waiting=wait_of(run, now),
        joiners=sorted(joiners, key=lambda joiner: -joiner.seconds),
        stragglers=[account.node.name for account in run.stragglers.worst_first()],
        members=len(run.roster),
        lost_peers=totals.lost,
        needing_state=[member.name for member in run.roster.having("wanting")],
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
        reducers=sorted(
            n.name for n in run.planner.mesh.by_channel.values() if n.role == "reducer"
        ),
        retained_from=history.oldest,
        retained_bytes=history.nbytes,
        time=now,
        run_seconds=now - run.began_at,
        config=BackwardPassConfig(
            **{key: getattr(run.config, key) for key in BackwardPassConfig.model_fields}
        ),
    )
    text, stats.advice = summary_of(run, stats)
    stats.summary = f"{text}."
    return stats


def record_of(run: Run, number: int, now: float) -> StepRecord | None:
    """The record of a step, open or committed, if it is still kept."""
    step = run.steps.open
    if step and step.number == number:
        return open_record(step, now)
    return run.steps.records.record(number)


def recent_records(run: Run, limit: int, now: float) -> list[StepRecord]:
    """The last `limit` records, with that of the open step, and without their layer norms."""
    newest = [open_record(run.steps.open, now)] if run.steps.open and limit else []
    return run.steps.records.recent(limit - len(newest)) + newest


def _listed(peers: Iterable[str]) -> str:
    return first_few(sorted(peers))
