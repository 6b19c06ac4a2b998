"""Dedicated reducers. They are members of no run, and serve each that the coordinator has."""

from logging import INFO

from gradnet.config import CoordinatorConfig
from gradnet.protocol import messages as m
from gradnet.protocol.actions import Close
from gradnet.protocol.coordinator.outbox import Outbox
from gradnet.protocol.coordinator.run import Run
from gradnet.protocol.coordinator.steps import Steps
from gradnet.protocol.planning.mesh import Mesh
from gradnet.protocol.timing import heartbeat_interval, patience


class Spares:
    def __init__(self, config: CoordinatorConfig, mesh: Mesh, out: Outbox) -> None:
        self.heard_at: dict[str, float] = {}
        """By link."""
        self._instances: dict[str, str] = {}
        self._config = config
        self._mesh = mesh
        self._out = out

    def admit(self, link: str, hello: m.Hello, address: str, run: Run, now: float) -> None:
        steps = run.steps
        for other in list(self.heard_at):
            if self._mesh.by_link[other].name != hello.name:
                continue
            # A reducer's `Hello` may come late, on a channel that it has given up for this other.
            if self._instances[other] == hello.instance:
                self.hung_up(other, "it has dialled again", run)
                self._out.dismiss(other, "retry", "it has dialled again")
            else:
                self.dismiss(other, "replaced", "another reducer took its name", steps)
        self.heard_at[link], self._instances[link] = now, hello.instance
        self._mesh.add("reducer", hello.name, link, address, hello.contact)
        config = self._config
        interval, timeout = heartbeat_interval(config), config.heartbeat_timeout
        welcome = m.Welcome("", link, 0, "", 0, interval, timeout, patience=patience(config))
        self._out.send(link, welcome)
        self._out.log(INFO, f"reducer {hello.name} joined from {address}", "joined", hello.name)

    def receive(self, link: str, message: m.Message, steps: Steps, now: float) -> None:
        self.heard_at[link] = now
        match message:
            case m.Heartbeat():
                self._out.send(link, message)
            case m.ShareReduced() | m.ShareFailed():
                steps.hear(link, message, now)
            case m.Leave():
                self.remove(link, None, steps)
                self._out.add(Close(link))
            case _:
                self.dismiss(link, "protocol", f"{type(message).__name__} is out of turn", steps)

    def tick(self, steps: Steps, now: float) -> None:
        limit = self._config.heartbeat_timeout
        for link in [link for link, at in self.heard_at.items() if now >= at + limit]:
            reason = f"no sign of life for {limit:g} s (heartbeat_timeout)"
            self.dismiss(link, "retry", reason, steps)

    def remove(self, link: str, reason: str | None, steps: Steps) -> None:
        """Without a reason it left in good order."""
        del self.heard_at[link], self._instances[link]
        node = self._mesh.remove(link)
        steps.lose_reducer(node.number)
        self._out.gone(f"reducer {node.name}", node.name, reason)

    def hung_up(self, link: str, reason: str, run: Run) -> None:
        """That is no loss if the coordinator's own silence has made the reducer give up."""
        self.remove(link, None if run.absences.blameless else reason, run.steps)

    def dismiss(self, link: str, code: m.Code, reason: str, steps: Steps) -> None:
        self.remove(link, reason, steps)
        self._out.dismiss(link, code, reason)

    def end(self, code: m.Code, reason: str) -> None:
        for link in self.heard_at:
            self._mesh.remove(link)
            self._out.dismiss(link, code, reason)
        self.heard_at.clear()
        self._instances.clear()
