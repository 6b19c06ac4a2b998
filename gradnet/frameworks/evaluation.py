"""Shares out an evaluation: in each round every peer computes one batch, and all get the outputs.

Whatever doesn't arrive, a peer computes for itself. So the figures are those of one process, also
if a peer dies, has other batches, or has outputs that are too large to send.
"""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from xxhash import xxh3_64_hexdigest

from gradnet.frameworks.group import Group, packed

T = TypeVar("T")


class Sharing:
    """One pass over `count` batches, which begin with `first`. All peers compute that one."""

    def __init__(self, group: Group, first: object, count: int) -> None:
        self.width = 1
        """The batches of the next round."""
        self.place = 0
        """Which of them is this peer's. It may lie beyond the last."""
        self.was_wide = False
        self._group = group
        # Before the first step the peers' weights may differ. Under a vote, no one peer is trusted.
        self.open = group.is_member and group.peer.step > 0 and not group.peer.votes
        content = packed(first) if self.open else b""
        self._key = f"{count} {xxh3_64_hexdigest(content)}" if content else None
        self._swapped_at, self._waited = time.perf_counter(), 0.0

    def close(self) -> None:
        self.open, self.width, self.place = False, 1, 0

    def run(self, start: int, batches: Sequence[T], compute: Callable[[T], Any]) -> list[Any]:
        """The outputs of a round's batches, whose numbers begin at `start`."""
        own = {start + n: compute(batch) for n, batch in enumerate(batches) if n == self.place}
        known = self.swap(own)
        numbered = enumerate(batches, start)
        return [known[number] if number in known else compute(batch) for number, batch in numbered]

    def swap(self, own: dict[int, Any], slot: int = 0) -> dict[int, Any]:
        """Give this peer's outputs, by their batches' numbers, and get all that the peers have.

        A loop that hands on a batch's outputs in several calls gives each call another `slot`.
        """
        if not self.open:
            return own
        began = time.perf_counter()
        post = self._key, slot, own, began - self._swapped_at, self._waited
        posts = self._group.hear("evaluation", post)
        self._swapped_at = time.perf_counter()
        self._waited = self._swapped_at - began
        alike = {name: p for name, p in posts.items() if p and p[0] and p[:2] == post[:2]}
        names, name = sorted(alike), self._group.wrapper.name
        # All peers have heard the same, so none goes on to wait for one that has stopped.
        if not 1 < len(alike) == len(posts) or (not slot and _is_slower(list(alike.values()))):
            self.close()
        else:
            self.width, self.was_wide = len(names), True
            self.place = names.index(name) if name in names else len(names)
        return own | {number: v for name in names for number, v in alike[name][2].items()}


def _is_slower(posts: list[Any]) -> bool:
    """Whether a round trip takes longer than the batches that it saves the slowest peer."""
    computing, round_trip = max(post[3] for post in posts), min(post[4] for post in posts)
    return bool(round_trip > (len(posts) - 1) * computing)


def agreed(group: Group, metrics: Mapping[str, Any]) -> dict[str, float]:
    """The peers' median of each number. Unlike hardware would make them decide otherwise."""
    own = {name: value for name, value in metrics.items() if isinstance(value, float)}
    posts = [
        post for post in group.hear("metrics", own).values() if post and post.keys() == own.keys()
    ]
    return {name: statistics.median_low(post[name] for post in posts) for name in own if posts}
