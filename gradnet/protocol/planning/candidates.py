"""Which nodes may reduce for a set of contributors, and which of those nodes share a link."""

from collections import Counter
from typing import NamedTuple

from gradnet.protocol.fields import COORDINATOR
from gradnet.protocol.planning.routes import NodeRecord, Routes

LARGE_GRADIENT_BYTES = 32 * 2**20
"""If all peers are on the coordinator's machine, they share the summing from this size on, so that
more cores work on it. For a smaller gradient the star's fewer streams and messages count more."""

# Each contributor keeps a stream to each reducer. So in a crowd only some of the peers reduce.
_MAX_PATHS = 4096
_FEWEST_REDUCERS = 8
_MAX_RELAYS = 16  # Each takes two of the coordinator's descriptors.


class LinkGroup(NamedTuple):
    """The nodes that share one link, as those on one machine do."""

    contributors: list[NodeRecord]
    reducers: list[NodeRecord]
    relayed: int
    """How many contributors reach each of the reducers only through the coordinator."""


def candidates(
    routes: Routes, peers: list[NodeRecord], peers_reduce: bool, large: bool
) -> list[NodeRecord]:
    """The listeners that may reduce for `peers`. Other peers may be busy computing."""
    dedicated = [node for node in routes.listeners.values() if node.role == "reducer"]
    if not peers_reduce:
        return dedicated
    coordinator = routes.coordinator
    one_machine = all(peer.is_beside(coordinator) for peer in peers)
    coordinator_sums = not (one_machine and large)
    willing = [
        peer
        for peer in sorted(peers, key=lambda peer: peer.number)
        if peer.contact.address and _has_room(peer, len(peers))
        if not (coordinator_sums and peer.contact.automatic and peer.is_beside(coordinator))
    ]
    chosen = _preferred(willing)[: max(_FEWEST_REDUCERS, _MAX_PATHS // len(peers))]
    return sorted([*dedicated, *chosen], key=lambda node: node.number)


def link_groups(
    peers: list[NodeRecord], coordinator: NodeRecord, usable: list[NodeRecord]
) -> list[LinkGroup]:
    """The coordinator's group comes first. In each, the nodes that are best reached reduce."""
    relayed = {node: sum(peer.way_to(node) == "relayed" for peer in peers) for node in usable}
    by_link: dict[str | int, list[NodeRecord]] = {coordinator.link_id: [coordinator]}
    relays = relayed[coordinator] = 0
    for node in sorted(usable, key=relayed.__getitem__):
        relays += relayed[node]
        # To relay for half of the contributors costs the coordinator as much as to sum for all.
        if 2 * relayed[node] < len(peers) and relays <= _MAX_RELAYS:
            by_link.setdefault(node.link_id, []).append(node)
    groups = {}
    for link_id, nodes in by_link.items():
        best = [node for node in nodes if relayed[node] == relayed[nodes[0]]]
        # The coordinator has other work, so it reduces only where no other node can.
        reducers = [node for node in best if node.number != COORDINATOR] or best
        groups[link_id] = LinkGroup([], reducers, relayed[nodes[0]])
    for peer in peers:
        if peer.link_id in groups:
            groups[peer.link_id].contributors.append(peer)
    return list(groups.values())


def _has_room(peer: NodeRecord, contributors: int) -> bool:
    return peer.contact.max_streams is None or contributors <= peer.contact.max_streams


def _preferred(peers: list[NodeRecord]) -> list[NodeRecord]:
    """One peer of each machine before a second of any; among those, first the ones given a port."""
    seen: Counter[str | int] = Counter()
    ranks = {}
    for peer in sorted(peers, key=lambda peer: peer.contact.automatic):
        ranks[peer] = seen[peer.link_id]
        seen[peer.link_id] += 1
    return sorted(ranks, key=ranks.__getitem__)
