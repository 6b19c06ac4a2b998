"""Which node reduces which blocks of an attempt, and how much may be in flight to each."""

import math
from logging import INFO, WARNING
from statistics import median, median_high
from typing import NamedTuple

from gradnet.protocol.actions import Outbox
from gradnet.protocol.fields import COORDINATOR, Share
from gradnet.protocol.messages import INLINE_BYTES
from gradnet.protocol.planning.cost import divide, evenly, link_of
from gradnet.protocol.planning.probing import BUDGET_SECONDS, LinkProber
from gradnet.protocol.planning.routes import NodeRecord, Routes
from gradnet.settings.models import CoordinatorConfig, distrusts_peers
from gradnet.tensors.framing import Framing

_ALIKE = 1.3  # Measured rates within this factor of their median count as equal to it.
_SLOW_SECONDS = 0.5  # After so slow an attempt, links are measured even without other reducers.
_WORTH_TELLING = 1.5
_BUSY = 0.88  # A link without contributors idles until the first shards are in, and after the last.

_LEAST_SHARD, _LARGEST_SHARD = 8 * 1024, 256 * 1024
_QUEUE_SECONDS = 0.005
_MAX_SLACK = 64.0
_GAIN = 0.9  # Larger windows have helped if they cut the lateness to this fraction.
_LATE = 1.5  # An attempt is late if it takes this many times the forecast.
_LATE_SECONDS, _LATE_IN_A_ROW = 0.1, 3  # After attempts so late, the links are measured again.
_FIRST_PAUSE = 30.0


class _LinkGroup(NamedTuple):
    """The nodes that share one link, as those on one machine do."""

    contributors: list[NodeRecord]
    candidates: list[NodeRecord]

    @property
    def reducers(self) -> list[NodeRecord]:
        """The coordinator has other work, so it reduces only where no other node can."""
        return [node for node in self.candidates if node.number != COORDINATOR] or self.candidates


