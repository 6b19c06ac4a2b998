"""The nodes that are connected, their tickets for one another, and the paths that have failed."""

import itertools
from logging import WARNING

from gradnet.errors.wording import first_few
from gradnet.protocol.coordinator.outbox import Outbox
from gradnet.protocol.planning.nodes import NodeRecord, PathRecord, Role
from gradnet.protocol.tickets import proof_for, ticket_for
from gradnet.protocol.traffic import COORDINATOR, Contact, Members, Route
from gradnet.settings.values import is_loopback

_RETRY_SECONDS = (0.0, 15.0, 60.0, 300.0)  # After a path's first failure, its second, and so on.
_FORGIVEN_SECONDS = 600.0


class Routes:
    """It outlives runs, as dedicated reducers do."""

    def __init__(self, out: Outbox, contact: Contact) -> None:
        self.coordinator = NodeRecord(COORDINATOR, "coordinator", "coordinator", "", "", contact)
        self.by_channel: dict[str, NodeRecord] = {}
        self.listeners: dict[int, NodeRecord] = {}
        self._out = out
        self._numbers = itertools.count(1)
        self._newest = 0

    def add(
        self, role: Role, name: str, channel_id: str, address: str, contact: Contact
    ) -> NodeRecord:
        self._newest = next(self._numbers)
        node = self.by_channel[channel_id] = NodeRecord(
            self._newest, role, name, channel_id, address, contact
        )
        if contact.address:
            self.listeners[node.number] = node
        return node

    def remove(self, channel_id: str) -> NodeRecord:
        node = self.by_channel.pop(channel_id)
        if self.listeners.pop(node.number, None):
            for other in (self.coordinator, *self.by_channel.values()):
                other.paths.pop(node.number, None)
        for listener in self.listeners.values():
            if node.number in listener.callers:
                listener.callers.remove(node.number)
                self._out.send(listener.channel_id, Members(self._present(), self._newest))
        return node

    def route(self, caller: NodeRecord, to: NodeRecord) -> Route:
        """Give `caller` a ticket for `to`."""
        if not to.contact.address:
            return Route(to.number)
        to.callers.add(caller.number)
        host, port = to.contact.address
        if host in ("0.0.0.0", "::"):
            host = "" if is_loopback(to.address) else to.address
        ticket, proof = (
            ticket_for(to.channel_id, caller.number),
            proof_for(to.channel_id, caller.number),
        )
        return Route(to.number, host, port, ticket, proof, to.contact.fingerprint)

    def fail(self, caller: NodeRecord, number: int, reason: str, now: float) -> None:
        """Plans do without this path until a survey finds it well again."""
        if not (to := self.listeners.get(number)) and number != COORDINATOR:
            return
        path = caller.paths.setdefault(number, PathRecord())
        if now > path.retry_at + _FORGIVEN_SECONDS:
            path.failures = 0
        path.retry_at = now + _RETRY_SECONDS[min(path.failures, len(_RETRY_SECONDS) - 1)]
        path.failure, path.failures = reason, path.failures + 1
        # One failure may be a node's death, which is told of anyway.
        if to and path.failures == 2 and now > to.reported_at + _FORGIVEN_SECONDS:
            to.reported_at = now
            self._out.log(WARNING, self._complaint(to, reason))

    def reducers_for(self, peers: list[NodeRecord]) -> list[NodeRecord]:
        """The listeners that could reduce for `peers`. Other peers may be busy computing."""
        contributing = {peer.number for peer in peers}
        return [
            node
            for node in self.listeners.values()
            if node.role == "reducer" or node.number in contributing
        ]

    def usable(self, reducer: NodeRecord, peers: list[NodeRecord], now: float) -> bool:
        # The coordinator dials nobody: its path stands for the reducer's own failures.
        own = self.coordinator.paths.get(reducer.number)
        return (not own or now > own.retry_at) and all(peer.reaches(reducer) for peer in peers)

    def _complaint(self, to: NodeRecord, reason: str) -> str:
        paths = ((node.name, node.paths.get(to.number)) for node in self.by_channel.values())
        if not (by := sorted(name for name, p in paths if p and p.failure and p.failures)):
            return f"{to.name} gets no share for now, as its shares keep failing: {reason}"
        whom = first_few(by)
        last = "stop it" if to.role == "reducer" else "do without listen"
        return (
            f"{to.name} gets no share, as {whom} can't reach it: {reason}. Open its port, set "
            f"advertise to an address that works, or {last}"
        )

    def _present(self) -> tuple[int, ...]:
        return tuple(node.number for node in self.by_channel.values() if node.role == "peer")
