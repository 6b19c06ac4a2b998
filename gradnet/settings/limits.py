"""The bounds on what others can make a node hold. docs/security.md lists them."""

from typing import Annotated, NamedTuple

from pydantic import Field

from gradnet.settings.base import Settings
from gradnet.settings.values import Count, Duration, Size

MAX_NESTING = 128
MAX_KEY_LENGTH = 2**16


class Limits(NamedTuple):
    """What one end of a control channel accepts from the other."""

    max_tensors: int
    max_gradient_bytes: int
    max_message_bytes: int
    max_nesting: int = 32
    max_name_length: int = 1024


CEILING = Limits(1_000_000, 2**40, 2**30, MAX_NESTING, MAX_KEY_LENGTH)
"""No setting goes higher. Nodes accept this much from their coordinator, and need no settings."""


def too_large(what: str, nbytes: int, limit: int) -> str:
    """The refusal for the setting `max_<what>_bytes`."""
    return (
        f"the {what} is larger than the limit: {nbytes} bytes, and the coordinator's "
        f"max_{what}_bytes is {limit}"
    )


class ConnectionLimits(Settings):
    """The limits of every node that listens."""

    max_connections: Count = 8192
    """Most authenticated connections to this machine's port. A peer holds up to five."""
    handshake_timeout: Duration = 10.0
    """How long a new connection has for TLS and a first authenticated request."""


class MessageLimits(Settings):
    """The limits on what the coordinator accepts from peers."""

    max_tensors: Annotated[Count, Field(le=CEILING.max_tensors)] = 100_000
    """Most tensors in a peer's gradient."""
    max_gradient_bytes: Annotated[Size, Field(ge=1, le=CEILING.max_gradient_bytes)] = 64 * 2**30
    """Largest gradient, before compression: a peer's, and that of all peers' tensors together."""
    max_state_bytes: Annotated[Size, Field(ge=1)] = 256 * 2**30
    """Largest state that a joiner is given: the model and its optimizer."""
    max_message_bytes: Annotated[Size, Field(ge=2**20, le=CEILING.max_message_bytes)] = Field(
        # A message may name every tensor, or hold a norm for every block of the gradient.
        default_factory=lambda values: max(
            32 * 2**20, 320 * values["max_tensors"], values["max_gradient_bytes"] // 2048
        )
    )
    """Longest control message. Default: 32MiB, or more if max_tensors or max_gradient_bytes
    call for it."""
    max_nesting: Annotated[Count, Field(le=MAX_NESTING)] = 32
    """How deep the dicts, lists and tuples of a gradient may be."""
    max_name_length: Annotated[Count, Field(le=MAX_KEY_LENGTH)] = 1024
    """Most characters in a tensor's key, and in the name of a peer or reducer. Such a name never
    has more than 128."""

    @property
    def limits(self) -> Limits:
        return Limits(*(getattr(self, key) for key in Limits._fields))
