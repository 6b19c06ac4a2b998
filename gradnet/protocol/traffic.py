"""The control messages that direct bulk traffic: surveys, plans, and the orders of reducers.

They call a node by the number that the coordinator gave its control channel.
"""

import math
import struct
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

from pydantic import AfterValidator, Field, InstanceOf, StrictBytes

from gradnet.protocol.fields import Hash, Id, Natural, Ordinal, Seconds, Text, Weight
from gradnet.settings.values import Compression, Fingerprint, Host
from gradnet.tensors.framing import EXACT, Framing, framing_of
from gradnet.tensors.layout import Layout
from gradnet.tensors.rules import Rule

COORDINATOR = 0
"""The coordinator's number as a node."""

Port = Annotated[int, Field(strict=True, ge=1, le=65535)]
Rate = Annotated[float, Field(strict=True, gt=0, le=1e15)]
"""Bytes a second."""
_Square = Annotated[StrictBytes, Field(max_length=1024)]


def _norms(packed: bytes) -> bytes:
    if len(packed) % 8 or not all(0 <= n < math.inf for (n,) in struct.iter_unpack("<d", packed)):
        raise ValueError("expected finite norms")
    return packed


class Contact(NamedTuple):
    """What a node says of its place in the network."""

    address: tuple[Host, Port] | None = None
    """Where it listens. A wildcard stands for the address from which it dials."""
    rate: Rate | None = None
    fingerprint: Fingerprint | None = None
    """Of its certificate, if it serves TLS. So no CA is needed between nodes."""
    machine: Id = ""
    """The same for nodes that share a link."""


class Route(NamedTuple):
    """How one node reaches another."""

    node: Natural
    host: Host | Literal[""] = ""
    """Empty for the coordinator's, as the caller knows it."""
    port: Natural = 0
    ticket: Id = ""
    proof: Id = ""
    """What the right node answers."""
    fingerprint: Fingerprint | None = None


class Finding(NamedTuple):
    node: Natural
    failure: Text | None = None
    round_trip: Weight = 0.0
    rate: Weight = 0.0


class Share(NamedTuple):
    """The blocks that one node reduces."""

    node: Natural
    start: Natural
    stop: Natural
    window: Natural = 0
    """By how many bytes an upload may run ahead of the result. With 0 that is left to TCP."""
    shard: Ordinal = 1
    """The fewest bytes that are worth sending or reducing at a time."""

    @property
    def blocks(self) -> range:
        return range(self.start, self.stop)


# From the coordinator


@dataclass(frozen=True, slots=True)
class Probe:
    """Dial each of `routes`, keep it for later plans, and have it echo for `seconds`."""

    number: Ordinal
    routes: tuple[Route, ...]
    limit: Seconds
    """For dialling."""
    seconds: Weight = 0.0


@dataclass(frozen=True, slots=True)
class Plan:
    """Starts an attempt, ending any earlier one: upload each share, and download its result."""

    step: Ordinal
    attempt: Ordinal
    layout: InstanceOf[Layout]
    shares: tuple[Share, ...]
    compression: Compression = EXACT
    coefficient: Weight = 1.0
    """The result holds this peer's gradient times so much."""


@dataclass(frozen=True, slots=True)
class Assign:
    """Reduce a share of an attempt."""

    step: Ordinal
    attempt: Ordinal
    layout: InstanceOf[Layout]
    share: Share
    contributors: Annotated[tuple[Text, ...], Field(min_length=1)]
    """In the order of the sum: by name for the coordinator, and by number for other nodes."""
    rule: Rule
    compression: Compression = EXACT

    @property
    def framing(self) -> Framing:
        return framing_of(self.layout, self.compression)


@dataclass(frozen=True, slots=True)
class UploadShare:
    """Upload the share's result to the coordinator too, for a peer that will fetch it there."""

    step: Ordinal
    attempt: Ordinal


@dataclass(frozen=True, slots=True)
class Unassign:
    """The attempt was committed or dropped."""


@dataclass(frozen=True, slots=True)
class Members:
    """A node has gone. Of those up to `newest`, only these may still use their tickets."""

    nodes: tuple[Natural, ...]
    newest: Natural


# From a node


@dataclass(frozen=True, slots=True)
class Probed:
    number: Ordinal
    findings: tuple[Finding, ...]


@dataclass(frozen=True, slots=True)
class Downloaded:
    """The peer holds all of an attempt's provisional result."""

    step: Ordinal
    attempt: Ordinal
    checksum: Hash


@dataclass(frozen=True, slots=True)
class Interrupted:
    """The peer's stream with `node` broke."""

    step: Ordinal
    attempt: Ordinal
    reason: Text
    node: Natural = COORDINATOR


@dataclass(frozen=True, slots=True)
class ShareReduced:
    step: Ordinal
    attempt: Ordinal
    checksum: Hash
    norms: tuple[tuple[Natural, Annotated[StrictBytes, AfterValidator(_norms)]], ...]
    measures: tuple[tuple[_Square, _Square], ...] = ()
    """Of each contribution, if the rule asks for them."""


@dataclass(frozen=True, slots=True)
class ShareFailed:
    """The reducer can't go on, because of `contributors` or, with none, by itself."""

    step: Ordinal
    attempt: Ordinal
    contributors: tuple[Text, ...]
    reason: Text | None
    """`None` for NaN or infinity."""


ToReducer = Assign | UploadShare | Unassign | Members
FromReducer = ShareReduced | ShareFailed
