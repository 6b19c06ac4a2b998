"""The connected nodes, by which way each reaches the others, and their tickets for one another.

A ticket shows a node that its dialler is a member. A proof shows the dialler that it has reached
the right node. Both are signed with the dialled node's `channel_id`, which only that node and the
coordinator know. So the run's token never goes to an address that a peer has merely claimed.
"""

import hmac
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from logging import WARNING
from typing import Literal

from gradnet.errors.wording import first_few
from gradnet.protocol.actions import OWN_REDUCER, Outbox
from gradnet.protocol.fields import COORDINATOR, WAYS, Contact, Finding, Route, Way
from gradnet.protocol.messages import ValidTickets
from gradnet.settings.values import EVERY_INTERFACE, is_loopback

Role = Literal["coordinator", "peer", "reducer"]

_RETRY_SECONDS = (0.0, 15.0, 60.0, 300.0)  # After a path's first failure, its second, and so on.
_FORGIVEN_SECONDS = 600.0
_MAX_ROUND_TRIP = 10.0  # Times a rate it is a window, which must fit in a message.


@dataclass(slots=True)
class PathRecord:
    """What is known of the path from one node to another."""

    way: Way | None = None
    """`None` while no way is known to work."""
    obstacle: str | None = "it has not answered yet"
    """Why the way is not the direct one."""
    round_trip: float = 0.0
    retry_at: float = math.inf
    """When to look for a way, or for a better one."""
    failures: int = 0
    failed_at: float = -math.inf
    failed_way: Way | None = None
    detours: int = 0
    """How many probes in a row have found only another way than the direct one."""

    @property
    def ways_to_try(self) -> tuple[Way, ...]:
        if self.way:
            return WAYS[: WAYS.index(self.way)]
        if self.failed_way and self.failures > 1:  # It can be dialled, yet its transfers break.
            return WAYS[WAYS.index(self.failed_way) + 1 :] or WAYS
        return WAYS

    def trying(self, route: Route) -> None:
        self.retry_at = math.inf
        if route.port and not route.hosts:
            self.obstacle = "it listens only on its machine's loopback"

    def found(self, finding: Finding, now: float) -> None:
        """Take a probe's finding. One that failed to find a better way leaves the present one."""
        if finding.failure is None:
            self.way, self.round_trip = finding.way, min(finding.round_trip, _MAX_ROUND_TRIP)
        reason = finding.failure or finding.obstacle or self.obstacle
        self.obstacle = None if self.way == "direct" else reason
        if finding.final:
            self.retry_at = now + _pause(self.detours) if self.obstacle else math.inf
            self.detours = self.detours + 1 if self.obstacle else 0

    def fail(self, reason: str, now: float) -> None:
        if now > self.failed_at + _pause(self.failures) + _FORGIVEN_SECONDS:
            self.failures = 0
        self.retry_at, self.failed_at = now + _pause(self.failures), now
        self.failed_way, self.way, self.obstacle = self.way, None, reason
        self.failures += 1
        if self.failures > 1:  # Any detour that is found next will last for a while.
            self.detours = max(self.detours, self.failures)


def _pause(failures: int) -> float:
    return _RETRY_SECONDS[min(failures, len(_RETRY_SECONDS) - 1)]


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

    def is_beside(self, other: "NodeRecord") -> bool:
        """Whether the two are on one machine."""
        return bool(self.contact.machine) and self.contact.machine == other.contact.machine

    def path_to(self, number: int) -> PathRecord:
        return self.paths.setdefault(number, PathRecord())

    def way_to(self, other: "NodeRecord") -> Way | None:
        path = self.paths.get(other.number)
        return "direct" if other is self else path.way if path else None

    def reaches(self, other: "NodeRecord") -> bool:
        return self.way_to(other) is not None

    def round_trip_to(self, other: "NodeRecord") -> float:
        """Within a machine it counts as 0: there a handshake only shows how busy the cores were."""
        path = self.paths.get(other.number)
        return path.round_trip if path and not self.is_beside(other) else 0.0


