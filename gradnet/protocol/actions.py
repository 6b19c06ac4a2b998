"""What the state machines ask their drivers to do."""

from dataclasses import dataclass, field
from typing import Any

from gradnet.monitor.reports import EventKind
from gradnet.monitor.step_records import Entry
from gradnet.protocol.history import Delivery
from gradnet.protocol.jobs import Job
from gradnet.protocol.lineage import Lineage
from gradnet.protocol.messages import Contribute, FromCoordinator, FromPeer, Plan, Snapshot
from gradnet.protocol.traffic import Assign, Share
from gradnet.tensors.framing import Framing
from gradnet.tensors.layout import Layout
from gradnet.tensors.rules import Rule


@dataclass(frozen=True, slots=True)
class Log:
    """Write `text` to the log, at one of `logging`'s levels. With a `kind`, to the timeline too."""

    level: int
    text: str
    kind: EventKind | None = None
    peer: str | None = None


# For the coordinator


@dataclass(frozen=True, slots=True)
class Send:
    """Send `message` on the control channel `channel_id`."""

    channel_id: str
    message: FromCoordinator


@dataclass(frozen=True, slots=True)
class Close:
    """Flush and close the control channel `channel_id`, and cut its shard streams."""

    channel_id: str


@dataclass(frozen=True, slots=True)
class Reduce:
    """Reduce the coordinator's share of an attempt. Report how it goes with `Machine.report`."""

    step: int
    attempt: int
    layout: Layout
    contributions: dict[str, Contribute]
    """By peer name, in the order of the sum."""
    rule: Rule
    inline: bool
    """Whether the contributions carry their bytes. If not, the peers upload them."""
    share: Share
    compression: str

    @property
    def assignment(self) -> Assign:
        key, names = (self.step, self.attempt, self.layout), (*self.contributions,)
        return Assign(*key, self.share, names, self.rule, self.compression)


@dataclass(frozen=True, slots=True)
class Collect:
    """Gather an attempt's whole result. Report how it goes with `Machine.report`."""

    step: int
    attempt: int
    framing: Framing
    shares: dict[str | None, Share]
    """By the link of the reducer that uploads it. `None` is the coordinator's own."""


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
    job: Job = field(default_factory=Job)
    lineage: Lineage = ()


@dataclass(frozen=True, slots=True)
class RecordStep:
    """Journal a commit, before any later action tells of it."""

    delivery: Delivery
    """Without the payload, unless someone may need it from the journal."""
    entry: Entry | None
    retained_from: int


CoordinatorAction = (
    (Send | Close | Log)
    | (Reduce | Collect | EndAttempt)
    | (OpenRelay | EndRelay)
    | (RecordRun | RecordStep)
)

# For a peer


@dataclass(frozen=True, slots=True)
class Tell:
    """Send `message` to the coordinator."""

    message: FromPeer


@dataclass(frozen=True, slots=True)
class Exchange:
    """Stop any exchange and carry out `plan`, if there is one.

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
    """Send a snapshot of the caller's state. If that fails, the joiner reports it."""

    transfer: int
    payload: Any
    joiner: int | None = None
    """The node that fetches the snapshot from this peer. Without one, the coordinator relays it."""


@dataclass(frozen=True, slots=True)
class DownloadState:
    """Stop any download of state, and begin that of `snapshot`, if there is one.

    Report with `Member.sync.arrived` or `.broke`.
    """

    snapshot: Snapshot | None


@dataclass(frozen=True, slots=True)
class Reconnect:
    """Drop the control channel and all streams. Dial until `Member.hello` gets its `Welcome`."""


PeerAction = Tell | Exchange | Fetch | UploadState | DownloadState | Reconnect | Log
