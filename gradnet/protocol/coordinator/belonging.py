"""Whether a peer belongs in a run at all: by its job, and by where its checkpoint comes from."""

from typing import NamedTuple

from gradnet.protocol import messages as m
from gradnet.protocol.coordinator.runs import Run
from gradnet.protocol.jobs import difference
from gradnet.protocol.lineage import agree_at, maker_of, up_to


class Objection(NamedTuple):
    code: m.Code
    reason: str


def objection_to(run: Run, hello: m.Hello) -> Objection | None:
    """Why a peer that has yet to make a step in `run` must not share it with the members."""
    if differs := difference(hello.job, run.job):
        return Objection(
            "job",
            f"the coordinator serves another job: {differs}. Wait until that job has ended, or "
            "start another coordinator. If the two are meant to be one job, make them alike, or "
            f"give this peer job={run.job.name!r} (also GRADNET_JOB or --job)",
        )
    if hello.bound:  # It comes from a run that newcomers began, and that has lost to this one.
        began_after = hello.lineage[-1][1] - 1 if hello.lineage else 0
        return None if _passed(run, hello, began_after) else _unrelated(run, hello)
    if not hello.position or leads_on(run, hello) or _passed_checkpoint(run, hello):
        return None
    return _unrelated(run, hello)


def foreign(run: Run, hello: m.Hello) -> bool:
    """Whether `run` has nothing to do with the run that the sender of `hello` was a member of."""
    inherited = {run_id for run_id, _ in run.lineage[:-1]}
    theirs = {hello.run_id, *(run_id for run_id, _ in hello.lineage)}
    unrelated = inherited and not theirs & {run.run_id, *inherited}
    return bool(unrelated or difference(hello.job, run.job))


def leads_on(run: Run, hello: m.Hello) -> bool:
    """Whether the peer's state has all of the run's training behind it, and more.

    Before the run's first step it is enough to be further along another branch of that training.
    Otherwise the order in which founders arrive would decide which checkpoint wins.
    """
    history = run.steps.history
    if not hello.stateful or hello.claimed.step <= history.latest:
        return False
    if run.founding and dict(hello.lineage).keys() & dict(run.lineage).keys():
        return True
    return not history.digest or agree_at(hello.lineage, run.lineage, history.latest)


def _passed_checkpoint(run: Run, hello: m.Hello) -> bool:
    """A retained digest is proof either way. For older steps the lineage has to do."""
    step, digest, _ = hello.claimed
    ours = run.steps.history.position_after(step)
    return ours.digest == digest if ours and ours.digest else _passed(run, hello, step)


def _passed(run: Run, hello: m.Hello, step: int) -> bool:
    return step <= run.steps.history.latest and agree_at(hello.lineage, run.lineage, step)


def _unrelated(run: Run, hello: m.Hello) -> Objection:
    step, latest = hello.claimed.step, run.steps.history.latest
    maker = maker_of(hello.lineage, step)
    ours = [run_id for run_id, _ in run.lineage]
    if step > latest:
        what = f"its step {step} lies ahead of the run, whose next step is {latest + 1}"
    elif maker == maker_of(run.lineage, step):
        what = f"it holds another result of step {step} than the run's"
    elif maker in ours[:-1]:
        left_at = run.lineage[ours.index(maker) + 1][1] - 1
        what = f"its checkpoint is of step {step} of run {maker}, which the group left at {left_at}"
    else:
        shared = set(up_to(hello.lineage, step)) & set(up_to(run.lineage, step))
        kind = "another branch of this run" if shared else "an unrelated run"
        what = f"its checkpoint is of step {step} of {kind} ({maker or 'id unknown'})"
    return Objection(
        "out_of_step",
        f"{what}, so joining run {run.run_id} would discard its training. The checkpoint is left "
        "as it is. To train on from it, use another coordinator, or stop the group and start this "
        "peer first. To join the group, start this peer without the checkpoint",
    )
