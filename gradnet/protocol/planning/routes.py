"""The connected nodes, which of them reach which, and their tickets for one another.

A ticket shows a node that its dialler is a member. A proof shows the dialler that it has reached
the right node. Both are signed with the dialled node's `channel_id`, which only that node and the
coordinator know. So the run's token never goes to an address that a peer has merely claimed.
"""

import hmac
import itertools
import math
from dataclasses import dataclass, field
from logging import WARNING
from typing import Literal

from gradnet.errors.wording import first_few
from gradnet.protocol.actions import OWN_REDUCER, Outbox
from gradnet.protocol.fields import COORDINATOR, Contact, Route
from gradnet.protocol.messages import ValidTickets
from gradnet.settings.values import is_loopback

Role = Literal["coordinator", "peer", "reducer"]

_RETRY_SECONDS = (0.0, 15.0, 60.0, 300.0)  # After a path's first failure, its second, and so on.
_FORGIVEN_SECONDS = 600.0


@dataclass(slots=True)
class PathRecord:
    """What is known of the path from one node to another."""

    failure: str | None = "it has not answered yet"
    round_trip: float = 0.0
    failures: int = 0
    retry_at: float = 0.0

    def trying(self, until: float) -> None:
        self.retry_at = until

    def works(self, round_trip: float, now: float) -> None:
        self.failure, self.round_trip, self.retry_at = None, round_trip, now

    def fail(self, reason: str, now: float) -> None:
        if now > self.retry_at + _FORGIVEN_SECONDS:
            self.failures = 0
        self.retry_at = now + _RETRY_SECONDS[min(self.failures, len(_RETRY_SECONDS) - 1)]
        self.failure, self.failures = reason, self.failures + 1


@dataclass(slots=True, eq=False)
class NodeRecord:
    """The coordinator, a peer or a dedicated reducer, as a place in the network."""

    number: int
    role: Role
    name: str
    channel_id: str
    address: str
    """The address from which it dials."""
    contact: Contact
    paths: dict[int, PathRecord] = field(default_factory=dict)
    """To other nodes, by their number."""
    diallers: set[int] = field(default_factory=set)
    """The nodes that have a ticket for it."""
    warned_at: float = -math.inf
    """When the log last said that it can't be reached."""

    @property
    def link_id(self) -> str | int:
        """Equal for nodes that share a link. A node that states its rate has a link of its own."""
        return (not self.contact.rate and self.contact.machine) or self.number

    def path_to(self, number: int) -> PathRecord:
        return self.paths.setdefault(number, PathRecord())

    def reaches(self, other: "NodeRecord") -> bool:
        path = self.paths.get(other.number)
        return other is self or (path is not None and path.failure is None)


class Routes:
    """It outlives runs, as dedicated reducers do."""

    def __init__(self, out: Outbox, contact: Contact) -> None:
        name: Role = "coordinator"
        self.coordinator = NodeRecord(COORDINATOR, name, name, OWN_REDUCER, "", contact)
        self.by_channel: dict[str, NodeRecord] = {}
        self.listeners: dict[int, NodeRecord] = {}
        self.transfer_numbers = itertools.count(1)  # A late stream mustn't match a later run's.
        self._out = out
        self._newest = 0

    def add(
        self, role: Role, name: str, channel_id: str, address: str, contact: Contact
    ) -> NodeRecord:
        self._newest += 1
        node = NodeRecord(self._newest, role, name, channel_id, address, contact)
        self.by_channel[channel_id] = node
        if contact.address:
            self.listeners[node.number] = node
        return node

    def remove(self, node: NodeRecord) -> None:
        """Forget the paths to `node`, and void its tickets."""
        del self.by_channel[node.channel_id]
        if self.listeners.pop(node.number, None):
            for other in (self.coordinator, *self.by_channel.values()):
                other.paths.pop(node.number, None)
        for listener in self.listeners.values():
            if node.number in listener.diallers:
                listener.diallers.remove(node.number)
                peers = tuple(n.number for n in self.by_channel.values() if n.role == "peer")
                self._out.send(listener.channel_id, ValidTickets(peers, self._newest))

    def issue_route(self, dialler: NodeRecord, to: NodeRecord) -> Route:
        """The way to `to`, with a ticket for `dialler`."""
        if not to.contact.address:
            return Route(to.number)
        to.diallers.add(dialler.number)
        host, port = to.contact.address
        if host in ("0.0.0.0", "::"):
            host = "" if is_loopback(to.address) else to.address
        ticket = ticket_for(to.channel_id, dialler.number)
        proof = proof_for(to.channel_id, dialler.number)
        return Route(to.number, host, port, ticket, proof, to.contact.fingerprint)

    def fail(self, dialler: NodeRecord, number: int, reason: str, now: float) -> None:
        """Plans do without the path from `dialler` to `number`, until a probe finds it working."""
        if not (to := self.listeners.get(number)) and number != COORDINATOR:
            return
        path = dialler.path_to(number)
        path.fail(reason, now)
        # A single failure may be the node's death, which is logged anyway.
        if to and path.failures == 2 and now > to.warned_at + _FORGIVEN_SECONDS:
            to.warned_at = now
            self._out.log(WARNING, self._complaint(to, reason))

    def usable(self, reducer: NodeRecord, peers: list[NodeRecord], now: float) -> bool:
        # The coordinator dials nobody. Its "path" to a reducer records that reducer's own failures.
        own = self.coordinator.paths.get(reducer.number)
        return (not own or now > own.retry_at) and all(peer.reaches(reducer) for peer in peers)

    def _complaint(self, to: NodeRecord, reason: str) -> str:
        paths = ((node.name, node.paths.get(to.number)) for node in self.by_channel.values())
        if not (by := sorted(name for name, p in paths if p and p.failure and p.failures)):
            return f"{to.name} gets no share for now, as its shares keep failing: {reason}"
        last = "stop it" if to.role == "reducer" else "do without listen"
        return (
            f"{to.name} gets no share, as {first_few(by)} can't reach it: {reason}. Open its port, "
            f"set advertise to an address that works, or {last}"
        )


def ticket_for(channel_id: str, dialler: int) -> str:
    return f"{dialler}-{_signed(channel_id, f'ticket {dialler}')}"


def proof_for(channel_id: str, dialler: int) -> str:
    return _signed(channel_id, f"proof {dialler}")


def bearer_of(channel_id: str, ticket: str) -> int | None:
    """The node for which `ticket` was made, if it is genuine."""
    number = ticket.partition("-")[0]
    if not (ticket.isascii() and number.isdigit() and len(number) < 19):
        return None
    return int(number) if hmac.compare_digest(ticket, ticket_for(channel_id, int(number))) else None


def _signed(channel_id: str, text: str) -> str:
    return hmac.digest(channel_id.encode(), text.encode(), "sha256").hex()[:32]