class Planner:
    def __init__(self, config: CoordinatorConfig, routes: Routes, out: Outbox) -> None:
        self.routes = routes
        self.prober = LinkProber(routes, out, config.heartbeat_timeout)
        self.last: tuple[list[NodeRecord], list[tuple[NodeRecord, float]]] | None = None
        """The last plan's contributors, and its reducers with their fractions of the gradient."""
        self.bottleneck: str | None = None
        """The warning, while the coordinator's link is what slows the steps."""
        self._peers_reduce = not distrusts_peers(config)
        self._out = out
        self._held_since: float | None = None  # Since then the step has waited for probes.
        self._was_slow = False
        self._windows = _Windows()
        self._forecast = (0.0, 0.0)  # Seconds for the coordinator's link, and with enough reducers.

    def plan(
        self, peers: list[NodeRecord], framing: Framing, collected: bool, star: bool, now: float
    ) -> tuple[Share, ...] | None:
        """The shares, in order, or `None` if the step must wait for probes.

        A `collected` result goes to the coordinator too. In a `star` the coordinator reduces alone.
        """
        routes, self._forecast = self.routes, (0.0, 0.0)
        self._windows.expect(0.0)
        star = star or len(peers) < 2 or framing.layout.nbytes <= INLINE_BYTES
        reducers = [] if star else self.candidates(peers)
        if star or not (reducers or self._was_slow):
            self._held_since = None
            self.last = (peers, [(routes.coordinator, 1.0)])
            return shares_for([(COORDINATOR, len(framing.blocks))], framing, 0)
        if self._hold_for_probes(now):
            return None
        if self._windows.doubts_the_rates(now):
            self._windows.pause_doubts(now)
            self._out.log(INFO, "steps take longer than the links' rates explain; measuring again")
            self.prober.doubt_all(now)
        if self._has_time(now):  # Else a reducer that keeps coming back holds the step for ever.
            self.prober.check_paths(peers, [routes.coordinator, *reducers], now)
        if self._hold_for_probes(now):
            return None
        usable = [node for node in reducers if routes.usable(node, peers, now)]
        groups = _groups(peers, [routes.coordinator, *usable])
        if self._measure(peers, groups, now) and self._hold_for_probes(now):
            return None
        self._held_since = None
        return self._divide(peers, groups, framing, collected)

    def finished(self, seconds: float) -> None:
        """The attempt that was planned last has committed, after so long."""
        self._was_slow |= seconds >= _SLOW_SECONDS
        self._windows.finished(seconds)
        ours, ideal = self._forecast
        if not ours or ours < _WORTH_TELLING * ideal:
            self.bottleneck = None
        elif not self.bottleneck and ours / _ALIKE <= seconds <= _WORTH_TELLING * ours:
            megabits = 8e-6 * (self.prober.rate_of(self.routes.coordinator) or 0)
            ports = "Give the peers a port that the others can reach (listen=, --listen), or run"
            self.bottleneck = (
                f"the coordinator's link ({megabits:.0f} Mbit/s) is the bottleneck: a transfer "
                f"takes {seconds:.2g} s, and the peers' links would allow {ideal:.2g} s. "
                f"{ports if self._peers_reduce else 'Run'} gradnet reducer on spare machines"
            )
            self._out.log(WARNING, self.bottleneck)

    def forget(self) -> None:
        """The run has ended."""
        self.last = self.bottleneck = self._held_since = None
        self._was_slow = False

    def candidates(self, peers: list[NodeRecord]) -> list[NodeRecord]:
        """The listeners that may reduce for `peers`. Other peers may be busy computing."""
        reducing_peers = set(peers) if self._peers_reduce else ()
        listeners = self.routes.listeners.values()
        return [node for node in listeners if node.role == "reducer" or node in reducing_peers]

    def _hold_for_probes(self, now: float) -> bool:
        """Bring the probes up to date, and return whether the step has to wait for some."""
        self.prober.settle(now)
        if (held := bool(self.prober.awaited)) and self._held_since is None:
            self._held_since = now
        return held

    def _has_time(self, now: float) -> bool:
        return self._held_since is None or now - self._held_since < BUDGET_SECONDS

    def _measure(self, peers: list[NodeRecord], groups: list[_LinkGroup], now: float) -> bool:
        """Begin to measure a link whose rate the plan needs, if there is time. Say if one began."""
        if not self._has_time(now) or any(len(g.contributors) == len(peers) for g in groups):
            return False
        rates = [rate for g in groups if (rate := self.prober.rate_of(g.reducers[0]))]
        oldest_first = sorted(groups, key=lambda g: self.prober.measured_at(g.reducers[0]))
        for low in (0.0, median_high(rates or [0.0]) / math.sqrt(_ALIKE)):
            for group in oldest_first:
                node = group.reducers[0]
                diallers = [peer for peer in peers if peer not in group.contributors]
                if self.prober.measure(node, diallers, node, low, now):
                    return True
        if any(group.contributors for group in groups):
            return False
        sample = next((peer for peer in peers if self.prober.rate_of(peer)), peers[0])
        widest = max((g.reducers[0] for g in groups), key=lambda n: self.prober.rate_of(n) or 0)
        return self.prober.measure(sample, [sample], widest, 0.0, now)

    def _divide(
        self, peers: list[NodeRecord], groups: list[_LinkGroup], framing: Framing, collected: bool
    ) -> tuple[Share, ...]:
        count, blocks = len(peers), len(framing.blocks)
        rates = self._rates([group.reducers[0] for group in groups])
        links = tuple(
            link_of(rate * (1 if here else _BUSY), len(here), count, collected, index == 0)
            for index, ((here, _), rate) in enumerate(zip(groups, rates, strict=True))
        )
        counts = divide(links, blocks)
        sizes = [
            pair
            for group, total in zip(groups, counts, strict=True)
            for pair in zip(group.reducers, evenly(total, len(group.reducers)), strict=True)
        ]
        self.last = (peers, [(node, size / blocks) for node, size in sizes])
        known = [rate for peer in peers if (rate := self.prober.rate_of(peer))]
        if known and self.prober.rate_of(self.routes.coordinator) and not groups[0].contributors:
            ours, ideal = links[0].seconds(counts[0] / blocks), max(1, 2 * (count - 1) / count)
            self._forecast = (framing.nbytes * ours, framing.nbytes * ideal / min(known))
        used = [(node, size) for node, size in sizes if size]
        in_flight = 0.0
        if known and len(used) > 1:
            paths = (peer.paths.get(node.number) for peer in peers for node, _ in used)
            round_trip = max(path.round_trip for path in paths if path)
            # Enough to keep a contributor's link busy, and too little to overflow a queue.
            in_flight = min(known) * (2 * round_trip + _QUEUE_SECONDS)
            longest = max(link.seconds(n / blocks) for link, n in zip(links, counts, strict=True))
            self._windows.expect(framing.nbytes * max(longest, 1 / min(known)) + 3 * round_trip)
        numbered = [(node.number, size) for node, size in used]
        return shares_for(numbered, framing, in_flight, self._windows.slack)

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


