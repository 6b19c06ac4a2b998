"""Which run the coordinator serves: one that it restored, rebuilt from peers, or founded anew."""

import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from logging import INFO, WARNING
from typing import NamedTuple

from gradnet.errors.wording import first_few
from gradnet.protocol import messages as m
from gradnet.protocol.actions import Outbox, RecordRun, RecordStep
from gradnet.protocol.coordinator.admission import (
    Applicant,
    admit,
    can_replay,
    foreign,
    leads_on,
    objection_to,
    refuse,
)
from gradnet.protocol.coordinator.members import Replica
from gradnet.protocol.coordinator.runs import Phase, Run, name_taken
from gradnet.protocol.fields import Position
from gradnet.protocol.history import Delivery
from gradnet.protocol.jobs import Job, difference, same_command
from gradnet.protocol.lineage import continued
from gradnet.protocol.planning.planner import Planner
from gradnet.settings.models import CoordinatorConfig


class Past(NamedTuple):
    """What a journal holds."""

    run: RecordRun
    deliveries: list[Delivery]
    """At least one, in unbroken order up to the last commit."""
    committed_at: float | None = None


class RunSelector:
    def __init__(
        self,
        config: CoordinatorConfig,
        out: Outbox,
        planner: Planner,
        new_run_id: Callable[[], str],
        now: float,
    ) -> None:
        self._config = config
        self._out = out
        self._new_run_id = new_run_id
        self._transfer_numbers = itertools.count(1)
        self._started_at = now
        self._retired: deque[str] = deque(maxlen=64)
        self._overruled = ""  # The id of a run that newcomers began before the members were back.
        self._inherited = False  # Whether a run came from a journal or from peers.
        self._unannounced = True  # The first run is logged only once a peer comes.
        self._recorded: tuple[Run, int, list[str], int, Job] | None = None
        self.run = Run(config, out, planner, new_run_id(), Position(), self._transfer_numbers, now)

    def restore(self, past: Past, now: float) -> None:
        record = past.run
        run = self._inherit(record.run_id, past.deliveries, Position(), now)
        run.resume(
            record.job, record.lineage, past.deliveries, record.participants, past.committed_at
        )
        run.grace.recover(record.members, now)
        text = f"run {run.run_id} goes on after step {run.steps.history.latest}"
        self._out.log(INFO, text, "restarted")

    def place(self, applicant: Applicant, now: float) -> str | None:
        """Admit or refuse a peer, or return why that has to wait."""
        hello = applicant.hello
        if self._is_superseded(applicant):
            refuse(self._out, applicant, "replaced", name_taken(hello.name))
            return None
        if self._missed_first_commit(hello):
            hello = replace(hello, run_id=self.run.run_id, bound=True)
        if hello.run_id and not self._knows(hello.run_id) and self.run.founding:
            self.run.grace.recover(None, applicant.since)  # Its fellow members may return too.
        if not hello.bound:
            objection = objection_to(self.run, hello)
            if objection and self._has_company(hello):
                next_phase = objection.code == "job" and same_command(hello.job, self.run.job)
                if next_phase and now < applicant.since + self._config.timeout:
                    differs = difference(hello.job, self.run.job)
                    return f"waiting for the others to reach this part of the script: {differs}"
                refuse(self._out, applicant, *objection)
                return None
            if wait := self._found_next(hello, now) if objection else self._make_way(hello, now):
                return wait
        elif hello.trusted and self._overrules(hello, now):
            self._rebuild(hello, now)
        elif hello.stateful and hello.run_id == self._overruled:
            if objection := objection_to(self.run, hello):
                refuse(self._out, applicant, *objection)
                return None
            hello = replace(hello, trusted=False)
        elif hello.run_id != self.run.run_id:
            unknown = self.run.founding and not self._knows(hello.run_id)
            if unknown and now < applicant.since + self._config.heartbeat_timeout:
                return f"waiting for a peer that holds the state of run {hello.run_id}"
            reason = (
                f"its run {hello.run_id} has ended; the coordinator serves another. To keep this "
                "peer's training, save a checkpoint with peer.position and resume from that"
            )
            refuse(self._out, applicant, "out_of_step", reason)
            return None
        if self._unannounced:
            self._announce_start(hello)
        self.run.grace.discard(hello.name)
        admit(self.run, self._out, applicant, hello, now)
        return None

    def record(self) -> None:
        """Have the journal told of any change in who is in the run."""
        run = self.run
        absent, participants = run.grace.names, run.steps.participants
        summary = (run, run.members.changes, absent, len(participants), run.job)
        if summary != self._recorded:
            self._recorded, members = summary, (*run.members.by_name, *absent)
            names = tuple(sorted(participants))
            self._out.add(RecordRun(run.run_id, members, names, run.job, run.lineage))

    def _is_superseded(self, applicant: Applicant) -> bool:
        """Whether a newer peer has the applicant's name.

        Only a first `Hello` evicts a namesake, so that two live peers of one name don't take turns.
        And it evicts only an older one: the `Hello` of a peer that has died may arrive late.
        """
        hello, member = applicant.hello, self.run.members.last_named(applicant.hello.name)
        if not member or member.instance == hello.instance:
            return False
        if hello.run_id:
            return not foreign(self.run, hello)
        present = member.name in self.run.members.by_name
        return present and applicant.connected_at < member.connected_at

    def _knows(self, run_id: str) -> bool:
        return run_id == self.run.run_id or run_id in self._retired

    def _has_company(self, hello: m.Hello) -> bool:
        """Whether the run has a member other than the program that says this `Hello`."""
        own = {hello.instance, hello.succeeds} - {""}
        members = self.run.members.by_name.values()
        return any(member.name != hello.name or member.instance not in own for member in members)

    def _missed_first_commit(self, hello: m.Hello) -> bool:
        """Whether a founder is in a commit that never reached it. Its state was compared then."""
        if hello.bound or self.run.run_id not in hello.contributed_to:
            return False
        commit = self.run.steps.history.commit(hello.claimed.step + 1)
        return commit is not None and commit.includes(hello.name, hello.instance)

    def _make_way(self, hello: m.Hello, now: float) -> str | None:
        """Found a new run if this newcomer calls for one, or return why that has to wait."""
        run, start = self.run, hello.claimed
        history, others = run.steps.history, run.members.by_name.keys() - {hello.name}
        if run.founding:
            used = run.started or run.steps.open or history.position != start
            further = leads_on(run, hello)
            if (used and not run.members) or (further and not run.members.having(Replica.NONE)):
                self._found(hello, now)
            return None
        if run.members.having(Replica.NONE):
            return None
        if any(member.name in others for member in run.hangs.holders()):
            return self._replace_hung(hello, now) if leads_on(run, hello) else None
        returning = hello.run_id == run.run_id and not hello.stateful
        if (start.step or returning) and can_replay(run, hello):
            return None
        return self._found_next(hello, now)

    def _replace_hung(self, hello: m.Hello, now: float) -> str | None:
        """A checkpoint that is ahead of the run wins, if the members no longer train.

        It waits to find that out only if the run was resumed from them, and has not moved since.
        """
        run = self.run
        if holders := run.hangs.stuck_holders():
            text = run.hangs.begin_takeover(holders, hello.name)
            self._out.log(WARNING, text, "straggling", holders[0].name)
            self._found(hello, now)
        elif run.phase is Phase.RESUMED and not run.steps.open:
            whom = first_few([member.name for member in run.members.having(Replica.VALID)])
            return f"its checkpoint is ahead of the run; waiting to see whether {whom} still trains"
        return None

    def _found_next(self, hello: m.Hello, now: float) -> str | None:
        """Found a run in place of one whose members are gone, or return why that has to wait."""
        run = self.run
        run.evict_namesake(hello)
        run.grace.discard(hello.name)
        # A run without a step passes its wait for unknown members on to the next, in `_found`.
        if run.grace.names or (run.grace.members_unknown and not run.founding):
            whom = ", ".join(run.grace.names[:5]) or "its peers"
            return f"run {run.run_id} has no member; waiting for {whom} before starting a new one"
        self._found(hello, now)
        return None

    def _found(self, hello: m.Hello, now: float) -> None:
        if hello.succeeds:  # Else its predecessor is told to dial again, only to be refused.
            self.run.evict_namesake(hello)
        old, start, self._overruled = self.run, hello.claimed, ""
        self._replace(self._new_run_id(), start, now)
        takes_over = old.hangs.taken_over and start.step > 0 and not difference(hello.job, old.job)
        self.run.found(continued(hello.lineage, start.step, self.run.run_id), old, takes_over)
        self._announce_start(hello)

    def _announce_start(self, hello: m.Hello) -> None:
        self._unannounced = False
        text = f"{hello.name} starts run {self.run.run_id} at step {hello.claimed.step + 1}"
        self._out.log(INFO, text, "started")

    def _overrules(self, hello: m.Hello, now: float) -> bool:
        """Whether this member of an earlier coordinator's run should replace the current run."""
        run, settled = self.run, self.run.phase is Phase.SETTLED
        if hello.run_id == run.run_id:
            return hello.claimed.step > run.steps.history.latest and not settled
        if hello.run_id in self._retired:
            return False
        if self._inherited:  # Only the journal of a job that had finished gives way.
            return not (settled or run.members or run.grace.names or run.grace.members_unknown)
        # A newcomer that dialled a moment before the members must not cost them their run.
        young = now < self._started_at + self._config.heartbeat_timeout
        if run.members and difference(hello.job, run.job) and not young:
            return False
        return run.founding or (young and hello.claimed.step >= run.steps.history.latest)

    def _rebuild(self, hello: m.Hello, now: float) -> None:
        old, commit, start = self.run, hello.commit, hello.claimed
        same = old.run_id == hello.run_id
        if not same and not self._inherited:
            self._overruled = old.run_id
        known = [*old.members.by_name, *old.grace.names] if same else []
        deliveries = [Delivery(commit, commit.data)] if commit and commit.position == start else []
        run = self._inherit(hello.run_id, deliveries, start, now)
        job = old.job.including(hello.job) if same else hello.job
        run.resume(job, hello.lineage, deliveries, old.steps.participants if same else ())
        run.grace.recover(known, now)
        run.grace.recover((*commit.contributors, *commit.bystanders) if commit else None, now)
        self.record()
        for delivery in deliveries:
            self._out.add(RecordStep(delivery, delivery.commit.step))
        text = f"run {run.run_id} is rebuilt from {hello.name}, which holds step {start.step}"
        self._out.log(WARNING, text, "restarted")

    def _inherit(self, run_id: str, deliveries: list[Delivery], start: Position, now: float) -> Run:
        if deliveries:
            start = Position(deliveries[0].commit.step - 1, deliveries[0].commit.previous)
        self._replace(run_id, start, now)
        self._inherited = True
        return self.run

    def _replace(self, run_id: str, start: Position, now: float) -> None:
        """The members of the old run dial again, and are placed in the new one or told why not."""
        old, self._unannounced = self.run, False
        old.end("retry", f"the coordinator turns to run {run_id}, after step {start.step}")
        if old.run_id != run_id:
            self._retired.append(old.run_id)
        self.run = Run(
            self._config, self._out, old.planner, run_id, start, self._transfer_numbers, now
        )
        self.run.set_start_peers(old.start_peers)
