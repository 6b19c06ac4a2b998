"""The coordinator's state machine: events and the time go in, actions come out.

It does no I/O, reads no clock and never looks inside a tensor. A driver reports an event and
then carries out `actions(now)`. A control channel is known by a `link` that the driver makes up.
"""

from collections.abc import Callable
from logging import INFO, WARNING

from gradnet.config import CoordinatorConfig
from gradnet.protocol import messages as m
from gradnet.protocol.actions import CoordinatorAction, EndAttempt, Reduce
from gradnet.protocol.events import AttemptEvent, Uploading
from gradnet.protocol.outbox import Outbox
from gradnet.protocol.run import Run
from gradnet.protocol.status import state_of, wait_of

_FIRST_NOTICE = 2.0  # A wait is announced after this many seconds, and again each time it doubles.
_WORRYING = 8.0


class Machine:
    def __init__(self, config: CoordinatorConfig, new_run_id: Callable[[], str], now: float):
        self._config = config
        self._new_run_id = new_run_id
        self._out = Outbox()
        self.run = Run(config, self._out, new_run_id(), 0, now)
        self._strangers: dict[str, tuple[str, float]] = {}  # Address and time, until `Hello`.
        self._period = min(0.05, config.timeout / 10, config.heartbeat_timeout / 10)
        self._ticked_at = now
        self._paused = False
        self._announced = (0, 0.0)  # The step whose wait was last announced, and after how long.
        self._stopped = False

    def connected(self, link: str, address: str, now: float) -> None:
        if self._stopped:
            self._out.dismiss(link, "stopped", "the coordinator was stopped")
        else:
            self._strangers[link] = (address, now)

    def receive(self, link: str, message: m.Message, now: float) -> None:
        if seat := self.run.roster.by_link.get(link):
            self.run.receive(seat, message, now)
        elif link in self._strangers and isinstance(message, m.Hello):
            address, _ = self._strangers.pop(link)
            self._choose_run(message, now)
            self.run.admit(link, message, address, now)
        else:
            self.malformed(link, f"{type(message).__name__} is out of turn: Hello comes first")

    def report(self, order: Reduce, event: AttemptEvent, now: float) -> None:
        """Take the reducer's news of `order`."""
        if isinstance(event, Uploading) and (seat := self.run.roster.members.get(event.name)):
            seat.heard_at = now
        self.run.steps.report(order.step, order.attempt, event, now)

    def malformed(self, link: str, reason: str) -> None:
        """What came on `link` can't be understood, so nothing after it can be trusted."""
        if seat := self.run.roster.by_link.get(link):
            self.run.dismiss(seat, "protocol", reason)
        elif stranger := self._strangers.pop(link, None):
            self._out.log(WARNING, f"refused a connection from {stranger[0]}: {reason}")
            self._out.dismiss(link, "protocol", reason)

    def disconnected(self, link: str) -> None:
        self._strangers.pop(link, None)
        if seat := self.run.roster.by_link.get(link):
            self.run.remove(seat, "its connection closed")

    def tick(self, now: float, starved: set[str]) -> float:
        """Let time pass, and return when to call again.

        `starved` names the peers for whose bytes the reducer is waiting.
        """
        seats, limit = self.run.roster.members.values(), self._config.heartbeat_timeout
        elapsed, self._ticked_at = now - self._ticked_at, now
        seconds = min(elapsed, max(4 * self._period, limit / 5))
        if deaf := elapsed - seconds:  # While the coordinator was held up, nobody could be heard.
            for seat in seats:
                seat.heard_at = min(now, seat.heard_at + deaf)
        for link, (address, since) in list(self._strangers.items()):
            self._strangers[link] = (address, since + deaf)
            if now >= since + deaf + limit:
                self.malformed(link, f"no Hello within {limit:g} s")
        self.run.tick(now, seconds, starved)
        self._announce_wait(now)
        return min([now + self._period, *(seat.heard_at + limit for seat in seats)])

    def stop(self) -> None:
        """Tell everyone that the coordinator is going."""
        self._stopped = True
        for link in [*self._strangers, *self.run.roster.by_link]:
            self._out.dismiss(link, "stopped", "the coordinator was stopped")
        self._strangers.clear()
        for seat in list(self.run.roster.members.values()):
            self.run.roster.remove(seat, None)
        self.run.steps.open = None
        self._out.add(EndAttempt())

    def actions(self, now: float) -> list[CoordinatorAction]:
        """Draw the consequences of the events so far, and hand them over."""
        self.run.advance(now)
        self._announce_pause()
        return self._out.take()

    def _choose_run(self, hello: m.Hello, now: float) -> None:
        """With no member left, a peer that doesn't continue the last run starts a new one."""
        old, history = self.run, self.run.steps.history
        first = hello.from_step if isinstance(hello.from_step, int) else 1
        if old.roster or (first > 1 and history.digest_before(first) is not None):
            return
        if first > 1 or history.latest or old.steps.open or old.steps.started:
            self._out.add(EndAttempt())
            self.run = Run(self._config, self._out, self._new_run_id(), first - 1, now)
            self.run.start_peers = old.start_peers
            self._announced = (0, 0.0)
            self._out.log(INFO, f"{hello.name} starts run {self.run.run_id} at step {first}")

    def _announce_pause(self) -> None:
        state = state_of(self.run)
        if self._paused != (state == "paused"):
            self._paused = not self._paused
            count = f"{len(self.run.roster)} of min_peers={self._config.min_peers}"
            if state == "paused":
                self._tell(WARNING, f"the run is paused until peers join: {count}")
            elif state == "running":
                self._tell(INFO, f"the run resumes: {count}")

    def _announce_wait(self, now: float) -> None:
        if not (step := self.run.steps.open):
            return
        last = self._announced[1] if self._announced[0] == step.number else 0.0
        due = max(_FIRST_NOTICE, min(2 * last, last + 60))
        if now - step.opened_at >= due and (wait := wait_of(self.run, now)):
            self._announced = (step.number, wait.seconds)
            level = WARNING if wait.seconds >= _WORRYING and not step.attempt else INFO
            self._tell(level, f"step {wait.step}, after {wait.seconds:.0f} s: {wait.reason}")

    def _tell(self, level: int, text: str) -> None:
        self._out.log(level, text)
        for link in self.run.roster.by_link:
            self._out.send(link, m.Notice(text, warning=level >= WARNING))
