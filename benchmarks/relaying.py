"""The cost model where some peers cannot connect. It shares no code with the planner.

A connection serves both directions, so two peers exchange directly if either can dial the other.
Otherwise the coordinator relays. With n peers, of which rᵢ need the relay to reach peer i, and the
shares sᵢ of the peers and s₀ of the coordinator, each link carries so many vectors each way:

    peer i:       1 + (n - 2)·sᵢ
    coordinator:  n·s₀ + 2·Σ rᵢ·sᵢ, as a relayed contribution and its result each come and go

The best plan has the shares, adding up to 1, under which the busiest link finishes soonest.
"""

from collections.abc import Sequence

from benchmarks.network import Firewall


def relayed_peers(firewall: Firewall, peers: Sequence[int]) -> list[int]:
    """For each of these hosts, how many of the others have no connection to it either way."""
    return [
        sum(not (firewall.lets_dial(a, b) or firewall.lets_dial(b, a)) for b in peers if b != a)
        for a in peers
    ]


def best_seconds(rates: Sequence[float], relayed: Sequence[int], nbytes: float) -> float:
    """The time under the best plan, for three peers or more.

    `rates` are payload bytes a second, with the coordinator's first. `relayed` holds each rᵢ.
    """
    low = nbytes / min(rates[1:])  # Every peer sends one vector in any case.
    high = max(low, len(relayed) * nbytes / rates[0])  # The coordinator sums it all.
    while high - low > 1e-9 * high:
        middle = (low + high) / 2
        if _summable([middle * rate / nbytes for rate in rates], relayed) >= 1:
            high = middle
        else:
            low = middle
    return high


def _summable(capacities: Sequence[float], relayed: Sequence[int]) -> float:
    """How many vectors can be summed, if each link can carry its capacity in vectors.

    Only the coordinator's link is common to the shares, so those that load it least come first.
    """
    n, (left, *peers) = len(relayed), capacities
    offers = [(2 * r, (capacity - 1) / (n - 2)) for r, capacity in zip(relayed, peers, strict=True)]
    total = 0.0
    for load, most in sorted([*offers, (n, left / n)]):
        share = min(most, left / load) if load else most
        total, left = total + share, left - load * share
    return total
