"""The control messages that direct the streams: probes, attempts and state transfers.

They call a node by the number that the coordinator gave its control channel.
"""

import math
import struct
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

from pydantic import AfterValidator, Field, InstanceOf, StrictBool, StrictBytes

from gradnet.protocol.fields import Hash, Id, Natural, Ordinal, Position, Seconds, Text, Weight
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
    """How a node can be reached, and over what link, by its own account."""

    address: tuple[Host, Port] | None = None
    """Where it listens. A wildcard stands for the address from which it dials."""
    rate: Rate | None = None
    fingerprint: Fingerprint | None = None
    """Its certificate's, if it serves TLS. Callers pin that, so nodes need no CA."""
    machine: Id = ""
    """Names the computer. Nodes on one computer share its link."""


class Route(NamedTuple):
    """How one node reaches another."""

    node: Natural
    host: Host | Literal[""] = ""
    """If empty, the host at which the caller reaches the coordinator."""
    port: Natural = 0
    ticket: Id = ""
    proof: Id = ""
    """What the node must answer, to show that it is the one meant."""
    fingerprint: Fingerprint | None = None


class Finding(NamedTuple):
    """What a probe found out about the path to `node`."""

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


# Probes


@dataclass(frozen=True, slots=True)
class Probe:
    """Dial each of `routes`, keep it for later plans, and have it echo for `seconds`."""

    number: Ordinal
    routes: tuple[Route, ...]
    limit: Seconds
    """How long dialling may take."""
    seconds: Weight = 0.0


@dataclass(frozen=True, slots=True)
class Probed:
    number: Ordinal
    findings: tuple[Finding, ...]


# Between the coordinator and a contributor


@dataclass(frozen=True, slots=True)
class Plan:
    """Starts an attempt, ending any earlier one: upload each share, and download its result."""

    step: Ordinal
    attempt: Ordinal
    layout: InstanceOf[Layout]
    shares: tuple[Share, ...]
    compression: Compression = EXACT
    coefficient: Weight = 1.0
    """The result holds this peer's gradient times this factor."""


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


# To a reducer


@dataclass(frozen=True, slots=True)
class Assign:
    """Reduce a share of an attempt."""

    step: Ordinal
    attempt: Ordinal
    layout: InstanceOf[Layout]
    share: Share
    contributors: Annotated[tuple[Natural, ...], Field(min_length=1)]
    """In the order of the sum."""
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
class ValidTickets:
    """A node has gone. Of the nodes up to `newest`, only `nodes` may still use their tickets."""

    nodes: tuple[Natural, ...]
    newest: Natural


# From a reducer


@dataclass(frozen=True, slots=True)
class UploadProgress:
    """How far the uploads to a reducer have come. The coordinator finds stalls from these."""

    step: Ordinal
    attempt: Ordinal
    seconds: Weight
    """Since the last such report, without any time for which the reducer stood still."""
    received: tuple[Natural, ...]
    """The bytes so far, in the order of `Assign.contributors`."""
    awaited: tuple[Natural, ...]
    """The contributors without whose next bytes the sum can't go on."""


@dataclass(frozen=True, slots=True)
class UploadComplete:
    """The reducer has all of one upload, and its checksum matches."""

    step: Ordinal
    attempt: Ordinal
    contributor: Natural


@dataclass(frozen=True, slots=True)
class ShareReduced:
    step: Ordinal
    attempt: Ordinal
    checksum: Hash
    norms: tuple[tuple[Natural, Annotated[StrictBytes, AfterValidator(_norms)]], ...]
    measures: tuple[tuple[_Square, _Square], ...] = ()
    """One for each contribution, if the rule asks for them."""


@dataclass(frozen=True, slots=True)
class ShareFailed:
    """The reducer can't go on because of `contributors`. With none, the trouble is its own."""

    step: Ordinal
    attempt: Ordinal
    contributors: tuple[Natural, ...]
    reason: Text | None
    """`None` for NaN or infinity: in those contributions or, with none, in the sum."""


# State transfers


@dataclass(frozen=True, slots=True)
class NeedState:
    """The caller is ready to load the group's state."""


@dataclass(frozen=True, slots=True)
class Snapshot:
    """A donor's answer to `Donate`, which the coordinator passes on to the joiner."""

    transfer: Ordinal
    position: Position
    nbytes: Natural
    checksum: Hash
    route: Route | None = None
    """The way to the donor. The coordinator sets it, unless it relays the snapshot."""


@dataclass(frozen=True, slots=True)
class TransferBroke:
    """A donor or joiner can't go on with a state transfer."""

    transfer: Ordinal
    reason: Text


@dataclass(frozen=True, slots=True)
class Following:
    """A joiner's progress in catching up."""

    held: Natural
    """The last step whose result it has downloaded."""
    handed: Natural | None
    """The last step whose result its caller has had. `None` until the state is loaded."""


@dataclass(frozen=True, slots=True)
class Resync:
    """The peer's state is not the group's, so it must load that. Its contribution is void."""

    drifted: StrictBool = False
    entry: Natural | None = None
    """The first entry of its sketch that differs."""


@dataclass(frozen=True, slots=True)
class Donate:
    """Take a snapshot at the next step boundary, and upload it."""

    transfer: Ordinal
    joiner: Ordinal | None = None
    """Instead of uploading it, let this node fetch it."""


ToReducer = Assign | UploadShare | Unassign | ValidTickets
FromReducer = UploadProgress | UploadComplete | ShareReduced | ShareFailed
