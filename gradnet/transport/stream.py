"""The stream: the one way in which bulk bytes travel between two nodes.

A stream carries one request after another. Each begins with a `Header`, whose `Kind` says which
bytes follow in each direction; docs/protocol.md has the table. The carrier is a bare connection
(`tcp.py`), or a WebSocket where a proxy passes nothing else (`websocket.py`).
"""

import struct
from abc import abstractmethod
from collections.abc import AsyncIterator
from enum import IntEnum
from typing import NamedTuple

from xxhash import xxh3_64_digest

from gradnet.errors import ProtocolError
from gradnet.transport.failures import NETWORK_ERRORS
from gradnet.transport.source import Source

STREAM_ERRORS = (*NETWORK_ERRORS, ProtocolError)
CHECKSUM_BYTES = 8
PIECE_BYTES = 256 * 1024
"""How much is read or written at a time where nothing calls for another size."""

Chunks = AsyncIterator[list[memoryview]]

_FIELDS = struct.Struct("!BQQ")


class Kind(IntEnum):
    # Requests
    ECHO = 1
    """Send everything back, until the caller hangs up. It measures a link."""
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

    # Answers
    RESULT = 7
    """The length of an encoded `Commit`. That commit follows, and then the result's bytes."""
    DONE = 8


class Header(NamedTuple):
    """A kind and its two numbers. It travels with a checksum of its own."""

    kind: int
    first: int = 0
    second: int = 0

    def pack(self) -> bytes:
        fields = _FIELDS.pack(*self)
        return fields + xxh3_64_digest(fields)


class Stream(Source):
    """One task may read while another writes. Writing to a closed stream raises `OSError`."""

    round_trip = 0.0
    """In seconds, as its dialler has seen it in the handshake."""

    @property
    @abstractmethod
    def closed(self) -> bool: ...

    @abstractmethod
    async def write(self, *pieces: bytes | memoryview) -> None:
        """The pieces' memory may change once this returns. It need not let other tasks run."""

    @abstractmethod
    def abort(self) -> None:
        """Close, and drop what is unsent: the link has better things to carry."""

    def release_caller_memory(self) -> None:
        """The memory that is being written may change from now on. Rather break than send that."""

    def rest(self) -> None:
        """Between requests: notice it if the other end hangs up."""

    async def send(self, chunks: Chunks) -> None:
        async for pieces in chunks:
            await self.write(*pieces)

    async def read_header(self, *expected: Kind, silence: float | None = None) -> Header:
        """Raises `OSError` at the stream's end, and `ProtocolError` for a bad header."""
        data = await self.read_exactly(_FIELDS.size + CHECKSUM_BYTES, silence)
        header = Header(*_FIELDS.unpack_from(data))
        if header.pack() != data:
            raise ProtocolError("a header was damaged on the way")
        if header.kind not in expected:
            raise ProtocolError(f"a header of kind {header.kind} is out of turn")
        return header
