"""The shares for the links as they are known, or the star if that would be as fast."""

from statistics import median
from typing import NamedTuple

from gradnet.protocol.fields import Share
from gradnet.protocol.planning.candidates import LinkGroup
from gradnet.protocol.planning.cost import Link, busy_seconds, divide, evenly, link_of
from gradnet.protocol.planning.probing import LinkProber
from gradnet.protocol.planning.routes import NodeRecord
from gradnet.protocol.planning.windows import shares_for
from gradnet.tensors.framing import Framing

ALIKE = 1.3
"""Measured rates within this factor of their median count as equal to it."""
_ROUGHLY_ALIKE = 2.0  # The same, until all links are measured and the low figures checked.
_BUSY = 0.88  # A link without contributors idles until the first shards are in, and after the last.
_QUEUE_SECONDS = 0.005
_ROUND_TRIPS = 3  # Of an attempt, beyond the time that its bytes take.
_SHARING_SECONDS = 0.001  # What it costs to have several reducers at all.


class Division(NamedTuple):
    shares: tuple[Share, ...]
    fractions: list[tuple[NodeRecord, float]]
    """Each node that could reduce, with its fraction of the gradient."""
    expected: float = 0.0
    """The forecast for the attempt in seconds, or 0 if it has no windows."""
    coordinators_seconds: float = 0.0
    """For how long the coordinator's link is busy, if that is known."""
    ideal_seconds: float = 0.0
    """How long the peers' links would need if there were enough reducers."""


def star_of(coordinator: NodeRecord, framing: Framing) -> Division:
    """The coordinator reduces everything."""
    shares = shares_for([(coordinator.number, len(framing.blocks))], framing, 0)
    return Division(shares, [(coordinator, 1.0)])


class Network:
    """What is known of the links and paths between some contributors and their reducers."""

    def __init__(
        self,
        peers: list[NodeRecord],
        groups: list[LinkGroup],
        coordinator: NodeRecord,
        prober: LinkProber,
        all_measured: bool,
    ) -> None:
        self._peers, self._groups, self._coordinator = peers, groups, coordinator
        reducers = [coordinator, *(node for group in groups for node in group.reducers)]
        self._round_trips = {node: self._round_trip_to(node) for node in reducers}
        alike = ALIKE if all_measured else _ROUGHLY_ALIKE
        self._rates = _planning_rates([group.reducers[0] for group in groups], prober, alike)
        self._slowest_peer = min(filter(None, map(prober.rate_of, peers)), default=0.0)
        self._knows_coordinator = bool(prober.rate_of(groups[0].reducers[0]))

    def divide(self, framing: Framing, collected: bool, slack: float) -> Division:
        """A `collected` result goes to the coordinator too. `slack` widens the windows."""
        count, blocks, groups = len(self._peers), len(framing.blocks), self._groups
        links = tuple(
            link_of(rate * (1 if here else _BUSY), len(here), count, collected, not i, relayed)
            for i, ((here, _, relayed), rate) in enumerate(zip(groups, self._rates, strict=True))
        )
        counts, star = divide(links, blocks), (blocks, *[0] * (len(links) - 1))
        if self._knows_coordinator:
            alone = self._seconds(
                (links[0]._replace(rate=self._rates[0]), *links[1:]), star, framing
            )
            shared = self._seconds(links, counts, framing)
            counts = star if alone <= shared + _SHARING_SECONDS else counts
        sizes, busy = self._sizes(counts), busy_seconds(links, counts)
        used = [(node.number, size) for node, size in sizes if size]
        in_flight = expected = ours = ideal = 0.0
        if slowest := self._slowest_peer:
            if len(used) > 1:
                # Enough to keep a contributor's link busy, and too little to overflow a queue.
                in_flight = slowest * (2 * self._longest_round_trip(counts) + _QUEUE_SECONDS)
                expected = framing.nbytes * max(*busy, 1 / slowest) + self._latency(counts)
            if self._knows_coordinator and not groups[0].contributors:
                ours = framing.nbytes * busy[0]
                ideal = framing.nbytes * max(1, 2 * (count - 1) / count) / slowest
        shares = shares_for(used, framing, in_flight, slack)
        return Division(shares, [(node, n / blocks) for node, n in sizes], expected, ours, ideal)

    def _sizes(self, counts: tuple[int, ...]) -> list[tuple[NodeRecord, int]]:
        """Each reducer's blocks, if each machine has those in `counts`."""
        return [
            pair
            for group, total in zip(self._groups, counts, strict=True)
            for pair in zip(group.reducers, evenly(total, len(group.reducers)), strict=True)
        ]

    def _seconds(self, links: tuple[Link, ...], counts: tuple[int, ...], framing: Framing) -> float:
        return framing.nbytes * max(busy_seconds(links, counts)) + self._latency(counts)

    def _latency(self, counts: tuple[int, ...]) -> float:
        return _ROUND_TRIPS * self._longest_round_trip(counts)

    def _longest_round_trip(self, counts: tuple[int, ...]) -> float:
        return max(self._round_trips[node] for node, size in self._sizes(counts) if size)

    def _round_trip_to(self, reducer: NodeRecord) -> float:
        """The longest of any contributor's."""

        def of(peer: NodeRecord) -> float:
            if peer.way_to(reducer) == "relayed":
                return 2 * peer.round_trip_to(self._coordinator)
            return peer.round_trip_to(reducer)

        return max(map(of, self._peers))


def _planning_rates(nodes: list[NodeRecord], prober: LinkProber, alike: float) -> list[float]:
    """A link that has yet to be measured is taken to be like the others."""
    rates = [prober.rate_of(node) for node in nodes]
    usual = median(filter(None, rates)) if any(rates) else 1.0
    if any(rates) and not rates[0] and nodes[0].role == "coordinator":
        rates[0] = usual / 100  # Its echo failed. Better to waste its link than wait for it.
    return [
        node.contact.rate or (rate if rate and not 1 / alike < rate / usual < alike else usual)
        for node, rate in zip(nodes, rates, strict=True)
    ]
