"""One run: takes what its members say to the part that deals with it, and moves its steps on."""

from collections.abc import Iterator
from dataclasses import replace
from logging import INFO, WARNING

from gradnet.config import CoordinatorConfig
from gradnet.protocol import messages as m
from gradnet.protocol.actions import Close, RecordStep
from gradnet.protocol.coordinator.absences import Absences
from gradnet.protocol.coordinator.drift import Drift
from gradnet.protocol.coordinator.hangs import Hangs, complaint
from gradnet.protocol.coordinator.joiners import Joiners
from gradnet.protocol.coordinator.lender import Lender
from gradnet.protocol.coordinator.outbox import Outbox
from gradnet.protocol.coordinator.roster import Roster, Seat
from gradnet.protocol.coordinator.screening import Screening
from gradnet.protocol.coordinator.step import Step
from gradnet.protocol.coordinator.steps import Steps
from gradnet.protocol.coordinator.stragglers import Stragglers
from gradnet.protocol.coordinator.target import Target
from gradnet.protocol.events import Broke, Delivered
from gradnet.protocol.fields import Position
from gradnet.protocol.history import Delivery
from gradnet.protocol.jobs import Job
from gradnet.protocol.lineage import Lineage
from gradnet.protocol.planning.planner import Planner
from gradnet.protocol.traffic import COORDINATOR
from gradnet.reports import JoinerWait

_FROM_THE_LOOP = (m.Contribute, m.Accumulated, m.Borrow, m.Away, m.NeedState, m.Snapshot)
"""A peer sends these only when its caller's loop does something."""


def name_taken(name: str) -> str:
    return f"another peer joined under the name {name!r}"


