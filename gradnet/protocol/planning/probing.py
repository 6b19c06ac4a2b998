"""Finding out by which way each contributor reaches each reducer, and how fast each link is.

A step that is due waits for the first answer about a new path. That comes soon, because a peer
answers with a detour while its dials still hang. The step also waits while a link is measured, as
all links are idle then. A reducer's link is measured as a plan would use it: all contributors send
to it at once, and it sends everything back.
"""

import itertools
import math
from dataclasses import dataclass, field
from typing import NamedTuple

from gradnet.protocol.actions import Outbox
from gradnet.protocol.fields import Finding, Route
from gradnet.protocol.messages import Probe, Probed
from gradnet.protocol.planning.routes import NodeRecord, Routes
from gradnet.settings.timing import MIN_RATE

DIAL_SECONDS = 2.0
HOLD_SECONDS = 1.5
"""The longest that a step waits for a peer which says nothing about its new paths."""
ECHO_SECONDS = 0.2
"""A link is measured for so long, or for ten round trips, up to `MAX_ECHO_SECONDS`."""
MAX_ECHO_SECONDS = 3.0
BUDGET_SECONDS = 2.0
"""No further link is measured once a step has been held for so long."""
_LIFETIME_SECONDS = 600.0
_REMEMBERED = 2048
_TRIES = 3
_MAX_RATE = 1e11  # Times a round trip it is a window, which must fit in a message.


class _Measurement(NamedTuple):
    rate: float
    ceiling: float
    """The most that the other ends could have shown: their number, or the only one's rate."""
    at: float
    tries: int


@dataclass(slots=True)
class _OpenProbe:
    dialler: NodeRecord
    unsettled: list[int]
    """The nodes about which no final finding has come."""
    holds: bool
    """Whether the step waits for the answer."""
    echo_seconds: float
    since: float = math.inf
    """When a plan first found it open."""


@dataclass(slots=True)
class _Echo:
    """The measurement under way, of the link of `node`."""

    node: NodeRecord
    probes: set[int]
    ceiling: float
    doubted: _Measurement | None
    rates: list[float] = field(default_factory=list)


