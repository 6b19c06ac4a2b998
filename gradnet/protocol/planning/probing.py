"""Finding out who reaches which reducer, and how fast each link is.

A step that is due is held for this, because then all links are idle. A reducer's link is measured
as a plan would use it: all contributors send to it at once, and it sends everything back.
"""

import itertools
import math
from dataclasses import dataclass, field
from typing import NamedTuple

from gradnet.protocol.coordinator.outbox import Outbox
from gradnet.protocol.planning.nodes import NodeRecord, PathRecord
from gradnet.protocol.planning.routes import Routes
from gradnet.protocol.timing import MIN_RATE
from gradnet.protocol.traffic import Probe, Probed

DIAL_SECONDS = 2.0
ECHO_SECONDS = 0.2
"""Or ten round trips, if that is longer, up to `MAX_ECHO_SECONDS`."""
MAX_ECHO_SECONDS = 3.0
BUDGET_SECONDS = 2.0
"""No further link is measured once a step has been held for so long."""
_LIFETIME_SECONDS = 600.0
_REMEMBERED = 2048
_TRIES = 3


class _Measurement(NamedTuple):
    rate: float
    ceiling: float
    """What the other ends could have shown: their number, or the rate of the only one."""
    at: float
    tries: int


class _Question(NamedTuple):
    caller: NodeRecord
    about: list[int]
    deadline: float
    holds: bool


@dataclass(slots=True)
class _Echo:
    node: NodeRecord
    questions: list[int]
    ceiling: float
    doubted: _Measurement | None
    rates: list[float] = field(default_factory=list)


class LinkProber:
    def __init__(self, mesh: Routes, out: Outbox, heartbeat_timeout: float) -> None:
        self._mesh = mesh
        self._out = out
        self._limit = min(DIAL_SECONDS, heartbeat_timeout)
        self._numbers = itertools.count(1)
        self._questions: dict[int, _Question] = {}
        self._echo: _Echo | None = None
        self._outdated = -math.inf
        # By name and address, so that a node that dials again isn't measured again.
        self._measured: dict[tuple[str, str, str], _Measurement] = {}

    def holding(self, now: float) -> list[str]:
        """The peers for whose answers the step has to wait."""
        for number, question in list(self._questions.items()):
            if question.caller.channel_id not in self._mesh.by_channel:
                del self._questions[number]
            elif now >= question.deadline:
                self.answered(question.caller, Probed(number, ()), now)
        names = [question.caller.name for question in self._questions.values() if question.holds]
        if (echo := self._echo) and not names:
            self._echo = None
            self._note(echo, now)
        return names

    def rate_of(self, node: NodeRecord) -> float | None:
        """Bytes a second, as stated or else as measured."""
        found = self._measured.get(_key(node))
        return node.contact.rate or (found.rate if found else None) or None

    def measured_at(self, node: NodeRecord) -> float:
        return found.at if (found := self._measured.get(_key(node))) else -math.inf

    def doubt_all(self, now: float) -> None:
        """Have every link measured again. Until then its figure stands."""
        self._outdated = now

    def check_paths(self, peers: list[NodeRecord], reducers: list[NodeRecord], now: float) -> None:
        """Ask about those that are unknown, and about failed ones that are due another try."""
        for peer in peers:
            new = [node for node in reducers if node.number not in peer.paths and node is not peer]
            again = [
                node
                for node in reducers
                if (path := peer.paths.get(node.number)) and path.failure and now >= path.retry_at
            ]
            for nodes, holds in ((new, True), (again, False)):
                if nodes:
                    deadline = self._questions[self._ask(peer, nodes, 0.0, holds, now)].deadline
                    for node in nodes:
                        peer.paths.setdefault(node.number, PathRecord()).retry_at = deadline

    def measure(
        self, node: NodeRecord, callers: list[NodeRecord], to: NodeRecord, low: float, now: float
    ) -> bool:
        """Take what `callers` and `to` exchange for the rate of `node`, unless that is known.

        A rate below `low` is checked again.
        """
        callers = [caller for caller in callers if caller.reaches(to)]
        ceiling = len(callers) if to is node else self.rate_of(to) or 1.0
        known, lifetime = self._measured.get(_key(node)), _LIFETIME_SECONDS
        lifetime *= max(1, len(self._mesh.listeners) / 30)  # Measuring stays below 1% of the time.
        fresh = known and self._outdated < known.at > now - lifetime and ceiling < 2 * known.ceiling
        # A busy moment can make a link look slow, and never fast.
        doubted = known if fresh and known and known.tries < _TRIES and known.rate < low else None
        # A stated rate stands, but is checked when steps are late, so that a wrong one is named.
        trusted = node.contact.rate and self.measured_at(node) >= self._outdated
        if (fresh or trusted) and not doubted:
            return False
        if not callers:
            return False
        round_trip = max(caller.paths[to.number].round_trip for caller in callers)
        seconds = min(max(ECHO_SECONDS, 10 * round_trip), MAX_ECHO_SECONDS)
        questions = [self._ask(caller, [to], seconds, True, now) for caller in callers]
        self._echo = _Echo(node, questions, ceiling, doubted)
        return True

    def answered(self, caller: NodeRecord, answer: Probed, now: float) -> None:
        question = self._questions.get(answer.number)
        if not question or question.caller is not caller:
            return
        del self._questions[answer.number]
        findings = {finding.node: finding for finding in answer.findings}
        for number in question.about:
            finding, path = findings.get(number), caller.paths.get(number)
            if not finding or finding.failure is not None or not path:
                reason = finding.failure if finding else None
                self._mesh.fail(caller, number, reason or "no answer", now)
            elif self._echo and answer.number in self._echo.questions:
                self._echo.rates.append(finding.rate)
            else:
                path.failure, path.round_trip = None, finding.round_trip
                path.retry_at = now

    def _ask(
        self, caller: NodeRecord, nodes: list[NodeRecord], seconds: float, holds: bool, now: float
    ) -> int:
        number, routes = next(self._numbers), tuple(self._mesh.route(caller, n) for n in nodes)
        self._out.send(caller.channel_id, Probe(number, routes, self._limit, seconds))
        deadline = now + seconds + 2 * self._limit
        self._questions[number] = _Question(caller, [n.number for n in nodes], deadline, holds)
        return number

    def _note(self, echo: _Echo, now: float) -> None:
        # Too low a figure is worse than none, so a caller that failed voids it.
        rate = max(sum(echo.rates), MIN_RATE) * (len(echo.rates) == len(echo.questions))
        before, key = echo.doubted or _Measurement(0.0, 0, now, 0), _key(echo.node)
        self._measured.pop(key, None)
        self._measured[key] = _Measurement(
            max(rate, before.rate), echo.ceiling, now, before.tries + 1
        )
        echo.node.measured_rate = self._measured[key].rate
        if len(self._measured) > _REMEMBERED:
            del self._measured[next(iter(self._measured))]


def _key(node: NodeRecord) -> tuple[str, str, str]:
    return node.role, node.name, node.address
