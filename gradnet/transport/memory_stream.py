"""A stream between two processes of one machine, whose bytes pass through shared memory.

Each direction has a ring. The TCP connection stays, and carries only notices of how far each end
has written and read. So a process that freezes, ends or is cut off looks just as it does on TCP.
A notice is a system call on both sides, which also orders their accesses to the memory.
"""

import asyncio
import struct
from typing import cast

from gradnet.protocol.fields import COORDINATOR
from gradnet.transport import sockets
from gradnet.transport.ring import RING_BYTES, Ring
from gradnet.transport.stream import ByteSource, Piece, Stream, copy_into, split
from gradnet.transport.workers import MEMORY_SPEEDUP, offload

_NOTICE = struct.Struct("!QQ")  # The bytes that its sender has written in all, and read in all.
_ALIGNMENT = 64


class MemoryStream(asyncio.Protocol, Stream):
    """A stream, and the protocol of its connection. The `replaced` one is told when that closes."""

    closed = False

    def __init__(
        self, incoming: Ring, outgoing: Ring, replaced: asyncio.BaseProtocol, at_coordinator: bool
    ) -> None:
        self.at_coordinator = at_coordinator
        """Whether one of its ends is the coordinator."""
        self._incoming: Ring | None = incoming
        self._outgoing: Ring | None = outgoing
        self._replaced = replaced
        self._partial_notice = b""
        self._reported = 0  # How many bytes the other end knows to be read.
        self._writing = False
        self._arrived, self._freed = asyncio.Event(), asyncio.Event()
        incoming.on_skip = self._report_reading

    async def read_into(self, view: memoryview) -> int:
        try:
            while (ring := self._incoming) is not None and not ring and not self.closed:
                await _next(self._arrived)
            if not ring:
                return 0
            content = ring.content().data[: len(view)]
            await offload(len(content) // MEMORY_SPEEDUP, copy_into, [content], view)
            ring.skip(len(content))
            return len(content)
        finally:
            del view  # An error's traceback may end up in a cycle, which would keep its memory.

    def align(self) -> Ring:
        """Skip to where arrays of any dtype may begin. Both ends do so at the same byte.

        Returns the incoming ring, for a caller that reads it in place. Raises `OSError`.
        """
        if self._incoming is None or self._outgoing is None:
            raise ConnectionResetError("the connection closed")
        self._incoming.start += -self._incoming.start % _ALIGNMENT
        self._outgoing.stop += -self._outgoing.stop % _ALIGNMENT
        return self._incoming

    async def wait_beyond(self, position: int) -> None:
        """Wait until the incoming ring's `stop` is beyond `position`. Raises `OSError`."""
        while self._incoming is None or self._incoming.stop <= position:
            if self.closed:
                raise ConnectionResetError("the connection closed")
            await _next(self._arrived)

    async def write(self, *pieces: Piece) -> None:
        self._writing = True
        try:
            rest = list(pieces)
            while rest:
                ring, room = await self._room()
                fitting, rest = split(rest, len(room))
                count = sum(map(len, fitting))
                await offload(count // MEMORY_SPEEDUP, copy_into, fitting, room)
                ring.stop += count
                self._notify()
            if self.closed:
                raise ConnectionResetError("the connection closed")
        finally:
            self._writing = False

    def release_caller_memory(self) -> None:
        if self._writing:
            self.abort()

    def abort(self) -> None:
        sockets.abort(self._transport)
        self._close()
        self._incoming = None

    # For the event loop

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        data = self._partial_notice + data
        whole = len(data) - len(data) % _NOTICE.size
        self._partial_notice = data[whole:]
        if whole and self._incoming is not None and self._outgoing is not None:
            written, read = _NOTICE.unpack_from(data, whole - _NOTICE.size)
            if (
                written > self._incoming.start + RING_BYTES
                or read > self._outgoing.stop + _ALIGNMENT
            ):
                self.abort()
                return
            if written > self._incoming.stop:
                self._incoming.stop = written
                self._arrived.set()
            if read > self._outgoing.start:
                self._outgoing.start = read
                self._freed.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self._close()
        self._replaced.connection_lost(exc)

    def _close(self) -> None:
        self.closed, self._outgoing = True, None
        if self._incoming is not None:
            self._incoming.on_skip = None
            self._incoming = self._incoming or None  # What has arrived can still be read.
        self._arrived.set()
        self._freed.set()

    async def _room(self) -> tuple[Ring, memoryview]:
        while (ring := self._outgoing) is not None:
            if room := ring.room().data:
                return ring, room
            await _next(self._freed)
        raise ConnectionResetError("the connection closed")

    def _report_reading(self) -> None:
        """Every notice reports it, so one of its own is needed only before the writer runs dry."""
        if self._incoming is not None and self._incoming.start - self._reported >= RING_BYTES // 2:
            self._notify()

    def _notify(self) -> None:
        incoming, outgoing = self._incoming, self._outgoing
        if incoming is not None and outgoing is not None and not self._transport.is_closing():
            self._reported = incoming.start
            self._transport.write(_NOTICE.pack(outgoing.stop, incoming.start))


def in_memory(stream: ByteSource, reducer: int) -> MemoryStream | None:
    """`stream`, if its bytes reach the node `reducer` by memory alone. Both ends agree on that.

    A stream to the coordinator that is for another reducer is passed on, perhaps over a network.
    """
    if isinstance(stream, MemoryStream) and stream.at_coordinator == (reducer == COORDINATOR):
        return stream
    return None


async def _next(event: asyncio.Event) -> None:
    event.clear()
    await event.wait()
