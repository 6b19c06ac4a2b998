"""A stream on a bare connection, which reads straight into the memory that wants the bytes.

It begins as an HTTP upgrade on the node's one port. aiohttp would copy each byte twice more.
"""

import asyncio
from typing import cast

from gradnet.transport import routes, sockets
from gradnet.transport.source import Took
from gradnet.transport.stream import Stream

_NOWHERE = memoryview(b"")


class TcpStream(asyncio.BufferedProtocol, Stream):
    """`before` is the protocol that it replaces, which must still learn of the connection's end."""

    def __init__(self, before: asyncio.BaseProtocol | None = None) -> None:
        self._closed = False
        self._loop = asyncio.get_running_loop()
        self._before = before
        self._wanted = _NOWHERE  # What is left of the reader's memory.
        self._took: Took | None = None
        self._spare = memoryview(bytearray(1024))
        self._early = bytearray()  # What came while nobody was reading.
        self._reader: asyncio.Future[None] | None = None
        self._writable = asyncio.Event()
        self._writable.set()

    @property
    def closed(self) -> bool:
        return self._closed

    async def read_into(self, view: memoryview) -> int:
        if count := min(len(self._early), len(view)):
            view[:count] = self._early[:count]
            del self._early[:count]
            return count
        return 0 if self.closed else len(view) - len(await self._read(view, None))

    async def read_on(self, view: memoryview, took: Took) -> None:
        """Calls `took` from the event loop's callback, which spares waking a task for each read."""
        try:
            while view and self._early:
                view = took(await self.read_into(view))
            if view and (self.closed or await self._read(view, took)):
                raise ConnectionResetError("the connection closed")
        finally:
            del view

    async def _read(self, view: memoryview, took: Took | None) -> memoryview:
        """Returns the memory that is still wanting."""
        self._wanted, self._took = view, took
        self._reader = self._loop.create_future()
        self._transport.resume_reading()
        try:
            await self._reader
            return self._wanted
        finally:
            self._wanted, self._took, self._reader = _NOWHERE, None, None
            del view

    async def write(self, *pieces: bytes | memoryview) -> None:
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
        if not self.closed and self._transport.get_write_buffer_size():
            self.abort()

    def rest(self) -> None:
        if not self.closed:
            self._transport.resume_reading()

    def abort(self) -> None:
        sockets.abort(self._transport)

    # For the event loop

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        # TLS transports pause at their limit, and others above it: either way at one unsent byte.
        self._write_limit = 1 if transport.get_extra_info("ssl_object") else 0
        self._transport.set_write_buffer_limits(self._write_limit)
        sockets.tune(transport.get_extra_info("socket"))

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._wanted or self._spare

    def buffer_updated(self, nbytes: int) -> None:
        if not self._wanted:
            self._early += self._spare[:nbytes]
        elif self._took and self._reader and not self._reader.done():
            try:
                self._wanted = self._took(nbytes)
            except Exception as error:
                self._wanted = _NOWHERE
                self._wake(error)
            if not self._wanted:
                self._wake()
        else:
            self._wanted = self._wanted[nbytes:]
            self._wake()
        if not self._wanted:
            self._transport.pause_reading()

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self._closed = True
        self._wake()
        self._writable.set()
        if self._before:
            self._before.connection_lost(exc)

    def _wake(self, error: Exception | None = None) -> None:
        if not self._reader or self._reader.done():
            pass
        elif error:
            self._reader.set_exception(error)
        else:
            self._reader.set_result(None)


def take_over(transport: asyncio.Transport, proof: str) -> TcpStream:
    """Take a connection from aiohttp, and answer its request for an upgrade."""
    stream = TcpStream(transport.get_protocol())
    transport.pause_reading()
    transport.set_protocol(stream)
    stream.connection_made(transport)
    transport.write(head("HTTP/1.1 101 Switching Protocols", {routes.PROOF_HEADER: proof}))
    return stream


def head(first: str, headers: dict[str, str]) -> bytes:
    """Of the request for an upgrade, or of its answer."""
    headers = {"Connection": "Upgrade", "Upgrade": routes.UPGRADE, **headers}
    lines = (f"{name}: {value}" for name, value in headers.items())
    return "\r\n".join((first, *lines, "", "")).encode()
