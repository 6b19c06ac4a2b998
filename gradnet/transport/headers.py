"""The header with which each request and answer on a stream begins."""

import struct
from enum import IntEnum
from typing import NamedTuple

from xxhash import xxh3_64_digest

from gradnet.errors import ProtocolError

_FIELDS = struct.Struct("!BQQ")
HEADER_BYTES = _FIELDS.size + 8


class HeaderKind(IntEnum):
    # Requests. A docstring begins with the meaning of the header's `first` and `second`.
    ECHO = 1
    """Send everything back, until the dialler hangs up. It measures a link."""
    EXCHANGE = 2
    """Step, attempt. A contributor's share and its checksum go up while the result comes down."""
    SHARE = 3
    """Step, attempt. A reducer's result goes up to the coordinator. `DONE` answers."""
    RESULTS = 4
    """First step, last step. A `RESULT` answers for each that is still held, and then `DONE`."""
    GIVE_STATE = 5
    """Transfer, length. A donor's snapshot goes up to the coordinator. `DONE` answers."""
    TAKE_STATE = 6
    """Transfer. The snapshot comes down, from the donor or from the coordinator."""
    KEPT = 7
    """A `Recall`'s number, length. The result goes up, unless it is gone. `DONE` answers."""
    CALL_BACK = 10
    """Node, number. Asks the coordinator to have that node dial in reverse. `DONE` answers."""
    RELAY = 11
    """Node. Asks the coordinator to join this stream to one from that node. `DONE` says it has."""
    CALLED = 12
    """A `Call`'s number, the round trip in microseconds. From now on the dialler answers."""

    # Answers
    RESULT = 8
    """The length of an encoded `Commit`. That commit follows, and then the result's bytes."""
    DONE = 9


class StreamHeader(NamedTuple):
    """A kind and its two numbers. It travels with a checksum of its own."""

    kind: int
    first: int = 0
    second: int = 0

    def pack(self) -> bytes:
        fields = _FIELDS.pack(*self)
        return fields + xxh3_64_digest(fields)

    @classmethod
    def unpack(cls, data: bytes) -> "StreamHeader":
        header = cls(*_FIELDS.unpack_from(data))
        if header.pack() != data:
            raise ProtocolError("a header was damaged on the way")
        return header
