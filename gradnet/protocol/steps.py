"""A run's steps, one at a time: open, collect, attempt (again if a contributor is lost), commit."""

from logging import DEBUG, INFO, WARNING

from gradnet.config import CoordinatorConfig
from gradnet.protocol import events
from gradnet.protocol.actions import EndAttempt, Reduce
from gradnet.protocol.history import Delivery, History
from gradnet.protocol.ledger import Ledger
from gradnet.protocol.messages import INLINE_BYTES, Code, Contribute, Notice, Plan, Refused
from gradnet.protocol.outbox import Outbox
from gradnet.protocol.outcome import fits_once_clipped, make_commit, rule_for
from gradnet.protocol.roster import Roster, Seat
from gradnet.protocol.step import Attempt, Step, agree, union, vote
from gradnet.tensors.layout import Layout

MAX_BREAKS = 3
"""A peer whose upload breaks this often in one step gets an error instead of another attempt."""

DISPUTE_SECONDS = 2.0
"""How long first contributions of different layouts wait for others to show which is wrong."""


class Steps:
    """Decides when a step closes and with whom. After any event, call `advance`."""

    def __init__(self, config: CoordinatorConfig, roster: Roster, out: Outbox, latest: int) -> None:
        self.history = History(latest, config.retain_steps, config.retain_bytes)
        self.ledger = Ledger(config.retain_steps)
        self.open: Step | None = None
        self.started = False
        """Whether `start_peers` members have been present."""
        self._config = config
        self._roster = roster
        self._out = out
        self._layout: Layout | None = None  # All that committed steps have shown of the tensors.

    # Events

    def joined(self, name: str) -> None:
        """A commit that names a member must hold its contribution, not an earlier namesake's."""
        if (step := self.open) and step.attempt and name in step.attempt.contributions:
            self._drop_attempt(step)

    def expect(self, seat: Seat) -> None:
        """Wait for this member from now on; during an attempt, from the next step on."""
        seat.state = "active"
        if self.open and not self.open.attempt:
            self.open.expect(seat.name)

    def contribute(self, seat: Seat, contribution: Contribute, now: float) -> None:
        """Take a contribution to the step after the latest commit."""
        name = seat.name
        if self.open is None:
            self.open = Step(contribution.step, now, layout=self._layout)
            for awaited in self._roster.active():
                self.open.expect(awaited)
        step = self.open
        if name in step.contributions:
            reason = f"a second contribution to step {step.number}; the first one stands"
            self._out.send(seat.link, Refused(step.number, "protocol", reason))
            return
        layout, misfits = agree(step.layout, {name: contribution})
        if misfits and (self._layout or step.attempt):
            self._refuse(step, name, "layout", misfits[name])
            return
        if misfits and step.disputed_at is None:
            step.disputed_at = now
        step.layout = layout
        step.add(name, contribution, now)
        seat.state = "active"
        self.ledger.bytes_received += len(contribution.data or b"")

    def remove(self, name: str, reason: str | None) -> None:
        """A member is gone; without a reason, in good order."""
        if not (step := self.open):
            return
        if name in step.parts and step.parts[name].status != "failed":
            if reason:
                step.fail(name, reason)
            else:
                del step.parts[name]
        step.withdraw(name, self._layout)
        if step.attempt and name in step.attempt.uploading:
            self._drop_attempt(step)
        elif step.attempt:  # If its bytes are all in, the attempt is good without it.
            step.attempt.downloading.discard(name)

    def downloading(self, name: str, nbytes: int) -> None:
        """A peer says that it has downloaded `nbytes`."""
        if self.open:
            self.open.credit(name, nbytes)

    def report(self, number: int, tried: int, event: events.AttemptEvent, now: float) -> None:
        """Take news of attempt `tried` at step `number`. News of one that has ended is stale."""
        step = self.open
        if not (step and step.number == number and step.attempt and step.attempt.number == tried):
            return
        attempt = step.attempt
        match event:
            case events.Uploading(name, nbytes):
                self.ledger.bytes_received += nbytes
                step.credit(name, nbytes)
            case events.Uploaded(name) if name in attempt.uploading:
                attempt.uploading.remove(name)
                part = step.parts[name]
                part.status, part.received_after = "received", now - step.opened_at
            case events.Broke(name, reason) if name in attempt.uploading:
                self._upload_broke(step, name, reason)
            case events.Delivered(name) | events.Broke(name):
                attempt.downloading.discard(name)  # If need be, it fetches after the commit.
            case events.Reduced():
                attempt.reduced = event
            case events.NonFinite(names):
                self._non_finite(step, attempt, names)
            case events.NoMemory():
                self._drop_attempt(step)
                reason = f"the reducer has no memory for a result of {attempt.layout.nbytes} bytes"
                for name in sorted(attempt.contributions.keys() & step.contributions.keys()):
                    self._refuse(step, name, "transfer", reason)

    def run_clocks(self, seconds: float, starved: set[str]) -> None:
        """Let `seconds` pass. `starved` names the uploads for which the reducer is waiting."""
        if not (step := self.open):
            return
        config, attempt = self._config, step.attempt
        if attempt:
            needed = attempt.downloading if attempt.reduced else attempt.uploading & starved
        else:
            needed = step.pending if self.started and step.contributions else set()
        for name in step.run_clocks(needed, seconds, config.timeout):
            if attempt and attempt.reduced:
                attempt.downloading.remove(name)  # Its contribution counts, as it is all in.
                self._out.log(WARNING, f"step {step.number}: the download of {name} has stalled")
            elif attempt and step.handed_in > config.min_peers:
                step.stalled.add(name)
                self._leave_out(step, name, f"its upload stalled for {config.timeout:g} s")
                self._drop_attempt(step)
            elif not attempt and len(step.contributions) >= config.min_peers:
                self._leave_out(step, name, f"it handed in nothing for {config.timeout:g} s")
            else:
                continue
            self._stop_awaiting(step, name)

    def advance(self, now: float) -> None:
        """Move the open step on, if it has what it needs."""
        if not (step := self.open):
            return
        if attempt := step.attempt:
            # Committing only once the contributors hold the result means that losing the reducer
            # can't lose a committed step.
            if attempt.reduced and not attempt.downloading:
                self._commit(step, attempt.contributions, attempt.layout, now)
            return
        complete = self.started and not step.pending
        if step.disputed_at is not None and (complete or now >= step.disputed_at + DISPUTE_SECONDS):
            step.disputed_at = None
            for name, reason in (vote(step.contributions) if step.contributions else {}).items():
                self._refuse(step, name, "layout", reason)
        if complete and len(step.contributions) >= self._config.min_peers:
            self._close(step, now)

    # Moves

    def _close(self, step: Step, now: float) -> None:
        if step.handed_in < self._config.min_peers:
            for name in step.stalled:
                self._roster.members[name].state = "active"
                step.reset_clock(name)
            step.stalled.clear()
        usable = sorted(step.contributions.keys() - step.stalled - step.non_finite)
        contributions = {name: step.contributions[name] for name in usable}
        for name in usable:
            if name not in step.parts or step.parts[name].status in ("pending", "failed"):
                step.record_handing_in(name, now)
        rule = rule_for(self._config, contributions, step.headroom)
        if rule is None:
            self._commit(step, contributions, union(step.contributions.values()), now)
            return
        layout = union(contributions.values())
        inline = layout.nbytes <= INLINE_BYTES and all(
            contribution.data is not None or not contribution.layout.nbytes
            for contribution in contributions.values()
        )
        streamed = [] if inline else usable
        step.attempts += 1
        step.attempt = Attempt(
            step.attempts, now, layout, contributions, inline, set(streamed), set(streamed)
        )
        self._out.add(Reduce(step.number, step.attempts, layout, contributions, rule, inline))
        plan = Plan(step.number, step.attempts, layout)
        for name in streamed:
            step.parts[name].status, step.parts[name].received_after = "sending", None
            self._out.send(self._roster.members[name].link, plan)

    def _commit(
        self, step: Step, contributions: dict[str, Contribute], layout: Layout, now: float
    ) -> None:
        commit = make_commit(self._config, step, contributions, layout, self.history.digest)
        for name, contribution in contributions.items():
            if name not in step.parts:  # It left after its bytes were in.
                step.expect(name)
            part = step.parts[name]
            part.status, part.reason, part.weight = "aggregated", None, contribution.weight
        for name, part in step.parts.items():
            self._roster.credit(name, step.number, part.status == "aggregated")
        reduced = step.attempt.reduced if step.attempt else None
        self.history.append(Delivery(commit, reduced.payload if reduced else None))
        self.ledger.enter(step, commit, now)
        self._layout = self._layout.union(layout) if self._layout else layout
        self._drop_attempt(step)
        self.open = None
        for link in self._roster.by_link:
            self._out.send(link, commit)
        if commit.skipped:
            self._out.log(WARNING, f"step {step.number} is skipped: nothing usable has any weight")
        else:
            self._out.log(DEBUG, f"step {step.number} committed, from {len(contributions)} peers")

    def _upload_broke(self, step: Step, name: str, reason: str) -> None:
        self._out.log(INFO, f"step {step.number}: the upload of {name} broke: {reason}")
        self._drop_attempt(step)
        step.breaks[name] = step.breaks.get(name, 0) + 1
        if step.breaks[name] >= MAX_BREAKS:
            self._refuse(step, name, "transfer", f"its upload keeps breaking: {reason}")

    def _non_finite(self, step: Step, attempt: Attempt, names: list[str]) -> None:
        self._drop_attempt(step)
        reason = "its gradient holds NaN or infinity"
        if not names:
            if step.headroom == 1 and fits_once_clipped(self._config, attempt.layout):
                step.headroom = 2.0 ** len(attempt.contributions).bit_length()
                return
            names, reason = list(attempt.contributions), "the sum overflows the gradients' dtype"
        for name in names:
            if name in step.contributions:
                step.non_finite.add(name)
                self._leave_out(step, name, reason)

    def _drop_attempt(self, step: Step) -> None:
        if step.attempt:
            step.attempt = None
            self._out.add(EndAttempt())

    def _leave_out(self, step: Step, name: str, reason: str) -> None:
        step.fail(name, reason)
        text = f"step {step.number} leaves out {name}: {reason}"
        self._out.log(WARNING, text)
        self._out.send(self._roster.members[name].link, Notice(text, warning=True))

    def _refuse(self, step: Step, name: str, code: Code, reason: str) -> None:
        """Give the caller an error. It stays a member, and may hand in again."""
        step.withdraw(name, self._layout)
        step.fail(name, reason)
        self._stop_awaiting(step, name)
        self._out.log(WARNING, f"step {step.number} refuses {name}: {reason}")
        self._out.send(self._roster.members[name].link, Refused(step.number, code, reason))

    def _stop_awaiting(self, step: Step, name: str) -> None:
        seat = self._roster.members[name]
        seat.state, seat.left_out_of = "behind", step.number
