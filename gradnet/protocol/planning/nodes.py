"""A node as the coordinator sees it: where it listens, and which others it reaches."""

import math
from dataclasses import dataclass, field
from typing import Literal

from gradnet.protocol.traffic import Contact

Role = Literal["coordinator", "peer", "reducer"]


@dataclass(slots=True)
class PathRecord:
    """From one node to another, as far as it is known."""

    failure: str | None = "it has not answered yet"
    round_trip: float = 0.0
    failures: int = 0
    retry_at: float = 0.0


@dataclass(slots=True, eq=False)
class NodeRecord:
    number: int
    role: Role
    name: str
    channel_id: str
    address: str
    """From which it dials."""
    contact: Contact
    paths: dict[int, PathRecord] = field(default_factory=dict)
    callers: set[int] = field(default_factory=set)
    """The nodes that have a ticket for it."""
    measured_rate: float = 0.0
    """What the last survey of its link found, if any, whatever it states."""
    reported_at: float = -math.inf
    """When the log last said that it can't be reached."""

    def reaches(self, other: "NodeRecord") -> bool:
        path = self.paths.get(other.number)
        return other is self or (path is not None and path.failure is None)

    @property
    def machine(self) -> str | int:
        """A node that states its rate has a link of its own."""
        return (not self.contact.rate and self.contact.machine) or self.number
