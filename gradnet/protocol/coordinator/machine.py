"""The coordinator's state machine: events and the time go in, actions come out.

It does no I/O, reads no clock and never looks inside a tensor. A driver reports an event and
then carries out `actions(now)`. A control channel is known by a `link` that the driver makes up.
"""

from collections.abc import Callable
from logging import INFO, WARNING

from gradnet.config import CoordinatorConfig
from gradnet.protocol import messages as m
from gradnet.protocol.actions import Collect, CoordinatorAction, Reduce
from gradnet.protocol.coordinator.outbox import Outbox
from gradnet.protocol.coordinator.plausibility import bounded, flaw_in
from gradnet.protocol.coordinator.run import Run
from gradnet.protocol.coordinator.spares import Spares
from gradnet.protocol.coordinator.status import state_of, wait_of
from gradnet.protocol.coordinator.succession import Applicant, Past, Succession
from gradnet.protocol.coordinator.wording import duration
from gradnet.protocol.events import AttemptEvent, Uploading
from gradnet.protocol.fields import printable
from gradnet.protocol.planning.mesh import Mesh
from gradnet.protocol.planning.planner import Planner
from gradnet.protocol.timing import heartbeat_interval
from gradnet.protocol.traffic import Contact
from gradnet.reports import EventKind, JoinerWait

_FIRST_NOTICE = 2.0  # A wait is announced after this many seconds, and again each time it doubles.
_WORRYING = 8.0


