"""What the state machines ask their drivers to do."""

from dataclasses import dataclass
from typing import Any

from gradnet.protocol.history import Delivery
from gradnet.protocol.ledger import Entry
from gradnet.protocol.messages import Contribute, FromCoordinator, FromPeer, Plan, Snapshot
from gradnet.tensors.layout import Layout
from gradnet.tensors.rules import Rule


@dataclass(frozen=True, slots=True)
class Log:
    """Write `text` to the log, at one of `logging`'s levels."""

    level: int
    text: str


# For the coordinator


@dataclass(frozen=True, slots=True)
class Send:
    """Send `message` on the control channel `link`."""

    link: str
    message: FromCoordinator


@dataclass(frozen=True, slots=True)
class Close:
    """Flush and close the control channel `link`, and cut its shard streams."""

    link: str


@dataclass(frozen=True, slots=True)
class Reduce:
    """Reduce an attempt. Report how it goes with `Machine.report`."""

    step: int
    attempt: int
    layout: Layout
    contributions: dict[str, Contribute]
    """By peer name, in the order of the sum."""
    rule: Rule
    inline: bool
    """Whether the contributions carry their bytes. If not, the peers upload them."""

    def names(self, positions: list[int]) -> list[str]:
        """Who stands at these positions in the sum."""
        return [name for position, name in enumerate(self.contributions) if position in positions]


@dataclass(frozen=True, slots=True)
class EndAttempt:
    """The attempt was committed or dropped: free its buffers and end its streams."""


@dataclass(frozen=True, slots=True)
class OpenRelay:
    """Pass a snapshot from the link `donor` to the link `joiner`, once they connect."""

    transfer: int
    donor: str
    joiner: str


@dataclass(frozen=True, slots=True)
class EndRelay:
    """Cut both streams of a transfer."""

    transfer: int


@dataclass(frozen=True, slots=True)
class RecordRun:
    """Journal who is in the run. Another `run_id` than before makes all earlier records void."""

    run_id: str
    members: tuple[str, ...]
    participants: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class RecordStep:
    """Journal a commit, before any later action tells of it."""

    delivery: Delivery
    """Without the payload, unless someone may need it from the journal."""
    entry: Entry | None
    retained_from: int


CoordinatorAction = (
    Send | Close | Reduce | EndAttempt | OpenRelay | EndRelay | RecordRun | RecordStep | Log
)

# For a peer


@dataclass(frozen=True, slots=True)
class Tell:
    """Send `message` to the coordinator."""

    message: FromPeer


@dataclass(frozen=True, slots=True)
class Transfer:
    """Stop any transfer and carry out `plan`, if there is one.

    Report with `Member.downloaded` or `.interrupted`.
    """

    plan: Plan | None


@dataclass(frozen=True, slots=True)
class Fetch:
    """Stop any fetch, and download the results of `steps`, if there are any.

    Report each with `Member.fetched`, and the end with `.fetch_ended`.
    """

    steps: range


@dataclass(frozen=True, slots=True)
class UploadState:
    """Send a snapshot to the relay. A failure is for the joiner to report."""

    transfer: int
    payload: Any


@dataclass(frozen=True, slots=True)
class DownloadState:
    """Stop any download of state, and begin that of `snapshot`, if there is one.

    Report with `Member.sync.arrived` or `.broke`.
    """

    snapshot: Snapshot | None


@dataclass(frozen=True, slots=True)
class Reconnect:
    """Drop the control channel and all streams. Dial until `Member.hello` gets its `Welcome`."""


PeerAction = Tell | Transfer | Fetch | UploadState | DownloadState | Reconnect | Log
