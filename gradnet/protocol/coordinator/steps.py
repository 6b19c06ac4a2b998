"""A run's steps, one at a time: open, collect, attempt (again if a contributor is lost), commit."""

from collections.abc import Iterable
from dataclasses import replace
from logging import DEBUG, INFO, WARNING

from gradnet.monitor.reports import PeerRecord
from gradnet.monitor.step_records import Entry, StepRecords
from gradnet.protocol import events
from gradnet.protocol import messages as m
from gradnet.protocol.coordinator.attempt import Attempt
from gradnet.protocol.coordinator.attempts import Attempts
from gradnet.protocol.coordinator.layouts import Layouts, backed, union
from gradnet.protocol.coordinator.members import MemberRecord, Roster
from gradnet.protocol.coordinator.outbox import Outbox
from gradnet.protocol.coordinator.outcome import fits_once_clipped, make_commit, rule_for
from gradnet.protocol.coordinator.step import Step
from gradnet.protocol.fields import DataPosition, Position
from gradnet.protocol.history import Delivery, History
from gradnet.protocol.messages import Code, Contribute, Notice, Refused
from gradnet.protocol.planning.planner import Planner
from gradnet.protocol.traffic import COORDINATOR, FromReducer
from gradnet.settings.models import CoordinatorConfig, is_wary
from gradnet.tensors.framing import framing_of
from gradnet.tensors.layout import NOTHING

MAX_BREAKS = 3
"""A peer whose upload breaks this often in one step gets an error instead of another attempt."""


