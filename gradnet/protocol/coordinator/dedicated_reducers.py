"""Dedicated reducers. They are members of no run, and serve each that the coordinator has."""

from logging import INFO

from gradnet.protocol import messages as m
from gradnet.protocol.actions import Close
from gradnet.protocol.coordinator.outbox import Outbox
from gradnet.protocol.coordinator.runs import Run
from gradnet.protocol.coordinator.steps import Steps
from gradnet.protocol.planning.routes import Routes
from gradnet.protocol.timing import heartbeat_interval, stall_timeout
from gradnet.settings.models import CoordinatorConfig


class DedicatedReducers:
    def __init__(self, config: CoordinatorConfig, mesh: Routes, out: Outbox) -> None:
        self.heard_at: dict[str, float] = {}
        """By link."""
        self._instances: dict[str, str] = {}
        self._config = config
        self._mesh = mesh
        self._out = out

    def admit(self, channel_id: str, hello: m.Hello, address: str, run: Run, now: float) -> None:
        steps = run.steps
        for other in list(self.heard_at):
            if self._mesh.by_channel[other].name != hello.name:
                continue
            # A reducer's `Hello` may come late, on a channel that it has given up for this other.
            if self._instances[other] == hello.instance:
                self.hung_up(other, "it has dialled again", run)
                self._out.dismiss(other, "retry", "it has dialled again")
            else:
                self.dismiss(other, "replaced", "another reducer took its name", steps)
        self.heard_at[channel_id], self._instances[channel_id] = now, hello.instance
        self._mesh.add("reducer", hello.name, channel_id, address, hello.contact)
        config = self._config
        interval, timeout = heartbeat_interval(config), config.heartbeat_timeout
        welcome = m.Welcome(
            "", channel_id, 0, "", 0, interval, timeout, stall_timeout=stall_timeout(config)
        )
        self._out.send(channel_id, welcome)
        self._out.log(INFO, f"reducer {hello.name} joined from {address}", "joined", hello.name)

    def receive(self, channel_id: str, message: m.Message, steps: Steps, now: float) -> None:
        self.heard_at[channel_id] = now
        match message:
            case m.Heartbeat():
                self._out.send(channel_id, message)
            case m.ShareReduced() | m.ShareFailed():
                steps.hear(channel_id, message, now)
            case m.Leave():
                self.remove(channel_id, None, steps)
                self._out.add(Close(channel_id))
            case _:
                self.dismiss(
                    channel_id, "protocol", f"{type(message).__name__} is out of turn", steps
                )

    def tick(self, steps: Steps, now: float) -> None:
        limit = self._config.heartbeat_timeout
        for channel_id in [
            channel_id for channel_id, at in self.heard_at.items() if now >= at + limit
        ]:
            reason = f"no sign of life for {limit:g} s (heartbeat_timeout)"
            self.dismiss(channel_id, "retry", reason, steps)

    def remove(self, channel_id: str, reason: str | None, steps: Steps) -> None:
        """Without a reason it left in good order."""
        del self.heard_at[channel_id], self._instances[channel_id]
        node = self._mesh.remove(channel_id)
        steps.lose_reducer(node.number)
        self._out.gone(f"reducer {node.name}", node.name, reason)

    def hung_up(self, channel_id: str, reason: str, run: Run) -> None:
        """That is no loss if the coordinator's own silence has made the reducer give up."""
        self.remove(channel_id, None if run.grace.blameless else reason, run.steps)

    def dismiss(self, channel_id: str, code: m.Code, reason: str, steps: Steps) -> None:
        self.remove(channel_id, reason, steps)
        self._out.dismiss(channel_id, code, reason)

    def end(self, code: m.Code, reason: str) -> None:
        for channel_id in self.heard_at:
            self._mesh.remove(channel_id)
            self._out.dismiss(channel_id, code, reason)
        self.heard_at.clear()
        self._instances.clear()
