"""A stream on a raw TCP connection, which reads straight into the memory that wants the bytes.

aiohttp would copy each byte twice more.
"""

import asyncio
import contextlib
import socket
import sys
from collections.abc import Callable, Sequence
from typing import cast

from aiohttp import web

from gradnet.transport import memory_offer, routes, sockets
from gradnet.transport.memory_stream import MemoryStream
from gradnet.transport.stream import NOWHERE, OnRead, Piece, Stream, split
from gradnet.transport.workers import LARGE_BYTES, is_large, offload

_MAX_PIECES = 1024  # In one system call.


class TcpStream(asyncio.BufferedProtocol, Stream):
    """A stream, and the protocol of its connection. A `replaced` one is told when that closes.

    The event loop reads and writes the socket. Where there is much to move, a thread does.
    """

    closed = False

    def __init__(self, replaced: asyncio.BaseProtocol | None = None) -> None:
        self._loop = asyncio.get_running_loop()
        self._replaced = replaced
        self._unfilled = NOWHERE  # The part of the reader's view that is still unfilled.
        self._on_read: OnRead | None = None
        self._scratch = memoryview(bytearray(1024))
        self._early = bytearray()  # What came while nobody was reading.
        self._reader: asyncio.Future[None] | None = None
        self._writable = asyncio.Event()
        self._writable.set()
        self._backlogged = False  # Whether the last read was large, so that more is likely to wait.
        self._sending = False  # Whether a thread is.

    async def read_into(self, view: memoryview) -> int:
        if count := min(len(self._early), len(view)):
            view[:count] = self._early[:count]
            del self._early[:count]
            return count
        return 0 if self.closed else len(view) - len(await self._read(view, None))

    async def read_on(self, view: memoryview, on_read: OnRead) -> None:
        """Calls `on_read` from the event loop's callback, so no task is woken for each read."""
        try:
            while view and self._early:
                view = on_read(await self.read_into(view))
            while view:
                if self.closed:
                    raise ConnectionResetError("the connection closed")
                if self._backlogged and is_large(len(view)) and not self._transport.is_closing():
                    self._transport.pause_reading()
                    count = await self._on_thread(len(view), socket.socket.recv_into, view)
                    self._backlogged = is_large(count)
                    view = on_read(count) if count else view
                else:
                    view = await self._read(view, on_read)
        finally:
            del view

    async def _read(self, view: memoryview, on_read: OnRead | None) -> memoryview:
        """Returns the part of the last view that is unfilled."""
        self._unfilled, self._on_read, self._backlogged = view, on_read, False
        self._reader = self._loop.create_future()
        self._transport.resume_reading()
        try:
            await self._reader
            return self._unfilled
        finally:
            self._unfilled, self._on_read, self._reader = NOWHERE, None, None
            del view

    async def _on_thread(self, nbytes: int, call: Callable[..., int], memory: object) -> int:
        """How many bytes a method of the socket has moved. Any error is left to the transport."""
        if not (sock := sockets.duplicate(self._transport)):
            return 0
        with sock, contextlib.suppress(OSError):
            return await offload(nbytes, call, sock, memory)
        return 0

    async def _send_on_thread(self, pieces: Sequence[Piece], nbytes: int) -> list[Piece]:
        """Returns what is left. The last byte always is, so no answer can overtake the thread."""
        if sys.platform == "win32":  # It has no `sendmsg`.
            return list(pieces)
        self._sending = True
        try:
            most = split(pieces[:_MAX_PIECES], nbytes - 1)[0]
            return split(pieces, await self._on_thread(nbytes, socket.socket.sendmsg, most))[1]
        finally:
            self._sending = False

    async def write(self, *pieces: Piece) -> None:
        nbytes = sum(map(len, pieces))
        if self._plain and is_large(nbytes) and not self._transport.get_write_buffer_size():
            pieces = tuple(await self._send_on_thread(pieces, nbytes))
        if not self._transport.is_closing():
            # Python 3.12 and 3.13 have releases that never finish with an empty last piece, and
            # some whose `writelines` forgets to pause. Setting the limit again makes up for that.
            self._transport.writelines([piece for piece in pieces if piece])
            if self._writable.is_set() and self._transport.get_write_buffer_size():
                self._transport.set_write_buffer_limits(self._write_limit)
            await self._writable.wait()
        if self._transport.is_closing():
            raise ConnectionResetError("the connection closed")

    def release_caller_memory(self) -> None:
        if not self.closed and (self._sending or self._transport.get_write_buffer_size()):
            self.abort()

    def set_idle(self) -> None:
        if not self.closed:
            self._transport.resume_reading()

    def abort(self) -> None:
        sockets.abort(self._transport)

    def move_to_memory(self, rings: memory_offer.Rings, proof: str) -> Stream:
        """The stream that replaces this one. `proof` is that of the dialled node."""
        if self._transport.is_closing():
            raise ConnectionResetError("the connection closed")
        stream = MemoryStream(*rings, self, at_coordinator=proof == routes.COORDINATOR_PROOF)
        stream.round_trip = self.round_trip
        stream.connection_made(self._transport)
        stream.data_received(bytes(self._early))
        self._transport.set_protocol(stream)
        self._transport.resume_reading()
        return stream

    async def leave_tls(self) -> "TcpStream":
        """The stream on the bare connection that replaces this one. Raises `OSError`.

        Call it while neither end is sending.
        """
        old = self._transport
        if not (sock := sockets.duplicate(old)):
            raise ConnectionResetError("the connection closed, or no descriptor is left")
        _, bare = await self._loop.create_connection(TcpStream, sock=sock)
        try:
            if old.is_closing():
                raise ConnectionResetError("the connection closed")
            if handler := self._replaced:  # So aiohttp can still cut and count the connection.
                bare._replaced, self._replaced = handler, None
                cast(web.RequestHandler, handler).transport = bare._transport
            old.abort()  # This closes only its own descriptor.
            await self.read_into(self._scratch)  # Until it has let go of the session.
        except BaseException:
            bare.abort()
            raise
        return bare

    # For the event loop

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        encrypted = transport.get_extra_info("ssl_object")
        self._plain = not encrypted and sys.platform != "win32"  # A thread may use the socket.
        # TLS transports pause at their limit, and others above it: either way at one unsent byte.
        self._write_limit = 1 if encrypted else 0
        self._transport.set_write_buffer_limits(self._write_limit)
        sockets.tune(transport.get_extra_info("socket"))

    def get_buffer(self, sizehint: int) -> memoryview:
        if self._plain and self._on_read and is_large(len(self._unfilled)):
            return self._unfilled[:LARGE_BYTES]  # If that fills, a thread reads on.
        return self._unfilled or self._scratch

    def buffer_updated(self, nbytes: int) -> None:
        if not self._unfilled:
            self._early += self._scratch[:nbytes]
        elif self._on_read and self._reader and not self._reader.done():
            try:
                self._unfilled = self._on_read(nbytes)
            except Exception as error:
                self._unfilled = NOWHERE
                self._wake(error)
            self._backlogged = self._plain and is_large(nbytes)
            if self._backlogged or not self._unfilled:
                self._wake()
        else:
            self._unfilled = self._unfilled[nbytes:]
            self._wake()
        if self._backlogged or not self._unfilled:
            self._transport.pause_reading()

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed = True
        self._wake()
        self._writable.set()
        if self._replaced:
            self._replaced.connection_lost(exc)

    def _wake(self, error: Exception | None = None) -> None:
        if not self._reader or self._reader.done():
            return
        if error:
            self._reader.set_exception(error)
        else:
            self._reader.set_result(None)