class LinkProber:
    def __init__(self, routes: Routes, out: Outbox, heartbeat_timeout: float) -> None:
        self._routes = routes
        self._out = out
        self._limit = min(DIAL_SECONDS, heartbeat_timeout)
        self._numbers = itertools.count(1)
        self._open: dict[int, _OpenProbe] = {}
        self._echo: _Echo | None = None
        self._outdated = -math.inf
        # By name and address, so that a node that dials again isn't measured again.
        self._measured: dict[tuple[str, str, str], _Measurement] = {}

    @property
    def awaited(self) -> list[str]:
        """The peers for whose answers the step has to wait."""
        return [probe.dialler.name for probe in self._open.values() if probe.holds]

    def settle(self, now: float) -> None:
        """Give up on probes that will get no answer, and finish a measurement that has all."""
        for number, probe in list(self._open.items()):
            probe.since = min(probe.since, now)
            if probe.dialler.channel_id not in self._routes.by_channel:
                del self._open[number]
            elif now >= probe.since + probe.echo_seconds + 2 * self._limit:
                silence = tuple(Finding(node, "no answer") for node in probe.unsettled)
                self.answered(probe.dialler, Probed(number, silence), now)
            elif now >= probe.since + HOLD_SECONDS and not probe.echo_seconds:
                probe.holds = False
        if (echo := self._echo) and not self.awaited:
            self._echo = None
            self._record(echo, now)

    def rate_of(self, node: NodeRecord) -> float | None:
        """Bytes a second, as stated or else as measured."""
        return node.contact.rate or self.measured_rate(node) or None

    def measured_rate(self, node: NodeRecord) -> float:
        return found.rate if (found := self._measured.get(_key(node))) else 0.0

    def measured_at(self, node: NodeRecord) -> float:
        return found.at if (found := self._measured.get(_key(node))) else -math.inf

    def doubt_all(self, now: float) -> None:
        """Have every link measured again. Until then its figure stands."""
        self._outdated = now
        self._routes.changes += 1

    def check_paths(self, peers: list[NodeRecord], reducers: list[NodeRecord], now: float) -> None:
        """Probe the paths that are unknown, and those that are due another try."""
        for peer in peers:
            new = [node for node in reducers if node.number not in peer.paths and node is not peer]
            again = [
                node
                for node in reducers
                if (path := peer.paths.get(node.number)) and now >= path.retry_at
            ]
            for nodes, holds in ((new, True), (again, False)):
                routes = []
                for node in nodes:
                    path = peer.path_to(node.number)
                    routes.append(self._routes.issue_route(peer, node, path.ways_to_try))
                    path.trying(routes[-1])
                if routes := [route for route in routes if route.ways]:
                    self._ask(peer, routes, holds)

    def measure(
        self, node: NodeRecord, diallers: list[NodeRecord], to: NodeRecord, low: float, now: float
    ) -> bool:
        """Begin to measure the link of `node`, by what `diallers` exchange with `to`.

        Returns False if its rate is known already. A known rate below `low` is measured again.
        """
        diallers = [dialler for dialler in diallers if dialler.way_to(to) in ("direct", "reversed")]
        ceiling = len(diallers) if to is node else self.rate_of(to) or 1.0
        known = self._measured.get(_key(node))
        # With many links each figure lasts longer, so that measuring stays below 1% of the time.
        lifetime = _LIFETIME_SECONDS * max(1, len(self._routes.listeners) / 30)
        fresh = known and self._outdated < known.at > now - lifetime and ceiling < 2 * known.ceiling
        # A busy moment can make a link look slow, and never fast.
        doubted = known if fresh and known and known.tries < _TRIES and known.rate < low else None
        # A stated rate stands, but is checked when steps are late, so that a wrong one is named.
        stated = node.contact.rate and self.measured_at(node) >= self._outdated
        if not diallers or ((fresh or stated) and not doubted):
            return False
        round_trip = max(dialler.paths[to.number].round_trip for dialler in diallers)
        seconds = min(max(ECHO_SECONDS, 10 * round_trip), MAX_ECHO_SECONDS)
        probes = {self._ask(dialler, [Route(to.number)], True, seconds) for dialler in diallers}
        self._echo = _Echo(node, probes, ceiling, doubted)
        return True

    def answered(self, dialler: NodeRecord, answer: Probed, now: float) -> None:
        probe = self._open.get(answer.number)
        if not probe or probe.dialler is not dialler:
            return
        for finding in answer.findings:
            if finding.node not in probe.unsettled:
                continue
            if finding.final or probe.echo_seconds:
                probe.unsettled.remove(finding.node)
            if not probe.echo_seconds:
                self._routes.found(dialler, finding, now)
            elif finding.failure is not None:
                self._routes.fail(dialler, finding.node, finding.failure, now)
            elif self._echo and answer.number in self._echo.probes:
                self._echo.rates.append(min(finding.rate, _MAX_RATE))
        probe.holds = False
        if not probe.unsettled:
            del self._open[answer.number]

    def _ask(
        self, dialler: NodeRecord, routes: list[Route], holds: bool, echo_seconds: float = 0.0
    ) -> int:
        number = next(self._numbers)
        self._out.send(dialler.channel_id, Probe(number, (*routes,), self._limit, echo_seconds))
        self._open[number] = _OpenProbe(dialler, [r.node for r in routes], holds, echo_seconds)
        return number

    def _record(self, echo: _Echo, now: float) -> None:
        # Too low a rate is worse than none, so one dialler's failure voids the measurement.
        rate = max(sum(echo.rates), MIN_RATE) * (len(echo.rates) == len(echo.probes))
        before, key = echo.doubted or _Measurement(0.0, 0, now, 0), _key(echo.node)
        self._measured.pop(key, None)
        rate = max(rate, before.rate)
        self._measured[key] = _Measurement(rate, echo.ceiling, now, before.tries + 1)
        self._routes.changes += 1
        if len(self._measured) > _REMEMBERED:
            del self._measured[next(iter(self._measured))]


def _key(node: NodeRecord) -> tuple[str, str, str]:
    return node.role, node.name, node.address
