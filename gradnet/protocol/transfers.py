"""The control messages by which a peer is given the group's state."""

from dataclasses import dataclass

from pydantic import StrictBool

from gradnet.protocol.fields import Hash, Natural, Ordinal, Position, Text
from gradnet.protocol.traffic import Route

# From a peer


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
    """To the donor. The coordinator sets it, unless it relays the snapshot."""


@dataclass(frozen=True, slots=True)
class TransferBroke:
    """A donor or joiner can't go on with a state transfer."""

    transfer: Ordinal
    reason: Text


@dataclass(frozen=True, slots=True)
class Following:
    """A joiner's progress. It holds the results up to `held`; `handed` once it has the state."""

    held: Natural
    handed: Natural | None


# From the coordinator


@dataclass(frozen=True, slots=True)
class Resync:
    """The peer's state is not the group's. Its contribution won't be used."""

    drifted: StrictBool = False
    entry: Natural | None = None
    """The first entry of its sketch that differs."""


@dataclass(frozen=True, slots=True)
class Donate:
    """Take a snapshot at the next step boundary, and upload it."""

    transfer: Ordinal
    joiner: Ordinal | None = None
    """Instead of uploading it, let this node fetch it."""