class Steps:
    """Decides when a step closes and with whom."""

    def __init__(
        self,
        config: CoordinatorConfig,
        roster: Roster,
        planner: Planner,
        out: Outbox,
        start: Position,
    ) -> None:
        self.history = History(start, config.retain_steps, config.retain_bytes)
        self.records = StepRecords(config.retain_steps)
        self.open: Step | None = None
        self.started = False
        """Whether `start_peers` members have been present."""
        self.attempts = Attempts(config, roster, planner, out)
        self._config = config
        self._planner = planner
        self._roster = roster
        self._out = out
        self._layouts = Layouts(config.max_gradient_bytes)

    def restore(self, delivery: Delivery) -> None:
        """Take a commit that an earlier coordinator made."""
        self.history.append(delivery)
        self._layouts.settle(delivery.commit.layout)

    # Events

    def joined(self, name: str) -> None:
        """A commit that names a member must hold its contribution, not an earlier namesake's."""
        if (step := self.open) and step.attempt and name in step.attempt.contributions:
            self.attempts.drop(step)

    def expect(self, member: MemberRecord) -> None:
        """Wait for this member from now on; during an attempt, from the next step on."""
        self._roster.mark(member, "active")
        if self.open and not self.open.attempt:
            self.open.expect(member.name)

    def contribute(self, member: MemberRecord, contribution: Contribute, now: float) -> bool:
        """Take a contribution to the step after the latest commit, unless it is refused."""
        name, compute_seconds = member.name, self.records.since_commit(now)
        if self.open is None:
            self.open = Step(contribution.step, now, compute_seconds, layout=self._layouts.settled)
            for awaited in self._roster.active():
                self.open.expect(awaited)
        step = self.open
        if name in step.contributions:
            reason = f"a second contribution to step {step.number}; the first one stands"
            self._out.send(
                member.channel_id, Refused(step.number, "protocol", reason, member.last_number)
            )
            return False
        if contribution.layout != step.layout and not self._widen(step, name, contribution):
            return False
        step.add(name, contribution, now)
        self._roster.mark(member, "active")
        member.handed_in(compute_seconds, contribution.compute_seconds)
        self.records.count(bytes_received=len(contribution.data or b""))
        return True

    def remove(self, name: str, reason: str | None) -> None:
        """A member has no more part in the open step. With a reason, that is a failure."""
        if not (step := self.open):
            return
        if name in step.parts and step.parts[name].status != "failed":
            if reason:
                step.fail(name, reason)
            else:
                del step.parts[name]
        step.withdraw(name, self._layouts)
        if step.attempt and step.attempt.needs(name):
            self.attempts.drop(step)
        elif step.attempt:  # If its bytes are all in, the attempt is good without it.
            step.attempt.downloading.discard(name)
        elif not self._roster and not step.failed:
            self.open = None  # All have left in good order.

    def lose_reducer(self, node: int) -> None:
        if (step := self.open) and step.attempt and node in step.attempt.reducers:
            self.attempts.retry_without_reducer(step)

    def excuse(self, member: MemberRecord) -> None:
        """Stop waiting for a member that is away. What it has handed in stands."""
        self._roster.mark(member, "away")
        if self.open and member.name in self.open.pending:
            self.remove(member.name, None)

    def rule_out(self, name: str, reason: str) -> None:
        """Leave out a contribution. Its sender has still handed in."""
        if self.open and name in self.open.contributions:
            self.open.unusable.add(name)
            self._leave_out(self.open, name, reason)

    def working(self, name: str) -> None:
        """A peer says that it has finished some work towards its contribution."""
        if self.open and name in self.open.pending:
            self.open.reset_clock(name)

    def moved(self, name: str, nbytes: int) -> None:
        """A peer has sent `nbytes`, or says that it has downloaded them."""
        if self.open:
            self.open.credit(name, nbytes)

    def report(self, number: int, tried: int, event: events.AttemptEvent, now: float) -> None:
        """Take news of attempt `tried` at step `number`. News of one that has ended is stale."""
        step, attempt = self.open, self._current(number, tried)
        if not (step and attempt):
            return
        match event:
            case events.Uploading(name, nbytes):
                self.records.count(bytes_received=nbytes)
                step.credit(name, nbytes)
            case events.Uploaded(name) if name in attempt.uploading:
                attempt.uploading.remove(name)
                self._received(step, attempt, [name], now)
            case events.Broke(name, reason) if name in attempt.uploading:
                attempt.broken.setdefault(name, reason)
                self._retry_if_broken(step)
            case events.Delivered(name, checksum):
                attempt.downloading.discard(name)
                attempt.checksums[name] = checksum
            case events.Broke(name):
                attempt.downloading.discard(name)  # If need be, it fetches after the commit.
            case events.Reduced():
                attempt.add(COORDINATOR, event)
            case events.Collecting():
                self.attempts.collecting(step, attempt, event, now)
            case events.Collected(payload, checksum):
                attempt.payload, attempt.collected_checksum = payload, checksum
            case events.NonFinite(names):
                self._non_finite(step, attempt, names)
            case events.NoMemory():
                self.attempts.drop(step)
                reason = f"the reducer has no memory for a result of {attempt.layout.nbytes} bytes"
                for name in sorted(attempt.contributions.keys() & step.contributions.keys()):
                    self._refuse(step, name, "transfer", reason)

    def hear(self, channel_id: str, message: m.Interrupted | FromReducer, now: float) -> None:
        """Take a node's word on the shares that others than the coordinator reduce."""
        step, attempt = self.open, self._current(message.step, message.attempt)
        mesh = self._planner.mesh
        node = mesh.by_channel[channel_id]
        if not (step and attempt):
            return
        match message:
            case m.Interrupted(reason=reason, node=reducer):
                if str(node.number) in attempt.peers:
                    self.attempts.fail(step, node, reducer, reason, now)
            case _ if node.number not in attempt.reducers:
                pass
            case m.ShareReduced() if len(message.measures) != attempt.measures_due:
                reason = "it didn't measure the contributions"
                self.attempts.fail(step, mesh.coordinator, node.number, reason, now)
            case m.ShareReduced(_, _, checksum, norms, measures):
                part = events.Reduced(None, checksum, norms, measures)
                if share := attempt.add(node.number, part):
                    size = framing_of(attempt.layout, attempt.compression).size(share.blocks)
                    self.records.count(bytes_received=size * len(attempt.peers))
                    self._received(step, attempt, attempt.contributions, now)
            case m.ShareFailed(contributors=keys, reason=reason):
                peers = [attempt.peers[key] for key in keys if key in attempt.peers]
                if reason is None:
                    self._non_finite(step, attempt, [peer.name for peer in peers])
                else:
                    caller = peers[0] if peers else mesh.coordinator
                    self.attempts.fail(step, caller, node.number, reason, now)

    def run_clocks(self, seconds: float, starved: set[str], now: float) -> None:
        """Let `seconds` pass. `starved` names the uploads for which the reducer is waiting."""
        if not (step := self.open):
            return
        config, attempt = self._config, step.attempt
        needed = step.needs(starved) if attempt or self.started else set()
        for name in step.run_clocks(needed, seconds, config.timeout):
            if attempt and attempt.reduced:
                attempt.downloading.remove(name)  # Its contribution counts, as it is all in.
                self._out.log(WARNING, f"step {step.number}: the download of {name} has stalled")
                if attempt.reducers:  # One of those may be to blame, so it is still awaited.
                    continue
            elif attempt and step.handed_in > config.min_peers:
                step.stalled.add(name)
                self._leave_out(step, name, f"its upload stalled for {config.timeout:g} s")
                self.attempts.drop(step)
            elif not attempt and len(step.contributions) >= config.min_peers:
                self._leave_out(step, name, f"it handed in nothing for {config.timeout:g} s")
            else:
                continue
            self._stop_awaiting(step, name)
        self._retry_if_broken(step)
        self.attempts.check_collection(step, seconds, now)

    def due(self) -> Step | None:
        """The open step, if it has all that it needs in order to close."""
        step = self.open
        if not step or step.attempt:
            return None
        complete = self.started and not step.pending
        if step.disputed and self.started:
            misfits = self._layouts.vote(step.contributions)
            # No later vote could overturn a majority of all who are awaited.
            if complete or len(step.contributions) > 2 * len(misfits) + len(step.pending):
                step.disputed = False
                for name, reason in misfits.items():
                    self._refuse(step, name, "layout", reason)
        return step if complete and len(step.contributions) >= self._config.min_peers else None

    # Moves

    def close(self, step: Step, awaited: bool, now: float) -> None:
        """Begin an attempt at a step that is due. `awaited` is as for `Attempts.begin`."""
        if step.handed_in < self._config.min_peers:
            for name in step.stalled:
                self._roster.mark(self._roster.members[name], "active")
                step.reset_clock(name)
            step.stalled.clear()
        usable = sorted(step.contributions.keys() - step.stalled - step.unusable)
        contributions = {name: step.contributions[name] for name in usable}
        for name in usable:
            if name not in step.parts or step.parts[name].status in ("pending", "failed"):
                step.record_handing_in(name, now)
        rule = rule_for(self._config, contributions, step)
        layout = union(contributions.values())
        if rule is None or layout is None:
            step.weightless = contributions
        else:
            self.attempts.begin(step, contributions, layout, rule, awaited, now)

    def commit(self, step: Step, data: DataPosition | None, now: float) -> tuple[Delivery, Entry]:
        """Commit a step that has its outcome. Telling the members is left to the caller."""
        attempt, contributions = step.attempt, step.outcome or {}
        layout = attempt.layout if attempt else union(step.contributions.values())
        layout = layout or self._layouts.settled or NOTHING
        commit = make_commit(self._config, step, contributions, layout, self.history.digest, data)
        empty = {name: c for name, c in step.contributions.items() if c.empty}
        for name, contribution in (contributions | empty).items():
            part = step.parts.setdefault(name, PeerRecord())  # It may have left since its upload.
            part.status, part.reason, part.weight = "aggregated", None, contribution.weight
        for name, part in step.parts.items():
            self._roster.credit(name, step.number, part)
        entry = self.records.enter(step, commit, now)
        others = tuple(name for name in self._roster.members if name not in contributions)
        members = filter(None, map(self._roster.last_named, contributions))
        instances = tuple(member.instance for member in members)
        commit = replace(commit, totals=self.records.totals, bystanders=others, instances=instances)
        delivery = Delivery(commit, attempt.payload if attempt else None)
        if attempt and not attempt.inline:
            self._planner.finished(now - attempt.began_at)
        self.history.append(delivery)
        wary = is_wary(self._config) and attempt
        self._layouts.settle(backed(commit.layout, contributions) if wary else commit.layout)
        self.attempts.drop(step)
        self.open = None
        if commit.skipped:
            level = INFO if len(empty) == len(step.contributions) else WARNING
            self._out.log(level, f"step {step.number} is skipped: nothing usable has any weight")
        else:
            self._out.log(DEBUG, f"step {step.number} committed, from {len(contributions)} peers")
        return delivery, entry

    def _widen(self, step: Step, name: str, contribution: Contribute) -> bool:
        """Fit the step's layout to a contribution. A misfit is refused, or left to a vote."""
        layouts, alone = self._layouts, {name: contribution}
        layout, misfits = layouts.merge(step.layout, alone)
        if misfits:
            # Where peers may be faulty, the first to fill in a `None` doesn't decide its shape.
            debatable = not layouts.settled or (
                is_wary(self._config) and not layouts.merge(layouts.settled, alone)[1]
            )
            if step.attempt or not debatable:
                self._refuse(step, name, "layout", misfits[name])
                return False
            step.disputed = True
        step.layout = layout
        return True

    def _current(self, number: int, tried: int) -> Attempt | None:
        attempt = self.open.attempt if self.open and self.open.number == number else None
        return attempt if attempt and attempt.number == tried else None

    def _received(self, step: Step, attempt: Attempt, names: Iterable[str], now: float) -> None:
        for name in names:
            if not attempt.needs(name) and (part := step.parts[name]).status == "sending":
                part.status, part.received_after = "received", now - step.opened_at

    def _retry_if_broken(self, step: Step) -> None:
        """Not while another upload stalls: that idles the rest, and a proxy would cut them anew."""
        if not (attempt := step.attempt) or not attempt.broken:
            return
        if step.stalling(self._config.timeout) & attempt.uploading - attempt.broken.keys():
            return
        self.attempts.drop(step)
        for name in sorted(attempt.broken.keys() & step.contributions.keys()):
            reason = attempt.broken[name]
            self._out.log(INFO, f"step {step.number}: the upload of {name} broke: {reason}")
            step.breaks[name] = step.breaks.get(name, 0) + 1
            if step.breaks[name] >= MAX_BREAKS:
                self._refuse(step, name, "transfer", f"its upload keeps breaking: {reason}")

    def _non_finite(self, step: Step, attempt: Attempt, names: list[str]) -> None:
        self.attempts.drop(step)
        reason = "its gradient holds NaN or infinity"
        if not names:
            if step.headroom == 1 and fits_once_clipped(self._config, attempt):
                step.headroom = 2.0 ** len(attempt.contributions).bit_length()
                return
            names, reason = list(attempt.contributions), "the sum overflows the gradients' dtype"
        for name in names:
            if name in step.contributions:
                step.non_finite.add(name)
                self._roster.members[name].suspect = True
                self.rule_out(name, reason)

    def _leave_out(self, step: Step, name: str, reason: str) -> None:
        step.fail(name, reason)
        text = f"step {step.number} leaves out {name}: {reason}"
        self._out.log(WARNING, text, "left_out", name)
        unusable = step.number if name in step.unusable else 0
        self._out.send(self._roster.members[name].channel_id, Notice(text, True, unusable))

    def _refuse(self, step: Step, name: str, code: Code, reason: str) -> None:
        """Give the caller an error. It stays a member, and may hand in again."""
        step.withdraw(name, self._layouts)
        step.fail(name, reason)
        self._stop_awaiting(step, name)
        self._out.log(WARNING, f"step {step.number} refuses {name}: {reason}", "left_out", name)
        member = self._roster.members[name]
        self._out.send(member.channel_id, Refused(step.number, code, reason, member.last_number))

    def _stop_awaiting(self, step: Step, name: str) -> None:
        member = self._roster.members[name]
        self._roster.mark(member, "behind")
        member.left_out_of = step.number
