"""One run: takes what its members say to the part that deals with it, and moves its steps on."""

from collections.abc import Iterator
from dataclasses import replace
from logging import INFO, WARNING

from gradnet.monitor.reports import JoinerWait
from gradnet.monitor.stragglers import Stragglers
from gradnet.protocol import messages as m
from gradnet.protocol.actions import Close, RecordStep
from gradnet.protocol.coordinator.drift import Drift
from gradnet.protocol.coordinator.hangs import Hangs, complaint
from gradnet.protocol.coordinator.leases import CoordinatorLeases
from gradnet.protocol.coordinator.members import MemberRecord, Roster
from gradnet.protocol.coordinator.norm_limit import PeerNormLimit
from gradnet.protocol.coordinator.outbox import Outbox
from gradnet.protocol.coordinator.reconnect_grace import ReconnectGrace
from gradnet.protocol.coordinator.state_transfer import CoordinatorStateTransfer
from gradnet.protocol.coordinator.step import Step
from gradnet.protocol.coordinator.steps import Steps
from gradnet.protocol.coordinator.target_weight import CoordinatorTargetWeight
from gradnet.protocol.events import Broke, Delivered
from gradnet.protocol.fields import Position
from gradnet.protocol.history import Delivery
from gradnet.protocol.jobs import Job
from gradnet.protocol.lineage import Lineage
from gradnet.protocol.planning.planner import Planner
from gradnet.protocol.traffic import COORDINATOR
from gradnet.settings.models import CoordinatorConfig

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
        self.grace = ReconnectGrace(config.heartbeat_timeout)
        self.target = CoordinatorTargetWeight(config.target_weight, roster, steps, out)
        self.leases = CoordinatorLeases(roster, steps, out)
        self.stragglers = Stragglers(config, roster, steps, planner.mesh, out)
        self._drift = Drift(config, roster, steps, out)
        self._norm_limit = PeerNormLimit(config, roster, steps, out)
        self._joiners = CoordinatorStateTransfer(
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
        self._excused: dict[
            str, MemberRecord
        ] = {}  # They hung up on a coordinator that stood still.
        self._out = out
        self._profiles: dict[str, bytes] = {}
        self._curious: list[MemberRecord] = []  # They wait for the profiles.

    @property
    def waiting_since(self) -> float | None:
        """When the next step opened, or peers began to wait for what they need to open it."""
        return self.steps.open.opened_at if self.steps.open else self._asked_at

    def joiner_waits(self, now: float) -> list[JoinerWait]:
        return self._joiners.waits(now)

    def add(self, member: MemberRecord, hello: m.Hello, awaited: bool) -> None:
        """Seat a peer that has been welcomed."""
        self.roster.add(member)
        self.planner.mesh.add("peer", member.name, member.channel_id, member.address, hello.contact)
        self._lost.pop(member.name, None)
        self._excused.pop(member.name, None)
        member.handed = 0 if hello.bound else hello.claimed.step  # Else its next heartbeat tells.
        self.steps.joined(member.name)
        if hello.away:
            self.steps.excuse(member)
        elif awaited:
            self.steps.expect(member)
        if member.profile is not None:
            self._curious.append(member)

    def receive(self, member: MemberRecord, message: m.Message, now: float) -> None:
        member.heard_at = now
        if isinstance(message, _FROM_THE_LOOP):
            self.hangs.progressed(member)
        match message:
            case m.Contribute():
                self._contribute(member, message, now)
            case m.Downloaded(step, attempt, checksum):
                self.steps.report(step, attempt, Delivered(member.name, checksum), now)
                if (
                    step == member.left_out_of
                    and member.state == "behind"
                    and not member.needs_state
                ):
                    self.steps.expect(member)  # Its download was given up on, yet has ended.
            case m.Interrupted(step, attempt, reason, node) if node == COORDINATOR:
                self.steps.report(step, attempt, Broke(member.name, reason), now)
            case m.Interrupted() | m.ShareReduced() | m.ShareFailed():
                self.steps.hear(member.channel_id, message, now)
            case m.Probed():
                self.planner.prober.answered(
                    self.planner.mesh.by_channel[member.channel_id], message, now
                )
            case m.Heartbeat():
                self._heartbeat(member, message)
            case m.CaughtUp(step) if step <= self.steps.history.latest:
                self._caught_up(member, step)
            case m.Away():
                self.steps.excuse(member)
                self.target.remove(member.name)
                if not member.needs_state:
                    self._joiners.remove(member.name)
            case m.Accumulated():
                self.target.accumulated(member, message, now)
            case m.Borrow():
                self.leases.borrow(member, message)
            case m.Release():
                self.leases.release(member, message)
            case m.NeedState() if member.sync != "stateless":
                self._need_state(member, now)
            case m.Snapshot():
                self._joiners.snapshot(member, message)
            case m.Following():
                self._joiners.following(member, message)
            case m.TransferBroke(_, reason):
                if joiner := self._joiners.broke(member, message):
                    self.dismiss(
                        joiner, "out_of_step", f"the state keeps failing to come: {reason}"
                    )
            case m.Leave():
                self.remove(member, None)
                self._out.add(Close(member.channel_id))
            case _:
                self.dismiss(member, "protocol", f"{type(message).__name__} is out of turn")

    def hearing(self, member: MemberRecord, nbytes: int, now: float) -> None:
        """Part of a long message has come. The peer's heartbeats are stuck behind the rest."""
        member.heard_at = now
        self.steps.moved(member.name, nbytes)
        self._out.send(member.channel_id, m.Heartbeat())

    def remove(self, member: MemberRecord, reason: str | None) -> None:
        """A member is gone; without a reason, in good order."""
        self._detach(member, reason, may_return=reason is not None)
        self._report_gone(member, reason)

    def hung_up(self, member: MemberRecord, reason: str) -> None:
        """A member has given up its control channel.

        If the coordinator's own silence has caused that, it counts only if the peer stays away.
        """
        if self.grace.blameless:
            self.excuse(member, "hung up while the coordinator stood still", INFO)
        else:
            self.remove(member, reason)

    def excuse(self, member: MemberRecord, what: str, level: int) -> None:
        """A member is gone through no fault of its own. It is lost only if it stays away."""
        self._detach(member, None, may_return=True)
        self._excused[member.name] = member
        self._out.log(level, f"{member.name} {what}")

    def dismiss(self, member: MemberRecord, code: m.Code, reason: str) -> None:
        self.remove(member, reason)
        self._out.dismiss(member.channel_id, code, reason)

    def evict_namesake(self, hello: m.Hello) -> None:
        """Send off the member that has the name of this newcomer, if there is one."""
        if not (earlier := self.roster.members.get(hello.name)):
            return
        if earlier.instance and earlier.instance == hello.instance:
            self.hung_up(earlier, "it has dialled again")
            self._out.dismiss(earlier.channel_id, "retry", "it has dialled again")
        else:
            willing = earlier.instance and earlier.instance == hello.succeeds
            self.remove(earlier, None if willing else name_taken(hello.name))
            self._out.dismiss(earlier.channel_id, "replaced", name_taken(hello.name))

    def end(self, code: m.Code, reason: str) -> None:
        """Send every member off."""
        for member in list(self.roster.members.values()):
            self.planner.mesh.remove(member.channel_id)
            self._out.dismiss(member.channel_id, code, reason)
            self.roster.remove(member, None)
            for part in (self.leases, self._joiners):
                part.remove(member.name)
        if self.steps.open:
            self.steps.attempts.drop(self.steps.open)
        self.steps.open, self._curious = None, []
        self.planner.forget()

    def tick(self, now: float, seconds: float, starved: set[str]) -> None:
        """Let `seconds` pass, up to `now`."""
        limit = self.config.heartbeat_timeout
        self.grace.tick(now)
        for name in sorted(self._excused.keys() - self.grace.names):
            member, reason = (
                self._excused.pop(name),
                "its connection closed, and it has not returned",
            )
            self.roster.mark_lost(member, reason)
            self._report_gone(member, reason)
        for member in [
            member for member in self.roster.members.values() if now >= member.heard_at + limit
        ]:
            self.dismiss(member, "retry", f"no sign of life for {limit:g} s (heartbeat_timeout)")
            self.grace.add(member.name, now)
        for member in self._joiners.tick(now, seconds, self.held_by):
            reason = (
                f"steps have waited {self.config.catch_up_timeout:g} s for it to catch up; it "
                "needs a faster link, or the coordinator a longer catch_up_timeout"
            )
            self.dismiss(member, "out_of_step", reason)
        self.starved = starved
        if not self.grace.recovering:
            self.stragglers.sample(seconds, starved)
            if self.steps.started:
                self.hangs.tick(seconds)
                self._end_wait_for_hung(now)
        if not self.grace.recovering or (self.steps.open and self.steps.open.attempt):
            self.steps.run_clocks(seconds, starved, now)  # Else a peer may be waiting for a lease.

    def advance(self, now: float) -> None:
        """Draw the consequences of the events so far."""
        steps, recovering = self.steps, self.grace.recovering
        if len(self.roster) >= self.start_peers:
            steps.started = True
        if steps.started and self._curious:
            self._share_profiles()
        if self.founding:
            self._drift.compare_founders()
            self._joiners.recall_outdated()
        self.held_by, self.planner.probing = [], []
        awaited = bool(self._lost or self.grace.names)  # They may return for this result.
        if (step := steps.open) and step.attempt:
            self._norm_limit.enforce(step)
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
        self.leases.advance(hold=recovering or not steps.started)
        if not (self._curious or self.leases.withholding):
            self._asked_at = None
        elif self._asked_at is None:
            self._asked_at = now

    def _detach(self, member: MemberRecord, failure: str | None, may_return: bool) -> None:
        self.roster.remove(member, failure)
        self.steps.lose_reducer(self.planner.mesh.remove(member.channel_id).number)
        self.steps.remove(member.name, failure)
        if may_return and member.sync == "stateless":
            self._lost[member.name] = self.steps.history.latest
        for part in (self.target, self.leases, self._joiners):
            part.remove(member.name)
        self._curious = [other for other in self._curious if other is not member]

    def _report_gone(self, member: MemberRecord, reason: str | None) -> None:
        self.steps.records.count(lost=reason is not None)
        how = f"; {member.times_lost} times in this run" if member.times_lost > 1 else ""
        tail = f"{how if reason else ' in good order'}; members: {len(self.roster)}"
        self._out.gone(member.name, member.name, reason, tail)

    def _end_wait_for_hung(self, now: float) -> None:
        """If only hung members hold the state, go on from a joiner's own, or tell the joiners."""
        if not self._joiners or not (holders := self.hangs.stuck_holders()):
            return
        if successor := self.hangs.successor(holders):
            text = f"{complaint(holders)}; the run goes on from the state of {successor.name}"
            self._out.log(WARNING, text)
            self.hangs.gave_up()
            for member in self.roster.having("wanting"):
                if not member.hung:
                    self._detach(member, None, may_return=True)
                    self._out.dismiss(member.channel_id, "start_over", text)
            for member in holders:
                member.hung = True
                if self.founding:
                    self._drift.resync(member, m.Resync(), "its loop seems hung")
                elif member.state == "active":  # Its state stays good: it catches up if it wakes.
                    self.roster.mark(member, "behind")
                    self.steps.remove(member.name, "its loop seems hung")
            self.grace.add(successor.name, now)  # No other may found a run before it is back.
            return
        for member in self.hangs.hopeless(holders):
            reason = (
                f"{complaint(holders)}, and no other peer has the run's state. Stop that peer, and "
                "resume from the latest checkpoint; if it is only slow, raise catch_up_timeout"
            )
            self.dismiss(member, "out_of_step", reason)

    def _commit(self, step: Step, now: float) -> None:
        contributions = step.outcome or {}
        holders = step.attempt.delivered if step.attempt else set()
        self._norm_limit.review(step)
        delivery, entry = self.steps.commit(step, self.leases.settle(step), now)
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
        self.grace.committed()
        self.target.committed(now)
        self.leases.lend_ahead(contributions)
        for channel_id in self.roster.by_channel:
            self._out.send(channel_id, commit)

    def _worth_journaling(self, commit: m.Commit, holders: set[str]) -> bool:
        """Whether a peer may need from the journal the bytes that `holders` have downloaded.

        Peers with a state can get that from a holder instead, which spares most steps the write.
        """
        stateless = (member.name for member in self.roster.having("stateless"))
        wanted = {*commit.contributors, *self._lost, *stateless}
        if not any(member.name in holders for member in self.roster.having("good")):
            wanted.update(self.roster.members, self.grace.names)  # No holder has one to give.
        return bool(wanted - holders) and commit.nbytes <= self.config.retain_bytes

    def _contribute(self, member: MemberRecord, contribution: m.Contribute, now: float) -> None:
        history, step, data = self.steps.history, contribution.step, contribution.data
        if 0 < contribution.number <= member.last_number:
            return
        member.last_number = contribution.number
        if (most := self.config.max_peer_weight) and contribution.weight > most:
            contribution = replace(contribution, weight=most)
        if step <= history.latest or member.needs_state:
            return  # Stale. The commit or `Resync` that crossed it tells the peer so.
        if step > history.latest + 1:
            reason = f"a contribution to step {step} is out of turn: {history.latest + 1} is next"
            self.dismiss(member, "protocol", reason)
        elif contribution.previous != history.digest:
            reason = f"the contribution builds on another result of step {step - 1} than the run's"
            self.dismiss(member, "out_of_step", reason)
        elif data is not None and not len(data) == contribution.layout.nbytes <= m.INLINE_BYTES:
            reason = (
                f"the contribution carries {len(data)} bytes, its layout has "
                f"{contribution.layout.nbytes}, and a message may carry {m.INLINE_BYTES}"
            )
            self.dismiss(member, "protocol", reason)
        elif self.steps.contribute(member, contribution, now):
            self._joiners.remove(member.name)
            self.leases.contributed(member, contribution)
            self.target.contributed(member.name, contribution.weight, now)

    def _heartbeat(self, member: MemberRecord, heartbeat: m.Heartbeat) -> None:
        if heartbeat.downloaded:
            self.steps.moved(member.name, heartbeat.downloaded)
            self._joiners.downloading(member.name)
        if heartbeat.worked:
            self.steps.working(member.name)
        if heartbeat.worked or heartbeat.handed > member.handed:
            member.handed = max(member.handed, heartbeat.handed)
            self.hangs.progressed(member)
        self._out.send(member.channel_id, m.Heartbeat())

    def _caught_up(self, member: MemberRecord, step: int) -> None:
        # Commits may have crossed this message. To insist on the very latest would shut out for
        # good a peer whose round trip is longer than a step.
        if step >= member.left_out_of and not member.needs_state:
            self.steps.expect(member)
            self._joiners.remove(member.name)
        self._out.send(member.channel_id, m.Awaited())

    def _need_state(self, member: MemberRecord, now: float) -> None:
        if not member.needs_state:  # It has fallen behind the retained results.
            member.sync = "wanting"
            self.roster.mark(member, "behind")
            self.steps.remove(member.name, None)
        self.target.remove(member.name)
        self._joiners.ask(member, now)

    def _give_up_on_lost_state(self) -> None:
        if self.grace.names or self.grace.blind or self.roster.having("good", "unverified"):
            return
        if self.founding:  # They found the run anew, on the furthest state that is left.
            self.end("retry", "the peer whose state the run was to start from is gone")
        for member in self._joiners.without_snapshot():
            self.dismiss(member, "out_of_step", "no peer that holds the run's state is left")

    def _share_profiles(self) -> None:
        if not self._profiles:
            members = sorted(self._curious, key=lambda member: member.name, reverse=True)
            names = {
                member.profile: member.name for member in members if member.profile is not None
            }
            self._profiles = {name: profile for profile, name in names.items()}
        while self._curious:
            self._out.send(self._curious.pop().channel_id, m.Profiles(self._profiles))
