"""The coordinator's state machine: events and the time go in, actions come out.

It does no I/O, reads no clock and never looks inside a tensor. A driver reports an event and
then carries out `actions(now)`. A control channel is known by a `channel_id` from the driver.
"""

from collections.abc import Callable
from logging import INFO, WARNING

from gradnet.errors.wording import duration
from gradnet.monitor.reports import EventKind, JoinerWait
from gradnet.monitor.status import state_of, wait_of
from gradnet.protocol import messages as m
from gradnet.protocol.actions import Collect, CoordinatorAction, Reduce
from gradnet.protocol.coordinator.dedicated_reducers import DedicatedReducers
from gradnet.protocol.coordinator.outbox import Outbox
from gradnet.protocol.coordinator.run_selector import Applicant, Past, RunSelector
from gradnet.protocol.coordinator.runs import Run
from gradnet.protocol.coordinator.validation import bounded, flaw_in
from gradnet.protocol.events import AttemptEvent, Uploading
from gradnet.protocol.fields import printable
from gradnet.protocol.planning.planner import Planner
from gradnet.protocol.planning.routes import Routes
from gradnet.protocol.timing import heartbeat_interval
from gradnet.protocol.traffic import Contact
from gradnet.settings.models import CoordinatorConfig

_FIRST_NOTICE = 2.0  # A wait is announced after this many seconds, and again each time it doubles.
_WORRYING = 8.0


