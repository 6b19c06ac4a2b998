"""The stream: the one way in which bulk bytes travel between two nodes.

A stream carries one request after another. Each begins with a header, whose kind says which bytes
follow in each direction; docs/protocol.md has the table. A stream runs on raw TCP
(`tcp_stream.py`), in shared memory on one machine (`memory_stream.py`), or in a WebSocket where a
proxy passes nothing else (`websocket.py`).
"""

import asyncio
import math
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Sequence

import numpy as np

from gradnet.errors import ProtocolError
from gradnet.transport.failures import NETWORK_ERRORS
from gradnet.transport.headers import HEADER_BYTES, HeaderKind, StreamHeader

STREAM_ERRORS = (*NETWORK_ERRORS, ProtocolError)
CHECKSUM_BYTES = 8
PIECE_BYTES = 256 * 1024
"""How much is read or written at a time where nothing calls for another size."""
NOWHERE = memoryview(b"")
_SHORT_BYTES = 64 * 1024

Piece = bytes | memoryview
Chunks = AsyncIterator[list[memoryview]]
OnRead = Callable[[int], memoryview]
"""Is told how many bytes were read, and returns where the next ones go: an empty view to stop."""


def split(pieces: Sequence[Piece], count: int) -> tuple[list[Piece], list[Piece]]:
    """The first `count` bytes of `pieces`, and the rest. Nothing is copied."""
    for index, piece in enumerate(pieces):
        if len(piece) > count:
            view = memoryview(piece)
            return [*pieces[:index], view[:count]], [view[count:], *pieces[index + 1 :]]
        count -= len(piece)
    return list(pieces), []


def copy_into(pieces: Sequence[Piece], room: memoryview) -> None:
    at = 0
    for piece in pieces:
        if (size := len(piece)) < _SHORT_BYTES:
            room[at : at + size] = piece
        else:  # NumPy takes longer to begin, but lets other threads run.
            np.frombuffer(room, np.uint8, size, at)[:] = np.frombuffer(piece, np.uint8)
        at += size


class ByteSource(ABC):
    """Bulk bytes to read, from a stream or from this process."""

    @abstractmethod
    async def read_into(self, view: memoryview) -> int:
        """Read into `view`, and return the number of bytes. 0 means that the source has ended."""

    async def read_on(self, view: memoryview, on_read: OnRead) -> None:
        """Read into `view`, then into each view from `on_read`. Raises `OSError` at the end."""
        try:
            while view:
                if not (count := await self.read_into(view)):
                    raise ConnectionResetError("the connection closed")
                view = on_read(count)
        finally:
            del view  # An error's traceback may end up in a cycle, which would keep its memory.

    async def fill(
        self,
        view: memoryview,
        on_bytes: Callable[[int], object] | None = None,
        silence: float | None = None,
    ) -> None:
        """Fill all of `view`, and call `on_bytes` with the size of each read.

        Raises `OSError` at the end, or once nothing has come for `silence` seconds.
        """
        loop = asyncio.get_running_loop()

        def on_read(count: int) -> memoryview:
            nonlocal view
            view = view[count:]
            if on_bytes:
                on_bytes(count)
            if silence and not limit.expired():
                limit.reschedule(loop.time() + silence)
            return view

        try:
            async with asyncio.timeout(silence) as limit:
                await self.read_on(view, on_read)
        finally:
            del view

    async def chunks(self, nbytes: float = math.inf, silence: float | None = None) -> Chunks:
        """The next `nbytes` as they come, each chunk good until the next. It raises as `fill`."""
        view = memoryview(bytearray(PIECE_BYTES))
        while nbytes:
            async with asyncio.timeout(silence):
                if not (count := await self.read_into(view[: int(min(nbytes, len(view)))])):
                    raise ConnectionResetError("the connection closed")
            nbytes -= count
            yield [view[:count]]

    async def read_exactly(self, count: int, silence: float | None = None) -> bytes:
        """A copy of the next `count` bytes. It raises as `fill` does."""
        data = bytearray(count)
        await self.fill(memoryview(data), silence=silence)
        return bytes(data)


class Stream(ByteSource):
    """A two-way connection. One task may read while another writes, which may raise `OSError`."""

    round_trip = 0.0
    """In seconds. The function that dials the stream sets it from the handshake."""

    @property
    @abstractmethod
    def closed(self) -> bool: ...

    @abstractmethod
    async def write(self, *pieces: Piece) -> None:
        """Once this returns, the caller may change the pieces. It may never yield to the loop."""

    @abstractmethod
    def abort(self) -> None:
        """Close, and drop what is unsent, so that stale bytes don't take the link's time."""

    def release_caller_memory(self) -> None:
        """The caller is about to change the pieces of a `write`. Abort if any are unsent."""

    def set_idle(self) -> None:
        """Call it between requests, so that `closed` shows when the other end hangs up."""

    async def send(self, chunks: Chunks) -> None:
        async for pieces in chunks:
            await self.write(*pieces)

    async def read_header(
        self, *expected: HeaderKind, silence: float | None = None
    ) -> StreamHeader:
        """Raises `OSError` at the stream's end, and `ProtocolError` for a bad header."""
        header = StreamHeader.unpack(await self.read_exactly(HEADER_BYTES, silence))
        if header.kind not in expected:
            raise ProtocolError(f"a header of kind {header.kind} is out of turn")
        return header
