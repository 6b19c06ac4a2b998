"""What the state machines ask their drivers to do."""

from dataclasses import dataclass

from gradnet.protocol.messages import Contribute, FromCoordinator, FromPeer, Plan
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


CoordinatorAction = Send | Close | Reduce | EndAttempt | Log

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
    """Download the results of steps `first` to `last`.

    Report each with `Member.fetched`, and the end with `.fetch_ended`.
    """

    first: int
    last: int


PeerAction = Tell | Transfer | Fetch | Log
