"""Where in a run a peer that says `Hello` stands, if it can stand in it at all."""

from logging import INFO, WARNING

from gradnet.errors.wording import first_few
from gradnet.protocol import messages as m
from gradnet.protocol.coordinator.members import MemberRecord, Sync
from gradnet.protocol.coordinator.outbox import Outbox
from gradnet.protocol.coordinator.runs import Run
from gradnet.protocol.fields import Position
from gradnet.protocol.jobs import texts_differ
from gradnet.protocol.timing import heartbeat_interval, stall_timeout


def can_replay(run: Run, hello: m.Hello) -> bool:
    """Whether the run leads on from the peer's position, by results that are still to be had."""
    step, history = hello.claimed.step, run.steps.history
    ours = history.position_after(step)
    if not ours or (hello.position and hello.position.digest != ours.digest):
        return False
    # A member that returns may hold the provisional bytes of a result that the coordinator lost.
    return step + 1 + bool(hello.run_id) >= history.oldest


def admit(run: Run, out: Outbox, channel_id: str, hello: m.Hello, address: str, now: float) -> None:
    """Make the sender of `hello` a member, or tell it why not."""
    config, history, name = run.config, run.steps.history, hello.name
    latest = hello.from_step == "latest" and not hello.stateful
    step = history.latest if latest else hello.claimed.step
    sync = "stateless" if latest else _sync_of(run, hello)
    if sync is None:
        refuse(out, channel_id, hello, "out_of_step", _why_not(run, hello))
        return
    run.evict_namesake(hello)
    run.job = run.job.including(hello.job)
    at = (sync != "wanting" and history.position_after(step)) or Position()
    joined_at = hello.joined_at if hello.joined_at is not None and hello.joined_at < now else now
    commit = history.commit(step + 1) if hello.run_id and sync != "wanting" else None
    if sync == "wanting" or (step == history.latest and not hello.commit):
        commit = history.commit(history.latest)
    welcome = m.Welcome(
        run_id=run.run_id,
        channel_id=channel_id,
        step=at.step,
        digest=at.digest,
        latest=history.latest,
        heartbeat_interval=heartbeat_interval(config),
        heartbeat_timeout=config.heartbeat_timeout,
        data_position=at.data,
        commit=commit,
        founding=run.founding,
        needs_state=sync == "wanting",
        drift_steps=config.drift_steps,
        target_weight=config.target_weight,
        joined_at=joined_at,
        leases=run.leases.reclaim(hello),
        compression=config.compression,
        stall_timeout=stall_timeout(config),
        limits=config.limits,
        job=run.job,
        lineage=run.lineage,
        company=first_few(list(run.roster.members)),
    )
    out.send(channel_id, welcome)
    # The first step waits for all founders. A member that returns has at most one result to apply.
    near = step >= history.latest - bool(hello.run_id)
    member = MemberRecord(
        name, channel_id, address, joined_at, now, "behind", hello.instance, sync, hello.profile
    )
    run.add(member, hello, awaited=run.founding if sync == "wanting" else near)
    verb = "returned" if hello.run_id == run.run_id else "joined"
    out.log(INFO, f"{name} {verb} from {address}; members: {len(run.roster)}", "joined", name)
    if not hello.run_id and len(run.roster) > 1 and texts_differ(hello.job, run.job):
        text = (
            f"{name} runs a script of the same name as the run's, but with another text, and is "
            "taken for an edited copy. If it is another job, stop it, and name the jobs with job="
        )
        out.log(WARNING, text)
        out.send(channel_id, m.Notice(text, warning=True))
    if len(run.roster) > config.max_peers and not run.crowded:
        run.crowded = True
        out.log(WARNING, f"more peers than max_peers={config.max_peers}; all are admitted")
    if config.aggregation == "weighted_mean" and name not in config.peer_weights:
        out.log(WARNING, f"{name} is not in peer_weights, so it weighs 1")


def refuse(out: Outbox, channel_id: str, hello: m.Hello, code: m.Code, reason: str) -> None:
    out.log(WARNING, f"{hello.name} can't join: {reason}")
    out.dismiss(channel_id, code, reason)


def _sync_of(run: Run, hello: m.Hello) -> Sync | None:
    """What the peer's state is worth in this run, or `None` if the peer can't follow it."""
    if hello.bound and not hello.trusted:
        return "wanting"
    if hello.claimed.step > run.steps.history.latest:
        return None  # To give it the group's state would throw away training.
    replay = can_replay(run, hello)
    if not hello.stateful:
        return "stateless" if replay else None
    if run.founding:
        return "unverified" if replay else "wanting"
    if hello.bound:
        return "good" if replay else "wanting"
    if any(member.name != hello.name for member in run.hangs.holders()):
        return "wanting"
    return "good" if replay else None


def _why_not(run: Run, hello: m.Hello) -> str:
    history, step = run.steps.history, hello.claimed.step
    if step > history.latest:
        ahead = f"lies ahead of the run, whose next step is {history.latest + 1}"
        if not hello.position:
            return f"from_step={step + 1} {ahead}"
        return (
            f"its step {step} {ahead}, so joining would discard its training. To train on from "
            "there, stop the group and start this peer first, or start all with start_peers. To "
            "join the group, start this peer without the checkpoint"
        )
    ours = history.position_after(step)
    if hello.stateful:
        return "no member has a state to give; pass state= on all peers"
    if ours and hello.position and ours.digest != hello.position.digest:
        return (
            f"it holds another result of step {step} than the run's, so its model differs. With "
            "state= it would be given the group's"
        )
    return (
        f"it needs the results from step {step + 1} on, but the coordinator holds only those from "
        f"{history.oldest}. Give it the group's state with state=, or load that yourself and "
        "pass from_step=, or make the first step wait for it with start_peers"
    )
