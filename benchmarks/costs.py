"""The cost model: how long a step takes if only the links limit it.

A host that reduces the fraction f of a vector for n peers moves n·f vectors each way. If it is one
of the peers, it moves 1 + (n - 2)·f, its own contribution and result included.
"""

from collections.abc import Sequence
from typing import NamedTuple

ROUND_TRIPS = 3
"""Contribute and plan; a shard up and down; downloaded and commit."""

_PAYLOAD = 1448 / 1514  # Of an Ethernet frame that carries TCP with timestamps.
_WIRE_BYTES = {"none": 4, "bf16": 2, "fp16": 2, "int8": 1 + 4 / 256, "int4": 0.5 + 4 / 128}


class Link(NamedTuple):
    megabits: float
    peer: bool
    reduces: bool = True

    @property
    def rate(self) -> float:
        """Payload bytes a second."""
        return self.megabits * 1e6 / 8 * _PAYLOAD


def wire_bytes(nbytes: int, compression: str) -> float:
    """For `nbytes` of float32. Top-k sends a value and a place of two bytes."""
    name, _, fraction = compression.partition(":")
    return nbytes / 4 * (6 * float(fraction) if name == "topk" else _WIRE_BYTES[name])


def plan_seconds(links: Sequence[Link], fractions: Sequence[float], nbytes: float) -> float:
    """The time of the busiest link, when each host reduces its fraction."""
    n = sum(link.peer for link in links)
    return max(
        (1 + (n - 2) * fraction if link.peer else n * fraction) * nbytes / link.rate
        for link, fraction in zip(links, fractions, strict=True)
    )


def best_seconds(links: Sequence[Link], nbytes: float) -> float:
    """The time under the best plan, for three peers or more.

    With k ≤ n other hosts and equal links it is BytePS's 2n(n-1)·size / ((n² + kn - 2k)·rate).
    """
    n = sum(link.peer for link in links)
    peers = [link.rate for link in links if link.reduces and link.peer]
    others = [link.rate for link in links if link.reduces and not link.peer]
    # In t seconds a peer can reduce (t·rate/size - 1) / (n - 2), and another host t·rate/size / n.
    balanced = (1 + len(peers) / (n - 2)) / (sum(peers) / (n - 2) + sum(others) / n)
    return nbytes * max(balanced, *(1 / link.rate for link in links if link.peer))


def ring_seconds(links: Sequence[Link], nbytes: float, round_trip: float) -> float:
    """A ring of the peers makes 2(n - 1) hops, each with an n-th of the vector."""
    rates = [link.rate for link in links if link.peer]
    return 2 * (len(rates) - 1) * (nbytes / len(rates) / min(rates) + round_trip / 2)