class Routes:
    """It outlives runs, as dedicated reducers do."""

    def __init__(self, out: Outbox, contact: Contact) -> None:
        name: Role = "coordinator"
        self.coordinator = NodeRecord(COORDINATOR, name, name, OWN_REDUCER, "", contact)
        self.by_channel: dict[str, NodeRecord] = {}
        self.listeners: dict[int, NodeRecord] = {}
        self.transfer_numbers = itertools.count(1)  # A late stream mustn't match a later run's.
        self.changes = 0
        """Rises whenever a plan may be outdated: with the reducers, the paths or the rates."""
        self.on_join: Callable[[], None] = lambda: None
        """Is called for each new peer, which has been welcomed by then."""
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
        if role == "peer":  # It bears on plans only once it is among their contributors.
            self.on_join()
        else:
            self.changes += 1
        return node

    def remove(self, node: NodeRecord) -> None:
        """Forget the paths to `node`, and void its tickets."""
        del self.by_channel[node.channel_id]
        self.changes += 1
        self.coordinator.paths.pop(node.number, None)
        if self.listeners.pop(node.number, None) and node.diallers:
            for other in self.by_channel.values():
                other.paths.pop(node.number, None)
        if dialled := [each for each in self.listeners.values() if node.number in each.diallers]:
            valid = ValidTickets(tuple(n.number for n in self.by_channel.values()), self._newest)
            for listener in dialled:
                listener.diallers.remove(node.number)
                self._out.send(listener.channel_id, valid)

    def issue_route(
        self, dialler: NodeRecord, to: NodeRecord, ways: tuple[Way, ...] = WAYS
    ) -> Route:
        """How `dialler` may reach `to`, by those of `ways` that can work, and its ticket."""
        if not to.contact.address:
            return Route(to.number)
        to.diallers.add(dialler.number)
        hosts = _hosts_of(to, dialler)
        possible = {"direct": hosts, "reversed": _hosts_of(dialler, to), "relayed": True}
        ticket = ticket_for(to.channel_id, dialler.number)
        proof = proof_for(to.channel_id, dialler.number)
        where = hosts, to.contact.address[1], ticket, proof, to.contact.fingerprint
        return Route(
            to.number, *where, tuple(w for w in ways if possible[w]), to.is_beside(dialler)
        )

    def found(self, dialler: NodeRecord, finding: Finding, now: float) -> None:
        """Take what a probe has found out about a path."""
        if not (path := dialler.paths.get(finding.node)):
            return
        if finding.failure is not None and not path.way:
            self.fail(dialler, finding.node, finding.failure, now)
            return
        path.found(finding, now)
        self.changes += 1
        to = self.listeners.get(finding.node)
        if to and not to.contact.automatic and path.detours == 2 and self._may_warn(to, now):
            by = first_few(self._hindered(to))
            text = (
                f"{by} can't dial {to.name}: {path.obstacle}. Open its port, or set advertise to "
                "an address that works"
            )
            self._out.log(WARNING, text)

    def fail(self, dialler: NodeRecord, number: int, reason: str, now: float) -> None:
        """Plans do without the path from `dialler` to `number`, until a probe finds a way."""
        if not (to := self.listeners.get(number)) and number != COORDINATOR:
            return
        path = dialler.path_to(number)
        path.fail(reason, now)
        self.changes += 1
        # A single failure may be the node's death, which is logged anyway.
        if to and path.failures == 2 and self._may_warn(to, now):
            text = f"{to.name} gets no share for now, as its shares keep failing: {reason}"
            self._out.log(WARNING, text)

    def usable(self, reducer: NodeRecord, peers: list[NodeRecord], now: float) -> bool:
        # The coordinator dials nobody. Its "path" to a reducer records that reducer's own failures.
        own = self.coordinator.paths.get(reducer.number)
        return (not own or now > own.retry_at) and all(peer.reaches(reducer) for peer in peers)

    def next_try(self, peers: list[NodeRecord], reducers: list[NodeRecord], now: float) -> float:
        """When one of these paths is due another probe, or a reducer that failed another share."""
        times = [math.inf]
        for reducer in reducers:
            if (own := self.coordinator.paths.get(reducer.number)) and own.retry_at >= now:
                times.append(own.retry_at)
            paths = (peer.paths.get(reducer.number) for peer in peers if peer is not reducer)
            times += (path.retry_at if path else now for path in paths)
        return min(times)

    def _may_warn(self, about: NodeRecord, now: float) -> bool:
        if due := now > about.warned_at + _FORGIVEN_SECONDS:
            about.warned_at = now
        return due

    def _hindered(self, to: NodeRecord) -> list[str]:
        paths = ((node.name, node.paths.get(to.number)) for node in self.by_channel.values())
        return sorted(name for name, path in paths if path and path.detours)


def _hosts_of(to: NodeRecord, dialler: NodeRecord) -> tuple[str, ...]:
    """The hosts at which `dialler` may find the port of `to`."""
    if not to.contact.address:
        return ()
    host = to.contact.address[0]
    if host in EVERY_INTERFACE:
        return ("" if is_loopback(to.address) else to.address,)
    if not to.contact.automatic:
        return (host,)
    if is_loopback(host):
        return (host,) if to.is_beside(dialler) else ()
    # A cloud's machine has a private address, and is seen at a public one that may lead to it too.
    seen_elsewhere = to.address not in ("", host, dialler.address) and not is_loopback(to.address)
    return (host, to.address) if seen_elsewhere else (host,)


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
