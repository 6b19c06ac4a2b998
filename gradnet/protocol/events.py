"""What can happen to an attempt, as reported to the coordinator's state machine."""

from dataclasses import dataclass
from typing import Any

from gradnet.tensors.measures import PackedMeasures
from gradnet.tensors.norms import PackedNorms


@dataclass(frozen=True, slots=True)
class Uploading:
    """Some bytes of a contribution have reached the reducer."""

    name: str
    nbytes: int


@dataclass(frozen=True, slots=True)
class Uploaded:
    """All of a contribution has reached the reducer."""

    name: str


@dataclass(frozen=True, slots=True)
class Delivered:
    """A contributor holds all of the provisional result."""

    name: str
    checksum: int


@dataclass(frozen=True, slots=True)
class Broke:
    """One of a peer's shard streams broke, while the peer itself may be well."""

    name: str
    reason: str


@dataclass(frozen=True, slots=True)
class Reduced:
    """The reducer has the result of its share."""

    payload: Any
    checksum: int
    norms: PackedNorms
    measures: PackedMeasures = ()


@dataclass(frozen=True, slots=True)
class NonFinite:
    """These contributions hold NaN or infinity. With no names, the sum itself overflows."""

    names: list[str]


@dataclass(frozen=True, slots=True)
class NoMemory:
    """The reducer can't allocate the result."""


@dataclass(frozen=True, slots=True)
class Collecting:
    """News of the share that `node` is uploading to the coordinator."""

    node: int
    done: bool = False
    failure: str | None = None


@dataclass(frozen=True, slots=True)
class Collected:
    """The coordinator has all shares."""

    payload: Any
    checksum: int


AttemptEvent = (
    (Uploading | Uploaded | Delivered | Broke)
    | (Reduced | NonFinite | NoMemory)
    | (Collecting | Collected)
)