class CoordinatorState:
    def __init__(
        self,
        config: CoordinatorConfig,
        new_run_id: Callable[[], str],
        now: float,
        past: Past | None = None,
        host: str = "",
    ) -> None:
        self._config = config
        self._out = Outbox()
        rate = config.bandwidth and config.bandwidth / 8
        mesh = Routes(self._out, Contact(rate=rate, machine=host))
        planner = Planner(mesh, self._out, config.heartbeat_timeout)
        self._dedicated = DedicatedReducers(config, mesh, self._out)
        self._run_selector = RunSelector(config, self._out, planner, new_run_id, now)
        if past:
            self._run_selector.restore(past, now)
        self._strangers: dict[str, tuple[str, float]] = {}  # Address and time, until `Hello`.
        self._applicants: dict[str, Applicant] = {}  # From `Hello` until it is answered.
        self._pending_joins: dict[
            str, tuple[str, float]
        ] = {}  # Why each waits, and when it was told.
        self._period = min(0.05, config.timeout / 10, config.heartbeat_timeout / 10)
        self._ticked_at = now
        self._paused = False
        self._announced: tuple[float | None, float] = (None, 0.0)  # A wait's start and age.
        self._farewell: m.Dismissed | None = None

    @property
    def run(self) -> Run:
        return self._run_selector.run

    def joiners(self, now: float) -> list[JoinerWait]:
        """The peers that wait to be admitted, or for the group's state."""
        parked = [
            (self._applicants[channel_id], why)
            for channel_id, (why, _) in self._pending_joins.items()
        ]
        return self.run.joiner_waits(now) + [
            JoinerWait(name=one.hello.name, peers=[], reason=why, seconds=now - one.since)
            for one, why in parked
        ]

    def connected(self, channel_id: str, address: str, now: float) -> None:
        if self._farewell:
            self._out.dismiss(channel_id, self._farewell.code, self._farewell.reason)
        else:
            self._strangers[channel_id] = (address, now)

    def receive(self, channel_id: str, message: m.Message, now: float) -> None:
        if member := self.run.roster.by_channel.get(channel_id):
            self.run.receive(member, bounded(message, self._config.max_state_bytes), now)
        elif channel_id in self._dedicated.heard_at:
            self._dedicated.receive(channel_id, message, self.run.steps, now)
        elif channel_id in self._strangers and isinstance(message, m.Hello):
            if flaw := flaw_in(message):
                self.malformed(channel_id, f"malformed Hello: {flaw}")
                return
            address, _ = self._strangers.pop(channel_id)
            self._notice_own_absence(now)
            if message.spare:
                self._dedicated.admit(channel_id, message, address, self.run, now)
                return
            self._applicants[channel_id] = Applicant(channel_id, message, address, now)
            self._place_applicants(now)
        else:
            first = "Hello comes first" if channel_id in self._strangers else "Welcome comes first"
            self.malformed(channel_id, f"{type(message).__name__} is out of turn: {first}")

    def receiving(self, channel_id: str, nbytes: int, now: float) -> None:
        """Part of a long message has come."""
        if member := self.run.roster.by_channel.get(channel_id):
            self.run.hearing(member, nbytes, now)
        elif channel_id in self._dedicated.heard_at:
            self._dedicated.receive(channel_id, m.Heartbeat(), self.run.steps, now)
        elif channel_id in self._strangers:
            self._strangers[channel_id] = (self._strangers[channel_id][0], now)

    def report(self, order: Reduce | Collect | m.Assign, event: AttemptEvent, now: float) -> None:
        """Take the reducer's news of `order`."""
        if isinstance(event, Uploading) and (member := self.run.roster.members.get(event.name)):
            member.heard_at = now
        self.run.steps.report(order.step, order.attempt, event, now)

    def malformed(self, channel_id: str, reason: str) -> None:
        """What came on `channel_id` can't be understood, so nothing after it can be trusted."""
        reason = printable(reason)  # It may quote the message.
        if member := self.run.roster.by_channel.get(channel_id):
            self.run.dismiss(member, "protocol", reason)
        elif channel_id in self._dedicated.heard_at:
            self._dedicated.dismiss(channel_id, "protocol", reason, self.run.steps)
        elif channel_id in self._strangers:
            self._turn_away(channel_id, "protocol", reason)
        elif self._forget(channel_id):
            self._out.dismiss(channel_id, "protocol", reason)

    def disconnected(self, channel_id: str, now: float) -> None:
        self._strangers.pop(channel_id, None)
        self._forget(channel_id)
        self._notice_own_absence(now)
        if member := self.run.roster.by_channel.get(channel_id):
            self.run.hung_up(member, "its connection closed")
            self.run.grace.add(member.name, now)
        elif channel_id in self._dedicated.heard_at:
            self._dedicated.hung_up(channel_id, "its connection closed", self.run)

    def damaged(self, channel_id: str, now: float) -> None:
        """A damaged message closed the channel. Its peer is well, and dials again at once."""
        if member := self.run.roster.by_channel.get(channel_id):
            self.run.excuse(member, "lost its connection to a damaged message", WARNING)
            self.run.grace.hold_steps_for(member.name, now)
        self.disconnected(channel_id, now)

    def tick(self, now: float, starved: set[str]) -> float:
        """Let time pass, and return when to call again.

        `starved` names the peers for whose bytes the reducer is waiting.
        """
        members, limit = self.run.roster.members.values(), self._config.heartbeat_timeout
        stood_still = self._notice_own_absence(now)
        elapsed, self._ticked_at = now - self._ticked_at, now
        seconds = min(elapsed, max(4 * self._period, heartbeat_interval(self._config)))
        if stood_still:
            seconds = 0.0
            self._out.log(WARNING, f"the coordinator stood still for {duration(elapsed)}")
            if (since := self.run.waiting_since) is not None:  # No peer has caused that wait.
                self._announced = (since, now - since)
        if deaf := elapsed - seconds:  # While the coordinator was held up, nobody could be heard.
            for member in members:
                member.heard_at = min(now, member.heard_at + deaf)
            for channel_id, heard_at in self._dedicated.heard_at.items():
                self._dedicated.heard_at[channel_id] = min(now, heard_at + deaf)
        for channel_id, (address, since) in list(self._strangers.items()):
            self._strangers[channel_id] = (address, since + deaf)
            if now >= since + deaf + limit:
                self._turn_away(
                    channel_id, "retry", f"no Hello within {limit:g} s"
                )  # It may be frozen.
        self._dedicated.tick(self.run.steps, now)
        self.run.tick(now, seconds, starved)
        self._announce_wait(now)
        return min([now + self._period, *(member.heard_at + limit for member in members)])

    def stop(self, returning: bool = False) -> None:
        """Tell everyone that the coordinator is going; if it is `returning`, to dial again."""
        code: m.Code = "retry" if returning else "stopped"
        self._farewell = m.Dismissed(code, "the coordinator was stopped")
        for channel_id in [*self._strangers, *self._applicants]:
            self._out.dismiss(channel_id, code, self._farewell.reason)
        self._strangers.clear()
        self._applicants.clear()
        self._pending_joins.clear()
        self.run.end(code, self._farewell.reason)
        self._dedicated.end(code, self._farewell.reason)

    def actions(self, now: float) -> list[CoordinatorAction]:
        """Draw the consequences of the events so far, and hand them over."""
        if not self._farewell:  # Else the journal must go on naming the members.
            self._notice_own_absence(now)
            if self._applicants:
                self._place_applicants(now)
            self._run_selector.record()
            self.run.advance(now)
        self._announce_pause()
        return self._out.take()

    def _place_applicants(self, now: float) -> None:
        limit = self._config.heartbeat_timeout
        for applicant in sorted(self._applicants.values(), key=lambda a: -a.hello.claimed.step):
            channel_id = applicant.channel_id
            if not (wait := self._run_selector.place(applicant, now)):
                self._forget(channel_id)
            elif (
                channel_id not in self._pending_joins
                or now >= self._pending_joins[channel_id][1] + limit / 5
            ):
                if channel_id not in self._pending_joins:
                    self._out.log(INFO, f"{applicant.hello.name} has to wait: {wait}")
                self._pending_joins[channel_id] = (wait, now)
                self._out.send(channel_id, m.JoinPending(wait, limit))

    def _turn_away(self, channel_id: str, code: m.Code, reason: str) -> None:
        address, _ = self._strangers.pop(channel_id)
        self._out.log(WARNING, f"refused a connection from {address}: {reason}")
        self._out.dismiss(channel_id, code, reason)

    def _forget(self, channel_id: str) -> Applicant | None:
        self._pending_joins.pop(channel_id, None)
        return self._applicants.pop(channel_id, None)

    def _notice_own_absence(self, now: float) -> bool:
        """Peers hang up on a coordinator that stood still. That mustn't cost them their step."""
        if stood_still := now - self._ticked_at > self._config.heartbeat_timeout / 2:
            self.run.grace.thawed(now)
        return stood_still

    def _announce_pause(self) -> None:
        state = state_of(self.run)
        if self._paused != (state == "paused") and not self.run.grace.recovering:
            self._paused = not self._paused
            count = f"{len(self.run.roster)} of min_peers={self._config.min_peers}"
            if state == "paused":
                self._tell(WARNING, f"the run is paused until peers join: {count}", "paused")
            elif state == "running":
                self._tell(INFO, f"the run resumes: {count}", "resumed")

    def _announce_wait(self, now: float) -> None:
        if (since := self.run.waiting_since) is None:
            return
        last = self._announced[1] if self._announced[0] == since else 0.0
        due = max(_FIRST_NOTICE, min(2 * last, last + 60))
        if now - since >= due and (wait := wait_of(self.run, now)):
            self._announced = (since, wait.seconds)
            moving = self.run.steps.open and self.run.steps.open.attempt
            level = WARNING if wait.seconds >= _WORRYING and not moving else INFO
            self._tell(level, f"step {wait.step}, after {wait.seconds:.0f} s: {wait.reason}")

    def _tell(self, level: int, text: str, kind: EventKind | None = None) -> None:
        self._out.log(level, text, kind)
        for channel_id in self.run.roster.by_channel:
            self._out.send(channel_id, m.Notice(text, warning=level >= WARNING))
