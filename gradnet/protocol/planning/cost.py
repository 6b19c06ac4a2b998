"""The cost model, and the division of a gradient's blocks that makes a step shortest under it.

A machine with m of the n contributors that reduces the fraction s sends m·(1 - s) gradients to
other reducers, and s results to each of the n - m other contributors. It receives as much. A step
lasts as long as the busiest link needs for that.
"""

import heapq
from functools import lru_cache
from typing import NamedTuple


class Link(NamedTuple):
    """A machine's link carries `base + slope * s` gradients each way."""

    rate: float
    base: int
    slope: int

    def seconds(self, fraction: float) -> float:
        """The seconds per byte of the gradient, if the machine reduces this `fraction` of it."""
        return (self.base + self.slope * fraction) / self.rate


def link_of(rate: float, here: int, contributors: int, collected: bool, collects: bool) -> Link:
    """The link of a machine with `here` contributors.

    A `collected` result is also sent to the coordinator, whose machine is the one that `collects`.
    """
    base, slope = here, contributors - 2 * here
    if not collected:
        return Link(rate, base, slope)
    return Link(rate, base + 1, slope - 1) if collects else Link(rate, base, slope + 1)


@lru_cache(maxsize=16)
def divide(links: tuple[Link, ...], blocks: int) -> tuple[int, ...]:
    """How many blocks each machine reduces."""
    if free := [i for i, link in enumerate(links) if link.slope <= 0]:  # A share costs it nothing.
        parts = iter(evenly(blocks, len(free)))
        return tuple(next(parts) if i in free else 0 for i in range(len(links)))
    level = _level(links)
    counts = [max(0, int(blocks * (level * rate - base) / slope)) for rate, base, slope in links]
    next_up = [(link.seconds((counts[i] + 1) / blocks), i) for i, link in enumerate(links)]
    heapq.heapify(next_up)
    for _ in range(blocks - sum(counts)):
        i = next_up[0][1]
        counts[i] += 1
        heapq.heapreplace(next_up, (links[i].seconds((counts[i] + 1) / blocks), i))
    return tuple(counts)


def evenly(total: int, parts: int) -> list[int]:
    return [total // parts + (part < total % parts) for part in range(parts)]


def _level(links: tuple[Link, ...]) -> float:
    """The seconds per byte in which all machines that take a share finish together."""
    level, work, speed = float("inf"), 1.0, 0.0
    for link in sorted(links, key=lambda link: link.seconds(0)):
        if link.seconds(0) >= level:
            break
        work, speed = work + link.base / link.slope, speed + link.rate / link.slope
        level = work / speed
    return level
