"""The cost model, and the division of a gradient's blocks that makes a step shortest under it.

A machine with m of the n contributors that reduces the fraction s sends m·(1 - s) gradients to
other reducers, and s results to each of the n - m other contributors. It receives as much. For each
contributor that reaches the machine only through the coordinator, the coordinator's link carries
2·s more each way: the upload and the result both enter it and leave it. A step lasts as long as the
busiest link needs. A stream that was dialled in reverse costs the same as a direct one.
"""

from typing import NamedTuple

_HALVINGS = 60


class Link(NamedTuple):
    """A machine's link carries `base + slope * s` gradients each way."""

    rate: float
    base: int
    slope: int
    relayed: int = 0
    """How many contributors reach the machine only through the coordinator."""

    def seconds(self, fraction: float) -> float:
        """The seconds per byte of the gradient, if the machine reduces this `fraction` of it."""
        return (self.base + self.slope * fraction) / self.rate


def link_of(
    rate: float, here: int, contributors: int, collected: bool, collects: bool, relayed: int = 0
) -> Link:
    """The link of a machine with `here` contributors.

    A `collected` result is also sent to the coordinator, whose machine is the one that `collects`.
    """
    base, slope = here, contributors - 2 * here
    if collected:
        base, slope = (base + 1, slope - 1) if collects else (base, slope + 1)
    return Link(rate, base, slope, relayed)


def busy_seconds(links: tuple[Link, ...], counts: tuple[int, ...]) -> list[float]:
    """For each link, the seconds per byte of the gradient. The coordinator's link comes first."""
    pairs = [(link, count / sum(counts)) for link, count in zip(links, counts, strict=True)]
    seconds = [link.seconds(fraction) for link, fraction in pairs]
    seconds[0] += sum(2 * link.relayed * fraction for link, fraction in pairs) / links[0].rate
    return seconds


def divide(links: tuple[Link, ...], blocks: int) -> tuple[int, ...]:
    """How many blocks each machine reduces. The coordinator's machine comes first."""
    # A share costs nothing on a machine with half of the contributors or more.
    if free := [i for i, link in enumerate(links) if link.slope <= 0 and not link.relayed]:
        parts = iter(evenly(blocks, len(free)))
        return tuple(next(parts) if i in free else 0 for i in range(len(links)))
    too_short, enough = 0.0, links[0].seconds(2)
    for _ in range(_HALVINGS):
        middle = (too_short + enough) / 2
        if sum(_most_within(middle, links, blocks)) >= blocks:
            enough = middle
        else:
            too_short = middle
    # Several links may gain a block at the very same time, which can make a few too many.
    counts, fewer = _most_within(enough, links, blocks), _most_within(too_short, links, blocks)
    surplus = sum(counts) - blocks
    for i in sorted(range(len(links)), key=lambda i: -_toll(links, i)):
        cut = min(surplus, max(0, counts[i] - fewer[i]))
        counts[i], surplus = counts[i] - cut, surplus - cut
    return tuple(counts)


def evenly(total: int, parts: int) -> list[int]:
    return [total // parts + (part < total % parts) for part in range(parts)]


def _most_within(seconds: float, links: tuple[Link, ...], blocks: int) -> list[int]:
    """How many blocks each machine can reduce, if no link may be busy for longer than `seconds`.

    The room on the coordinator's link goes first to the machines whose blocks take least of it.
    """
    counts = [0] * len(links)
    room = max(0.0, blocks * (seconds * links[0].rate - links[0].base))
    for i in sorted(range(len(links)), key=lambda i: _toll(links, i)):
        link, toll = links[i], _toll(links, i)
        spare = blocks * (seconds * link.rate - link.base)
        most = spare / link.slope if link.slope > 0 else blocks * (spare >= 0)
        counts[i] = max(0, int(min(most, room / toll if toll else most)))
        room -= toll * counts[i]
    return counts


def _toll(links: tuple[Link, ...], index: int) -> int:
    """How often a block that this machine reduces crosses the coordinator's link, each way."""
    return 2 * links[index].relayed if index else links[0].slope
