"""One run: its members, what they say, and their silence."""

from logging import INFO, WARNING

from gradnet.config import CoordinatorConfig
from gradnet.protocol import messages as m
from gradnet.protocol.actions import Close
from gradnet.protocol.events import Broke, Delivered
from gradnet.protocol.outbox import Outbox
from gradnet.protocol.roster import Roster, Seat
from gradnet.protocol.steps import Steps


class Run:
    def __init__(
        self, config: CoordinatorConfig, out: Outbox, run_id: str, latest: int, now: float
    ) -> None:
        self.config = config
        self.run_id = run_id
        self.began_at = now
        self.roster = Roster()
        self.steps = Steps(config, self.roster, out, latest)
        self.start_peers = config.start_peers
        self.starved: set[str] = set()
        """The uploads for which the reducer was waiting at the last tick."""
        self._out = out
        self._crowded = False

    def admit(self, link: str, hello: m.Hello, address: str, now: float) -> None:
        """Make the sender of `hello` a member, or tell it why not."""
        config, history, name = self.config, self.steps.history, hello.name
        first = history.latest + 1 if hello.from_step == "latest" else hello.from_step or 1
        digest = history.digest_before(first)
        if digest is None:
            reason = self._why_not_from(first)
            self._out.log(WARNING, f"{name} can't join: {reason}")
            self._out.dismiss(link, "out_of_step", reason)
            return
        if earlier := self.roster.members.get(name):
            self.dismiss(earlier, "replaced", f"another peer joined under the name {name!r}")
        seat = Seat(name, link, address, now, now, "behind")
        self.roster.add(seat)
        self.steps.joined(name)
        interval = min(config.heartbeat_timeout, config.timeout) / 5
        welcome = m.Welcome(
            self.run_id, link, first - 1, digest, history.latest, interval, config.heartbeat_timeout
        )
        self._out.send(link, welcome)
        self._out.log(INFO, f"{name} joined from {address}; members: {len(self.roster)}")
        if first > history.latest:
            self.steps.expect(seat)
        if len(self.roster) > config.max_peers and not self._crowded:
            self._crowded = True
            self._out.log(
                WARNING, f"more peers than max_peers={config.max_peers}; all are admitted"
            )
        if config.aggregation == "weighted_mean" and name not in config.peer_weights:
            self._out.log(WARNING, f"{name} is not in peer_weights, so it weighs 1")

    def receive(self, seat: Seat, message: m.Message, now: float) -> None:
        seat.heard_at = now
        match message:
            case m.Contribute():
                self._contribute(seat, message, now)
            case m.Downloaded(step, attempt):
                self.steps.report(step, attempt, Delivered(seat.name), now)
                if step == seat.left_out_of:  # Its download was given up on, yet has ended.
                    self.steps.expect(seat)
            case m.Interrupted(step, attempt, reason):
                self.steps.report(step, attempt, Broke(seat.name, reason), now)
            case m.Heartbeat(downloaded):
                self.steps.downloading(seat.name, downloaded)
                self._out.send(seat.link, m.Heartbeat())
            case m.CaughtUp(step) if step <= self.steps.history.latest:
                # Commits may have crossed this message. To insist on the very latest would shut
                # out for good a peer whose round trip is longer than a step.
                if step >= seat.left_out_of:
                    self.steps.expect(seat)
                self._out.send(seat.link, m.Awaited())
            case m.Leave():
                self.remove(seat, None)
                self._out.add(Close(seat.link))
            case _:
                self.dismiss(seat, "protocol", f"{type(message).__name__} is out of turn")

    def remove(self, seat: Seat, reason: str | None) -> None:
        """A member is gone; without a reason, in good order."""
        self.roster.remove(seat, reason)
        self.steps.remove(seat.name, reason)
        what = f"is lost: {reason}" if reason else "left"
        self._out.log(
            WARNING if reason else INFO, f"{seat.name} {what}; members: {len(self.roster)}"
        )

    def dismiss(self, seat: Seat, code: m.Code, reason: str) -> None:
        self.remove(seat, reason)
        self._out.dismiss(seat.link, code, reason)

    def tick(self, now: float, seconds: float, starved: set[str]) -> None:
        """Let `seconds` pass, up to `now`."""
        limit = self.config.heartbeat_timeout
        for seat in [seat for seat in self.roster.members.values() if now >= seat.heard_at + limit]:
            self.dismiss(seat, "dropped", f"no sign of life for {limit:g} s (heartbeat_timeout)")
        self.starved = starved
        self.steps.run_clocks(seconds, starved)

    def advance(self, now: float) -> None:
        if len(self.roster) >= self.start_peers:
            self.steps.started = True
        self.steps.advance(now)

    def _contribute(self, seat: Seat, contribution: m.Contribute, now: float) -> None:
        history, step, data = self.steps.history, contribution.step, contribution.data
        if step <= history.latest:
            return  # Stale. The commit that crossed it tells the peer so.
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
        else:
            self.steps.contribute(seat, contribution, now)

    def _why_not_from(self, first: int) -> str:
        history = self.steps.history
        if first > history.latest:
            return (
                f"from_step={first} lies ahead of the run, whose next step is {history.latest + 1}"
            )
        return (
            f"it needs the results from step {first} on, but the coordinator holds only those from "
            f"{history.oldest}. Give it the group's state with state=, or load that yourself and "
            "pass from_step=, or make the first step wait for it with start_peers"
        )
