"""What a rank is told when it starts."""

from typing import NamedTuple

SITES, RANKS = 2, 2
"""Of the timed step: the hosts, and the ranks on each."""


class Place(NamedTuple):
    site: int
    rank: int
    ranks: int
    """In the site."""
    address: str
    """Of the site's host."""
    store: str
    """A file in which process groups meet."""
    rendezvous: str
    """gradnet's invitation, or the address of torchft's lighthouse."""

    @property
    def global_rank(self) -> int:
        return self.site * self.ranks + self.rank
