"""The control messages. docs/protocol.md tells in which order they come.

The annotations are the wire's schema: `wire.py` checks what arrives against them.
"""

from dataclasses import dataclass, field
from typing import Annotated, Literal

import msgpack
import xxhash
from pydantic import AfterValidator, Field, InstanceOf, StrictBool, StrictBytes

from gradnet import errors
from gradnet.tensors.layout import Layout
from gradnet.values import Name

VERSION = 1

INLINE_BYTES = 128 * 1024
"""Up to this size a gradient rides in the control message, so that a step is one round trip."""

MAX_SCALARS = 64
MAX_TEXT = 2000


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else "?" for c in text[:MAX_TEXT])


Natural = Annotated[int, Field(strict=True, ge=0, lt=2**63)]
Ordinal = Annotated[int, Field(strict=True, ge=1, lt=2**63)]
Weight = Annotated[float, Field(strict=True, ge=0, allow_inf_nan=False)]
Real = Annotated[float, Field(strict=True)]
Seconds = Annotated[float, Field(strict=True, gt=0, allow_inf_nan=False)]
Text = Annotated[str, Field(strict=True), AfterValidator(_printable)]
Id = Annotated[str, Field(strict=True, pattern=r"^[\w-]{0,64}$")]
Scalars = Annotated[dict[Name, Real], Field(max_length=MAX_SCALARS)]

Code = Literal["protocol", "layout", "transfer", "out_of_step", "replaced", "dropped", "stopped"]
ERRORS: dict[Code, type[errors.GradnetError]] = {
    "protocol": errors.ProtocolError,
    "layout": errors.LayoutError,
    "transfer": errors.TransferError,
    "out_of_step": errors.OutOfStepError,
    "replaced": errors.DisconnectedError,
    "dropped": errors.DisconnectedError,
    "stopped": errors.DisconnectedError,
}

# From a peer


@dataclass(frozen=True, slots=True)
class Hello:
    """Asks to become a member."""

    name: Name
    from_step: Ordinal | Literal["latest"] | None = None
    version: Natural = VERSION


@dataclass(frozen=True, slots=True)
class Contribute:
    """Hands in a contribution. A large one has no `data`: its bytes follow the `Plan`."""

    step: Ordinal
    previous: Id
    """The digest of the last result that the peer was handed."""
    weight: Weight
    layout: InstanceOf[Layout]
    data: StrictBytes | None = None
    scalars: Scalars = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Downloaded:
    """The peer holds all of an attempt's provisional result."""

    step: Ordinal
    attempt: Ordinal


@dataclass(frozen=True, slots=True)
class Interrupted:
    """One of the peer's shard streams broke."""

    step: Ordinal
    attempt: Ordinal
    reason: Text


@dataclass(frozen=True, slots=True)
class CaughtUp:
    """The peer was handed the latest result that it knows of, and asks to be waited for."""

    step: Natural


@dataclass(frozen=True, slots=True)
class Leave:
    """The peer goes in good order."""


@dataclass(frozen=True, slots=True)
class Heartbeat:
    """A sign of life, which the coordinator answers in kind."""

    downloaded: Natural = 0
    """Bytes of results received since the last heartbeat."""


# From the coordinator


@dataclass(frozen=True, slots=True)
class Welcome:
    """The peer is a member. It stands after `step`, whose result had `digest`."""

    run_id: Id
    link: Id
    """The secret that ties the peer's HTTP requests to this control channel."""
    step: Natural
    digest: Id
    latest: Natural
    heartbeat_interval: Seconds
    heartbeat_timeout: Seconds


@dataclass(frozen=True, slots=True)
class Plan:
    """Starts an attempt, ending any earlier one: upload in `layout`, and download the result."""

    step: Ordinal
    attempt: Ordinal
    layout: InstanceOf[Layout]


@dataclass(frozen=True, slots=True)
class Commit:
    """A step's one result: the bytes that have `checksum`, times `scale`."""

    step: Ordinal
    attempt: Natural
    contributors: tuple[Text, ...]
    weight: Real
    grad_norm: Real
    scale: Weight
    skipped: StrictBool
    checksum: Annotated[int, Field(strict=True, ge=0)]
    previous: Id
    digest: Id
    layout: InstanceOf[Layout]
    scalars: dict[Text, Real]
    data: StrictBytes | None = None

    @property
    def nbytes(self) -> int:
        """The size of the result's bytes; a skipped step has none."""
        return 0 if self.skipped else self.layout.nbytes


@dataclass(frozen=True, slots=True)
class Awaited:
    """Answers `CaughtUp`. Every commit made before it has been sent."""


@dataclass(frozen=True, slots=True)
class Refused:
    """The contribution to `step` won't be used. The peer stays a member."""

    step: Ordinal
    code: Code
    reason: Text


@dataclass(frozen=True, slots=True)
class Notice:
    """Something for the peer's log, such as what a step is waiting for."""

    text: Text
    warning: StrictBool


@dataclass(frozen=True, slots=True)
class Dismissed:
    """The last message on a channel: the peer is not, or no longer, a member."""

    code: Code
    reason: Text


FromPeer = Hello | Contribute | Downloaded | Interrupted | CaughtUp | Leave | Heartbeat
FromCoordinator = Welcome | Plan | Commit | Awaited | Refused | Notice | Dismissed | Heartbeat
Message = FromPeer | FromCoordinator


def chain_digest(
    previous: str, step: int, contributors: tuple[str, ...], checksum: int, scale: float
) -> str:
    """A result's digest. Through `previous` it stands for every result up to this one."""
    return xxhash.xxh3_128_hexdigest(msgpack.packb((previous, step, contributors, checksum, scale)))