class _Windows:
    """Widens the upload windows if attempts are late, as when round trips have become longer.

    Growth that gains nothing is taken back: an overflowing queue makes attempts late too.
    """

    def __init__(self) -> None:
        self.slack = 1.0
        """The factor by which the windows have grown."""
        self._expected = 0.0
        self._grown_after: float | None = None  # How late the attempt before this one was.
        self._late = 0
        self._pause, self._doubt_at = _FIRST_PAUSE, 0.0

    def expect(self, seconds: float) -> None:
        """The forecast for the attempt that is being planned, or 0 if it has no windows."""
        self._expected = seconds

    def finished(self, seconds: float) -> None:
        if self._expected:
            late = seconds > _LATE * self._expected
            lateness, before = seconds / self._expected, self._grown_after
            grow = late and not (before and lateness > _GAIN * before)
            factor = 2 if grow else 0.5 if late else 0.9
            self.slack = min(max(1, self.slack * factor), _MAX_SLACK)
            self._grown_after = lateness if grow else None
            self._late = self._late + 1 if late and seconds > self._expected + _LATE_SECONDS else 0
            self._pause = self._pause if late else _FIRST_PAUSE

    def doubts_the_rates(self, now: float) -> bool:
        return self._late >= _LATE_IN_A_ROW and now >= self._doubt_at

    def pause_doubts(self, now: float) -> None:
        """Each pause is twice the last, since it may be a processor that makes the steps late."""
        self._late, self._doubt_at, self._pause = 0, now + self._pause, 2 * self._pause


def shares_for(
    sizes: list[tuple[int, int]], framing: Framing, in_flight: float, slack: float = 1.0
) -> tuple[Share, ...]:
    """`sizes` pairs each node with its blocks. A contributor may have `in_flight` bytes in all."""
    least = max(_LEAST_SHARD, framing.grain)
    usual = median(size for _, size in sizes) / len(framing.blocks) * framing.nbytes
    ahead = slack * max(in_flight / framing.nbytes, 2 * least / usual)
    shares, start = [], 0
    for node, size in sizes:
        nbytes = framing.size(range(start, start + size))
        window = max(round(nbytes * ahead), 2 * least) if in_flight else 0
        shard = min(max(window // 6 or framing.nbytes // 100, least), _LARGEST_SHARD)
        shares.append(Share(node, start, start + size, window, shard))
        start += size
    return tuple(shares)


def _groups(peers: list[NodeRecord], reducers: list[NodeRecord]) -> list[_LinkGroup]:
    """The coordinator's group comes first."""
    groups: dict[str | int, _LinkGroup] = {}
    for node in reducers:
        groups.setdefault(node.link_id, _LinkGroup([], [])).candidates.append(node)
    for peer in peers:
        if peer.link_id in groups:
            groups[peer.link_id].contributors.append(peer)
    return list(groups.values())
