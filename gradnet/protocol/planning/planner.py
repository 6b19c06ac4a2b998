"""Which node reduces which blocks of an attempt."""

import math
from logging import INFO, WARNING
from statistics import median, median_high
from typing import NamedTuple

from gradnet.monitor.reports import PlanReport, ShareReport, Unreachable
from gradnet.protocol.coordinator.outbox import Outbox
from gradnet.protocol.messages import INLINE_BYTES
from gradnet.protocol.planning.cost import Link, divide, evenly, link_of
from gradnet.protocol.planning.nodes import NodeRecord
from gradnet.protocol.planning.probing import BUDGET_SECONDS, LinkProber
from gradnet.protocol.planning.routes import Routes
from gradnet.protocol.planning.windows import Windows, shares_for
from gradnet.protocol.traffic import COORDINATOR, Share
from gradnet.tensors.framing import Framing

_ALIKE = 1.3  # Measured rates within this factor of their median count as equal to it.
_SLOW_SECONDS = 0.5  # After so long a transfer, even a star is worth a survey.
_WORTH_TELLING = 1.5
_BUSY = 0.88  # A link without contributors idles until the first shards are in, and after the last.


class _Machine(NamedTuple):
    """Nodes that share a link."""

    contributors: list[NodeRecord]
    nodes: list[NodeRecord]

    @property
    def reducers(self) -> list[NodeRecord]:
        """The coordinator has other work, so it reduces only where no other node can."""
        return [node for node in self.nodes if node.number != COORDINATOR] or self.nodes


