"""One try at summing a fixed set of contributions, and how far each of its shares has come."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gradnet.protocol import messages as m
from gradnet.protocol.coordinator.uploads import Uploads
from gradnet.protocol.fields import Share
from gradnet.protocol.planning.routes import NodeRecord
from gradnet.tensors.layout import Layout
from gradnet.tensors.norms import Measure, Norm
from gradnet.tensors.rules import Rule
from gradnet.tensors.stripes import Order


class Total(NamedTuple):
    """What all shares come to."""

    checksum: int
    layer_norms: tuple[Norm, ...]


@dataclass(slots=True)
class Attempt:
    """Only `Attempts` changes it. Nodes go by their numbers."""

    step: int
    number: int
    began_at: float
    layout: Layout
    compression: str
    contributions: dict[str, m.Contribute]
    inline: bool
    rule: Rule
    peers: dict[int, NodeRecord]
    """The contributors, in the order of the sum."""
    shares: dict[int, Share]
    remote: dict[int, NodeRecord]
    """The reducers other than the coordinator."""
    uploads: Uploads
    order: Order = ()
    """Only an attempt that began during the backward pass has one."""
    keepers: frozenset[str] = frozenset()
    """The contributors that keep a copy of the result."""
    awaited: set[str] = field(default_factory=set)
    """The uploads for which the coordinator's reducer was waiting at its last report."""
    reduced: Total | None = None
    measures: dict[str, Measure] = field(default_factory=dict)
    """Once it is reduced, if the rule asks for them: one for each contribution that counts."""
    payload: Any = None
    """The whole result, if the coordinator has it."""
    collected_checksum: int | None = None
    collecting: bool = False
    """The coordinator has asked the remote reducers for their shares of the result."""
    uncollected: set[int] = field(default_factory=set)
    collection_clock: float = 0.0
    """Seconds for which none of their bytes came, although they were reduced."""
    outcomes: dict[int, m.ShareReduced] = field(default_factory=dict)
    summing: dict[int, NodeRecord] = field(init=False)
    """The remote reducers that have yet to finish their share."""

    def __post_init__(self) -> None:
        self.summing = self.remote.copy()