class Machine:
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
        mesh = Mesh(self._out, Contact(rate=rate, machine=host))
        planner = Planner(mesh, self._out, config.heartbeat_timeout)
        self._spares = Spares(config, mesh, self._out)
        self._succession = Succession(config, self._out, planner, new_run_id, now)
        if past:
            self._succession.restore(past, now)
        self._strangers: dict[str, tuple[str, float]] = {}  # Address and time, until `Hello`.
        self._applicants: dict[str, Applicant] = {}  # From `Hello` until it is answered.
        self._parked: dict[str, tuple[str, float]] = {}  # Why each waits, and when it was told.
        self._period = min(0.05, config.timeout / 10, config.heartbeat_timeout / 10)
        self._ticked_at = now
        self._paused = False
        self._announced: tuple[float | None, float] = (None, 0.0)  # A wait's start and age.
        self._farewell: m.Dismissed | None = None

    @property
    def run(self) -> Run:
        return self._succession.run

    def joiners(self, now: float) -> list[JoinerWait]:
        """The peers that wait to be admitted, or for the group's state."""
        parked = [(self._applicants[link], why) for link, (why, _) in self._parked.items()]
        return self.run.joiner_waits(now) + [
            JoinerWait(name=one.hello.name, peers=[], reason=why, seconds=now - one.since)
            for one, why in parked
        ]

    def connected(self, link: str, address: str, now: float) -> None:
        if self._farewell:
            self._out.dismiss(link, self._farewell.code, self._farewell.reason)
        else:
            self._strangers[link] = (address, now)

    def receive(self, link: str, message: m.Message, now: float) -> None:
        if seat := self.run.roster.by_link.get(link):
            self.run.receive(seat, bounded(message, self._config.max_state_bytes), now)
        elif link in self._spares.heard_at:
            self._spares.receive(link, message, self.run.steps, now)
        elif link in self._strangers and isinstance(message, m.Hello):
            if flaw := flaw_in(message):
                self.malformed(link, f"malformed Hello: {flaw}")
                return
            address, _ = self._strangers.pop(link)
            self._notice_own_absence(now)
            if message.spare:
                self._spares.admit(link, message, address, self.run, now)
                return
            self._applicants[link] = Applicant(link, message, address, now)
            self._place_applicants(now)
        else:
            first = "Hello comes first" if link in self._strangers else "Welcome comes first"
            self.malformed(link, f"{type(message).__name__} is out of turn: {first}")

    def receiving(self, link: str, nbytes: int, now: float) -> None:
        """Part of a long message has come."""
        if seat := self.run.roster.by_link.get(link):
            self.run.hearing(seat, nbytes, now)
        elif link in self._spares.heard_at:
            self._spares.receive(link, m.Heartbeat(), self.run.steps, now)
        elif link in self._strangers:
            self._strangers[link] = (self._strangers[link][0], now)

    def report(self, order: Reduce | Collect | m.Assign, event: AttemptEvent, now: float) -> None:
        """Take the reducer's news of `order`."""
        if isinstance(event, Uploading) and (seat := self.run.roster.members.get(event.name)):
            seat.heard_at = now
        self.run.steps.report(order.step, order.attempt, event, now)

    def malformed(self, link: str, reason: str) -> None:
        """What came on `link` can't be understood, so nothing after it can be trusted."""
        reason = printable(reason)  # It may quote the message.
        if seat := self.run.roster.by_link.get(link):
            self.run.dismiss(seat, "protocol", reason)
        elif link in self._spares.heard_at:
            self._spares.dismiss(link, "protocol", reason, self.run.steps)
        elif link in self._strangers:
            self._turn_away(link, "protocol", reason)
        elif self._forget(link):
            self._out.dismiss(link, "protocol", reason)

    def disconnected(self, link: str, now: float) -> None:
        self._strangers.pop(link, None)
        self._forget(link)
        self._notice_own_absence(now)
        if seat := self.run.roster.by_link.get(link):
            self.run.hung_up(seat, "its connection closed")
            self.run.absences.add(seat.name, now)
        elif link in self._spares.heard_at:
            self._spares.hung_up(link, "its connection closed", self.run)

    def damaged(self, link: str, now: float) -> None:
        """`link` has closed over a damaged message. Its peer is well, and dials again at once."""
        if seat := self.run.roster.by_link.get(link):
            self.run.excuse(seat, "lost its connection to a damaged message", WARNING)
            self.run.absences.hold_steps_for(seat.name, now)
        self.disconnected(link, now)

    def tick(self, now: float, starved: set[str]) -> float:
        """Let time pass, and return when to call again.

        `starved` names the peers for whose bytes the reducer is waiting.
        """
        seats, limit = self.run.roster.members.values(), self._config.heartbeat_timeout
        stood_still = self._notice_own_absence(now)
        elapsed, self._ticked_at = now - self._ticked_at, now
        seconds = min(elapsed, max(4 * self._period, heartbeat_interval(self._config)))
        if stood_still:
            seconds = 0.0
            self._out.log(WARNING, f"the coordinator stood still for {duration(elapsed)}")
            if (since := self.run.waiting_since) is not None:  # No peer has caused that wait.
                self._announced = (since, now - since)
        if deaf := elapsed - seconds:  # While the coordinator was held up, nobody could be heard.
            for seat in seats:
                seat.heard_at = min(now, seat.heard_at + deaf)
            for link, heard_at in self._spares.heard_at.items():
                self._spares.heard_at[link] = min(now, heard_at + deaf)
        for link, (address, since) in list(self._strangers.items()):
            self._strangers[link] = (address, since + deaf)
            if now >= since + deaf + limit:
                self._turn_away(link, "retry", f"no Hello within {limit:g} s")  # It may be frozen.
        self._spares.tick(self.run.steps, now)
        self.run.tick(now, seconds, starved)
        self._announce_wait(now)
        return min([now + self._period, *(seat.heard_at + limit for seat in seats)])

    def stop(self, returning: bool = False) -> None:
        """Tell everyone that the coordinator is going; if it is `returning`, to dial again."""
        code: m.Code = "retry" if returning else "stopped"
        self._farewell = m.Dismissed(code, "the coordinator was stopped")
        for link in [*self._strangers, *self._applicants]:
            self._out.dismiss(link, code, self._farewell.reason)
        self._strangers.clear()
        self._applicants.clear()
        self._parked.clear()
        self.run.end(code, self._farewell.reason)
        self._spares.end(code, self._farewell.reason)

    def actions(self, now: float) -> list[CoordinatorAction]:
        """Draw the consequences of the events so far, and hand them over."""
        if not self._farewell:  # Else the journal must go on naming the members.
            self._notice_own_absence(now)
            if self._applicants:
                self._place_applicants(now)
            self._succession.record()
            self.run.advance(now)
        self._announce_pause()
        return self._out.take()

    def _place_applicants(self, now: float) -> None:
        limit = self._config.heartbeat_timeout
        for applicant in sorted(self._applicants.values(), key=lambda a: -a.hello.claimed.step):
            link = applicant.link
            if not (wait := self._succession.place(applicant, now)):
                self._forget(link)
            elif link not in self._parked or now >= self._parked[link][1] + limit / 5:
                if link not in self._parked:
                    self._out.log(INFO, f"{applicant.hello.name} has to wait: {wait}")
                self._parked[link] = (wait, now)
                self._out.send(link, m.Parked(wait, limit))

    def _turn_away(self, link: str, code: m.Code, reason: str) -> None:
        address, _ = self._strangers.pop(link)
        self._out.log(WARNING, f"refused a connection from {address}: {reason}")
        self._out.dismiss(link, code, reason)

    def _forget(self, link: str) -> Applicant | None:
        self._parked.pop(link, None)
        return self._applicants.pop(link, None)

    def _notice_own_absence(self, now: float) -> bool:
        """Peers hang up on a coordinator that stood still. That mustn't cost them their step."""
        if stood_still := now - self._ticked_at > self._config.heartbeat_timeout / 2:
            self.run.absences.thawed(now)
        return stood_still

    def _announce_pause(self) -> None:
        state = state_of(self.run)
        if self._paused != (state == "paused") and not self.run.absences.recovering:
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
        for link in self.run.roster.by_link:
            self._out.send(link, m.Notice(text, warning=level >= WARNING))