class Planner:
    def __init__(self, mesh: Routes, out: Outbox, heartbeat_timeout: float) -> None:
        self.mesh = mesh
        self.prober = LinkProber(mesh, out, heartbeat_timeout)
        self.probing: list[str] = []
        """The peers whose answers the next plan is waiting for."""
        self.peers_reduce = True
        """Whether listening peers are trusted with shares."""
        self._out = out
        self._held_since: float | None = None
        self._curious = False
        self._windows = Windows()
        self._last: tuple[list[NodeRecord], list[tuple[NodeRecord, float]]] | None = None
        self._forecast = (0.0, 0.0)  # Seconds for the coordinator's link, and with enough reducers.
        self._bottleneck: str | None = None

    def plan(
        self, peers: list[NodeRecord], framing: Framing, collected: bool, star: bool, now: float
    ) -> tuple[Share, ...] | None:
        """The shares, in order, or `None` if the step must wait for a survey."""
        mesh, self._forecast, self._windows.expected = self.mesh, (0.0, 0.0), 0.0
        star = star or len(peers) < 2 or framing.layout.nbytes <= INLINE_BYTES
        reducers = [] if star else self._reducers_for(peers)
        if star or not (reducers or self._curious):
            self._held_since = None
            self._last = (peers, [(mesh.coordinator, 1.0)])
            return shares_for([(COORDINATOR, len(framing.blocks))], framing, 0)
        if self._holding(now):
            return None
        if self._windows.doubts_the_rates(now):
            self._out.log(INFO, "steps take longer than the links' rates explain; measuring again")
            self.prober.doubt_all(now)
        if self._has_time(now):  # Else a reducer that keeps coming back would hold it for ever.
            self.prober.check_paths(peers, [mesh.coordinator, *reducers], now)
        if self._holding(now):
            return None
        usable = [node for node in reducers if mesh.usable(node, peers, now)]
        machines = _machines(peers, [mesh.coordinator, *usable])
        if self._measure(peers, machines, now) and self._holding(now):
            return None
        self._held_since = None
        return self._divide(peers, machines, framing, collected)

    def finished(self, seconds: float) -> None:
        """The attempt that was planned last has committed, after so long."""
        self._curious |= seconds >= _SLOW_SECONDS
        self._windows.finished(seconds)
        ours, ideal = self._forecast
        if not ours or ours < _WORTH_TELLING * ideal:
            self._bottleneck = None
        elif not self._bottleneck and ours / _ALIKE <= seconds <= _WORTH_TELLING * ours:
            megabits = 8e-6 * (self.prober.rate_of(self.mesh.coordinator) or 0)
            ports = "Give the peers a port that the others can reach (listen=, --listen), or run"
            self._bottleneck = (
                f"the coordinator's link ({megabits:.0f} Mbit/s) is the bottleneck: a transfer "
                f"takes {seconds:.2g} s, and the peers' links would allow {ideal:.2g} s. "
                f"{ports if self.peers_reduce else 'Run'} gradnet reducer on spare machines"
            )
            self._out.log(WARNING, self._bottleneck)

    def forget(self) -> None:
        """The run has ended."""
        self._last = self._bottleneck = self._held_since = None
        self._curious = False

    def report(self) -> PlanReport | None:
        if not self._last:
            return None
        peers, fractions = self._last
        rates = [self.prober.rate_of(node) for node, _ in fractions]
        shares = [
            ShareReport(name=node.name, role=node.role, fraction=part, bandwidth=rate and 8 * rate)
            for (node, part), rate in zip(fractions, rates, strict=True)
        ]
        unreachable = []
        for node in self._reducers_for(peers):
            paths = ((peer, peer.paths.get(node.number)) for peer in peers)
            if failures := {
                peer.name: path.failure for peer, path in paths if path and path.failure
            }:
                reason = next(iter(failures.values()))
                unreachable.append(Unreachable(name=node.name, by=[*failures], reason=reason))
        return PlanReport(shares=shares, unreachable=unreachable, bottleneck=self._bottleneck)

    def _reducers_for(self, peers: list[NodeRecord]) -> list[NodeRecord]:
        return self.mesh.reducers_for(peers if self.peers_reduce else [])

    def _holding(self, now: float) -> bool:
        self.probing = self.prober.holding(now)
        if self.probing and self._held_since is None:
            self._held_since = now
        return bool(self.probing)

    def _has_time(self, now: float) -> bool:
        return self._held_since is None or now - self._held_since < BUDGET_SECONDS

    def _measure(self, peers: list[NodeRecord], machines: list[_Machine], now: float) -> bool:
        """Begin to measure a link whose rate the plan needs, if there is one, and time for it."""
        if not self._has_time(now) or any(len(m.contributors) == len(peers) for m in machines):
            return False
        rates = [rate for m in machines if (rate := self.prober.rate_of(m.reducers[0]))]
        oldest_first = sorted(machines, key=lambda m: self.prober.measured_at(m.reducers[0]))
        for low in (0.0, median_high(rates or [0.0]) / math.sqrt(_ALIKE)):
            for machine in oldest_first:
                node = machine.reducers[0]
                callers = [peer for peer in peers if peer not in machine.contributors]
                if self.prober.measure(node, callers, node, low, now):
                    return True
        if any(machine.contributors for machine in machines):
            return False
        sample = next((peer for peer in peers if self.prober.rate_of(peer)), peers[0])
        widest = max((m.reducers[0] for m in machines), key=lambda n: self.prober.rate_of(n) or 0)
        return self.prober.measure(sample, [sample], widest, 0.0, now)

    def _divide(
        self, peers: list[NodeRecord], machines: list[_Machine], framing: Framing, collected: bool
    ) -> tuple[Share, ...]:
        count, blocks = len(peers), len(framing.blocks)
        rates = self._rates([machine.reducers[0] for machine in machines])
        links = tuple(
            link_of(
                rate * (1 if machine.contributors else _BUSY),
                len(machine.contributors),
                count,
                collected,
                machine is machines[0],
            )
            for machine, rate in zip(machines, rates, strict=True)
        )
        counts = divide(links, blocks)
        sizes = [
            pair
            for machine, total in zip(machines, counts, strict=True)
            for pair in zip(machine.reducers, evenly(total, len(machine.reducers)), strict=True)
        ]
        self._last = (peers, [(node, size / blocks) for node, size in sizes])
        known = [rate for peer in peers if (rate := self.prober.rate_of(peer))]
        if known and self.prober.rate_of(self.mesh.coordinator) and not machines[0].contributors:
            self._predict(links[0], counts[0] / blocks, min(known), count, framing.nbytes)
        used = [(node, size) for node, size in sizes if size]
        under_way = 0.0
        if known and len(used) > 1:
            paths = (peer.paths.get(node.number) for peer in peers for node, _ in used)
            round_trip = max(path.round_trip for path in paths if path)
            under_way = self._windows.under_way(min(known), round_trip)
            longest = max(link.seconds(n / blocks) for link, n in zip(links, counts, strict=True))
            self._windows.expected = framing.nbytes * max(longest, 1 / min(known)) + 3 * round_trip
        numbered = [(node.number, size) for node, size in used]
        return shares_for(numbered, framing, under_way, self._windows.slack)

    def _rates(self, nodes: list[NodeRecord]) -> list[float]:
        rates = [self.prober.rate_of(node) for node in nodes]
        usual = median(filter(None, rates)) if any(rates) else 1.0
        if any(rates) and not rates[0] and nodes[0].number == COORDINATOR:
            rates[0] = usual / 100  # Its echo failed. Better to waste its link than wait for it.
        return [
            node.contact.rate
            or (rate if rate and not 1 / _ALIKE < rate / usual < _ALIKE else usual)
            for node, rate in zip(nodes, rates, strict=True)
        ]

    def _predict(self, ours: Link, fraction: float, rate: float, count: int, nbytes: int) -> None:
        ideal = max(1, 2 * (count - 1) / count) / rate
        self._forecast = (nbytes * ours.seconds(fraction), nbytes * ideal)


def _machines(peers: list[NodeRecord], reducers: list[NodeRecord]) -> list[_Machine]:
    """The coordinator's comes first."""
    machines: dict[str | int, _Machine] = {}
    for node in reducers:
        machines.setdefault(node.machine, _Machine([], [])).nodes.append(node)
    for peer in peers:
        if peer.machine in machines:
            machines[peer.machine].contributors.append(peer)
    return list(machines.values())
