"""One try at summing a fixed set of contributions, and how far each of its shares has come."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gradnet.protocol.events import Reduced
from gradnet.protocol.messages import Contribute
from gradnet.protocol.planning.nodes import NodeRecord
from gradnet.protocol.traffic import COORDINATOR, Share
from gradnet.tensors.layout import Layout
from gradnet.tensors.measures import Measure, measures_of
from gradnet.tensors.norms import Norm, layer_norms
from gradnet.tensors.rules import Rule


class Total(NamedTuple):
    """What all shares come to."""

    checksum: int
    layer_norms: tuple[Norm, ...]


@dataclass(slots=True)
class Attempt:
    number: int
    began_at: float
    layout: Layout
    compression: str
    contributions: dict[str, Contribute]
    inline: bool
    shares: tuple[Share, ...]
    rule: Rule
    peers: dict[str, NodeRecord] = field(default_factory=dict)
    """The contributors, by what their reducers call them."""
    reducers: dict[int, NodeRecord] = field(default_factory=dict)
    """Those other than the coordinator."""
    uploading: set[str] = field(default_factory=set)
    """To the coordinator."""
    broken: dict[str, str] = field(default_factory=dict)
    """Uploads that broke while another one stalled, with the reason."""
    downloading: set[str] = field(default_factory=set)
    checksums: dict[str, int] = field(default_factory=dict)
    """Of the provisional results that contributors hold."""
    reduced: Total | None = None
    measures: dict[str, Measure] = field(default_factory=dict)
    """Of the contributions that count, once it is reduced, if the rule asks for them."""
    payload: Any = None
    """The whole result, if the coordinator has it."""
    collected_checksum: int | None = None
    uncollected: set[int] | None = None
    """The shares that the coordinator has asked for, and lacks."""
    collecting_for: float = 0.0
    """Seconds for which only those were missing, and none of their bytes came."""
    _parts: dict[int, Reduced] = field(default_factory=dict)

    @property
    def delivered(self) -> set[str]:
        """The contributors that hold the provisional result."""
        right = self.reduced.checksum if self.reduced else None
        return {name for name, checksum in self.checksums.items() if checksum == right}

    @property
    def finished(self) -> bool:
        """Whether everyone who is to have the result has it, so that no reducer is needed."""
        collecting = self.uncollected is not None and self.payload is None
        return self.reduced is not None and not self.downloading and not collecting

    @property
    def summing(self) -> list[NodeRecord]:
        """The other reducers that have yet to finish their share."""
        return [node for number, node in self.reducers.items() if number not in self._parts]

    @property
    def measures_due(self) -> int:
        """How many measures the outcome of a share must have."""
        return len(self.contributions) if self.rule.measured else 0

    def needs(self, name: str) -> bool:
        """Whether some of the contribution of `name` may have yet to reach its reducer."""
        return name in self.uploading or (name in self.contributions and bool(self.summing))

    def add(self, node: int, part: Reduced) -> Share | None:
        """Take the outcome of the share of `node`. Returns that share, unless this is a repeat."""
        if node in self._parts:
            return None
        self._parts[node] = part
        if len(self._parts) == len(self.shares):
            parts = [self._parts[share.node] for share in self.shares]
            norms = layer_norms(self.layout, (part.norms for part in parts))
            self.reduced = Total(sum(part.checksum for part in parts) % 2**64, norms)
            if self.rule.measured:
                measures = measures_of(part.measures for part in parts)
                entries = zip(self.contributions, measures, self.rule.factors, strict=True)
                self.measures = {name: measure for name, measure, factor in entries if factor}
            if not self.reducers:
                self.payload = self._parts[COORDINATOR].payload
        return next(share for share in self.shares if share.node == node)
