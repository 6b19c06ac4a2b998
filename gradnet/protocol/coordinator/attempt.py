"""One try at summing a fixed set of contributions, and how far each of its shares has come."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gradnet.protocol import messages as m
from gradnet.protocol.planning.routes import NodeRecord
from gradnet.protocol.traffic import Share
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
    """Its dicts go by node number, except for `contributions` and `measures`."""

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
    awaited: frozenset[str] = frozenset()
    """The uploads for which the coordinator's reducer was waiting at its last report."""
    reduced: Total | None = None
    measures: dict[str, Measure] = field(default_factory=dict)
    """Once it is reduced, if the rule asks for them: one for each contribution that counts."""
    payload: Any = None
    """The whole result, if the coordinator has it."""
    collected_checksum: int | None = None
    uncollected: set[int] | None = None
    """Once the coordinator has asked for the remote shares: those that it still lacks."""
    collection_clock: float = 0.0
    """Seconds for which none of their bytes came, although they were reduced."""
    outcomes: dict[int, m.ShareReduced] = field(default_factory=dict)
    _received: dict[int, dict[int, int]] = field(default_factory=dict)

    @property
    def summing(self) -> list[NodeRecord]:
        """The remote reducers that have yet to finish their share."""
        return [node for number, node in self.remote.items() if number not in self.outcomes]

    def received_by(self, reducer: int) -> int:
        return sum(self._received.get(reducer, {}).values())

    def note_received(self, reducer: int, contributor: int, nbytes: int) -> int:
        """`reducer` has `nbytes` of that upload in all. Returns how many of them are new."""
        received = self._received.setdefault(reducer, {})
        before = received.get(contributor, 0)
        received[contributor] = max(before, nbytes)
        return received[contributor] - before

    def note_awaited(self, names: Iterable[str]) -> None:
        self.awaited = frozenset(names)

    def add(self, reducer: int, outcome: m.ShareReduced, payload: Any) -> None:
        """Take the outcome of one share. The last one makes the attempt `reduced`."""
        self.outcomes[reducer] = outcome
        if len(self.outcomes) < len(self.shares):
            return
        outcomes = [self.outcomes[node] for node in self.shares]
        norms = layer_norms(self.layout, (each.norms for each in outcomes))
        self.reduced = Total(sum(each.checksum for each in outcomes) % 2**64, norms)
        if self.rule.measured:
            measures = measures_of(each.measures for each in outcomes)
            entries = zip(self.contributions, measures, self.rule.factors, strict=True)
            self.measures = {name: measure for name, measure, factor in entries if factor}
        if not self.remote:
            self.payload = payload

    def begin_collection(self) -> None:
        self.uncollected = set(self.remote)

    def collecting(self, reducer: int, done: bool) -> None:
        self.collection_clock = 0.0
        if done and self.uncollected:
            self.uncollected.discard(reducer)

    def run_collection_clock(self, seconds: float) -> float:
        self.collection_clock += seconds
        return self.collection_clock

    def collected(self, payload: Any, checksum: int) -> None:
        self.payload, self.collected_checksum = payload, checksum