class Run:
    def __init__(
        self,
        config: CoordinatorConfig,
        out: Outbox,
        planner: Planner,
        run_id: str,
        start: Position,
        transfer_numbers: Iterator[int],
        now: float,
    ) -> None:
        self.config = config
        self.run_id = run_id
        self.job = Job()
        self.lineage: Lineage = ((run_id, 1),)
        self.planner = planner
        self.began_at = now
        self.roster = roster = Roster()
        self.steps = steps = Steps(config, roster, planner, out, start)
        self.absences = Absences(config.heartbeat_timeout)
        self.target = Target(config.target_weight, roster, steps, out)
        self.lender = Lender(roster, steps, out)
        self.stragglers = Stragglers(config, roster, steps, planner.mesh, out)
        self._drift = Drift(config, roster, steps, out)
        self._screening = Screening(config, roster, steps, out)
        self._joiners = Joiners(
            config, roster, steps, self._drift, planner.mesh, out, transfer_numbers
        )
        self.hangs = Hangs(config, roster, steps, self._joiners, out)
        self.start_peers = config.start_peers
        self.founding = True
        """No step has committed yet."""
        self.settled = False
        """This coordinator has committed a step, so what peers know can't overrule it."""
        self.crowded = False
        """It has had more members than `max_peers`."""
        self.starved: set[str] = set()
        """The uploads for which the reducer was waiting at the last tick."""
        self.held_by: list[str] = []
        """The joiners that keep a step from closing."""
        self._asked_at: float | None = None  # Since then peers wait for profiles or leases.
        self._lost: dict[str, int] = {}  # Peers without a state: the step after which each was.
        self._excused: dict[str, Seat] = {}  # They hung up on a coordinator that stood still.
        self._out = out
        self._profiles: dict[str, bytes] = {}
        self._curious: list[Seat] = []  # They wait for the profiles.

    @property
    def waiting_since(self) -> float | None:
        """When the next step opened, or peers began to wait for what they need to open it."""
        return self.steps.open.opened_at if self.steps.open else self._asked_at

    def joiner_waits(self, now: float) -> list[JoinerWait]:
        return self._joiners.waits(now)

    def add(self, seat: Seat, hello: m.Hello, awaited: bool) -> None:
        """Seat a peer that has been welcomed."""
        self.roster.add(seat)
        self.planner.mesh.add("peer", seat.name, seat.link, seat.address, hello.contact)
        self._lost.pop(seat.name, None)
        self._excused.pop(seat.name, None)
        seat.handed = 0 if hello.bound else hello.claimed.step  # Else its next heartbeat tells.
        self.steps.joined(seat.name)
        if hello.away:
            self.steps.excuse(seat)
        elif awaited:
            self.steps.expect(seat)
        if seat.profile is not None:
            self._curious.append(seat)

    def receive(self, seat: Seat, message: m.Message, now: float) -> None:
        seat.heard_at = now
        if isinstance(message, _FROM_THE_LOOP):
            self.hangs.progressed(seat)
        match message:
            case m.Contribute():
                self._contribute(seat, message, now)
            case m.Downloaded(step, attempt, checksum):
                self.steps.report(step, attempt, Delivered(seat.name, checksum), now)
                if step == seat.left_out_of and seat.state == "behind" and not seat.needs_state:
                    self.steps.expect(seat)  # Its download was given up on, yet has ended.
            case m.Interrupted(step, attempt, reason, node) if node == COORDINATOR:
                self.steps.report(step, attempt, Broke(seat.name, reason), now)
            case m.Interrupted() | m.ShareReduced() | m.ShareFailed():
                self.steps.hear(seat.link, message, now)
            case m.Probed():
                self.planner.survey.answered(self.planner.mesh.by_link[seat.link], message, now)
            case m.Heartbeat():
                self._heartbeat(seat, message)
            case m.CaughtUp(step) if step <= self.steps.history.latest:
                self._caught_up(seat, step)
            case m.Away():
                self.steps.excuse(seat)
                self.target.remove(seat.name)
                if not seat.needs_state:
                    self._joiners.remove(seat.name)
            case m.Accumulated():
                self.target.accumulated(seat, message, now)
            case m.Borrow():
                self.lender.borrow(seat, message)
            case m.Release():
                self.lender.release(seat, message)
            case m.NeedState() if seat.sync != "stateless":
                self._need_state(seat, now)
            case m.Snapshot():
                self._joiners.snapshot(seat, message)
            case m.Following():
                self._joiners.following(seat, message)
            case m.TransferBroke(_, reason):
                if joiner := self._joiners.broke(seat, message):
                    self.dismiss(
                        joiner, "out_of_step", f"the state keeps failing to come: {reason}"
                    )
            case m.Leave():
                self.remove(seat, None)
                self._out.add(Close(seat.link))
            case _:
                self.dismiss(seat, "protocol", f"{type(message).__name__} is out of turn")

    def hearing(self, seat: Seat, nbytes: int, now: float) -> None:
        """Part of a long message has come. The peer's heartbeats are stuck behind the rest."""
        seat.heard_at = now
        self.steps.moved(seat.name, nbytes)
        self._out.send(seat.link, m.Heartbeat())

    def remove(self, seat: Seat, reason: str | None) -> None:
        """A member is gone; without a reason, in good order."""
        self._unseat(seat, reason, may_return=reason is not None)
        self._report_gone(seat, reason)

    def hung_up(self, seat: Seat, reason: str) -> None:
        """A member has given up its control channel.

        If the coordinator's own silence has caused that, it counts only if the peer stays away.
        """
        if self.absences.blameless:
            self.excuse(seat, "hung up while the coordinator stood still", INFO)
        else:
            self.remove(seat, reason)

    def excuse(self, seat: Seat, what: str, level: int) -> None:
        """A member is gone through no fault of its own. It is lost only if it stays away."""
        self._unseat(seat, None, may_return=True)
        self._excused[seat.name] = seat
        self._out.log(level, f"{seat.name} {what}")

    def dismiss(self, seat: Seat, code: m.Code, reason: str) -> None:
        self.remove(seat, reason)
        self._out.dismiss(seat.link, code, reason)

    def evict_namesake(self, hello: m.Hello) -> None:
        """Send off the member that has the name of this newcomer, if there is one."""
        if not (earlier := self.roster.members.get(hello.name)):
            return
        if earlier.instance and earlier.instance == hello.instance:
            self.hung_up(earlier, "it has dialled again")
            self._out.dismiss(earlier.link, "retry", "it has dialled again")
        else:
            willing = earlier.instance and earlier.instance == hello.succeeds
            self.remove(earlier, None if willing else name_taken(hello.name))
            self._out.dismiss(earlier.link, "replaced", name_taken(hello.name))

    def end(self, code: m.Code, reason: str) -> None:
        """Send every member off."""
        for seat in list(self.roster.members.values()):
            self.planner.mesh.remove(seat.link)
            self._out.dismiss(seat.link, code, reason)
            self.roster.remove(seat, None)
            for part in (self.lender, self._joiners):
                part.remove(seat.name)
        if self.steps.open:
            self.steps.attempts.drop(self.steps.open)
        self.steps.open, self._curious = None, []
        self.planner.forget()

    def tick(self, now: float, seconds: float, starved: set[str]) -> None:
        """Let `seconds` pass, up to `now`."""
        limit = self.config.heartbeat_timeout
        self.absences.tick(now)
        for name in sorted(self._excused.keys() - self.absences.names):
            seat, reason = self._excused.pop(name), "its connection closed, and it has not returned"
            self.roster.mark_lost(seat, reason)
            self._report_gone(seat, reason)
        for seat in [seat for seat in self.roster.members.values() if now >= seat.heard_at + limit]:
            self.dismiss(seat, "retry", f"no sign of life for {limit:g} s (heartbeat_timeout)")
            self.absences.add(seat.name, now)
        for seat in self._joiners.tick(now, seconds, self.held_by):
            reason = (
                f"steps have waited {self.config.catch_up_timeout:g} s for it to catch up; it "
                "needs a faster link, or the coordinator a longer catch_up_timeout"
            )
            self.dismiss(seat, "out_of_step", reason)
        self.starved = starved
        if not self.absences.recovering:
            self.stragglers.sample(seconds, starved)
            if self.steps.started:
                self.hangs.tick(seconds)
                self._end_wait_for_hung(now)
        if not self.absences.recovering or (self.steps.open and self.steps.open.attempt):
            self.steps.run_clocks(seconds, starved, now)  # Else a peer may be waiting for a lease.

    def advance(self, now: float) -> None:
        """Draw the consequences of the events so far."""
        steps, recovering = self.steps, self.absences.recovering
        if len(self.roster) >= self.start_peers:
            steps.started = True
        if steps.started and self._curious:
            self._share_profiles()
        if self.founding:
            self._drift.compare_founders()
            self._joiners.recall_outdated()
        self.held_by, self.planner.surveying = [], []
        awaited = bool(self._lost or self.absences.names)  # They may return for this result.
        if (step := steps.open) and step.attempt:
            self._screening.enforce(step)
            steps.attempts.collect(step, awaited)
        if not recovering and (step := steps.due()):
            self._drift.compare(step)
        if self._joiners:
            self._joiners.find_donors()
            self._give_up_on_lost_state()
        if not recovering and (step := steps.due()):
            self.held_by = self._joiners.holding(step)
            if not self.held_by:
                steps.close(step, awaited, now)
        if (step := steps.open) and step.outcome is not None:
            self._commit(step, now)
        self.lender.advance(hold=recovering or not steps.started)
        if not (self._curious or self.lender.withholding):
            self._asked_at = None
        elif self._asked_at is None:
            self._asked_at = now

    def _unseat(self, seat: Seat, failure: str | None, may_return: bool) -> None:
        self.roster.remove(seat, failure)
        self.steps.lose_reducer(self.planner.mesh.remove(seat.link).number)
        self.steps.remove(seat.name, failure)
        if may_return and seat.sync == "stateless":
            self._lost[seat.name] = self.steps.history.latest
        for part in (self.target, self.lender, self._joiners):
            part.remove(seat.name)
        self._curious = [other for other in self._curious if other is not seat]

    def _report_gone(self, seat: Seat, reason: str | None) -> None:
        self.steps.ledger.count(lost=reason is not None)
        how = f"; {seat.times_lost} times in this run" if seat.times_lost > 1 else ""
        tail = f"{how if reason else ' in good order'}; members: {len(self.roster)}"
        self._out.gone(seat.name, seat.name, reason, tail)

    def _end_wait_for_hung(self, now: float) -> None:
        """If only hung members hold the state, go on from a joiner's own, or tell the joiners."""
        if not self._joiners or not (holders := self.hangs.stuck_holders()):
            return
        if successor := self.hangs.successor(holders):
            text = f"{complaint(holders)}; the run goes on from the state of {successor.name}"
            self._out.log(WARNING, text)
            self.hangs.gave_up()
            for seat in self.roster.having("wanting"):
                if not seat.hung:
                    self._unseat(seat, None, may_return=True)
                    self._out.dismiss(seat.link, "start_over", text)
            for seat in holders:
                seat.hung = True
                if self.founding:
                    self._drift.resync(seat, m.Resync(), "its loop seems hung")
                elif seat.state == "active":  # Its state stays good: it catches up if it wakes.
                    self.roster.mark(seat, "behind")
                    self.steps.remove(seat.name, "its loop seems hung")
            self.absences.add(successor.name, now)  # No other may found a run before it is back.
            return
        for seat in self.hangs.hopeless(holders):
            reason = (
                f"{complaint(holders)}, and no other peer has the run's state. Stop that peer, and "
                "resume from the latest checkpoint; if it is only slow, raise catch_up_timeout"
            )
            self.dismiss(seat, "out_of_step", reason)

    def _commit(self, step: Step, now: float) -> None:
        contributions = step.outcome or {}
        holders = step.attempt.delivered if step.attempt else set()
        self._screening.review(step)
        delivery, entry = self.steps.commit(step, self.lender.settle(step), now)
        commit, oldest = delivery.commit, self.steps.history.oldest
        self._lost = {name: at for name, at in self._lost.items() if at + 1 >= oldest}
        if holders and not self._worth_journaling(commit, holders):
            delivery = Delivery(commit, None)
        self._out.add(RecordStep(delivery, entry, oldest))
        for name in contributions.keys() & self.roster.members.keys():
            self.roster.members[name].suspect = False
        if self.founding:
            self._drift.end_founding()
            self._joiners.recall_outdated()
        self.founding, self.settled, self.hangs.handing_over = False, True, False
        self.absences.committed()
        self.target.committed(now)
        self.lender.lend_ahead(contributions)
        for link in self.roster.by_link:
            self._out.send(link, commit)

    def _worth_journaling(self, commit: m.Commit, holders: set[str]) -> bool:
        """Whether a peer may need from the journal the bytes that `holders` have downloaded.

        Peers with a state can get that from a holder instead, which spares most steps the write.
        """
        stateless = (seat.name for seat in self.roster.having("stateless"))
        wanted = {*commit.contributors, *self._lost, *stateless}
        if not any(seat.name in holders for seat in self.roster.having("good")):
            wanted.update(self.roster.members, self.absences.names)  # No holder has one to give.
        return bool(wanted - holders) and commit.nbytes <= self.config.retain_bytes

    def _contribute(self, seat: Seat, contribution: m.Contribute, now: float) -> None:
        history, step, data = self.steps.history, contribution.step, contribution.data
        if 0 < contribution.number <= seat.last_number:
            return
        seat.last_number = contribution.number
        if (most := self.config.max_peer_weight) and contribution.weight > most:
            contribution = replace(contribution, weight=most)
        if step <= history.latest or seat.needs_state:
            return  # Stale. The commit or `Resync` that crossed it tells the peer so.
        if step > history.latest + 1:
            reason = f"a contribution to step {step} is out of turn: {history.latest + 1} is next"
            self.dismiss(seat, "protocol", reason)
        elif contribution.previous != history.digest:
            reason = f"the contribution builds on another result of step {step - 1} than the run's"
            self.dismiss(seat, "out_of_step", reason)
        elif data is not None and not len(data) == contribution.layout.nbytes <= m.INLINE_BYTES:
            reason = (
                f"the contribution carries {len(data)} bytes, its layout has "
                f"{contribution.layout.nbytes}, and a message may carry {m.INLINE_BYTES}"
            )
            self.dismiss(seat, "protocol", reason)
        elif self.steps.contribute(seat, contribution, now):
            self._joiners.remove(seat.name)
            self.lender.contributed(seat, contribution)
            self.target.contributed(seat.name, contribution.weight, now)

    def _heartbeat(self, seat: Seat, heartbeat: m.Heartbeat) -> None:
        if heartbeat.downloaded:
            self.steps.moved(seat.name, heartbeat.downloaded)
            self._joiners.downloading(seat.name)
        if heartbeat.worked:
            self.steps.working(seat.name)
        if heartbeat.worked or heartbeat.handed > seat.handed:
            seat.handed = max(seat.handed, heartbeat.handed)
            self.hangs.progressed(seat)
        self._out.send(seat.link, m.Heartbeat())

    def _caught_up(self, seat: Seat, step: int) -> None:
        # Commits may have crossed this message. To insist on the very latest would shut out for
        # good a peer whose round trip is longer than a step.
        if step >= seat.left_out_of and not seat.needs_state:
            self.steps.expect(seat)
            self._joiners.remove(seat.name)
        self._out.send(seat.link, m.Awaited())

    def _need_state(self, seat: Seat, now: float) -> None:
        if not seat.needs_state:  # It has fallen behind the retained results.
            seat.sync = "wanting"
            self.roster.mark(seat, "behind")
            self.steps.remove(seat.name, None)
        self.target.remove(seat.name)
        self._joiners.ask(seat, now)

    def _give_up_on_lost_state(self) -> None:
        if self.absences.names or self.absences.blind or self.roster.having("good", "unverified"):
            return
        if self.founding:  # They found the run anew, on the furthest state that is left.
            self.end("retry", "the peer whose state the run was to start from is gone")
        for seat in self._joiners.without_snapshot():
            self.dismiss(seat, "out_of_step", "no peer that holds the run's state is left")

    def _share_profiles(self) -> None:
        if not self._profiles:
            seats = sorted(self._curious, key=lambda seat: seat.name, reverse=True)
            names = {seat.profile: seat.name for seat in seats if seat.profile is not None}
            self._profiles = {name: profile for profile, name in names.items()}
        while self._curious:
            self._out.send(self._curious.pop().link, m.Profiles(self._profiles))
